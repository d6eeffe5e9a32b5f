//! Saving a paused machine, and making a clone from that.

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Context, ensure};
use ebb_snapshot::{Fingerprint, format};

use super::{Machine, Unbooted};
use crate::MachineConfig;
use crate::arch::{self, CpuFeature, CpuModel, VcpuState};
use crate::devices::{AttachedDevice, DeviceId, ImageFile, MachineDevice};

/// A snapshot to make a clone from.
pub struct SnapshotSource {
    /// The machine's state, with the fingerprints of the images that the clone is to open.
    pub state: format::Machine,
    /// The memory file, which must be at least as long as the RAM.
    pub memory: File,
    /// Whether kvmclock moves forward by the time since the snapshot.
    pub advances_clock: bool,
    /// Whether the guest has yet to use its disks. The clone may then have others in their place,
    /// and further devices in the empty slots.
    pub is_template: bool,
}

impl Machine {
    /// Saves a paused machine that was built from `config`. `write` is called with each range of
    /// live memory, and with the offset in the memory file at which that belongs.
    pub fn save(
        &self,
        config: &MachineConfig,
        write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> anyhow::Result<format::Machine> {
        ensure!(
            !config.cpu_features.contains(&CpuFeature::Nested),
            "the state of a nested hypervisor cannot be saved; start the guest without that CPU feature"
        );
        // The PIT may still deliver an interrupt through the PIC or the I/O APIC to a local APIC.
        // The local APICs are part of the vCPUs' state, so saving them last cannot lose it.
        let platform = arch::save_platform(&self.vm, &self.bus.ports, &self.cpu)?;
        let vcpus = self.vcpus.states()?.iter().map(VcpuState::to_saved).collect();

        let devices = &self.bus.devices;
        let fingerprint = |device: &DeviceId| {
            self.read_image(device, Fingerprint::of).context("cannot read an image")
        };
        let unused_pages =
            devices.iter().find_map(|device| device.mmio.update(MachineDevice::unused_pages));
        Ok(format::Machine {
            platform,
            vcpus,
            devices: devices.iter().map(AttachedDevice::save).collect::<anyhow::Result<_>>()?,
            config: config.to_saved(fingerprint)?,
            kernel_text: self.code_lock.text(),
            live_blocks: self.ram.save(&unused_pages.unwrap_or_default(), write)?,
        })
    }
}

impl Unbooted<'_> {
    /// Makes this machine a clone, and leaves it paused.
    pub(super) fn restore(self, saved: SnapshotSource) -> anyhow::Result<Machine> {
        let SnapshotSource { state, memory, advances_clock, is_template } = saved;
        let added = self.bus.devices.len().checked_sub(state.devices.len());
        ensure!(
            added.is_some_and(|added| added == 0 || is_template),
            "its devices do not match its configuration"
        );
        if !is_template {
            self.check_images(&state.config)?;
        }
        self.ram.map_snapshot(&memory, &state.live_blocks).context("cannot map its memory file")?;

        let cpu = CpuModel::from_saved(&state.platform.cpu)?;
        let vcpus: Vec<_> =
            state.vcpus.iter().map(VcpuState::from_saved).collect::<anyhow::Result<_>>()?;
        let mut machine = self.create_vm(state.kernel_text, |platform, vm, ram| {
            platform.recreate_vcpus(vm, ram, &cpu)
        })?;
        machine.memory_file = Some(Arc::new(ImageFile::new(memory)?));
        machine.vcpus.set_states(&vcpus)?;
        let Machine { vm, bus, ram, .. } = &machine;
        arch::restore_platform(&state.platform, vm, &bus.ports, ram.memory(), advances_clock)?;
        for (device, saved) in bus.devices.iter().zip(&state.devices) {
            device
                .restore(saved)
                .with_context(|| format!("cannot restore the device {}", device.id))?;
        }
        Ok(machine)
    }

    /// Checks that the devices have opened the very files that the caller has verified. They open
    /// their images by path, so a file could have been replaced in between.
    fn check_images(&self, saved: &format::Config) -> anyhow::Result<()> {
        for (device, image) in saved.images() {
            let opened = self.bus.device(&device)?.image().context("a device has no image")?;
            ensure!(
                image.fingerprint.is_of_unchanged(&opened.file)?,
                "the image {:?} was changed or replaced just after it had been verified",
                image.path
            );
        }
        Ok(())
    }
}
