//! Asking systemd for changes to the cgroups that it manages, through `busctl`.

use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Cgroup;

/// A systemd, by `busctl`'s flag for it, and how long it gets to answer.
#[derive(Clone, Copy)]
pub struct Manager {
    flag: &'static str,
    timeout: Duration,
}

/// A user's guest can run without its scope, so it waits less than a pod does.
pub const SYSTEM: Manager = Manager { flag: "--system", timeout: Duration::from_secs(60) };
pub const USER: Manager = Manager { flag: "--user", timeout: Duration::from_secs(5) };

/// A unit's property: its name, its D-Bus type and its value.
pub type Property<'a> = [&'a str; 3];

fn call(manager: Manager, method: &str, arguments: &[&str]) -> io::Result<()> {
    let mut busctl = Command::new("busctl");
    busctl.args([manager.flag, &format!("--timeout={}", manager.timeout.as_secs()), "call", "--"]);
    busctl.args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1"]);
    busctl.args(["org.freedesktop.systemd1.Manager", method]).args(arguments).stdin(Stdio::null());
    let output =
        busctl.output().map_err(|error| io::Error::other(format!("cannot run busctl: {error}")))?;
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
    }
}

/// Has the manager make a scope, and waits until this process is in it. `name` is that of its guest.
pub fn enter_scope(
    manager: Manager,
    unit: &str,
    name: &str,
    properties: &[Property<'_>],
) -> io::Result<()> {
    let pid = std::process::id().to_string();
    let description = format!("ebb guest {name}");
    let common: [&[&str]; 4] = [
        &["PIDs", "au", "1", &pid],
        &["MemoryAccounting", "b", "true"],
        &["CollectMode", "s", "inactive-or-failed"],
        &["Description", "s", &description],
    ];
    let count = (common.len() + properties.len()).to_string();
    let head = ["ssa(sv)a(sa(sv))", unit, "fail", &count];
    let arguments = [&head[..], &common.concat(), properties.as_flattened(), &["0"]].concat();
    call(manager, "StartTransientUnit", &arguments)?;
    let started = Instant::now();
    while !Cgroup::current().is_some_and(|cgroup| cgroup.0.ends_with(unit)) {
        if started.elapsed() > manager.timeout {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Sets a property of one of the system's units, until the host restarts.
pub fn set_property(unit: &str, property: Property<'_>) -> io::Result<()> {
    call(SYSTEM, "SetUnitProperties", &[&["sba(sv)", unit, "true", "1"][..], &property].concat())
}
