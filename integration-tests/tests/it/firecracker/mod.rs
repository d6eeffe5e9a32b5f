//! ebb in Firecracker's place.

mod command_line;
mod cpu_templates;
mod devices;
mod files;
mod jail;
mod life_cycle;
mod mmds;
mod orchestrators;
mod recorded;
mod sdk;

use std::path::Path;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::firecracker;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::ebb;

/// A workload that fills some memory, and then waits.
const HOLDING: &str = "burst,size=8M,hold=1h";

/// The address that tests give MMDS. Its default is that of clouds' own metadata services, to which a
/// fault in ebb must not lead a test.
const MMDS: &str = "169.254.77.7";

/// Starts `ebb firecracker` with its API on `socket`.
pub fn start(socket: &Path, flags: &str) -> (Running, Api) {
    firecracker::start(&mut ebb(&format!("firecracker {flags}")), socket)
}

/// Asserts that `request`, a method and a path, gets status 400 with `cause` in its message.
#[track_caller]
pub fn refused(api: &Api, request: &str, body: serde_json::Value, cause: &str) {
    let (method, path) = request.split_once(' ').unwrap();
    let (status, reply) = api.request(method, path, &body.to_string());
    let message = reply["fault_message"].as_str().unwrap_or_default();
    assert!(status == 400 && message.contains(cause), "{request}: {status} {reply}");
}
