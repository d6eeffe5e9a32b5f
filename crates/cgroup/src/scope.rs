//! Moving this process into a scope of the user's systemd.
//!
//! A login's own cgroup belongs to root, so only systemd can move a process out of it.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::geteuid;

use crate::own::MAX_TASKS;
use crate::{Cgroup, ROOT, systemd};

/// The scope that this process is in. systemd removes it when the process has ended.
pub struct Scope {
    /// A process that stays in the login until its input is closed. systemd stops a user's scopes
    /// once no login has a process left, which would end a detached guest at logout.
    _placeholder: Child,
}

/// The cgroup of this user's systemd, if a process in `current` can ask that for a scope.
pub fn user_manager(current: &Cgroup) -> Option<Cgroup> {
    let user = geteuid().as_raw();
    let slice = Path::new(ROOT).join(format!("user.slice/user-{user}.slice"));
    let manager = slice.join(format!("user@{user}.service"));
    let has_bus = PathBuf::from(std::env::var_os("XDG_RUNTIME_DIR")?).join("bus").exists();
    // In another PID namespace, this process's ID would mean another process to systemd.
    let shares_pids = std::fs::read("/proc/1/comm").is_ok_and(|name| name == b"systemd\n");
    (current.0.starts_with(slice) && manager.exists() && has_bus && shares_pids)
        .then_some(Cgroup(manager))
}

impl Scope {
    /// Has systemd make the scope, and waits until this process is in it. `name` is that of its guest.
    pub fn enter(name: &str) -> io::Result<Self> {
        let mut cat = Command::new("cat");
        cat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let placeholder = cat.current_dir("/").process_group(0).spawn();
        let placeholder =
            placeholder.map_err(|error| io::Error::other(format!("cannot run cat: {error}")))?;
        let unit = format!("ebb-{}.scope", std::process::id());
        let tasks = ["TasksMax", "t", &MAX_TASKS.to_string()];
        systemd::enter_scope(systemd::USER, &unit, name, &[tasks])?;
        Ok(Self { _placeholder: placeholder })
    }
}
