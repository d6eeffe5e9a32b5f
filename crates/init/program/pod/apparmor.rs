//! Confining a process with an AppArmor profile of the host's.

use alloc::format;

use ebb_init::pod::AppArmor;
use rustix::fs::{Mode, OFlags, open};
use rustix::mount::MountFlags;

use crate::failure::{Explain, Outcome};
use crate::mounting::mount_at;
use crate::{io, procfs};

/// Loads the profile, and has it apply from the caller's next `execve`. Call this before the caller
/// enters its container.
pub fn prepare(AppArmor { name, policy }: &AppArmor) -> Outcome<()> {
    // This fails if an earlier process has mounted it, and any other failure shows in the next step.
    let _ = mount_at("securityfs", "/sys/kernel/security", "securityfs", MountFlags::empty(), c"");
    open("/sys/kernel/security/apparmor/.replace", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| io::write_all(file, policy))
        .and_then(|()| procfs::write("thread-self/attr/apparmor/exec", &format!("exec {name}")))
        .cannot(&format!("apply the AppArmor profile {name:?} in the guest's kernel"))
}
