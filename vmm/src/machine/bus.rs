//! Sends a vCPU's port and memory accesses to the devices. Where there is no device, a read gives all
//! ones and a write does nothing.

use std::sync::Arc;

use ebb_virtio::Mmio;

use super::exit::{Event, Exit};
use super::layout::*;
use crate::devices::{Console, I8042};

const PVPANIC_PANICKED: u8 = 1;
const SLEEP_ENABLE: u8 = 1 << 5;
const CHIPSET_RESET_CPU: u8 = 1 << 2;

pub struct Bus {
    pub console: Arc<Console>,
    pub i8042: I8042,
    /// In the order of their slots.
    pub virtio: Vec<Mmio>,
}

impl Bus {
    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(match port {
            _ if let Some(register) = serial_register(port) => self.console.read(register),
            I8042_DATA_PORT => self.i8042.read_data(),
            I8042_COMMAND_PORT => self.i8042.read_status(),
            // All ones would mean "the clock is being updated", which Linux waits out.
            CMOS_DATA_PORT => 0,
            // The machine is awake, and no reset is in progress.
            SLEEP_PORT | CHIPSET_RESET_PORT => 0,
            PVPANIC_PORT => PVPANIC_PANICKED,
            _ => 0xff,
        });
    }

    /// Returns the event that ends the guest, if the write is one.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Event> {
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

    /// How the guest has ended, going by an event and by what it did before.
    pub fn exit_for(&self, event: Event) -> Exit {
        event.classify(self.console.last_message(), self.virtio.iter().any(Mmio::has_had_driver))
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.device_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.device_at(address) {
            device.write(offset, data);
        }
    }

    fn device_at(&self, address: u64) -> Option<(&Mmio, u64)> {
        let (slot, offset) = slot_at(address)?;
        Some((self.virtio.get(slot)?, offset))
    }
}

fn serial_register(port: u16) -> Option<u8> {
    SERIAL_PORTS.contains(&port).then(|| (port - SERIAL_PORTS.start).to_le_bytes()[0])
}
