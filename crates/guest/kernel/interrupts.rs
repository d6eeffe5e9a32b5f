//! The interrupt table, the local APIC and the I/O APIC. The handlers are in `ring0.s`.

use core::arch::asm;
use core::sync::atomic::{AtomicBool, Ordering};

const TIMER_VECTOR: u32 = 0x20;
const DEVICE_VECTOR: u32 = 0x21;
const SPURIOUS_VECTOR: u32 = 0xff;
const PROTECTION_FAULT: u32 = 13;

/// A register of one of the two APICs.
#[derive(Clone, Copy)]
pub struct Register(usize);

const SPURIOUS: Register = Register(0xfee0_00f0);
const TIMER: Register = Register(0xfee0_0320);
pub const TIMER_INITIAL_COUNT: Register = Register(0xfee0_0380);
pub const TIMER_CURRENT_COUNT: Register = Register(0xfee0_0390);
const TIMER_DIVIDER: Register = Register(0xfee0_03e0);
const IO_SELECT: Register = Register(0xfec0_0000);
const IO_WINDOW: Register = Register(0xfec0_0010);

/// The APIC bus of KVM and of QEMU runs at 1 GHz, and the timer divides that by 16.
pub const TIMER_TICK_NANOS: u32 = 16;

impl Register {
    pub fn write(self, value: u32) {
        // SAFETY: the address is a mapped device register, not memory.
        unsafe { (self.0 as *mut u32).write_volatile(value) };
    }

    pub fn read(self) -> u32 {
        // SAFETY: the address is a mapped device register, not memory.
        unsafe { (self.0 as *const u32).read_volatile() }
    }
}

pub static DEVICE_INTERRUPTED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    static mut idt: [[u64; 2]; 256];
    fn on_exception();
    fn on_protection_fault();
    fn on_timer();
    fn on_device();
    fn on_spurious();
}

fn set_gates(gate: impl Fn(u32) -> u64) {
    for vector in 0..256 {
        // SAFETY: only this function writes the table, and there is one CPU.
        unsafe { (&raw mut idt[vector as usize][0]).write_volatile(gate(vector)) };
    }
}

pub fn init() {
    set_gates(|vector| {
        let handler = match vector {
            PROTECTION_FAULT => on_protection_fault,
            0..32 => on_exception,
            TIMER_VECTOR => on_timer,
            DEVICE_VECTOR => on_device,
            _ => on_spurious,
        };
        // A present ring-0 interrupt gate into the kernel's code segment, below 4 GiB.
        let address = handler as *const () as u64;
        (address & 0xffff_0000) << 32 | 0x8e00_0008 << 16 | address & 0xffff
    });
    SPURIOUS.write(1 << 8 | SPURIOUS_VECTOR);
    TIMER_DIVIDER.write(0b0011);
    TIMER.write(TIMER_VECTOR);
}

/// Routes an I/O APIC IRQ to this CPU, edge-triggered.
pub fn route_device(irq: u32) {
    // Write the redirection entry's high half (APIC ID 0), and then its low half (the vector),
    // which unmasks it.
    for (register, value) in [(0x11, 0), (0x10, DEVICE_VECTOR)] {
        IO_SELECT.write(register + 2 * irq);
        IO_WINDOW.write(value);
    }
}

/// Whether the device has interrupted since the last call.
pub fn take_device_interrupt() -> bool {
    DEVICE_INTERRUPTED.load(Ordering::Relaxed) && DEVICE_INTERRUPTED.swap(false, Ordering::Acquire)
}

/// Returns after the next interrupt, or at once if one has come since the last halt.
pub fn halt() {
    // SAFETY: the #GP handler executes the halt in ring 0, and preserves every register.
    unsafe { asm!("hlt", options(nostack)) };
}

pub fn triple_fault() -> ! {
    set_gates(|_| 0);
    // SAFETY: with an empty IDT, this triple-faults and never returns.
    unsafe { asm!("ud2", options(noreturn)) }
}
