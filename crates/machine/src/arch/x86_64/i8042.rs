//! The i8042 keyboard controller. Its keyboard can send only the key combinations that are used to
//! shut a guest down.
//!
//! The controller replies immediately to every command in a driver's probe, so that booting never
//! waits for a timeout. There is no mouse port.

use std::collections::VecDeque;
use std::io;

use ebb_snapshot::format::{self, I8042Target as Target};
use parking_lot::Mutex;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

const STATUS_OUTPUT_FULL: u8 = 1;
/// The self-test has passed, and the keyboard is not locked.
const STATUS_READY: u8 = 0x14;

const CONFIG_INTERRUPT: u8 = 1;
const CONFIG_KEYBOARD_OFF: u8 = 1 << 4;
const CONFIG_TRANSLATE: u8 = 1 << 6;
/// The configuration byte as firmware leaves it: translation on, the mouse port off, and no
/// interrupts.
const CONFIG_AT_BOOT: u8 = CONFIG_TRANSLATE | 0x24;
/// The reset line, which is a bit of the output port. Clearing it resets the CPU.
const OUTPUT_RESET_LINE: u8 = 1;

const ACK: u8 = 0xfa;
const RESEND: u8 = 0xfe;
/// The output buffer's size. The guest can queue any number of replies, so the excess is dropped.
const OUTPUT_BYTES: usize = 32;

/// A combination of keys.
#[derive(Clone, Copy)]
pub enum Keys {
    /// Asks the init system to reboot. Without one, Linux resets at once.
    CtrlAltDel,
    /// Alt-SysRq-S, which makes Linux sync its file systems.
    SysRqSync,
    /// Alt-SysRq-U, which makes Linux remount every file system read-only. That leaves each as
    /// clean as an unmount would.
    SysRqUnmount,
}

impl Keys {
    /// The scan codes for pressing and releasing the three keys, in set 2 or translated to set 1.
    fn scan_codes(self, is_translated: bool) -> &'static [u8] {
        match (self, is_translated) {
            (Self::CtrlAltDel, false) => {
                &[0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14]
            }
            (Self::CtrlAltDel, true) => &[0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d],
            (Self::SysRqSync, false) => &[0x11, 0x84, 0x1b, 0xf0, 0x1b, 0xf0, 0x84, 0xf0, 0x11],
            (Self::SysRqSync, true) => &[0x38, 0x54, 0x1f, 0x9f, 0xd4, 0xb8],
            (Self::SysRqUnmount, false) => &[0x11, 0x84, 0x3c, 0xf0, 0x3c, 0xf0, 0x84, 0xf0, 0x11],
            (Self::SysRqUnmount, true) => &[0x38, 0x54, 0x16, 0x96, 0xd4, 0xb8],
        }
    }
}

/// The guest has asked for a CPU reset.
pub struct Reset;

pub struct I8042 {
    state: Mutex<State>,
    interrupt: EventFd,
}

struct State {
    config: u8,
    /// Where the next byte that is written to the data port goes.
    next_write: Target,
    /// Whether the keyboard reports key presses.
    is_scanning: bool,
    output: VecDeque<u8>,
}

impl I8042 {
    pub fn new() -> io::Result<Self> {
        let state = State {
            config: CONFIG_AT_BOOT,
            next_write: Target::Keyboard,
            is_scanning: true,
            output: VecDeque::new(),
        };
        Ok(Self { state: Mutex::new(state), interrupt: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)? })
    }

    pub fn interrupt(&self) -> &EventFd {
        &self.interrupt
    }

    pub fn save(&self) -> format::I8042 {
        let State { config, next_write, is_scanning, ref output } = *self.state.lock();
        format::I8042 { config, next_write, is_scanning, output: output.iter().copied().collect() }
    }

    pub fn restore(&self, saved: &format::I8042) {
        let format::I8042 { config, next_write, is_scanning, output } = saved.clone();
        self.access(|state| {
            *state = State { config, next_write, is_scanning, output: output.into() }
        });
    }

    pub fn read_status(&self) -> u8 {
        STATUS_READY | if self.state.lock().output.is_empty() { 0 } else { STATUS_OUTPUT_FULL }
    }

    pub fn read_data(&self) -> u8 {
        self.access(|state| state.output.pop_front().unwrap_or(0))
    }

    pub fn write_command(&self, command: u8) -> Option<Reset> {
        self.access(|state| state.command(command))
    }

    pub fn write_data(&self, value: u8) -> Option<Reset> {
        self.access(|state| state.data(value))
    }

    /// Presses and releases `keys`. They are dropped unless a driver has enabled the keyboard and
    /// its interrupt, so that a later driver finds no stale keys.
    pub fn press(&self, keys: Keys) {
        self.access(|state| {
            let is_on = state.config & (CONFIG_INTERRUPT | CONFIG_KEYBOARD_OFF) == CONFIG_INTERRUPT;
            if is_on && state.is_scanning {
                state.send(keys.scan_codes(state.config & CONFIG_TRANSLATE != 0));
            }
        });
    }

    /// Runs `access` on the state, and then raises the interrupt if there is output to read. A
    /// driver reads only one byte for each interrupt, so every remaining byte needs another.
    fn access<T>(&self, access: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let outcome = access(state);
        if state.config & CONFIG_INTERRUPT != 0 && !state.output.is_empty() {
            // This fails only if an interrupt is pending already.
            let _ = self.interrupt.write(1);
        }
        outcome
    }
}

impl State {
    fn send(&mut self, bytes: &[u8]) {
        if self.output.len() + bytes.len() <= OUTPUT_BYTES {
            self.output.extend(bytes);
        }
    }

    fn command(&mut self, command: u8) -> Option<Reset> {
        self.next_write = Target::Keyboard;
        match command {
            // Read and write the configuration byte.
            0x20 => self.send(&[self.config]),
            0x60 => self.next_write = Target::Config,
            // The tests of the controller and of its keyboard port, which both pass.
            0xaa => self.send(&[0x55]),
            0xab => self.send(&[0]),
            // The test of the mouse port, which fails.
            0xa9 => self.send(&[1]),
            // Disable and enable the keyboard port.
            0xad => self.config |= CONFIG_KEYBOARD_OFF,
            0xae => self.config &= !CONFIG_KEYBOARD_OFF,
            // Read and write the output port. It reads as having the A20 line on.
            0xd0 => self.send(&[OUTPUT_RESET_LINE | 2]),
            0xd1 => self.next_write = Target::OutputPort,
            // The mouse loopback test, and a write to the mouse. A driver takes a wrong reply to
            // mean that there is no mouse, whereas with no reply it would wait for a timeout.
            0xd3 | 0xd4 => self.next_write = Target::Mouse,
            // These pulse the lines of the output port whose bits are clear.
            0xf0.. if command & OUTPUT_RESET_LINE == 0 => return Some(Reset),
            _ => {}
        }
        None
    }

    fn data(&mut self, value: u8) -> Option<Reset> {
        match std::mem::replace(&mut self.next_write, Target::Keyboard) {
            Target::Keyboard => self.keyboard_command(value),
            Target::KeyboardParameter => self.send(&[ACK]),
            Target::Config => self.config = value,
            Target::OutputPort => return (value & OUTPUT_RESET_LINE == 0).then_some(Reset),
            Target::Mouse => self.send(&[RESEND]),
        }
        None
    }

    fn keyboard_command(&mut self, command: u8) {
        match command {
            // Set the LEDs, the scan code set, or the repeat rate.
            0xed | 0xf0 | 0xf3 => {
                self.next_write = Target::KeyboardParameter;
                self.send(&[ACK]);
            }
            // Identify.
            0xf2 if self.config & CONFIG_TRANSLATE == 0 => self.send(&[ACK, 0xab, 0x83]),
            0xf2 => self.send(&[ACK, 0xab, 0x41]),
            // Enable, disable, and restore the defaults.
            0xf4..=0xf6 => {
                self.is_scanning = command != 0xf5;
                self.send(&[ACK]);
            }
            // Reset, with a self-test that passes.
            0xff => {
                self.is_scanning = true;
                self.send(&[ACK, 0xaa]);
            }
            _ => self.send(&[RESEND]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn output(device: &I8042) -> Vec<u8> {
        let has_more = || device.read_status() & STATUS_OUTPUT_FULL != 0;
        std::iter::from_fn(|| has_more().then(|| device.read_data())).collect()
    }

    fn configure(device: &I8042, config: u8) {
        assert!(device.write_command(0x60).or(device.write_data(config)).is_none());
    }

    #[test]
    fn keys_reach_only_a_listening_driver_with_an_interrupt_for_each_byte() {
        let device = I8042::new().unwrap();
        device.press(Keys::CtrlAltDel);
        assert!(output(&device).is_empty() && device.interrupt.read().is_err());

        for (config, keys) in [
            (CONFIG_TRANSLATE, Keys::CtrlAltDel.scan_codes(true)),
            (0, Keys::CtrlAltDel.scan_codes(false)),
        ] {
            configure(&device, CONFIG_INTERRUPT | config);
            device.press(Keys::CtrlAltDel);
            assert_eq!(output(&device), keys);
            assert_eq!(device.interrupt.read().unwrap(), keys.len() as u64);
        }
    }

    #[test]
    fn a_guest_that_never_reads_cannot_grow_the_queue_or_get_half_a_combination() {
        let device = I8042::new().unwrap();
        configure(&device, CONFIG_INTERRUPT);
        (0..1000).for_each(|_| device.press(Keys::CtrlAltDel));
        assert_eq!(
            output(&device),
            Keys::CtrlAltDel
                .scan_codes(false)
                .repeat(OUTPUT_BYTES / Keys::CtrlAltDel.scan_codes(false).len())
        );
    }

    #[test]
    fn only_the_reset_line_resets() {
        let device = I8042::new().unwrap();
        assert!(device.write_command(0xfe).is_some() && device.write_command(0xff).is_none());
        assert!(device.write_command(0xd1).or(device.write_data(0xdf)).is_none());
        assert!(device.write_command(0xd1).or(device.write_data(0xfe)).is_some());
    }
}
