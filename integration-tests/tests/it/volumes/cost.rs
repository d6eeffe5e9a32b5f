//! What a volume costs the host, and a VMM that runs as root.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, eventually, number_after, page_cache};
use procfs::process::Process;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::Value;

use crate::user::{Detached, NO_MITIGATIONS};

/// The VMM's limit on descriptors. A quarter of it is for the guest's open files.
const DESCRIPTORS: u64 = 1024;

#[test]
fn lab_a_volume_is_cached_once_and_costs_an_idle_guest_nothing() {
    let prepare = |lab: &mut lab::Lab| {
        lab.root.install_kernel(lab.root.kernel());
        lab.disk_mib = Some(1024);
    };
    lab::counted(prepare, || {
        let parent = host::cgroup("guests");
        host::change(
            "mkdir -p /image/bin /shared; cp /bin/busybox /image/bin; ln -s busybox /image/bin/sh
             tar -cf /image.tar -C /image .",
        );
        let limit = Rlimit { current: Some(DESCRIPTORS), maximum: Some(DESCRIPTORS) };
        setrlimit(Resource::Nofile, limit).unwrap();
        output_of(&mut ebb(&format!(
            "run --detach --name box --cgroup guests --cmdline {NO_MITIGATIONS} -v /shared:/shared --image /image.tar"
        )));
        let _guest = Detached("box");
        let cgroup = Cgroup::of(&parent, "box");
        let vmm = Process::new(cgroup.read("cgroup.procs").parse().unwrap()).unwrap();
        a_vmm_that_runs_as_root_passes_owners_through();
        a_guest_that_opens_files_without_end_meets_the_limit(&vmm);
        the_hosts_cache_is_charged_to_the_guest_and_then_dropped();
        the_device_sleeps_while_the_guest_is_idle(&vmm);
    });
}

fn inside(user: &str, script: &str) -> String {
    output_of(ebb(&format!("exec box --no-stdin --user {user} -- sh -c")).arg(script))
}

fn a_vmm_that_runs_as_root_passes_owners_through() {
    shell("cd /shared; chmod 777 .; touch hosts; chown 5:6 hosts");
    assert_eq!(inside("7:8", "touch /shared/made; stat -c %u:%g /shared/hosts"), "5:6\n");
    inside("0", "chown 9:10 /shared/hosts");
    assert_eq!(shell("cd /shared; stat -c %u:%g made hosts"), "7:8\n9:10\n");
}

fn a_guest_that_opens_files_without_end_meets_the_limit(vmm: &Process) {
    let before = vmm.fd_count().unwrap();
    let script = r#"n=0; while command eval "exec $((n + 100))</shared/hosts" 2>/error; do n=$((n + 1)); done
        echo opened $n; cat /error"#;
    let output = inside("0", script);
    assert_eq!(number_after::<u64>(&output, "opened"), DESCRIPTORS / 4);
    assert!(output.contains("Too many open files in system"), "{output}");
    eventually("the files to be closed", || vmm.fd_count().unwrap(), |&count| count <= before);
}

fn the_hosts_cache_is_charged_to_the_guest_and_then_dropped() {
    const SIZE: u64 = 8 * MIB;
    let files = ["/shared/read", "/shared/written"].map(Path::new);
    let cached = || files.map(page_cache::cached);
    let charged = || {
        let listed: Value = serde_json::from_str(&output_of(&mut ebb("ls --json"))).unwrap();
        let bytes = |key| listed[0][key].as_u64().unwrap();
        // The cache of the template grows too, as the guest touches more of it.
        bytes("host_cache_bytes") - bytes("shared_bytes")
    };
    std::fs::write(files[0], vec![7; SIZE.try_into().unwrap()]).unwrap();
    page_cache::evict(files[0]);
    let before = charged();
    inside("0", "dd if=/shared/read of=/shared/written bs=1M 2>/dev/null");
    let during = charged();
    assert_eq!(cached(), [SIZE; 2]);
    assert!(during >= before + 2 * SIZE - MIB, "{before} rose to {during}");

    sleep(Duration::from_secs(20));
    assert_eq!(cached(), [0; 2]);
    let after = charged();
    assert!(after <= during - 2 * SIZE + MIB, "{during} fell to {after}");
    // The guest still has its own copy.
    inside("0", "cat /shared/read >/dev/null");
    assert_eq!(cached(), [0; 2]);
    shell("cmp /shared/read /shared/written");
}

fn the_device_sleeps_while_the_guest_is_idle(vmm: &Process) {
    let mut threads = vmm.tasks().unwrap().flatten();
    let device = threads.find(|thread| thread.stat().unwrap().comm == "volumes").unwrap();
    let wakeups = || device.status().unwrap().voluntary_ctxt_switches.unwrap();
    sleep(Duration::from_secs(5));
    let before = wakeups();
    sleep(Duration::from_secs(30));
    assert_eq!(wakeups(), before);
}
