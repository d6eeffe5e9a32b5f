//! Building a machine's RAM and devices from its configuration, and booting it.

use std::io::Write;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use ebb_balloon::{Balloon, Control};
use ebb_memory::{Discarder, GuestRam};
use ebb_network::{Network, mmds};
use ebb_share::Volumes;
use ebb_snapshot::format;
use ebb_virtio::Notifiers;
use kvm_ioctls::{VcpuFd, VmFd};
use parking_lot::Mutex;

use super::Machine;
use crate::allocator::Allocator;
use crate::arch::{self, CpuModel, Platform, Ports, StateAccess};
use crate::bus::{Bus, Devices};
use crate::code_lock::CodeLock;
use crate::devices::{
    AttachedDevice, Block, Console, DiskHealth, Entropy, IoStatus, MachineDevice, Net, Pmem,
    WhenFull, map_pmem, share, vsock,
};
use crate::vcpu::Vcpus;
use crate::{Boot, BootFiles, MachineConfig, Mmds, kvm};

/// The host's side of the devices.
pub struct Backends {
    /// Where the serial console's output goes.
    pub console: Box<dyn Write + Send>,
    /// Each of [`MachineConfig::taps`].
    pub taps: Vec<OwnedFd>,
    /// The user-mode network, for an interface that is on it.
    pub user_network: Option<Network>,
    /// The data that MMDS serves.
    pub metadata: mmds::Store,
    /// The opened [`MachineConfig::volumes`], if there are any.
    pub volumes: Option<Volumes>,
    /// The sockets of the vsock device.
    pub vsock: Option<vsock::Host>,
    /// What a disk does when the host has no space for a write.
    pub when_full: WhenFull,
}

impl Default for Backends {
    fn default() -> Self {
        Self {
            console: Box::new(std::io::sink()),
            taps: Vec::new(),
            user_network: None,
            metadata: mmds::Store::default(),
            volumes: None,
            vsock: None,
            when_full: WhenFull::default(),
        }
    }
}

/// A machine that has its RAM and its devices, but no kernel and no vCPUs yet.
pub struct Unbooted<'a> {
    config: &'a MachineConfig,
    pub(super) ram: Arc<GuestRam>,
    balloon: Arc<Control>,
    io: IoStatus,
    metadata: mmds::Store,
    pub(super) bus: Bus,
    allocator: Allocator,
}

impl Machine {
    /// Maps the RAM, opens the devices and starts their threads.
    pub fn build(config: &MachineConfig, backends: Backends) -> anyhow::Result<Unbooted<'_>> {
        Self::build_in_order(config, backends, &[])
    }

    /// Like [`Self::build`], but the devices of `saved` come first and in that order. The order
    /// decides their addresses and IRQs, which a saved guest remembers.
    pub(super) fn build_in_order<'a>(
        config: &'a MachineConfig,
        backends: Backends,
        saved: &[format::Device],
    ) -> anyhow::Result<Unbooted<'a>> {
        let ram = GuestRam::with_layout(config.memory, arch::ram_ranges(config.memory.size))?;
        let pmem_images = config.pmem.iter().map(|image| map_pmem(image, &ram));
        let pmem_images: Vec<_> = pmem_images.collect::<anyhow::Result<_>>()?;
        let ram = Arc::new(ram);
        let disk_health = Arc::new(DiskHealth::new(backends.when_full));
        let io = IoStatus { disk_health, ..IoStatus::default() };

        let notifiers = Notifiers::new()?;
        let discarder = Discarder::new(Arc::clone(&ram))?;
        let device = Balloon::new(discarder, config.balloon, Arc::clone(&notifiers));
        let balloon = device.control();
        let mut devices: Vec<(Box<dyn MachineDevice>, _)> = vec![(Box::new(device), notifiers)];
        let mut attach = |device| {
            devices.push((device, Notifiers::new()?));
            anyhow::Ok(())
        };
        for disk in &config.disks {
            attach(Box::new(Block::open(disk, Arc::clone(&ram), &io)?))?;
        }
        for image in pmem_images {
            attach(Box::new(Pmem::new(image, Arc::clone(&ram))))?;
        }
        let metadata = backends.metadata;
        let mut taps = backends.taps.into_iter();
        let mut user_network = backends.user_network;
        for interface in &config.interfaces {
            let ram = Arc::clone(&ram);
            attach(Box::new(if interface.is_user() {
                let network = user_network.take();
                let network = network.context("only `ebb run` has the user-mode network")?;
                Net::with_user_network(interface, network, ram, &io)
            } else {
                let tap = taps.next().context("an interface has no tap")?;
                match config.mmds.as_ref().filter(|mmds| mmds.interfaces.contains(&interface.id)) {
                    Some(Mmds { settings, .. }) => {
                        let server = mmds::Server::new(*settings, metadata.clone(), Instant::now());
                        Net::with_mmds(interface, tap, server, ram, &io)
                    }
                    None => Net::new(interface, tap, ram, &io),
                }
            }))?;
        }
        if let Boot::Kernel { .. } = config.boot {
            attach(Box::new(Entropy::new(config.entropy_limit, Arc::clone(&ram))))?;
        }
        if let Some(settings) = &config.vsock {
            let host = backends.vsock.context("the vsock device has no socket")?;
            attach(Box::new(vsock::Device::new(settings.cid, host, Arc::clone(&ram), &io)?))?;
        }
        if let Some(volumes) = backends.volumes {
            attach(Box::new(share::device(volumes, Arc::clone(&ram), &io)))?;
        }

        devices.sort_by_cached_key(|(device, _)| {
            saved.iter().position(|saved| saved.id == device.id()).unwrap_or(usize::MAX)
        });
        let mut allocator = Allocator::new();
        let attached = Devices::new();
        for (device, notifiers) in devices {
            attached.push(AttachedDevice::new(device, notifiers, allocator.device_slot()?)?);
        }
        let console = Console::new(backends.console, Arc::clone(&io.activity))?;
        let bus = Bus { ports: Ports::new(Arc::clone(&console))?, console, devices: attached };
        Ok(Unbooted { config, ram, balloon, io, metadata, bus, allocator })
    }
}

impl Unbooted<'_> {
    /// Writes the kernel and the firmware tables into RAM. This needs no KVM. Returns the guest
    /// physical addresses of the kernel's text, unless the kernel chooses them at random.
    pub fn load_kernel(&self, files: BootFiles) -> anyhow::Result<Option<Range<u64>>> {
        Ok(self.load(files)?.text)
    }

    fn load(&self, files: BootFiles) -> anyhow::Result<arch::LoadedKernel> {
        let listed =
            if self.config.lists_empty_slots { usize::MAX } else { self.bus.devices.len() };
        let slots: Vec<_> = Allocator::all_device_slots().take(listed).collect();
        arch::load(self.ram.memory(), self.config, files, &slots)
    }

    /// Loads the kernel and creates the vCPUs. The machine is left paused at the kernel's first
    /// instruction.
    pub fn boot(self, files: BootFiles) -> anyhow::Result<Machine> {
        let kernel = self.load(files)?;
        self.create_vm(kernel.text.clone(), |platform, vm, ram| {
            platform.create_vcpus(vm, ram, &kernel)
        })
    }

    /// Creates the VM in KVM, gives it the RAM and the devices, and starts the vCPUs' threads.
    pub(super) fn create_vm(
        self,
        kernel_text: Option<Range<u64>>,
        create_vcpus: impl FnOnce(
            &Platform<'_>,
            &VmFd,
            &GuestRam,
        ) -> anyhow::Result<(Vec<VcpuFd>, CpuModel)>,
    ) -> anyhow::Result<Machine> {
        let Self { config, ram, balloon, io, metadata, bus, mut allocator } = self;
        let kvm = kvm::open()?;
        let platform = Platform::new(&kvm, config)?;
        let vm = Arc::new(kvm::create_vm(&kvm)?);
        // SAFETY: each vCPU's thread holds a reference to the RAM, so it stays mapped while one can
        // run.
        unsafe { kvm::register_ram(&vm, &ram, &mut allocator) }?;
        platform.set_up_vm(&vm)?;
        for device in bus.devices.iter() {
            kvm::register_device(&vm, device.mmio.notifiers(), device.slot)?;
        }
        bus.ports.register_irqs(&vm)?;

        let bus = Arc::new(bus);
        let (fds, cpu) = create_vcpus(&platform, &vm, &ram)?;
        let vcpus =
            Vcpus::spawn(fds, Arc::clone(&bus), Arc::clone(&ram), StateAccess::new(&kvm, &vm)?)?;
        let code_lock = CodeLock::new(Arc::clone(&ram), config.locks_code, kernel_text);
        Ok(Machine {
            ram,
            balloon,
            io,
            metadata,
            code_lock,
            memory_file: None,
            cpu,
            vcpus,
            bus,
            vm,
            allocator: Mutex::new(allocator),
        })
    }
}
