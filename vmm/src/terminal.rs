//! Standard input as the guest's keyboard.

use std::io::{self, IsTerminal, Read};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use ebb_machine::devices::Console;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::getpgrp;
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};

/// Ctrl-], as in telnet and virsh.
const ESCAPE: u8 = 0x1d;
const QUIT: u8 = b'q';
pub const HOW_TO_QUIT: &str = "press Ctrl-] and then q to end the guest";

/// The signals that would end the process without running destructors. A panic raises `SIGABRT`.
const FATAL_SIGNALS: [libc::c_int; 10] = [
    libc::SIGABRT,
    libc::SIGALRM,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGXCPU,
];

/// How often a background job checks whether it is in the foreground again.
const BACKGROUND_CHECK: Duration = Duration::from_millis(500);

type Handler = extern "C" fn(libc::c_int);

struct Modes {
    original: Termios,
    raw: Termios,
}

/// The terminal's modes, which are in a static so that the signal handlers can reach them.
static MODES: OnceLock<Modes> = OnceLock::new();

/// What a terminal in raw mode does with a line feed in the output.
pub enum Newlines {
    /// The terminal adds a carriage return, which log lines need.
    Translated,
    /// The terminal adds nothing, since a pseudo-terminal in the guest has added the carriage
    /// return.
    Raw,
}

/// Keeps the terminal in raw mode until it is dropped, so that every key, even Ctrl-C, goes to the
/// guest.
pub struct RawMode(());

impl RawMode {
    /// Enters raw mode. Returns `None` unless standard input is a terminal and this job is in the
    /// foreground.
    pub fn enter(newlines: Newlines) -> io::Result<Option<Self>> {
        if !has_keyboard() {
            return Ok(None);
        }
        let original = tcgetattr(stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        if let Newlines::Translated = newlines {
            raw.output_modes = original.output_modes;
        }
        let modes = MODES.get_or_init(|| Modes { original, raw });

        let handlers = FATAL_SIGNALS.map(|signal| (signal, restore_and_die as Handler));
        for (signal, handler) in
            handlers.into_iter().chain([(libc::SIGCONT, reenter_raw_mode as Handler)])
        {
            // SAFETY: the handlers make only system calls, and read a value that is already set.
            unsafe { libc::signal(signal, handler as libc::sighandler_t) };
        }
        tcsetattr(stdin(), OptionalActions::Now, &modes.raw)?;
        Ok(Some(Self(())))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

fn restore() {
    set_mode(|modes| &modes.original);
}

/// Sets the terminal's mode, except in a background job, where that would stop the process with
/// `SIGTTOU`.
fn set_mode(mode: fn(&Modes) -> &Termios) {
    if let Some(modes) = MODES.get().filter(|_| !is_in_background()) {
        // The terminal may have hung up.
        let _ = tcsetattr(stdin(), OptionalActions::Now, mode(modes));
    }
}

/// The `SIGCONT` handler. It re-enters raw mode, since the shell resets the terminal when a job is
/// stopped.
extern "C" fn reenter_raw_mode(_: libc::c_int) {
    set_mode(|modes| &modes.raw);
}

/// The handler for fatal signals. It restores the terminal, and then lets the signal kill the
/// process.
pub extern "C" fn restore_and_die(signal: libc::c_int) {
    restore();
    // SAFETY: both calls are async-signal-safe. The raised signal is delivered when this handler
    // returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// Whether this is a background job, in which reading the terminal would stop the VMM and its
/// guest.
fn is_in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Whether standard input is a terminal, and this job is in its foreground.
pub fn has_keyboard() -> bool {
    io::stdin().is_terminal() && !is_in_background()
}

/// Feeds standard input to the guest's console. In raw mode the escape key works, and calls `quit`.
/// Otherwise every byte goes through, no faster than the guest reads.
pub fn forward_input(
    console: Arc<Console>,
    is_raw: bool,
    quit: impl Fn() + Send + 'static,
) -> io::Result<()> {
    let mut keys = EscapeFilter::default();
    read_input(is_raw, 1024, move |input| {
        if !is_raw {
            console.send_input(input);
            console.wait_for_guest();
        } else if let Some(bytes) = keys.filter(input) {
            console.send_input(&bytes);
        } else {
            quit();
        }
        true
    })
}

/// Reads standard input on a thread of its own, up to `limit` bytes at a time, until it ends or
/// `take` returns `false`. A job that starts in the background reads nothing.
pub fn read_input(
    is_raw: bool,
    limit: usize,
    mut take: impl FnMut(&[u8]) -> bool + Send + 'static,
) -> io::Result<()> {
    if is_in_background() {
        return Ok(());
    }
    // With `SIGTTIN` ignored, a job that is later put in the background gets an error from `read`,
    // instead of being stopped.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGTTIN, libc::SIG_IGN) };
    let forward = move || {
        let mut buffer = vec![0; limit];
        loop {
            match io::stdin().read(&mut buffer) {
                Ok(length @ 1..) if take(&buffer[..length]) => {}
                // A running job gets no signal when it returns to the foreground, so poll.
                Err(_) if is_raw && is_in_background() => {
                    thread::sleep(BACKGROUND_CHECK);
                    set_mode(|modes| &modes.raw);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait_until_ready(stdin(), PollFlags::IN)
                }
                // A terminal that has hung up gives `EIO`.
                Err(error) if error.raw_os_error() != Some(libc::EIO) => {
                    return tracing::warn!("cannot read standard input: {error}");
                }
                _ => return,
            }
        }
    };
    thread::Builder::new().name("console-in".into()).spawn(forward).map(drop)
}

/// Blocks until a standard stream is ready. A read or a write can fail with `EAGAIN`, because
/// another process that shares the stream may have made it non-blocking.
pub fn wait_until_ready(stream: BorrowedFd<'_>, flags: PollFlags) {
    let _ = poll(&mut [PollFd::new(&stream, flags)], None);
}

/// Recognises the escape sequences in what the user types.
#[derive(Default)]
pub struct EscapeFilter {
    /// Whether the previous key was the escape key.
    is_escaped: bool,
}

impl EscapeFilter {
    /// Returns the bytes to forward to the guest, or `None` to quit. Pressing the escape key twice
    /// sends it once.
    pub fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        for &key in keys {
            match (std::mem::take(&mut self.is_escaped), key) {
                (false, ESCAPE) => self.is_escaped = true,
                (true, QUIT) => return None,
                (false, _) | (true, ESCAPE) => bytes.push(key),
                (true, _) => bytes.extend([ESCAPE, key]),
            }
        }
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_escape_key_and_then_q_quits() {
        let mut keys = EscapeFilter::default();
        assert_eq!(keys.filter(b"q\x03\x1d\x1dq\x1dx\x1d").unwrap(), b"q\x03\x1dq\x1dx");
        assert_eq!(keys.filter(b"q"), None);
    }
}
