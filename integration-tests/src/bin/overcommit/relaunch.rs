//! Runs this program again inside a lab host.

use ebb_integration_tests::TIMEOUT;
use ebb_integration_tests::lab::{Lab, Shell};

/// Boots a lab host, runs the script `setup`, and then runs this very program there, as an operator would on a real
/// host. Returns the host's shell and the program's standard output.
pub fn run_self_in(mut lab: Lab, setup: &str, arguments: &str) -> (Shell, String) {
    lab.root.add_program("/bin/overcommit", &std::env::current_exe().unwrap());
    let mut shell = lab.start();
    shell.run(setup);
    let log = if std::env::var_os("RUST_LOG").is_some() { "RUST_LOG=info" } else { "" };
    let ended = shell.follow(&format!("{log} overcommit {arguments}"), 4 * TIMEOUT);
    (shell, ended.stdout)
}
