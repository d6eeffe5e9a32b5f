//! Finding the devices that the clone of a template has, and its template had not. The firmware
//! lists every slot, so the kernel only needs to be told to look at one again.

use alloc::format;

use ebb_init::DeviceChanges;
use rustix::io::Result;

use crate::failure::{Explain, Outcome};
use crate::io;
use crate::mounting::{wait_for_device, wait_until};

const DRIVER: &str = "/sys/bus/platform/drivers/virtio-mmio";
const SECTOR_BYTES: u64 = 512;

pub fn apply(changes: &DeviceChanges) -> Outcome<()> {
    for (action, slots) in [("unbind", &changes.unbind), ("bind", &changes.bind)] {
        for &slot in slots {
            tell_driver(action, slot).cannot(&format!("{action} the device in slot {slot}"))?;
        }
    }
    // The kernel finishes these two in the background.
    for number in 1..changes.pmem_count {
        wait_for_device(&format!("/dev/pmem{number}"), "virtio_pmem and nd_pmem")?;
    }
    let sectors = changes.scratch_bytes / SECTOR_BYTES;
    match wait_until(|| io::read_text("/sys/block/vda/size").trim_end().parse() == Ok(sectors)) {
        true => Ok(()),
        false => Err(format!("the scratch disk has not grown to {sectors} sectors").into()),
    }
}

pub fn tell_driver(action: &str, slot: u8) -> Result<()> {
    let tell = |device: &str| io::write_file(&format!("{DRIVER}/{action}"), device.as_bytes());
    // A kernel has its devices from ACPI, or else from its command line.
    tell(&format!("LNRO0005:{slot:02x}")).or_else(|_| tell(&format!("virtio-mmio.{slot}")))
}
