//! Firecracker's rules for a request's fields, which are stricter than those of a config file of
//! `ebb run`.

use anyhow::{bail, ensure};
use ebb_api::firecracker::Unknown;

/// Refuses an object that has an unknown field or lacks a required one. `required` has the name of
/// each required field, and whether it is present.
pub fn check_fields(
    object: &str,
    unknown: &Unknown,
    required: &[(&str, bool)],
) -> anyhow::Result<()> {
    if let Some(key) = unknown.keys().next() {
        bail!("{object} has the unknown field {key:?}; remove it");
    }
    match required.iter().find(|(_, is_present)| !is_present) {
        Some((name, _)) => bail!("{object} is missing the field {name}; add it"),
        None => Ok(()),
    }
}

/// Returns a device's ID, which must be present and have only letters, digits and underscores.
pub fn device_id(field: &str, id: Option<&String>) -> anyhow::Result<String> {
    let Some(id) = id else { bail!("the field {field} is missing; add it") };
    ensure!(
        !id.is_empty() && id.chars().all(|c| c.is_alphanumeric() || c == '_'),
        "the {field} {id:?} is not valid; use letters, digits and _"
    );
    Ok(id.clone())
}
