//! Starting and ending processes.

use alloc::vec::Vec;

use linux_raw_sys::general::{CLONE_INTO_CGROUP, CLONE_NEWPID, SIGCHLD};
use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::process::Pid;
use rustix::thread::{UnshareFlags, unshare_unsafe};

pub fn exit(status: u8) -> ! {
    // SAFETY: the call takes no pointer, and does not return.
    unsafe { nc::exit_group(status.into()) }
}

/// Returns the child's ID in the parent, and `None` in the child.
pub fn fork() -> Result<Option<Pid>> {
    // SAFETY: this program has one thread, so the child's copy of its memory is consistent.
    unsafe { nc::fork() }.map(Pid::from_raw).map_err(Errno::from_raw_os_error)
}

/// Like [`fork`], but the child is PID 1 of a new PID namespace.
pub fn fork_into_new_pid_namespace() -> Result<Option<Pid>> {
    let flags = (CLONE_NEWPID | SIGCHLD) as usize;
    // SAFETY: with these flags and no new stack, the call is a fork, which is sound as above.
    let outcome = unsafe { nc::clone(flags, core::ptr::null(), None, None, None) };
    outcome.map(Pid::from_raw).map_err(Errno::from_raw_os_error)
}

/// Like [`fork`], but the child is in this cgroup, and in the new namespaces that have their flag
/// in `namespaces`.
pub fn fork_into(cgroup: &OwnedFd, namespaces: u32) -> Result<Option<Pid>> {
    let arguments = nc::clone_args_t {
        flags: CLONE_INTO_CGROUP | u64::from(namespaces),
        exit_signal: SIGCHLD.into(),
        cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
        ..Default::default()
    };
    // SAFETY: with only the flags of namespaces and no new stack, the call is a fork, as above.
    unsafe { nc::clone3(&arguments) }.map(Pid::from_raw).map_err(Errno::from_raw_os_error)
}

/// Moves this process into the new namespaces that have their flag in `namespaces`.
pub fn unshare(namespaces: u32) -> Result<()> {
    // SAFETY: this program has one thread, so no other loses a descriptor table that it shares.
    unsafe { unshare_unsafe(UnshareFlags::from_bits_retain(namespaces)) }
}

/// Runs `work` in a new process, which closes `listener`. What `work` returns is the exit status.
pub fn spawn(listener: &OwnedFd, work: impl FnOnce() -> u8) -> Result<Pid> {
    Ok(fork()?.unwrap_or_else(|| {
        // SAFETY: this process exits without returning to the descriptor's owner.
        unsafe { rustix::io::close(listener.as_raw_fd()) };
        exit(work())
    }))
}

/// Passes arbitrary bytes to `nc` as a path. Without the standard library, `nc` otherwise accepts
/// only UTF-8.
struct Bytes<'a>(&'a [u8]);

impl AsRef<nc::path::Path> for Bytes<'_> {
    fn as_ref(&self) -> &nc::path::Path {
        nc::path::Path::new(self.0)
    }
}

/// Replaces this process with a program, and returns only if that fails. No string may have a NUL.
pub fn execute(path: &[u8], arguments: &[&[u8]], environment: &[&[u8]]) -> Errno {
    fn strings<'a>(list: &[&'a [u8]]) -> Vec<Bytes<'a>> {
        list.iter().copied().map(Bytes).collect()
    }
    // SAFETY: the call only reads the strings, and on success nothing of this program is left.
    let outcome = unsafe { nc::execve(Bytes(path), &strings(arguments), &strings(environment)) };
    outcome.err().map_or(Errno::INVAL, Errno::from_raw_os_error)
}
