//! The PC's part of a snapshot: its CPU model, interrupt controllers, clocks and legacy devices.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use kvm_bindings::{kvm_clock_data, kvm_cpuid_entry2, kvm_irqchip, kvm_pit_state2};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use super::{Ports, acpi, i8042, irqchip};
use crate::devices::UartState;

/// What a guest was told about its CPUs when it booted.
#[derive(Clone, Serialize, Deserialize)]
pub struct CpuModel {
    /// The table of each vCPU.
    pub cpuid: Vec<Vec<kvm_cpuid_entry2>>,
    /// 0 if KVM does not know it.
    pub tsc_khz: u32,
}

/// All but the vCPUs' own state.
#[derive(Clone, Serialize, Deserialize)]
pub struct PlatformState {
    pub cpu: CpuModel,
    irqchips: Vec<kvm_irqchip>,
    pit: Option<kvm_pit_state2>,
    kvmclock_ns: u64,
    /// The host's time at that reading, from the Unix epoch.
    saved_at: Duration,
    uart: UartState,
    i8042: i8042::State,
}

fn wall_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl PlatformState {
    pub fn save(vm: &VmFd, ports: &Ports, cpu: CpuModel) -> anyhow::Result<Self> {
        let pit = match vm.get_pit2() {
            // The built-in guest has none.
            Err(error) if error.errno() == libc::ENXIO => None,
            outcome => Some(outcome.context("KVM_GET_PIT2 failed")?),
        };
        Ok(Self {
            cpu,
            irqchips: irqchip::states(vm)?,
            pit,
            kvmclock_ns: vm.get_clock().context("KVM_GET_CLOCK failed")?.clock,
            saved_at: wall_time(),
            uart: ports.console.state(),
            i8042: ports.i8042.state(),
        })
    }

    /// Restore the vCPUs first, since this raises interrupts. The clock goes on from where it was, or with
    /// `catches_up` from where it would be by now.
    pub fn restore(
        &self,
        vm: &VmFd,
        ports: &Ports,
        memory: &GuestMemoryMmap,
        catches_up: bool,
    ) -> anyhow::Result<()> {
        let elapsed = wall_time().saturating_sub(self.saved_at).as_nanos().try_into();
        let clock =
            self.kvmclock_ns.saturating_add(elapsed.ok().filter(|_| catches_up).unwrap_or(0));
        vm.set_clock(&kvm_clock_data { clock, ..Default::default() })
            .context("KVM_SET_CLOCK failed")?;
        self.irqchips
            .iter()
            .try_for_each(|chip| vm.set_irqchip(chip))
            .context("KVM_SET_IRQCHIP failed")?;
        // The PIT starts to count at once. A tick that came before the controllers were set would be overwritten, and KVM
        // sends no further tick until the guest has acknowledged that one.
        self.pit.iter().try_for_each(|pit| vm.set_pit2(pit)).context("KVM_SET_PIT2 failed")?;
        ports.console.restore(&self.uart)?;
        ports.i8042.restore(&self.i8042);
        acpi::write_generation_id(memory)?;
        Ok(ports.new_generation.write(1)?)
    }
}
