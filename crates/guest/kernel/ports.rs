//! The devices on I/O ports: the serial console, pvpanic and the keyboard controller's reset.

use core::arch::asm;
use core::fmt;

const SERIAL_DATA: u16 = 0x3f8;
const SERIAL_STATUS: u16 = 0x3fd;
const KEYBOARD_COMMAND: u16 = 0x64;
const PVPANIC: u16 = 0x505;

macro_rules! println {
    ($($line:tt)*) => {
        $crate::ports::print_line(format_args!($($line)*))
    };
}

fn write(port: u16, value: u8) {
    // SAFETY: none of the ports above changes memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack)) };
}

fn read(port: u16) -> u8 {
    let value;
    // SAFETY: none of the ports above changes memory.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value, options(nomem, nostack)) };
    value
}

struct Serial;

impl fmt::Write for Serial {
    /// A virtual UART is always ready, and polling its status would double the VM exits.
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| write(SERIAL_DATA, byte));
        Ok(())
    }
}

pub fn print_line(line: fmt::Arguments<'_>) {
    let _ = fmt::write(&mut Serial, format_args!("{line}\n"));
}

pub fn read_console() -> Option<u8> {
    (read(SERIAL_STATUS) & 1 != 0).then(|| read(SERIAL_DATA))
}

pub fn signal_panic() {
    write(PVPANIC, 1);
}

/// Resets through the keyboard controller, or by a triple fault where there is none.
pub fn reset() -> ! {
    write(KEYBOARD_COMMAND, 0xfe);
    crate::interrupts::triple_fault()
}
