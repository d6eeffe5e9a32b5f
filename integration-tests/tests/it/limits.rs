//! Guests on a host that runs out of something: tasks, or hugetlb pages.

use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::product::run;
use ebb_integration_tests::{eventually, linux};

#[test]
fn lab_a_limit_on_tasks_is_named_and_an_empty_hugetlb_pool_is_waited_out() {
    lab::counted(linux::provide, || {
        each_limit_on_tasks_is_named();
        an_empty_pool_is_waited_out();
    });
}

/// Each thread in turn is the one that cannot start. The last is KVM's own, in `KVM_RUN`.
fn each_limit_on_tasks_is_named() {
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

fn an_empty_pool_is_waited_out() {
    let leave_no_spare_page = || host::change("echo 0 >/proc/sys/vm/nr_hugepages");
    host::set_huge_pages(256);
    let sum = host::change("dd if=/dev/urandom of=/tmp/disk bs=1M count=32; md5sum </tmp/disk");
    let mut guest =
        linux::boot("--backing hugetlb --no-reporting --disk /tmp/disk,ro", "init_on_alloc=0");

    // A vCPU wants the page.
    leave_no_spare_page();
    guest.begin("dd if=/dev/zero of=/tmp/fill bs=1M count=150; echo full");
    guest.vmm.expect_log("the hugetlb pool is empty");
    let busy_second = || {
        let before = guest.vmm.cpu();
        sleep(Duration::from_secs(1));
        guest.vmm.cpu() - before
    };
    eventually("the guest to stop spinning", busy_second, |cpu| cpu.as_millis() < 400);
    host::set_huge_pages(256);
    guest.vmm.expect("@done 0 ZnVsbAo=");

    // The disk's thread does, since the guest reads into memory that it has not touched.
    leave_no_spare_page();
    guest.begin("exec 3</dev/vda; md5sum </dev/vda >/tmp/sum");
    sleep(Duration::from_secs(3));
    host::set_huge_pages(256);
    guest.vmm.expect("@done 0 ");
    assert_eq!(guest.run("cat /tmp/sum"), sum);
    assert_eq!(guest.run("dmesg | grep 'I/O error' || true"), "");
    assert_eq!(guest.vmm.log().matches("the hugetlb pool is empty").count(), 1);
}
