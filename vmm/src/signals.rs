//! The signals that end a command.

use std::future::poll_fn;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Handles the termination signals from its creation onward, so that a command can clean up before
/// it exits.
pub struct Termination {
    /// Each handled signal's number, and the stream on which it arrives.
    streams: Vec<(u8, Signal)>,
}

impl Termination {
    pub fn new() -> io::Result<Self> {
        let mut streams = Vec::new();
        for number in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
            // `nohup` ignores SIGHUP on our behalf, and catching it would undo that.
            if number == libc::SIGHUP && is_ignored(number) {
                continue;
            }
            let stream = signal(SignalKind::from_raw(number))?;
            streams.push((u8::try_from(number).map_err(io::Error::other)?, stream));
        }
        Ok(Self { streams })
    }

    /// Returns a flag that the signal handlers set directly, so that code can notice a signal
    /// without yielding to the runtime.
    pub fn flag(&self) -> io::Result<Arc<AtomicBool>> {
        let flag = Arc::<AtomicBool>::default();
        for &(number, _) in &self.streams {
            signal_hook::flag::register(number.into(), Arc::clone(&flag))?;
        }
        Ok(flag)
    }

    /// Waits for a signal, and returns the conventional exit status of 128 plus its number.
    pub async fn received(&mut self) -> ExitCode {
        ExitCode::from(128 + self.next().await)
    }

    /// Waits for a signal, and returns its number.
    pub async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let number = self.streams.iter_mut().find_map(|(number, stream)| {
                stream.poll_recv(context).is_ready().then_some(*number)
            });
            number.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// The error of a command that a signal has cut short. ebb prints the message, and exits with 128
/// plus the signal's number.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Interrupted {
    pub signal: u8,
    pub message: &'static str,
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
