//! The legacy devices, which are on I/O ports. A read of an unassigned port returns all ones, and a
//! write to one is ignored.

use std::io;
use std::sync::Arc;

use anyhow::Context;
use kvm_ioctls::VmFd;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::i8042::{I8042, Keys};
use super::irqchip;
use super::layout::*;
use crate::devices::Console;
use crate::exit::Event;

const PVPANIC_PANICKED: u8 = 1;
const SLEEP_ENABLE: u8 = 1 << 5;
const CHIPSET_RESET_CPU: u8 = 1 << 2;

pub struct Ports {
    pub(super) console: Arc<Console>,
    pub(super) i8042: I8042,
    power_button: EventFd,
    /// The irqfd that tells the guest that the VM generation ID has changed.
    pub(super) new_generation: EventFd,
}

impl Ports {
    pub fn new(console: Arc<Console>) -> io::Result<Self> {
        Ok(Self {
            console,
            i8042: I8042::new()?,
            power_button: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
            new_generation: EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?,
        })
    }

    pub fn register_irqs(&self, vm: &VmFd) -> anyhow::Result<()> {
        let irqs = [
            (&self.console.interrupt()?, SERIAL_IRQ),
            (self.i8042.interrupt(), KEYBOARD_IRQ),
            (&self.power_button, POWER_BUTTON_IRQ),
            (&self.new_generation, GENERATION_IRQ),
        ];
        irqs.into_iter()
            .try_for_each(|(event, irq)| vm.register_irqfd(event, irq))
            .context("KVM_IRQFD failed")
    }

    /// Presses the ACPI power button, or Ctrl-Alt-Del if the guest has the button's IRQ masked.
    pub fn press_power_button(&self, vm: &VmFd) {
        if Self::has_power_button(vm) {
            // This fails only if a press is pending already.
            let _ = self.power_button.write(1);
        } else {
            self.press(Keys::CtrlAltDel);
        }
    }

    /// Whether the guest has unmasked the ACPI power button's IRQ.
    pub fn has_power_button(vm: &VmFd) -> bool {
        irqchip::is_unmasked(vm, POWER_BUTTON_IRQ)
    }

    pub fn press(&self, keys: Keys) {
        self.i8042.press(keys);
    }

    pub fn read(&self, port: u16, data: &mut [u8]) {
        data.fill(match port {
            _ if let Some(register) = serial_register(port) => self.console.read(register),
            I8042_DATA_PORT => self.i8042.read_data(),
            I8042_COMMAND_PORT => self.i8042.read_status(),
            // All ones would set the RTC's update-in-progress bit, and Linux would wait for it to
            // clear.
            CMOS_DATA_PORT => 0,
            // The machine is awake, and no reset is in progress.
            SLEEP_PORT | CHIPSET_RESET_PORT => 0,
            // Reading pvpanic's port gives the events that the device supports.
            PVPANIC_PORT => PVPANIC_PANICKED,
            _ => 0xff,
        });
    }

    /// Handles a port write. Returns an event if the write powers off or resets the guest, or
    /// reports a panic.
    pub fn write(&self, port: u16, data: &[u8]) -> Option<Event> {
        if let Some(register) = serial_register(port) {
            data.iter().for_each(|&value| self.console.write(register, value));
        }
        match (port, *data.first()?) {
            (I8042_DATA_PORT, value) => self.i8042.write_data(value).map(|_| Event::Reset),
            (I8042_COMMAND_PORT, value) => self.i8042.write_command(value).map(|_| Event::Reset),
            (RESET_PORT, 1) => Some(Event::Reset),
            (CHIPSET_RESET_PORT, value) if value & CHIPSET_RESET_CPU != 0 => Some(Event::Reset),
            (SLEEP_PORT, value) if value == SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE => {
                Some(Event::PowerOff)
            }
            (PVPANIC_PORT, value) if value & PVPANIC_PANICKED != 0 => Some(Event::Panic),
            _ => None,
        }
    }
}

fn serial_register(port: u16) -> Option<u8> {
    SERIAL_PORTS.contains(&port).then(|| (port - SERIAL_PORTS.start).to_le_bytes()[0])
}
