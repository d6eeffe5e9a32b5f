//! Recognises the messages that Linux prints on panic, reboot and halt. They appear at every log
//! level but 0.
//!
//! Any program in the guest can print the same text, so a message is used only to classify an exit,
//! and never causes one.

/// A panic message is followed by a backtrace. More output than this means that the guest is still
/// running.
const BACKTRACE_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 32;
const PANIC: &str = "Kernel panic - not syncing";
const MAX_PANIC_LINE_BYTES: usize = 300;

const MESSAGES: [(&str, LastMessage); 4] = [
    (PANIC, LastMessage::Panic),
    ("reboot: Restarting system", LastMessage::Reboot),
    ("reboot: System halted", LastMessage::Halt),
    ("System halted instead", LastMessage::Halt),
];

/// The last significant message on a guest's console.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LastMessage {
    /// The guest has not printed a single byte.
    #[default]
    Nothing,
    /// Anything but the messages below.
    Other,
    /// A kernel panic.
    Panic,
    /// An orderly reboot.
    Reboot,
    /// A halt, which is all that a kernel without ACPI can do to power off.
    Halt,
}

#[derive(Default)]
pub struct Scanner {
    /// The latest bytes of output, which are compared with the end of each message.
    tail: [u8; TAIL_BYTES],
    last: LastMessage,
    /// The number of bytes of output since the last recognised message.
    bytes_since: usize,
    /// What follows the last panic message, up to the end of its line.
    panic_cause: Vec<u8>,
    has_logged_halt: bool,
    has_logged_panic: bool,
}

impl Scanner {
    pub fn last(&self) -> LastMessage {
        self.last
    }

    /// The line with the panic message, if that is the last message. The text comes from the guest,
    /// so its control characters are replaced to make it safe for a terminal.
    pub fn panic_line(&self) -> Option<String> {
        let cause = String::from_utf8_lossy(&self.panic_cause).replace(char::is_control, " ");
        (self.last == LastMessage::Panic).then(|| format!("{PANIC}{}", cause.trim_end()))
    }

    pub fn scan(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.tail.rotate_left(1);
            self.tail[TAIL_BYTES - 1] = byte;
            self.bytes_since += 1;
            let is_on_panic_line = self.last == LastMessage::Panic
                && self.bytes_since <= MAX_PANIC_LINE_BYTES
                && !self.panic_cause.ends_with(b"\n");
            if is_on_panic_line {
                self.panic_cause.push(byte);
            }
            match MESSAGES.iter().find(|(text, _)| self.tail.ends_with(text.as_bytes())) {
                Some(&(_, message)) => {
                    self.last = message;
                    self.bytes_since = 0;
                    self.panic_cause.clear();
                }
                None if self.last == LastMessage::Nothing || self.bytes_since > BACKTRACE_BYTES => {
                    self.last = LastMessage::Other;
                }
                None => {}
            }
        }
        if self.last == LastMessage::Panic && !self.has_logged_panic {
            self.has_logged_panic = true;
            tracing::warn!(
                "the guest's console shows a kernel panic; without panic=1 on its command line, it hangs until `ebb stop`"
            );
        }
        if self.last == LastMessage::Halt && !self.has_logged_halt {
            self.has_logged_halt = true;
            tracing::warn!(
                "the guest says that it has halted, and it stays so until `ebb stop`; a kernel without ACPI \
                 cannot power off, but `reboot` ends it"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_counts_until_an_orderly_reboot_or_much_more_output() {
        let mut scanner = Scanner::default();
        assert_eq!(scanner.last(), LastMessage::Nothing);
        let panic = "[ 1.0] Kernel panic - not syncing: no init\r\nCall Trace:";
        for (output, last) in [
            ("x", LastMessage::Other),
            (panic, LastMessage::Panic),
            ("reboot: Restarting system\r\n", LastMessage::Reboot),
            (panic, LastMessage::Panic),
            (&"x".repeat(BACKTRACE_BYTES), LastMessage::Other),
        ] {
            scanner.scan(output.as_bytes());
            assert_eq!(scanner.last(), last);
            let line =
                (last == LastMessage::Panic).then_some("Kernel panic - not syncing: no init");
            assert_eq!(scanner.panic_line().as_deref(), line);
        }
    }
}
