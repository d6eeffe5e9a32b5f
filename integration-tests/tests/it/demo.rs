//! `ebb demo`, with KVM and without it.

use ebb_integration_tests::lab::{Clock, Lab, with_kvm};
use ebb_integration_tests::number_after;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::ebb;

/// Asserts that the demo's output has a sample in which the guest with free page reporting uses far
/// less memory than the other, that it states the saving, and that it has no escape codes.
fn check_savings(output: &str) {
    let samples = output.lines().filter(|line| line.contains(" s   with reporting"));
    let samples: Vec<(u64, u64)> = samples
        .map(|line| (number_after(line, "with reporting"), number_after(line, "without")))
        .collect();
    assert!(samples.iter().any(|&(with, without)| with < 64 && without > 700), "{output}");
    assert!(output.contains("Reporting saved ") && !output.contains('\x1b'), "{output}");
}

#[test]
fn the_demo_prints_plain_lines_to_a_pipe_and_ends_with_the_saving() {
    with_kvm(|| {
        let output = Running::start(&mut ebb("demo")).succeed();
        assert!(output.contains("memory on KVM"), "{output}");
        check_savings(&output);
    });
}

#[test]
fn lab_without_kvm_run_fails_with_a_remedy_and_the_demo_runs_in_process() {
    let mut lab = Lab { clock: Clock::TEST, ..Lab::default() }.start();
    let script =
        "echo 'user:x:1000:1000::/:/bin/sh' >/tmp/passwd; mkdir -p /etc; cp /tmp/passwd /etc
                  su user -c 'ebb run' 2>&1 || echo status $?";
    let refused = lab.run(script);
    assert!(refused.starts_with("ebb: cannot open /dev/kvm: Permission denied"), "{refused}");
    assert!(
        refused.ends_with("add this user to the kvm group and log in again\nstatus 1\n"),
        "{refused}"
    );

    let output = lab.run("rm /dev/kvm; ebb demo");
    assert!(
        output.starts_with("KVM is not usable: cannot open /dev/kvm: No such file"),
        "{output}"
    );
    assert!(output.contains("in this process, without KVM"), "{output}");
    check_savings(&output);
}
