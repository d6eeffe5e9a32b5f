//! The machine crate, used directly.

mod restore;

use std::sync::mpsc;

use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::{MIB, TIMEOUT};
use ebb_machine::{Boot, BootFiles, Exit, Machine, MachineConfig};
use ebb_memory::Options;

/// Returns a machine with the built-in guest and two vCPUs, paused at its first instruction.
fn booted() -> Machine {
    let boot = Boot::BuiltIn("churn,size=8M,time=1s".parse().unwrap());
    let config = MachineConfig {
        cpus: 2,
        ..MachineConfig::plain(boot, Options { size: 64 * MIB, ..Options::default() })
    };
    Machine::build(&config, Default::default()).unwrap().boot(BootFiles::default()).unwrap()
}

/// Checks that a vCPU keeps the page directory pointers that it is given, even though they differ
/// from the table in guest memory. A KVM without VMX or SVM may lack 32-bit paging, so a test in
/// the lab host calls this.
fn check_page_directory_pointers() {
    let machine = booted();
    let mut states = machine.vcpu_states().unwrap();
    assert_eq!(states[0].pdptrs, None);
    // Outside long mode, the same control registers select 32-bit PAE paging.
    states[0].sregs.efer = 0;
    states[0].sregs.cs.l = 0;
    states[0].pdptrs = Some([0x10_0001, 0x10_1001, 0, 0]);
    machine.set_vcpu_states(&states).unwrap();
    assert_eq!(machine.vcpu_states().unwrap()[0].pdptrs, states[0].pdptrs);
}

#[test]
fn a_deadline_timer_that_a_snapshot_may_have_lost_fires_once() {
    const TSC_DEADLINE: u32 = 0x6e0;
    const VECTOR: usize = 0xe0;
    with_kvm(|| {
        let machine = booted();
        let mut states = machine.vcpu_states().unwrap();
        // Enable the APIC (register 0xf0), and give its timer (register 0x320) a vector and
        // TSC-deadline mode.
        states[0].lapic.regs[0xf1] = 1;
        states[0].lapic.regs[0x320] = u8::try_from(VECTOR).unwrap().cast_signed();
        states[0].lapic.regs[0x322] = 4;
        for is_timer_complete in [true, false] {
            states[0].is_timer_complete = is_timer_complete;
            machine.set_vcpu_states(&states).unwrap();
            let state = &machine.vcpu_states().unwrap()[0];
            let is_armed = state.msrs.iter().any(|msr| msr.index == TSC_DEADLINE && msr.data != 0);
            // The APIC's interrupt request register starts at 0x200, with 32 vectors in every 16
            // bytes.
            let is_requested = state.lapic.regs[0x200 + VECTOR / 32 * 0x10] & 1 != 0;
            assert_eq!(is_armed || is_requested, !is_timer_complete);
        }
    });
}

#[test]
fn a_paused_guests_vcpu_state_is_read_and_set_whole() {
    with_kvm(|| {
        let machine = booted();
        let at_boot = machine.vcpu_states().unwrap();
        assert!(
            at_boot.len() == 2
                && at_boot[0].regs.rip >= MIB
                && at_boot[1].mp_state != at_boot[0].mp_state
        );
        assert!(machine.set_vcpu_states(&at_boot[..1]).is_err());

        // Some of these pauses catch the guest in the middle of an access to its console or its
        // balloon.
        for round in 0..40 {
            machine.resume();
            assert!(machine.vcpu_states().is_err());
            std::thread::sleep(std::time::Duration::from_micros(round * 200));
            machine.pause();
            let states = machine.vcpu_states().unwrap();
            machine.set_vcpu_states(&at_boot).unwrap();
            let replaced = machine.vcpu_states().unwrap();
            assert_eq!(
                (replaced[0].regs, replaced[0].sregs.cr3),
                (at_boot[0].regs, at_boot[0].sregs.cr3)
            );
            machine.set_vcpu_states(&states).unwrap();
        }

        // The guest checks its pages, and would panic or crash if it had lost a register.
        machine.resume();
        let (sender, exit) = mpsc::channel();
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            sender.send(runtime.block_on(machine.exited()))
        });
        assert_eq!(exit.recv_timeout(TIMEOUT), Ok(Exit::Reboot));
    });
}
