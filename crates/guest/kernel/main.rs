//! The built-in guest's kernel: one CPU, one device, and a workload.
//!
//! It boots by the Linux 64-bit protocol or by PVH, so Firecracker and QEMU can run it too.

#![no_std]
#![no_main]

#[macro_use]
mod ports;
mod boot;
mod clock;
mod flood;
mod interrupts;
mod memory;
mod probe;
mod virtio;

use core::fmt;
use core::time::Duration;

use ebb_guest::{COMMAND_LINE_KEY, Kind, Pages, Platform, Spec, System};
use virtio_drivers::transport::mmio::MmioTransport;

use crate::boot::BootInfo;
use crate::clock::Clock;

core::arch::global_asm!(
    include_str!("ring0.s"),
    include_str!("builtins.s"),
    start = sym start,
    exception = sym exception,
    interrupted = sym interrupts::DEVICE_INTERRUPTED,
    options(att_syntax),
);

struct Hardware(Clock);

impl Platform for Hardware {
    type Hal = virtio::IdentityHal;
    type Transport = MmioTransport<'static>;

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn wait_for_interrupt(&self, deadline: Option<Duration>) {
        self.0.wait_for_interrupt(deadline);
    }

    fn take_interrupt(&self) -> bool {
        interrupts::take_device_interrupt()
    }

    fn print(&self, line: fmt::Arguments<'_>) {
        println!("{line}");
    }

    fn read_console(&self) -> Option<u8> {
        ports::read_console()
    }
}

/// The entry point in ring 3, which `ring0.s` calls once the CPU is set up.
extern "C" fn start(is_pvh: u32, boot_data: u32) -> ! {
    interrupts::init();
    println!("guest: started");
    // SAFETY: these are the registers that the loader set, and nothing has overwritten its data.
    let boot = unsafe { BootInfo::new(is_pvh != 0, boot_data as usize) };
    let spec = boot.values(COMMAND_LINE_KEY).next().unwrap_or("burst");
    let spec = Spec::parse(spec).unwrap_or_else(|error| fail(error));
    let clock = Clock::calibrate();
    let ram = memory::map(&boot);
    if spec.kind == Kind::Flood {
        flood::run(virtio::devices(&boot).map(|(transport, _)| transport), &ram);
    }
    let device =
        virtio::devices(&boot).find(|(transport, _)| ebb_guest_driver::is_balloon(transport));

    if spec.kind == Kind::Probe {
        let (transport, _) = device.unwrap_or_else(|| fail("there is no balloon device"));
        probe::run(transport, &ram, &clock, &spec).unwrap_or_else(|error| fail(error));
    } else {
        let pages = Pages::new(spec.settings(clock::ticks()));
        memory::add_to_allocator(ram, &pages);
        let device = device.map(|(transport, irq)| {
            interrupts::route_device(irq);
            transport
        });
        // SAFETY: RAM is mapped at its physical address, and the allocator has only unused frames.
        let mut system = unsafe { System::new(Hardware(clock), &pages, 0, device, spec.config()) };
        system.run(&spec).unwrap_or_else(|error| fail(error));
    }
    println!("guest: done");
    ports::reset()
}

/// Called by `ring0.s` after a CPU exception, with the top two words of the exception's stack
/// frame.
extern "C" fn exception(top: u64, next: u64) -> ! {
    fail(format_args!("CPU exception, with {top:#x} and {next:#x} on the stack"))
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    fail(info)
}

fn fail(reason: impl fmt::Display) -> ! {
    println!("guest: FAILED: {reason}");
    ports::signal_panic();
    ports::reset()
}
