//! Sends a vCPU's port and memory accesses to the devices. Where there is no device, a read gives all
//! ones and a write does nothing.

use std::sync::Arc;

use ebb_virtio::Mmio;

use super::Exit;
use super::layout::{
    self, KEYBOARD_PORT, PVPANIC_PORT, RESET_PORT, SERIAL_PORTS, SLEEP_PORT, SLEEP_TYPE_OFF,
};
use crate::devices::Console;

const KEYBOARD_RESET: u8 = 0xfe;
const PVPANIC_PANICKED: u8 = 1;
const SLEEP_ENABLE: u8 = 1 << 5;

pub struct Bus {
    pub console: Arc<Console>,
    /// In the order of their slots.
    pub virtio: Vec<Mmio>,
}

impl Bus {
    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(match port {
            _ if let Some(register) = serial_register(port) => self.console.read(register),
            // Ready for the reset command, and awake.
            KEYBOARD_PORT | SLEEP_PORT => 0,
            PVPANIC_PORT => PVPANIC_PANICKED,
            _ => 0xff,
        });
    }

    /// Returns how the guest has ended, if it has.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        if let Some(register) = serial_register(port) {
            data.iter().for_each(|&value| self.console.write(register, value));
        }
        match (port, *data.first()?) {
            (KEYBOARD_PORT, KEYBOARD_RESET) | (RESET_PORT, 1) => Some(Exit::Reset),
            (SLEEP_PORT, value) if value == SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE => {
                Some(Exit::PowerOff)
            }
            (PVPANIC_PORT, value) if value & PVPANIC_PANICKED != 0 => Some(Exit::Panic),
            _ => None,
        }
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
        let (slot, offset) = layout::slot_at(address)?;
        Some((self.virtio.get(slot)?, offset))
    }
}

fn serial_register(port: u16) -> Option<u8> {
    SERIAL_PORTS.contains(&port).then(|| (port - SERIAL_PORTS.start).to_le_bytes()[0])
}
