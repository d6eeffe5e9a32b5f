//! Receiving signals through a descriptor, and sending them.

use rustix::fd::{FromRawFd, OwnedFd};
use rustix::io::{Errno, Result, read};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::procfs::Status;

/// The size of a `signalfd_siginfo`, and the indexes of two of its 32-bit words.
const RECORD_BYTES: usize = 128;
const NUMBER: usize = 0;
const SENDER: usize = 3;

/// A signal from the descriptor of [`open`].
pub enum Received {
    Child,
    /// The init tells a main session that its command has had its time to end.
    Overdue,
    /// `sender` is a process ID, which is 0 for one outside the receiver's PID namespace.
    Shutdown {
        sender: i32,
    },
}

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

/// Blocks every signal, and returns a descriptor that receives `SIGCHLD`, `SIGALRM` and the signals
/// with which programs ask an init to shut down.
pub fn open() -> Result<OwnedFd> {
    set_mask(usize::MAX)?;
    let wanted =
        [Signal::CHILD, Signal::ALARM, Signal::INT, Signal::TERM, Signal::USR1, Signal::USR2];
    let mask = nc::sigset_t { sig: [wanted.iter().map(|signal| 1 << (signal.as_raw() - 1)).sum()] };
    // SAFETY: given -1, the call returns a new descriptor, which nothing else owns.
    unsafe {
        nc::signalfd4(-1, &mask, nc::O_CLOEXEC | nc::O_NONBLOCK).map(|fd| OwnedFd::from_raw_fd(fd))
    }
    .map_err(Errno::from_raw_os_error)
}

/// Takes the next signal from the descriptor of [`open`], if one is pending.
pub fn take(signals: &OwnedFd) -> Option<Received> {
    let mut record = [0; RECORD_BYTES];
    read(signals, &mut record).ok()?;
    let word = |index: usize| i32::from_ne_bytes(record.as_chunks().0[index]);
    Some(match Signal::from_named_raw(word(NUMBER)) {
        Some(Signal::CHILD) => Received::Child,
        Some(Signal::ALARM) => Received::Overdue,
        _ => Received::Shutdown { sender: word(SENDER) },
    })
}

/// Whether a thread has a pending signal that it does not block. A signal for the whole process
/// counts only for the main thread, which the kernel prefers for it.
pub fn is_interrupted(thread: i32) -> bool {
    let status = Status::of(thread);
    let is_main_thread = status.field("Tgid") == status.field("Pid");
    let shared = if is_main_thread { status.signals("ShdPnd") } else { 0 };
    (status.signals("SigPnd") | shared) & !status.signals("SigBlk") != 0
}

/// Signals every process but the init. Process group 1 becomes `kill(-1, …)`, to which Linux gives
/// that meaning.
pub fn send_to_all(signal: Signal) {
    let _ = kill_process_group(Pid::INIT, signal);
}

/// Who gets a signal.
#[derive(Clone, Copy)]
pub enum Scope {
    Process,
    /// The process group that the process leads.
    Group,
}

/// Sends a signal whose number comes from the host, and may be that of a real-time signal.
pub fn send(pid: Pid, scope: Scope, signal: i32) {
    let target = match scope {
        Scope::Process => pid.as_raw_pid(),
        Scope::Group => -pid.as_raw_pid(),
    };
    // SAFETY: the call takes no pointer.
    let _ = unsafe { nc::kill(target, signal) };
}
