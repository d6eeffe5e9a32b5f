//! Runs this program again inside a lab host, as an operator would on a real host.

use ebb_integration_tests::TIMEOUT;
use ebb_integration_tests::lab::{Lab, Shell};

/// Boots a lab host that has this program, and runs the script `setup` there.
pub fn start_lab(mut lab: Lab, setup: &str) -> Shell {
    lab.root.add_program("/bin/overcommit", &std::env::current_exe().unwrap());
    let mut shell = lab.start();
    shell.run(setup);
    shell
}

/// Runs this program in a host that [`start_lab`] has booted, and returns its standard output.
pub fn run_in(lab: &mut Shell, arguments: &str) -> String {
    let log = if std::env::var_os("RUST_LOG").is_some() { "RUST_LOG=info" } else { "" };
    lab.follow(&format!("{log} overcommit {arguments}"), 4 * TIMEOUT).stdout
}
