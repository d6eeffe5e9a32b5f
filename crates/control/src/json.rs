//! Parsing untrusted JSON, and writing JSON for clients.

use anyhow::anyhow;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Parses a JSON object. An error is one line that names the field and its position.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    // serde would otherwise accept an array as a struct's fields in order.
    anyhow::ensure!(
        bytes.trim_ascii_start().starts_with(b"{"),
        "expected a JSON object, with nothing before its opening brace"
    );
    let printable = |text: String| {
        let characters = text
            .chars()
            .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() });
        anyhow!(characters.collect::<String>())
    };
    let mut input = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut input)
        .map_err(|error| printable(error.to_string()))?;
    input.end()?;
    Ok(value)
}

/// Serializes a value without its null fields, since a schema that says "integer" does not allow
/// null.
pub fn without_nulls(value: impl Serialize) -> Value {
    fn strip(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(strip);
            }
            Value::Array(items) => items.iter_mut().for_each(strip),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(value).expect("these types have only string keys");
    strip(&mut value);
    value
}
