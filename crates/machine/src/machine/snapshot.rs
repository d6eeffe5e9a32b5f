//! Saving a paused machine, and making a clone from that.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, ensure};
use ebb_balloon::{Balloon, BalloonState};
use ebb_memory::BalloonedPages;
use ebb_virtio::{Mmio, MmioState};
use serde::{Deserialize, Serialize};

use super::{Backends, Machine, Unbooted};
use crate::arch::{CpuFeature, PlatformState, VcpuState};
use crate::devices::{Fingerprint, ImageFile, vsock};
use crate::{BootFiles, MachineConfig};

/// All of a machine but its configuration and the contents of its RAM and images.
#[derive(Clone, Serialize, Deserialize)]
pub struct MachineState {
    platform: PlatformState,
    vcpus: Vec<VcpuState>,
    /// In the order of their addresses.
    pub devices: Vec<MmioState>,
    balloon: BalloonState,
    /// Those of the disks, and then those of the pmem devices.
    pub images: Vec<Fingerprint>,
    /// The 2 MiB blocks of guest physical memory that have data in the memory file.
    live_blocks: Vec<Range<u32>>,
    kernel_text: Option<Range<u64>>,
}

/// A snapshot to make a clone from.
pub struct Saved {
    /// From its state file, but with the fingerprints of the very images that the clone is to open.
    pub state: MachineState,
    /// Its memory file, which must be at least as long as the RAM.
    pub memory: File,
    /// Whether the guest's clock skips the time since the snapshot.
    pub catches_up: bool,
}

/// What a machine starts from.
pub enum Source {
    /// A kernel.
    Boot(BootFiles),
    /// A snapshot.
    Snapshot(Box<Saved>),
}

impl Unbooted<'_> {
    /// Checks the images, and maps the snapshot's memory.
    fn map_snapshot(&self, saved: &Saved) -> anyhow::Result<()> {
        let Saved { state, memory, .. } = saved;
        let disks = self.config.disks.iter();
        let pmem = self.config.pmem.iter();
        let paths = disks.map(|disk| &disk.path).chain(pmem.map(|image| &image.path));
        ensure!(
            (state.images.len(), state.devices.len()) == (self.images.len(), self.bus.virtio.len()),
            "its devices do not match its configuration"
        );
        for ((fingerprint, image), path) in state.images.iter().zip(&self.images).zip(paths) {
            ensure!(
                fingerprint.is_of_unchanged(&image.file)?,
                "the image {path:?} was changed or replaced just after it had been verified"
            );
        }
        self.ram.map_snapshot(memory, &state.live_blocks).context("cannot map its memory file")
    }

    fn restore(self, saved: Saved) -> anyhow::Result<Machine> {
        self.map_snapshot(&saved)?;
        let Saved { state, memory, catches_up } = saved;
        let mut machine = self.assemble(state.kernel_text.clone(), |platform, vm, ram| {
            platform.recreate_vcpus(vm, ram, &state.platform.cpu)
        })?;
        machine.memory_file = Some(Arc::new(ImageFile::new(memory)?));
        machine.vcpus.set_states(&state.vcpus)?;
        state.platform.restore(
            &machine.vm,
            &machine.bus.ports,
            machine.ram.memory(),
            catches_up,
        )?;
        for (index, (device, saved)) in machine.bus.devices().zip(&state.devices).enumerate() {
            device
                .restore(saved)
                .with_context(|| format!("cannot restore virtio device {index}"))?;
            device.update(|balloon: &mut Balloon| balloon.restore(&state.balloon));
            device.update(vsock::Device::reset_transport);
        }
        Ok(machine)
    }
}

impl Machine {
    /// Builds a machine, and boots or restores it. It is left paused.
    pub fn new(config: &MachineConfig, backends: Backends, source: Source) -> anyhow::Result<Self> {
        let machine = Self::build(config, backends)?;
        match source {
            Source::Boot(files) => machine.boot(files),
            Source::Snapshot(saved) => {
                machine.restore(*saved).context("cannot restore the snapshot")
            }
        }
    }

    /// Applies `read` to the open file of each disk, and then of each pmem device.
    pub fn map_images<T>(
        &self,
        mut read: impl FnMut(&File) -> io::Result<T>,
    ) -> io::Result<Vec<T>> {
        let images = self.images.lock().clone();
        images.iter().map(|image| read(&image.file)).collect()
    }

    /// Saves a paused machine of this configuration. `write` gets its live memory, with offsets in a memory file.
    pub fn save(
        &self,
        config: &MachineConfig,
        write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> anyhow::Result<MachineState> {
        ensure!(
            !config.cpu_features.contains(&CpuFeature::Nested),
            "the state of a nested hypervisor cannot be saved; start the guest without that CPU feature"
        );
        // The local APICs come after the other controllers, which may deliver a timer's interrupt to them.
        let platform = PlatformState::save(&self.vm, &self.bus.ports, self.cpu.clone())?;
        let vcpus = self.vcpus.states()?;
        let balloon = self.bus.devices().find_map(|device| device.update(Balloon::state));
        let balloon = balloon.context("the machine has no balloon")?;
        Ok(MachineState {
            platform,
            vcpus,
            devices: self.bus.devices().map(Mmio::state).collect(),
            images: self.map_images(Fingerprint::of).context("cannot read an image")?,
            kernel_text: self.text.clone(),
            live_blocks: self
                .ram
                .save(balloon.unused_pages().unwrap_or(&BalloonedPages::default()), write)?,
            balloon,
        })
    }
}
