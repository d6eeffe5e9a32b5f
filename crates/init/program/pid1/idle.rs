//! PID 1 of a guest that has no main command, or has `--init`. It reaps orphans, and ends the other
//! processes when it is asked to shut down.

use rustix::io::{Errno, Result, read};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, test_kill_process_group, wait};

use super::Place;
use crate::signals::{self, Received};
use crate::{io, process};

const POLL_MS: u32 = 20;

/// Starts the process, and returns once its namespace is ready for commands.
pub fn start() -> Result<Pid> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    let Some(pid) = super::fork(Place::First)? else {
        let outcome = super::mount_proc().and_then(|()| {
            // SAFETY: this process exits without returning to the descriptors' owners. Closing
            // `writer` with the rest tells the parent to go on.
            let _ = unsafe { nc::close_range(3, u32::MAX, 0) };
            serve()
        });
        process::exit(outcome.is_err().into())
    };
    drop(writer);
    read(reader, &mut [0]).map(|_| pid)
}

fn reap() {
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
}

fn serve() -> Result<()> {
    let received = signals::open()?;
    let is_from_job = loop {
        io::wait_until_readable(&received);
        match signals::take(&received) {
            Some(Received::Shutdown { sender }) => break sender != 0,
            _ => reap(),
        }
    };
    signals::send_to_all(Signal::TERM);
    // The init enforces the timeout of its own request, but does not know of one from the job.
    let mut polls_left = ebb_init::DEFAULT_GRACE.as_millis() / u128::from(POLL_MS);
    // Commands of `ebb exec` are not children of this process, so it cannot wait for them. Process
    // group 1 stands for every other process.
    while polls_left > 0 && test_kill_process_group(Pid::INIT) != Err(Errno::SRCH) {
        io::sleep_ms(POLL_MS);
        reap();
        polls_left -= u128::from(is_from_job);
    }
    Ok(())
}
