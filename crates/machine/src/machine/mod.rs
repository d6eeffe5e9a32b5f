//! Building a machine, booting it, and running it.

mod snapshot;

use std::io::Write;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use ebb_balloon::{Balloon, Control};
use ebb_memory::{Discarder, GuestRam};
use ebb_virtio::{Mmio, Notifiers};
use kvm_ioctls::{VcpuFd, VmFd};
use parking_lot::Mutex;

pub use self::snapshot::{MachineState, Saved, Source};
use crate::allocator::Allocator;
use crate::arch::{self, CpuModel, Keys, Platform, Ports, StateAccess, VcpuState};
use crate::bus::Bus;
use crate::devices::{
    Activity, Block, Console, DiskHealth, DiskTotals, Entropy, ImageFile, Net, NetTotals, Pmem,
    RateLimiter, WhenFull, map_pmem, vsock,
};
use crate::vcpu::Vcpus;
use crate::{Boot, BootFiles, Exit, MachineConfig, RateLimit, code_lock, kvm};

/// The index of the first disk on the bus, after the balloon. The pmem images and then the interfaces follow.
const FIRST_DISK: usize = 1;

/// The host's side of the devices.
pub struct Backends {
    /// Where the serial console's output goes.
    pub console: Box<dyn Write + Send>,
    /// A tap for each interface.
    pub taps: Vec<OwnedFd>,
    /// The sockets of the vsock device.
    pub vsock: Option<vsock::Host>,
    /// What a disk does when the host has no room for a write.
    pub when_full: WhenFull,
}

impl Default for Backends {
    fn default() -> Self {
        Self {
            console: Box::new(std::io::sink()),
            taps: Vec::new(),
            vsock: None,
            when_full: WhenFull::default(),
        }
    }
}

/// A machine that has its RAM and its devices, but no kernel and no vCPUs yet.
pub struct Unbooted<'a> {
    config: &'a MachineConfig,
    ram: Arc<GuestRam>,
    balloon: Arc<Control>,
    disk_totals: Arc<DiskTotals>,
    disk_health: Arc<DiskHealth>,
    net_totals: Arc<NetTotals>,
    activity: Arc<Activity>,
    images: Vec<Arc<ImageFile>>,
    bus: Bus,
    allocator: Allocator,
}

/// A machine with a kernel in it, which is running or paused.
pub struct Machine {
    /// The guest's RAM.
    pub ram: Arc<GuestRam>,
    /// The handle that controls the balloon.
    pub balloon: Arc<Control>,
    /// I/O totals over all the disks.
    pub disk_totals: Arc<DiskTotals>,
    /// Whether a disk is waiting for room, or has failed.
    pub disk_health: Arc<DiskHealth>,
    /// Totals over all the interfaces.
    pub net_totals: Arc<NetTotals>,
    /// When a device was last at work.
    pub activity: Arc<Activity>,
    /// Bytes of guest RAM that are locked in memory.
    pub locked: u64,
    /// Those of the disks, and then those of the pmem devices.
    images: Mutex<Vec<Arc<ImageFile>>>,
    /// The file that a clone's live memory is mapped from.
    memory_file: Option<Arc<ImageFile>>,
    text: Option<Range<u64>>,
    cpu: CpuModel,
    vcpus: Vcpus,
    bus: Arc<Bus>,
    vm: Arc<VmFd>,
}

impl Unbooted<'_> {
    /// Writes the kernel and the firmware tables into RAM. This needs no KVM. Returns the guest physical
    /// addresses of the kernel's text, unless the kernel chooses them at random.
    pub fn load_kernel(&self, files: BootFiles) -> anyhow::Result<Option<Range<u64>>> {
        Ok(self.load(files)?.text)
    }

    fn load(&self, files: BootFiles) -> anyhow::Result<arch::Loaded> {
        let slots: Vec<_> = self.bus.virtio.iter().map(|&(slot, _)| slot).collect();
        arch::load(self.ram.memory(), self.config, files, &slots)
    }

    /// Loads the kernel and creates the vCPUs. The machine is left paused at the kernel's first instruction.
    pub fn boot(self, files: BootFiles) -> anyhow::Result<Machine> {
        let kernel = self.load(files)?;
        self.assemble(kernel.text.clone(), |platform, vm, ram| {
            platform.create_vcpus(vm, ram, &kernel)
        })
    }

    /// Creates the KVM machine. `text` is the guest physical range of the kernel's code, if that is known.
    fn assemble(
        self,
        text: Option<Range<u64>>,
        create_vcpus: impl FnOnce(
            &Platform<'_>,
            &VmFd,
            &GuestRam,
        ) -> anyhow::Result<(Vec<VcpuFd>, CpuModel)>,
    ) -> anyhow::Result<Machine> {
        let Self {
            config,
            ram,
            balloon,
            disk_totals,
            disk_health,
            net_totals,
            activity,
            images,
            bus,
            mut allocator,
        } = self;
        let kvm = kvm::open()?;
        let platform = Platform::new(&kvm, config)?;
        let vm = Arc::new(kvm::create_vm(&kvm)?);
        // SAFETY: each vCPU's thread holds a reference to the RAM.
        unsafe { kvm::register_ram(&vm, &ram, &mut allocator) }?;
        platform.set_up_vm(&vm)?;
        for (slot, device) in &bus.virtio {
            kvm::register_device(&vm, device.notifiers(), *slot)?;
        }
        bus.ports.register_irqs(&vm)?;

        let bus = Arc::new(bus);
        let (fds, cpu) = create_vcpus(&platform, &vm, &ram)?;
        let vcpus =
            Vcpus::spawn(fds, Arc::clone(&bus), Arc::clone(&ram), StateAccess::new(&kvm, &vm)?)?;
        let locked = if config.locks_code { code_lock::lock(&ram, text.clone()) } else { 0 };
        let images = Mutex::new(images);
        Ok(Machine {
            ram,
            balloon,
            disk_totals,
            disk_health,
            net_totals,
            activity,
            images,
            memory_file: None,
            locked,
            text,
            cpu,
            vcpus,
            bus,
            vm,
        })
    }
}

impl Machine {
    /// Maps the RAM, opens the devices and starts their threads.
    pub fn build(config: &MachineConfig, backends: Backends) -> anyhow::Result<Unbooted<'_>> {
        let mut ram = GuestRam::with_layout(config.memory, arch::ram_ranges(config.memory.size))?;
        let pmem = config.pmem.iter().map(|image| map_pmem(image, &mut ram));
        let pmem: Vec<_> = pmem.collect::<anyhow::Result<_>>()?;
        let ram = Arc::new(ram);
        let mut images = Vec::new();
        let notifiers = Notifiers::new()?;
        let device =
            Balloon::new(Discarder::new(Arc::clone(&ram))?, config.balloon, Arc::clone(&notifiers));
        let balloon = device.control();
        let disk_totals = Arc::default();
        let mut devices = vec![Mmio::new(device, notifiers)?];
        let activity = Arc::<Activity>::default();
        let disk_health = Arc::new(DiskHealth::new(backends.when_full));
        for disk in &config.disks {
            let block = Block::open(
                disk,
                Arc::clone(&ram),
                Arc::clone(&disk_totals),
                Arc::clone(&disk_health),
                Arc::clone(&activity),
            )?;
            images.push(block.image_file());
            devices.push(Mmio::new(block, Notifiers::new()?)?);
        }
        for (image, (opened, addresses)) in config.pmem.iter().zip(pmem) {
            images.push(Arc::new(opened));
            let device = Pmem { ram: Arc::clone(&ram), id: image.id.clone(), addresses };
            devices.push(Mmio::new(device, Notifiers::new()?)?);
        }
        let net_totals = Arc::default();
        let mut taps = backends.taps.into_iter();
        for interface in &config.interfaces {
            let tap = taps.next().context("an interface has no tap")?;
            let device = Net::new(
                interface,
                tap,
                Arc::clone(&ram),
                Arc::clone(&net_totals),
                Arc::clone(&activity),
            );
            devices.push(Mmio::new(device, Notifiers::new()?)?);
        }
        if let Boot::Kernel { .. } = config.boot {
            let device = Entropy(Arc::clone(&ram), RateLimiter::new(config.entropy_limit));
            devices.push(Mmio::new(device, Notifiers::new()?)?);
        }
        if let Some(settings) = &config.vsock {
            let host = backends.vsock.context("the vsock device has no socket")?;
            let device =
                vsock::Device::new(settings.cid, host, Arc::clone(&ram), Arc::clone(&activity))?;
            devices.push(Mmio::new(device, Notifiers::new()?)?);
        }

        let mut allocator = Allocator::new();
        let virtio = devices.into_iter().map(|device| Ok((allocator.device_slot()?, device)));
        let virtio = virtio.collect::<anyhow::Result<_>>()?;
        let console = Console::new(backends.console, Arc::clone(&activity))?;
        let bus = Bus { ports: Ports::new(Arc::clone(&console))?, console, virtio };
        Ok(Unbooted {
            config,
            ram,
            balloon,
            disk_totals,
            disk_health,
            net_totals,
            activity,
            images,
            bus,
            allocator,
        })
    }

    /// The guest's serial console.
    pub fn console(&self) -> &Arc<Console> {
        &self.bus.console
    }

    /// For each disk, pmem image and memory file, its device and inode numbers, and how many of its bytes are in the host's
    /// page cache. An image is left out if the kernel does not say.
    pub fn cached_images(&self) -> impl Iterator<Item = ((u64, u64), u64)> {
        let images = self.images.lock().clone();
        images
            .into_iter()
            .chain(self.memory_file.clone())
            .filter_map(|image| Some((image.id, image.cached_bytes()?)))
    }

    /// Gives a disk another image, and tells the guest its size. The image is opened on the calling thread.
    pub fn replace_image(&self, disk: usize, path: &Path) -> anyhow::Result<()> {
        let device = &self.bus.virtio[FIRST_DISK + disk].1;
        let replace = |block: &mut Block| block.replace_image(path).map(|()| block.image_file());
        let image = device.update(replace).context("that device is not a disk")??;
        self.images.lock()[disk] = image;
        device.notifiers().config_changed();
        Ok(())
    }

    /// Changes the rate limit of a disk.
    pub fn limit_disk(&self, disk: usize, limit: RateLimit) {
        self.bus.virtio[FIRST_DISK + disk].1.update(|block: &mut Block| block.limiter.set(limit));
    }

    /// Changes the rate limits of an interface.
    pub fn limit_interface(&self, interface: usize, rx: RateLimit, tx: RateLimit) {
        let index = FIRST_DISK + self.images.lock().len() + interface;
        self.bus.virtio[index]
            .1
            .update(|net: &mut Net| (net.rx_limiter.set(rx), net.tx_limiter.set(tx)));
    }

    /// Treats a socket as if it had connected to the vsock device's own. Without that device, it is closed.
    pub fn adopt_vsock(&self, stream: UnixStream, caller: vsock::Caller) {
        if let Some((_, last)) = self.bus.virtio.last() {
            last.update(|device: &mut vsock::Device| device.adopt(stream, caller));
        }
    }

    /// Starts the devices and the vCPUs, or restarts them after a pause.
    pub fn resume(&self) {
        self.bus.devices().for_each(Mmio::resume);
        self.vcpus.resume();
    }

    /// Stops the vCPUs, and then the devices once they have served what was queued.
    pub fn pause(&self) {
        self.vcpus.pause();
        self.bus.devices().for_each(Mmio::pause);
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

    /// Sets the state of each vCPU of a paused machine. The seccomp filter does not allow this.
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

    /// Finishes the requests that the devices have been given, and writes out the console.
    pub fn shut_down(&self) {
        self.pause();
        self.bus.console.flush();
    }

    /// Waits for the guest to end.
    pub async fn exited(&self) -> Exit {
        self.vcpus.exited().await
    }
}
