//! Finding out whether the kernel would drop a signal to PID 1 that ends any other process.

use alloc::format;

use rustix::fd::OwnedFd;
use rustix::process::{Pid, Signal};
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr, tcgetpgrp};

use crate::procfs::{self, Status};

/// The signals whose default action does not end a process.
const HARMLESS: [Signal; 8] = [
    Signal::CHILD,
    Signal::CONT,
    Signal::STOP,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
    Signal::URG,
    Signal::WINCH,
];

/// Whether `signal` would end the process, if that were not PID 1.
pub fn is_fatal(pid: Pid, signal: i32) -> bool {
    let pid = pid.as_raw_pid();
    let is_handled = || {
        let status = Status::of(pid);
        let mask = status.signals("SigCgt") | status.signals("SigIgn") | status.signals("SigBlk");
        mask >> (signal - 1) & 1 != 0
    };
    // While a process is in `sigwait`, its status does not show the awaited signals as blocked.
    let is_waiting = || {
        procfs::text(&format!("{pid}/syscall"))
            .starts_with(&format!("{} ", nc::SYS_RT_SIGTIMEDWAIT))
    };
    (1..=64).contains(&signal)
        && HARMLESS.iter().all(|harmless| harmless.as_raw() != signal)
        // The status is read again, since the process may have left `sigwait` between the reads.
        && !(is_handled() || is_waiting() || is_handled())
}

/// The signal that `keys` make the terminal send to the process group `group`, if any.
pub fn from_keys(terminal: &OwnedFd, keys: &[u8], group: Pid) -> Option<i32> {
    let modes = tcgetattr(terminal).ok()?;
    let bindings =
        [(SpecialCodeIndex::VINTR, Signal::INT), (SpecialCodeIndex::VQUIT, Signal::QUIT)];
    let (_, signal) = bindings.into_iter().find(|&(index, _)| {
        // A key of 0 is disabled.
        let key = modes.special_codes[index];
        key != 0 && keys.contains(&key)
    })?;
    let is_sent = modes.local_modes.contains(LocalModes::ISIG) && tcgetpgrp(terminal) == Ok(group);
    is_sent.then_some(signal.as_raw())
}
