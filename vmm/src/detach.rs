//! `--detach`: the VMM runs in a child process, and the parent exits once the child says that its
//! guest is ready.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use ebb_control::Instance;
use ebb_control::guest_log::{GuestLog, OutputStream};
use rustix::process::{Pid, WaitOptions, setsid, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

/// The guest's log, which replaces standard error once the process has detached.
static LOG: OnceLock<Arc<GuestLog>> = OnceLock::new();

/// The child's handle on the parent process, which is waiting for the guest to be ready.
pub struct Parent {
    /// The parent reads the guest's name from this pipe, or sees it close if the child fails.
    pipe: PipeWriter,
    /// `/dev/null`, which is opened early because Landlock would forbid opening it later.
    null: File,
}

/// Which side of the fork this process is on.
pub enum Forked {
    Child(Parent),
    /// This is the parent, which must exit with the given status. The guest is ready, or the child
    /// has failed and has printed why.
    Parent(ExitCode),
}

/// Forks. The child returns at once, and the parent returns when the child has called
/// [`Parent::release`] or has exited. Call this only while the process has one thread.
pub fn fork() -> anyhow::Result<Forked> {
    close_inherited();
    let (mut reader, pipe) = io::pipe()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: there is no other thread, so the child's copy of the memory is consistent.
    let child = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()).context("cannot start a process"),
        pid => Pid::from_raw(pid),
    };
    let Some(child) = child else { return Ok(Forked::Child(Parent { pipe, null })) };
    drop(pipe);
    let mut name = String::new();
    if reader.read_to_string(&mut name)? > 0 {
        writeln!(io::stdout(), "{name}")?;
        return Ok(Forked::Parent(ExitCode::SUCCESS));
    }
    let status =
        waitpid(Some(child), WaitOptions::empty())?.and_then(|(_, status)| status.exit_status());
    let status = status.context("the VMM was killed before its guest was ready")?;
    Ok(Forked::Parent(u8::try_from(status)?.into()))
}

/// Closes the inherited descriptors, since a long-lived VMM that kept its caller's lock or pipe
/// open would block the caller. The standard streams stay open, and so does a descriptor that an
/// argument names, as in `--kernel /dev/fd/3`.
fn close_inherited() {
    let arguments: Vec<_> =
        std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let is_named = |fd: i32| arguments.iter().any(|word| word.contains(&format!("/fd/{fd}")));
    for fd in open.into_iter().filter(|&fd| fd > 2 && !is_named(fd)) {
        // SAFETY: no Rust value owns these descriptors. The only one that this process has opened
        // so far is for the listing above, and that is closed already.
        unsafe { libc::close(fd) };
    }
}

impl Parent {
    /// Detaches this process from the terminal and the standard streams, and lets the parent print
    /// the guest's name and exit.
    pub fn release(mut self, instance: &Instance) -> anyhow::Result<()> {
        setsid()?;
        dup2_stdin(&self.null).and(dup2_stdout(&self.null)).and(dup2_stderr(&self.null))?;
        // If the parent has been killed, nobody will learn of this guest. The write then fails, and
        // the error ends the guest.
        self.pipe.write_all(instance.vm.config.name.to_string().as_bytes())?;
        if let Some(log) = instance.log() {
            LOG.get_or_init(|| Arc::clone(log));
        }
        Ok(())
    }
}

pub fn has_detached() -> bool {
    LOG.get().is_some()
}

/// The stream for ebb's own messages: standard error, or the guest's log after detaching.
pub fn stderr() -> Box<dyn Write + Send> {
    LOG.get().map_or(Box::new(io::stderr()), |log| Arc::clone(log).writer(OutputStream::Remarks))
}
