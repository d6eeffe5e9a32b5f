//! A pseudo-terminal.

use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::lab;

/// Opens a pseudo-terminal, and returns its master and slave ends.
pub fn open() -> (File, OwnedFd) {
    if crate::environment::is_in_lab() {
        lab::host::change(
            "[ -d /dev/pts ] || { mkdir /dev/pts; mount -t devpts devpts /dev/pts; }",
        );
    }
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    (keyboard, terminal)
}
