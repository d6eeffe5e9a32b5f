//! Receiving signals through a descriptor, and sending them.

use rustix::fd::{FromRawFd, OwnedFd};
use rustix::io::{Errno, Result, read};
use rustix::process::{Pid, Signal, kill_process_group};

/// The size of a `signalfd_siginfo`, whose first field is the signal's number.
const RECORD_BYTES: usize = 128;

/// Blocks the signals that have their bit in `mask`, and no others.
fn set_mask(mask: usize) -> Result<()> {
    let mask = nc::sigset_t { sig: [mask] };
    // SAFETY: this program has no signal handlers, so no code relies on the mask.
    unsafe { nc::rt_sigprocmask(nc::SIG_SETMASK, Some(&mask), None) }
        .map_err(Errno::from_raw_os_error)
}

/// Unblocks every signal. A command would otherwise inherit the init's mask, which blocks them all.
pub fn unblock_all() -> Result<()> {
    set_mask(0)
}

/// Blocks every signal, and returns a descriptor that receives `SIGCHLD` and the signals with which
/// programs ask an init to shut down.
pub fn open() -> Result<OwnedFd> {
    set_mask(usize::MAX)?;
    let wanted = [Signal::CHILD, Signal::INT, Signal::TERM, Signal::USR1, Signal::USR2];
    let mask = nc::sigset_t { sig: [wanted.iter().map(|signal| 1 << (signal.as_raw() - 1)).sum()] };
    // SAFETY: given -1, the call returns a new descriptor, which nothing else owns.
    unsafe { nc::signalfd4(-1, &mask, nc::O_CLOEXEC).map(|fd| OwnedFd::from_raw_fd(fd)) }
        .map_err(Errno::from_raw_os_error)
}

/// Takes a signal from the descriptor of [`open`], and returns whether it asks for a shutdown.
pub fn is_shutdown_request(signals: &OwnedFd) -> bool {
    let mut record = [0; RECORD_BYTES];
    read(signals, &mut record).is_ok() && !record.starts_with(&Signal::CHILD.as_raw().to_ne_bytes())
}

/// Signals every process but the init. Process group 1 becomes `kill(-1, …)`, to which Linux gives
/// that meaning.
pub fn send_to_all(signal: Signal) {
    let _ = kill_process_group(Pid::INIT, signal);
}

/// Signals a process group. The number comes from the host, and may be that of a real-time signal.
pub fn send_to_group(leader: Pid, signal: i32) {
    // SAFETY: the call takes no pointer.
    let _ = unsafe { nc::kill(-leader.as_raw_pid(), signal) };
}
