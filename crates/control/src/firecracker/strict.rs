//! Firecracker's rules for a request's fields, which are stricter than those of a config file of `ebb run`.

use anyhow::{bail, ensure};
use ebb_api::firecracker::Unknown;

/// `required` has each field's name, and whether it is there.
pub fn check_fields(
    object: &str,
    unknown: &Unknown,
    required: &[(&str, bool)],
) -> anyhow::Result<()> {
    if let Some(key) = unknown.keys().next() {
        bail!("{object} has the unknown field {key:?}; remove it");
    }
    match required.iter().find(|(_, is_there)| !is_there) {
        Some((name, _)) => bail!("{object} is missing the field {name}; add it"),
        None => Ok(()),
    }
}

pub fn device_id(field: &str, id: Option<&String>) -> anyhow::Result<String> {
    let Some(id) = id else { bail!("the field {field} is missing; add it") };
    ensure!(
        !id.is_empty() && id.chars().all(|c| c.is_alphanumeric() || c == '_'),
        "the {field} {id:?} is not valid; use letters, digits and _"
    );
    Ok(id.clone())
}
