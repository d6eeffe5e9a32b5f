//! The control socket and the commands that use it, on the built-in guest.

mod commands;
mod obstacles;
pub mod openapi;
mod routes;
mod stop;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::run;

/// Starts a built-in guest of 256 MiB, and waits until it has filled 64 MiB and gone idle.
pub fn start(name: &str, flags: &str) -> (Running, Api) {
    let mut guest =
        run(&format!("--name {name} --memory 256M --workload burst,size=64M,hold=1h {flags}"));
    guest.expect("burst 1: filled");
    (guest, Api::of(name))
}

/// A whole HTTP reply, for a mock VMM to send.
fn http_ok(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
