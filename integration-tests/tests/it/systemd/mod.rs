//! The package on a host that has booted under Debian's systemd.

mod units;
mod users;

use ebb_integration_tests::lab::{Lab, Shell, host};
use ebb_integration_tests::{TIMEOUT, eventually_within};

use crate::packaging::PACKAGE;

/// Boots a host that has swap, and the package in `/ebb.deb`.
fn boot(mut lab: Lab) -> Shell {
    lab.root.boot_systemd("rm /bin/ebb; ln -s /dev/null /etc/systemd/network/99-default.link");
    lab.root.add("/ebb.deb", &**PACKAGE);
    lab.disk_mib = Some(2048);
    let mut host = lab.start();
    host.run(host::ADD_SWAP);
    host
}

/// The block of commands in a document that contains `text`.
#[track_caller]
fn commands(document: &'static str, text: &str) -> &'static str {
    let mut blocks = document.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.find(|block| block.contains(text)).expect(text)
}

/// Runs a script until it succeeds.
#[track_caller]
fn wait_for(host: &mut Shell, script: &str) {
    let attempt = || {
        let ended = host.try_run(&format!("sleep 1; {script}"), TIMEOUT);
        let log = ended.status != Some(0);
        (ended, log.then(|| host.run("journalctl -n 15 -o cat")))
    };
    eventually_within(TIMEOUT, script, attempt, |(_, log)| log.is_none());
}

/// A script that runs `script` in a new login of `user`, which ends with it.
fn login(user: &str, script: &str) -> String {
    format!("runuser -l {user} -c 'sh -e' <<'END'\n{script}\nEND\n")
}
