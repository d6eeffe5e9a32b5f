//! The PC's part of a snapshot: its CPU model, interrupt controllers, clocks and legacy devices.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use ebb_snapshot::format;
use kvm_bindings::{kvm_clock_data, kvm_cpuid_entry2};
use kvm_ioctls::VmFd;
use vm_memory::GuestMemoryMmap;

use super::kvm_bytes::{from_bytes, list_from_bytes, list_to_bytes, to_bytes};
use super::{Ports, VcpuState, acpi, irqchip, msrs};

/// The CPUID tables and the TSC frequency that a guest booted with. Its clones must get the same.
#[derive(Clone)]
pub struct CpuModel {
    /// The CPUID table of each vCPU.
    pub cpuid: Vec<Vec<kvm_cpuid_entry2>>,
    /// The TSC's frequency, or 0 if KVM does not know it.
    pub tsc_khz: u32,
}

impl CpuModel {
    pub fn from_saved(saved: &format::CpuModel) -> anyhow::Result<Self> {
        let tables = saved.cpuid.iter().map(|table| list_from_bytes(table));
        Ok(Self { cpuid: tables.collect::<anyhow::Result<_>>()?, tsc_khz: saved.tsc_khz })
    }

    fn to_saved(&self) -> format::CpuModel {
        let cpuid = self.cpuid.iter().map(|table| list_to_bytes(table)).collect();
        format::CpuModel { cpuid, tsc_khz: self.tsc_khz }
    }
}

fn wall_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Saves all of the platform but the vCPUs' own state.
pub fn save_platform(vm: &VmFd, ports: &Ports, cpu: &CpuModel) -> anyhow::Result<format::Platform> {
    let pit = match vm.get_pit2() {
        // The built-in guest has no PIT.
        Err(error) if error.errno() == libc::ENXIO => None,
        outcome => Some(outcome.context("KVM_GET_PIT2 failed")?),
    };
    Ok(format::Platform {
        cpu: cpu.to_saved(),
        irqchips: list_to_bytes(&irqchip::states(vm)?),
        pit: pit.as_ref().map(to_bytes),
        kvmclock_ns: vm.get_clock().context("KVM_GET_CLOCK failed")?.clock,
        saved_at: wall_time(),
        uart: ports.console.state(),
        i8042: ports.i8042.save(),
    })
}

/// Restores the platform. The vCPUs must have been restored, since this raises interrupts.
///
/// kvmclock continues from its saved value. With `advances_clock`, the time since the save is
/// added.
pub fn restore_platform(
    saved: &format::Platform,
    vm: &VmFd,
    ports: &Ports,
    memory: &GuestMemoryMmap,
    advances_clock: bool,
) -> anyhow::Result<()> {
    let mut clock = saved.kvmclock_ns;
    if advances_clock {
        let elapsed = wall_time().saturating_sub(saved.saved_at);
        clock = clock.saturating_add(elapsed.as_nanos().try_into().unwrap_or(0));
    }
    vm.set_clock(&kvm_clock_data { clock, ..Default::default() })
        .context("KVM_SET_CLOCK failed")?;
    for chip in &saved.irqchips {
        vm.set_irqchip(&from_bytes(chip)?).context("KVM_SET_IRQCHIP failed")?;
    }
    // The PIT starts to count as soon as it is set, so it comes after the interrupt controllers.
    // Setting those would erase a tick that had come already, and KVM sends no further tick until
    // the guest has acknowledged the last.
    if let Some(pit) = &saved.pit {
        vm.set_pit2(&from_bytes(pit)?).context("KVM_SET_PIT2 failed")?;
    }
    ports.console.restore(&saved.uart)?;
    ports.i8042.restore(&saved.i8042);
    acpi::write_generation_id(memory)?;
    Ok(ports.new_generation.write(1)?)
}

/// Moves kvmclock forward, and the TSC in each of `vcpus`, which the caller must then set.
pub fn skip_time(
    vm: &VmFd,
    cpu: &CpuModel,
    vcpus: &mut [VcpuState],
    time: Duration,
) -> anyhow::Result<()> {
    let cycles = u64::try_from(time.as_millis())? * u64::from(cpu.tsc_khz);
    for msr in vcpus.iter_mut().flat_map(|vcpu| &mut vcpu.msrs).filter(|msr| msr.index == msrs::TSC)
    {
        msr.data = msr.data.wrapping_add(cycles);
    }
    let clock = vm.get_clock().context("KVM_GET_CLOCK failed")?.clock;
    let clock = clock.wrapping_add(time.as_nanos().try_into()?);
    vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).context("KVM_SET_CLOCK failed")
}
