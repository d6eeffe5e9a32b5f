//! An ordinary user of a lab host, and the commands that this user runs.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use ebb_integration_tests::lab::host;
use ebb_integration_tests::process::{Ended, output_of};
use ebb_integration_tests::product::{cache_dir, ebb};

/// For a guest that lives long. Mitigations take the lab host much time to emulate.
pub const NO_MITIGATIONS: &str = "mitigations=off";
pub const USERS_CGROUP: &str = "/sys/fs/cgroup/user";

/// Adds the ordinary user, with an image cache and a delegated cgroup like that of a desktop
/// session, and moves the test into that cgroup.
pub fn log_in() {
    host::add_user();
    host::cgroup("user");
    host::change(&format!(
        "mkdir {0} /home; cd {USERS_CGROUP}; mkdir shell; echo +memory >cgroup.subtree_control; chown -R 1000 . {0} /home; chmod 1777 /tmp",
        cache_dir().display()
    ));
    host::join(format!("{USERS_CGROUP}/shell").as_ref());
}

/// Returns an `ebb` command that runs as the user that [`log_in`] adds.
pub fn as_user(arguments: &str) -> Command {
    let mut command = ebb(arguments);
    command.uid(1000).gid(36).current_dir("/home");
    command
}

pub fn exec(guest: &str, script: &str) -> Command {
    let mut command = as_user(&format!("exec {guest} -- sh -c"));
    command.arg(script);
    command
}

/// Runs a script in a guest, and returns its standard output. The script must succeed.
#[track_caller]
pub fn inside(guest: &str, script: &str) -> String {
    output_of(exec(guest, script).stdin(Stdio::null()))
}

/// Runs a command with no input.
pub fn outcome(command: &mut Command) -> Ended {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ended {
        status: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Stops a detached guest on drop. Nothing else would, because the guest is not a child of the
/// test.
pub struct Detached(pub &'static str);

impl Drop for Detached {
    fn drop(&mut self) {
        outcome(&mut ebb(&format!("stop --timeout 0 {}", self.0)));
    }
}
