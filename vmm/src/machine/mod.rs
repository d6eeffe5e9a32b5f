//! A KVM virtual machine: RAM, a kernel in it, devices and vCPUs.

mod acpi;
pub mod boot;
mod boot_files;
mod bus;
mod cmdline;
mod code;
mod cpuid;
mod exit;
mod irqchip;
mod kernel;
pub mod kvm;
pub mod layout;
mod mptable;
mod pool_wait;
mod registers;
mod vcpu;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, ensure};
use ebb_balloon::{Balloon, Control};
use ebb_memory::{Discarder, GuestRam};
use ebb_virtio::{Link, Mmio};
use kvm_bindings::CpuId;
use kvm_ioctls::{VcpuFd, VmFd};
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub use self::boot::BUILT_IN_GUEST;
pub use self::boot_files::BootFiles;
use self::bus::Bus;
pub use self::exit::Exit;
pub use self::pool_wait::{KVM_GET_STATS_FD, retry_bus_errors};
use self::vcpu::Vcpus;
use crate::config::{Boot, Config};
use crate::devices::{Block, Console, Entropy, I8042, Net};

const NO_HARDWARE_SUPPORT: &str = "this host has no VMX or SVM, so its KVM emulates kernel mode, which is too \
    slow and incomplete for stock Linux; use a host with hardware virtualisation, or the built-in guest";

/// What to do when a thread cannot be started.
pub const TASK_LIMIT_REMEDY: &str =
    "raise the limit on tasks: pids.max in its cgroup, TasksMax= in its unit, or ulimit -u";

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
    vm: Arc<VmFd>,
}

impl Machine {
    /// Builds the machine, paused at its kernel's first instruction.
    pub fn new(
        config: &Config,
        files: BootFiles,
        console_output: Box<dyn Write + Send>,
    ) -> anyhow::Result<Self> {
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
        let loaded = boot::load(ram.memory(), config, files, &slots)?;
        acpi::write(ram.memory(), config.cpus, &slots)?;
        mptable::write(ram.memory(), config.cpus)?;

        let kvm = kvm::open()?;
        if loaded.is_linux && !kvm::has_hardware_support() {
            tracing::warn!("the guest is unlikely to boot: {NO_HARDWARE_SUPPORT}");
        }
        let host_cpu = kvm::host_cpu(&kvm, &config.cpu_features)?;
        // SAFETY: each vCPU's thread holds a reference to the RAM.
        let vm = Arc::new(unsafe { kvm::create_vm(&kvm, &ram, config) }?);
        for (device, &slot) in virtio.iter().zip(&slots) {
            kvm::wire(&vm, device.link(), slot)?;
        }
        let (console, i8042) = (Console::new(console_output)?, I8042::new()?);
        let power_button = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
        for (event, line) in [
            (&console.interrupt()?, layout::SERIAL_LINE),
            (i8042.interrupt(), layout::KEYBOARD_LINE),
            (&power_button, layout::POWER_BUTTON_LINE),
        ] {
            vm.register_irqfd(event, line).context("KVM refuses an irqfd")?;
        }

        let vcpus = create_vcpus(&host_cpu, &vm, &ram, config)?;
        registers::enter_kernel(&vcpus[0], ram.memory(), loaded.entry)
            .context("KVM refuses the boot registers")?;
        let bus = Arc::new(Bus { console: Arc::clone(&console), i8042, virtio });
        let vcpus = Vcpus::spawn(vcpus, Arc::clone(&bus), Arc::clone(&ram))?;
        let locked = if config.locks_code { code::lock(&ram, loaded.text) } else { 0 };
        Ok(Self { ram, balloon, console, disk_reads, locked, bus, vcpus, power_button, vm })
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

    /// Presses the ACPI power button, or Ctrl-Alt-Del if the guest does not take the button's IRQ.
    pub fn press_power_button(&self) {
        if irqchip::is_unmasked(&self.vm, layout::POWER_BUTTON_LINE) {
            // This fails only if a press is pending already.
            let _ = self.power_button.write(1);
        } else {
            self.press_ctrl_alt_del();
        }
        // A paused guest could not shut down. Resuming waits for every device, so it is not done in vain.
        if !self.is_running() {
            self.resume();
        }
    }

    pub fn press_ctrl_alt_del(&self) {
        self.bus.i8042.press_ctrl_alt_del();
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

fn create_vcpus(
    host: &cpuid::Host,
    vm: &VmFd,
    ram: &GuestRam,
    config: &Config,
) -> anyhow::Result<Vec<VcpuFd>> {
    let bits = host.address_bits();
    ensure!(
        ram.memory().last_addr().0.ilog2() < bits,
        "this CPU gives guests {bits} address bits, too few for that much RAM; use a smaller --memory"
    );
    let create = |id: u8| {
        let vcpu = vm.create_vcpu(id.into())?;
        vcpu.set_cpuid2(&CpuId::from_entries(&host.table_for(
            id,
            config.cpus,
            &config.cpu_features,
        ))?)?;
        registers::set_firmware_state(&vcpu)?;
        anyhow::Ok(vcpu)
    };
    (0..config.cpus)
        .map(|id| create(id).with_context(|| format!("KVM cannot create vCPU {id}")))
        .collect()
}
