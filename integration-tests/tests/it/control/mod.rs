//! The control socket and the commands that use it, on the built-in guest.

mod commands;
mod obstacles;
pub mod openapi;
mod routes;
mod stop;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::run;

/// A guest of 256 MiB that holds 64 MiB and rests.
pub fn start(name: &str, flags: &str) -> (Running, Api) {
    let mut guest =
        run(&format!("--name {name} --memory 256M --workload burst,size=64M,hold=1h {flags}"));
    guest.expect("burst 1: filled");
    (guest, Api::of(name))
}
