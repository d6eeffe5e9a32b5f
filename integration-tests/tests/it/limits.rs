//! Guests on a host that runs out of something: tasks, or hugetlb pages.

use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::product::run;
use ebb_integration_tests::{eventually, linux};

#[test]
fn lab_errors_name_the_pids_limit_and_a_guest_waits_for_hugetlb_pages() {
    lab::counted(linux::provide, || {
        every_failure_to_start_a_thread_names_the_pids_limit();
        a_guest_waits_while_the_hugetlb_pool_is_empty();
    });
}

/// Raises `pids.max` one step at a time, so that each of the VMM's threads in turn is the one that
/// cannot start. The last is the worker that KVM itself starts in `KVM_RUN`.
fn every_failure_to_start_a_thread_names_the_pids_limit() {
    host::cgroup("guests");
    host::change("echo +pids >/sys/fs/cgroup/cgroup.subtree_control");
    let attempts = (1..20).map(|limit| {
        host::change(&format!("echo {limit} >/sys/fs/cgroup/guests/pids.max"));
        run("--cgroup guests --memory 64M --workload burst,size=2M,hold=0,idle=0,rounds=1").wait()
    });
    let failures: Vec<_> = attempts.take_while(|ended| ended.status != Some(0)).collect();
    assert!((5..19).contains(&failures.len()), "{failures:?}");
    assert!(
        failures.iter().all(|ended| ended.status == Some(1) && ended.stderr.contains("pids.max")),
        "{failures:?}"
    );
    assert!(failures.last().unwrap().stderr.contains("KVM cannot start"), "{failures:?}");
}

fn a_guest_waits_while_the_hugetlb_pool_is_empty() {
    let leave_no_spare_page = || host::change("echo 0 >/proc/sys/vm/nr_hugepages");
    host::set_huge_pages(256);
    let sum = host::change("dd if=/dev/urandom of=/tmp/disk bs=1M count=32; md5sum </tmp/disk");
    let mut guest =
        linux::boot("--backing hugetlb --no-reporting --disk /tmp/disk,ro", "init_on_alloc=0");

    // First, a vCPU faults on a page that the pool cannot supply.
    leave_no_spare_page();
    guest.begin("dd if=/dev/zero of=/tmp/fill bs=1M count=150; echo full");
    guest.vmm.expect_log("the hugetlb pool is empty");
    let cpu_in_one_second = || {
        let before = guest.vmm.cpu();
        sleep(Duration::from_secs(1));
        guest.vmm.cpu() - before
    };
    eventually("the guest to stop spinning", cpu_in_one_second, |cpu| cpu.as_millis() < 400);
    host::set_huge_pages(256);
    // `ZnVsbAo=` is "full\n" in base64.
    guest.vmm.expect("@done 0 ZnVsbAo=");

    // Second, the disk's thread takes the fault, because the guest reads from the disk into memory
    // that it has not touched.
    leave_no_spare_page();
    guest.begin("exec 3</dev/vda; md5sum </dev/vda >/tmp/sum");
    sleep(Duration::from_secs(3));
    host::set_huge_pages(256);
    guest.vmm.expect("@done 0 ");
    assert_eq!(guest.run("cat /tmp/sum"), sum);
    assert_eq!(guest.run("dmesg | grep 'I/O error' || true"), "");
    assert_eq!(guest.vmm.log().matches("the hugetlb pool is empty").count(), 1);
}
