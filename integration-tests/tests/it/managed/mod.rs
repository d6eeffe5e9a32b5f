//! `ebb host --manage`: guests of other VMMs.

mod bad_input;
mod libvirt;
mod qemu;
mod recorded;
mod restored;
mod windows;

use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use serde_json::Value;

/// The guests that `ebb ls` shows.
fn listed() -> Vec<Value> {
    serde_json::from_str(&output_of(&mut ebb("ls --json"))).unwrap()
}
