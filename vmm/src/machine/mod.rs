//! A KVM virtual machine: RAM, a kernel in it, devices and vCPUs.

mod acpi;
pub mod boot;
mod bus;
mod code;
mod cpuid;
mod kernel;
pub mod kvm;
pub mod layout;
mod registers;
mod vcpu;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, ensure};
use ebb_balloon::{Balloon, Control};
use ebb_memory::{Discarder, GuestRam};
use ebb_virtio::{Link, Mmio};
use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use self::boot::BUILT_IN_GUEST;
use self::bus::Bus;
use self::vcpu::Vcpus;
use crate::config::{Boot, Config};
use crate::devices::{Block, Console, Entropy, Net};

const NO_HARDWARE_SUPPORT: &str = "this host has no VMX or SVM, so its KVM emulates kernel mode, which is too \
    slow and incomplete for stock Linux; use a host with hardware virtualisation, or the built-in guest";

/// How a guest ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    PowerOff,
    Reset,
    Panic,
    Failed(String),
}

pub struct Machine {
    pub ram: Arc<GuestRam>,
    pub balloon: Arc<Control>,
    pub console: Arc<Console>,
    /// Bytes that the guest has read from all its disks.
    pub disk_reads: Arc<AtomicU64>,
    /// Bytes of guest RAM that are kept out of swap.
    pub locked: u64,
    bus: Arc<Bus>,
    vcpus: Vcpus,
    power_button: EventFd,
    _vm: VmFd,
}

impl Machine {
    /// Builds the machine, paused at its kernel's first instruction.
    pub fn new(config: &Config, console_output: Box<dyn Write + Send>) -> anyhow::Result<Self> {
        let ram = Arc::new(GuestRam::new(config.memory)?);
        let link = Link::new()?;
        let device =
            Balloon::new(Discarder::new(Arc::clone(&ram))?, config.balloon, Arc::clone(&link));
        let balloon = device.control();
        let mut virtio = vec![Mmio::new(device, link)?];
        let disk_reads = Arc::default();
        for disk in &config.disks {
            let block = Block::open(disk, Arc::clone(&ram), Arc::clone(&disk_reads))?;
            virtio.push(Mmio::new(block, Link::new()?)?);
        }
        for interface in &config.interfaces {
            virtio.push(Mmio::new(Net::open(interface, Arc::clone(&ram))?, Link::new()?)?);
        }
        if let Boot::Kernel { .. } = config.boot {
            virtio.push(Mmio::new(Entropy(Arc::clone(&ram)), Link::new()?)?);
        }

        let slots: Vec<_> = layout::slots().take(virtio.len()).collect();
        let loaded = boot::load(ram.memory(), config, &slots)?;
        acpi::write(ram.memory(), config.cpus, &slots)?;

        let kvm = kvm::open()?;
        if loaded.is_linux && !kvm::has_hardware_support() {
            tracing::warn!("the guest is unlikely to boot: {NO_HARDWARE_SUPPORT}");
        }
        // SAFETY: each vCPU's thread holds a reference to the RAM.
        let vm = unsafe { kvm::create_vm(&kvm, &ram) }?;
        for (device, &slot) in virtio.iter().zip(&slots) {
            kvm::wire(&vm, device.link(), slot)?;
        }
        let console = Console::new(console_output)?;
        let power_button = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
        for (event, line) in [
            (&console.interrupt()?, layout::SERIAL_LINE),
            (&power_button, layout::POWER_BUTTON_LINE),
        ] {
            vm.register_irqfd(event, line).context("KVM refuses an irqfd")?;
        }

        let vcpus = create_vcpus(&kvm, &vm, &ram, config.cpus)?;
        registers::enter_kernel(&vcpus[0], ram.memory(), loaded.entry)
            .context("KVM refuses the boot registers")?;
        let bus = Arc::new(Bus { console: Arc::clone(&console), virtio });
        let vcpus = Vcpus::spawn(vcpus, Arc::clone(&bus), Arc::clone(&ram))?;
        let locked = if config.locks_code { code::lock(&ram, loaded.text) } else { 0 };
        Ok(Self { ram, balloon, console, disk_reads, locked, bus, vcpus, power_button, _vm: vm })
    }

    pub fn resume(&self) {
        self.bus.virtio.iter().for_each(Mmio::resume);
        self.vcpus.resume();
    }

    /// Stops the vCPUs, and then the devices once they have served what was queued.
    pub fn pause(&self) {
        self.vcpus.pause();
        self.bus.virtio.iter().for_each(Mmio::pause);
    }

    pub fn is_running(&self) -> bool {
        self.vcpus.is_running()
    }

    /// A paused guest is resumed, since it could not shut down otherwise.
    pub fn press_power_button(&self) {
        // This fails only if a press is pending already.
        let _ = self.power_button.write(1);
        // Resuming waits for every device, and a disk may be in a long sync.
        if !self.is_running() {
            self.resume();
        }
    }

    /// Makes [`Self::exited`] return.
    pub fn end(&self, exit: Exit) {
        self.vcpus.end(exit);
    }

    /// Finishes the requests in hand, and writes out the console.
    pub fn shut_down(&self) {
        self.pause();
        self.console.flush();
    }

    pub async fn exited(&self) -> Exit {
        self.vcpus.exited().await
    }
}

fn create_vcpus(kvm: &Kvm, vm: &VmFd, ram: &GuestRam, cpus: u8) -> anyhow::Result<Vec<VcpuFd>> {
    let supported = kvm
        .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
        .context("KVM does not list its CPU features")?;
    let bits = cpuid::address_bits(&supported);
    ensure!(
        ram.memory().last_addr().0.ilog2() < bits,
        "this CPU gives guests {bits} address bits, too few for that much RAM; use a smaller --memory"
    );
    let has_deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    let create = |id: u8| {
        let vcpu = vm.create_vcpu(id.into())?;
        vcpu.set_cpuid2(&cpuid::for_vcpu(&supported, id, cpus, has_deadline_timer)?)?;
        registers::set_firmware_state(&vcpu)?;
        anyhow::Ok(vcpu)
    };
    (0..cpus).map(|id| create(id).with_context(|| format!("KVM cannot create vCPU {id}"))).collect()
}
