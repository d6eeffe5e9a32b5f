//! The machine crate, used directly.

use std::sync::mpsc;

use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::{MIB, TIMEOUT};
use ebb_machine::{Boot, BootFiles, Exit, Machine, MachineConfig};
use ebb_memory::Options;

#[test]
fn a_paused_guests_vcpu_state_is_read_and_set_whole() {
    with_kvm(|| {
        let boot = Boot::BuiltIn("churn,size=8M,time=1s".parse().unwrap());
        let config = MachineConfig {
            cpus: 2,
            ..MachineConfig::plain(boot, Options { size: 64 * MIB, ..Options::default() })
        };
        let machine = Machine::build(&config, Default::default())
            .unwrap()
            .boot(BootFiles::default())
            .unwrap();
        let at_boot = machine.vcpu_states().unwrap();
        assert!(
            at_boot.len() == 2
                && at_boot[0].regs.rip >= MIB
                && at_boot[1].mp_state != at_boot[0].mp_state
        );
        assert!(machine.set_vcpu_states(&at_boot[..1]).is_err());

        // Some of these pauses catch the guest in the middle of an access to its console or its balloon.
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
            sender.send(
                tokio::runtime::Builder::new_current_thread()
                    .build()
                    .unwrap()
                    .block_on(machine.exited()),
            )
        });
        assert_eq!(exit.recv_timeout(TIMEOUT), Ok(Exit::Reboot));
    });
}
