//! A machine that has been booted or restored: pausing it, changing its devices, and ending it.

mod build;
mod hotplug;
mod snapshot;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ebb_balloon::Control;
use ebb_memory::GuestRam;
use kvm_ioctls::VmFd;
use parking_lot::Mutex;

pub use self::build::{Backends, Unbooted};
pub use self::snapshot::SnapshotSource;
use crate::allocator::Allocator;
use crate::arch::{self, CpuModel, Keys, Ports, VcpuState};
use crate::bus::Bus;
use crate::devices::{
    AttachedDevice, Backend, Console, DeviceId, ImageFile, IoStatus, MachineDevice,
};
use crate::vcpu::Vcpus;
use crate::{BootFiles, CodeLock, Exit, MachineConfig};

/// What a machine starts from.
pub enum Source {
    /// Boot a kernel from these files.
    Boot(BootFiles),
    /// Restore a clone from this snapshot.
    Snapshot(Box<SnapshotSource>),
}

/// A machine that has been booted or restored. It is either running or paused.
pub struct Machine {
    /// The guest's RAM.
    pub ram: Arc<GuestRam>,
    /// The handle that controls the balloon.
    pub balloon: Arc<Control>,
    /// The counters and the status of the other devices.
    pub io: IoStatus,
    /// The data that MMDS serves.
    pub metadata: ebb_network::mmds::Store,
    /// The lock on the kernel's text.
    pub code_lock: CodeLock,
    /// The file that a clone's live memory is mapped from.
    memory_file: Option<Arc<ImageFile>>,
    cpu: CpuModel,
    vcpus: Vcpus,
    bus: Arc<Bus>,
    vm: Arc<VmFd>,
    allocator: Mutex<Allocator>,
}

impl Machine {
    /// Builds a machine, and boots or restores it. It is left paused.
    pub fn new(config: &MachineConfig, backends: Backends, source: Source) -> anyhow::Result<Self> {
        match source {
            Source::Boot(files) => Self::build(config, backends)?.boot(files),
            Source::Snapshot(saved) => {
                let machine = Self::build_in_order(config, backends, &saved.state.devices)?;
                machine.restore(*saved).context("cannot restore the snapshot")
            }
        }
    }

    /// The guest's serial console.
    pub fn console(&self) -> &Arc<Console> {
        &self.bus.console
    }

    /// For each device's image and for a clone's memory file, returns the device and inode numbers,
    /// and the bytes that are in the host's page cache. A file is left out if the kernel does not
    /// report that count.
    pub fn cached_images(&self) -> impl Iterator<Item = ((u64, u64), u64)> {
        let images = self.bus.devices.iter().filter_map(AttachedDevice::image);
        let files = images.chain(self.memory_file.clone());
        files.filter_map(|file| Some((file.id, file.cached_bytes()?)))
    }

    /// The device and inode numbers of a clone's memory file.
    pub fn memory_file_id(&self) -> Option<(u64, u64)> {
        self.memory_file.as_ref().map(|file| file.id)
    }

    /// Applies `read` to the image file that a device has open.
    pub fn read_image<T>(
        &self,
        device: &DeviceId,
        read: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        let image = self.bus.device(device).ok().and_then(AttachedDevice::image);
        read(&image.ok_or(io::ErrorKind::NotFound)?.file)
    }

    /// The devices, in the order of their addresses.
    pub fn device_ids(&self) -> impl Iterator<Item = &DeviceId> {
        self.bus.devices.iter().map(|device| &device.id)
    }

    /// Moves the clocks of a paused machine forward, so that the guest's timers expire early.
    pub fn skip_time(&self, time: Duration) -> anyhow::Result<()> {
        let mut states = self.vcpus.states()?;
        arch::skip_time(&self.vm, &self.cpu, &mut states, time)?;
        self.vcpus.set_states(&states)
    }

    /// Gives a device a new back end. This waits for the device's present batch of work.
    pub fn set_backend(&self, device: &DeviceId, backend: Backend) -> anyhow::Result<()> {
        self.bus.device(device)?.set_backend(backend)
    }

    /// Starts the devices and the vCPUs, or restarts them after a pause.
    pub fn resume(&self) {
        self.bus.devices.iter().for_each(|device| device.mmio.resume());
        self.vcpus.resume();
    }

    /// Stops the vCPUs, and then the devices once they have served what was queued.
    pub fn pause(&self) {
        self.vcpus.pause();
        self.bus.devices.iter().for_each(|device| device.mmio.pause());
    }

    /// Whether the machine is running, as opposed to paused.
    pub fn is_running(&self) -> bool {
        self.vcpus.is_running()
    }

    /// The CPU time that the vCPUs have used.
    pub fn vcpu_time(&self) -> Duration {
        self.vcpus.cpu_time()
    }

    /// The state of each vCPU of a paused machine.
    pub fn vcpu_states(&self) -> anyhow::Result<Vec<VcpuState>> {
        self.vcpus.states()
    }

    /// Sets the state of each vCPU of a paused machine. This must be called before the seccomp
    /// filter is applied, since that forbids the requests.
    pub fn set_vcpu_states(&self, states: &[VcpuState]) -> anyhow::Result<()> {
        self.vcpus.set_states(states)
    }

    /// Presses the ACPI power button, or Ctrl-Alt-Del in a guest without ACPI.
    pub fn press_power_button(&self) {
        self.bus.ports.press_power_button(&self.vm);
    }

    /// Whether [`Self::press_power_button`] would press that button, and not Ctrl-Alt-Del.
    pub fn has_power_button(&self) -> bool {
        Ports::has_power_button(&self.vm)
    }

    /// Presses keys on the guest's keyboard.
    pub fn press(&self, keys: Keys) {
        self.bus.ports.press(keys);
    }

    /// Ends the guest, and makes [`Self::exited`] return.
    pub fn end(&self, exit: Exit) {
        self.vcpus.end(exit);
    }

    /// Pauses the machine, which lets the devices finish their queued requests, and flushes what
    /// they and the console hold.
    pub fn shut_down(&self) {
        self.pause();
        self.bus.devices.iter().for_each(|device| device.mmio.update(MachineDevice::shut_down));
        self.bus.console.flush();
    }

    /// Waits for the guest to end.
    pub async fn exited(&self) -> Exit {
        self.vcpus.exited().await
    }
}
