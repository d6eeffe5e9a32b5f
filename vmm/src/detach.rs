//! `--detach`: the VMM runs in a child process, and the command returns once that says its guest is ready.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use ebb_control::Instance;
use ebb_control::console_log::ConsoleLog;
use rustix::process::{Pid, WaitOptions, setsid, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

/// This takes the place of standard error once the process has detached.
static LOG: OnceLock<Arc<ConsoleLog>> = OnceLock::new();

/// The process that waits for this one's guest.
pub struct Parent {
    pipe: PipeWriter,
    /// Landlock would not let this be opened later.
    null: File,
}

pub enum Forked {
    Child(Parent),
    /// The child is ready, or has failed and said why.
    Parent(ExitCode),
}

/// Call this while the process has one thread.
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
    Ok(Forked::Parent(
        u8::try_from(status.context("the VMM was killed before its guest was ready")?)?.into(),
    ))
}

/// A guest that kept its caller's lock or pipe open would hold the caller up. A descriptor that an argument names is needed.
fn close_inherited() {
    let arguments: Vec<_> =
        std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open
        .into_iter()
        .filter(|fd| *fd > 2 && !arguments.iter().any(|word| word.contains(&format!("/fd/{fd}"))))
    {
        // SAFETY: this process has opened nothing yet but the listing, which is closed already.
        unsafe { libc::close(fd) };
    }
}

impl Parent {
    /// Leaves the terminal and the standard streams, and has the parent print the guest's name.
    pub fn release(mut self, instance: &Instance) -> anyhow::Result<()> {
        setsid()?;
        dup2_stdin(&self.null).and(dup2_stdout(&self.null)).and(dup2_stderr(&self.null))?;
        // If the parent has been killed, nobody knows of this guest, and the error ends it.
        self.pipe.write_all(instance.vm.config.name.to_string().as_bytes())?;
        if let Some(log) = instance.log() {
            LOG.get_or_init(|| Arc::clone(log)).keep();
        }
        Ok(())
    }
}

pub fn has_detached() -> bool {
    LOG.get().is_some()
}

/// Where ebb's own messages go.
pub fn stderr() -> Box<dyn Write + Send> {
    LOG.get().map_or(Box::new(io::stderr()), ConsoleLog::writer)
}
