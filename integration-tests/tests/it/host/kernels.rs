//! The service on hosts with other settings, other kinds of swap, and an older kernel.

use std::fs;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::lab::host::{self, Lru};
use ebb_integration_tests::lab::{self, Kernel, Lab};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::service::{Cgroup, Service};
use ebb_integration_tests::{MIB, eventually};
use ebb_reclaim::{Action, Reason};
use rustix::process::Signal;

use crate::control::start;

#[test]
fn lab_a_swappiness_of_0_is_overridden_and_only_guests_that_need_it_are_protected() {
    lab::counted(
        |lab| *lab = Lab::on(Kernel::Cloud),
        || {
            let parent = Cgroup(host::prepare_for_reclaim(Lru::Generations));
            offloads_despite_swappiness(&parent);
            the_parent_protects_only_what_is_claimed(&parent);
        },
    );
}

fn offloads_despite_swappiness(parent: &Cgroup) {
    host::change("sysctl vm.swappiness=0");
    fs::write(parent.0.join("memory.swap.max"), "0").unwrap();
    let (guest, _) = start("idle", "--cgroup guests");
    let service = Service::start("--budget 32M");
    service.process.expect_log("memory.swap.max of 0 is not offloaded");
    service
        .wait_until("the reason", || service.count_for(Action::Hold, Reason::SwapForbidden) > 0.0);
    fs::write(parent.0.join("memory.swap.max"), "max").unwrap();
    service.wait_until("the budget to be met", || guest.resident_data() <= 32 * MIB);
    host::change("sysctl vm.swappiness=60");
}

/// Reclaims from the whole host until an unprotected guest has lost 32 MiB more to swap.
///
/// The kernel breaks `memory.low` whenever one pass finds nothing else to evict. Its first pass over a guest that has
/// just written its memory only moves every page to the active list, and it ages that list by statistics that can be
/// 2 s old. So the guest's own cgroup takes the first passes, and each step reads `memory.stat` to refresh them.
fn reclaim_until_swapped(guest: &Running, cgroup: &Cgroup) {
    for (from, mib) in [(cgroup, 4), (&Cgroup("/sys/fs/cgroup".into()), 36)] {
        let step = || {
            // The write fails if the kernel reclaims less than was asked for, which does not matter
            // here.
            drop(fs::write(from.0.join("memory.reclaim"), "4M"));
            cgroup.stat("inactive_anon");
            guest.swapped()
        };
        eventually("the unprotected guest to be swapped", step, |&bytes| bytes >= mib * MIB);
    }
}

/// The parent is set up as the packaged slice is.
fn the_parent_protects_only_what_is_claimed(parent: &Cgroup) {
    // MGLRU takes a little from protected cgroups too.
    host::change("echo n >/sys/kernel/mm/lru_gen/enabled");
    let unit = include_str!("../../../../packaging/ebb.slice");
    let fixed = unit.lines().find_map(|line| line.strip_prefix("MemoryLow=")).unwrap();
    let idle = start("idle", "--cgroup guests").0;
    let needy = start("needy", "--cgroup guests --min-memory 100M").0;

    // Under memory_recursiveprot, a generous parent protects a guest that claims nothing. So the kernel
    // takes from one outside it first.
    let others = host::cgroup("others");
    let outsider = start("outsider", "--cgroup others").0;
    fs::write(parent.0.join("memory.low"), "1G").unwrap();
    reclaim_until_swapped(&outsider, &Cgroup::of(&others, "outsider"));
    assert!(idle.swapped() < 8 * MIB, "{}", idle.swapped());
    drop(outsider);

    fs::write(parent.0.join("memory.low"), fixed).unwrap();
    let fixed = parent.amount("memory.low");
    let service = Service::start("--parent-cgroup guests");
    service.wait_until("the parent to follow", || parent.amount("memory.low") >= 64 * MIB);
    service.process.signal(Signal::STOP);
    assert!(parent.amount("memory.low") < 80 * MIB);
    reclaim_until_swapped(&idle, &Cgroup::of(&parent.0, "idle"));
    assert!(needy.swapped() < 8 * MIB, "{}", needy.swapped());
    service.process.signal(Signal::CONT);
    service.process.signal(Signal::TERM);
    service.process.wait();
    assert_eq!(parent.amount("memory.low"), fixed);
}

#[test]
fn lab_linux_6_1_is_explained_and_its_lazy_memory_zswap_and_btrfs_are_handled() {
    let prepare = |lab: &mut Lab| {
        *lab = Lab::on(Kernel::Generic);
        lab.root.add_modules(&["crc32c_generic", "btrfs"]);
        lab.root.add_programs(&["btrfs", "mkfs.btrfs"]);
    };
    lab::counted(prepare, || {
        host::prepare_for_reclaim(Lru::Generations);
        the_kernels_limits_are_reported();
        lazy_memory_comes_back_without_a_drop();
        host::change("swapoff /dev/zram0");
        a_swap_file_on_btrfs_has_its_disks_latency_and_zswap_hits_do_not();
    });
}

fn the_kernels_limits_are_reported() {
    host::change("sysctl vm.swappiness=0");
    let report = output_of(&mut ebb("doctor"));
    for finding in ["warn  swappiness", "warn  lazy drop", "warn  refaults"] {
        assert!(report.contains(finding), "{report}");
    }
    let (guest, _) = start("idle", "--cgroup guests");
    let service = Service::start("--budget 32M");
    service.process.expect_log("vm.swappiness is 0");
    service
        .wait_until("the reason", || service.count_for(Action::Hold, Reason::SwapForbidden) > 0.0);
    host::change("sysctl vm.swappiness=1");
    service.wait_until("the budget to be met", || guest.resident_data() <= 32 * MIB);
    host::change("sysctl vm.swappiness=60");
}

fn lazy_memory_comes_back_without_a_drop() {
    let mut guest = run("--cgroup guests --advice free --workload burst,size=128M,hold=0,idle=1h");
    guest.expect("freed");
    eventually("lazy memory", || guest.memory().lazy, |&lazy| lazy > 120 * MIB);
    let service = Service::start("--budget 48M");
    service.wait_until("the budget to be met", || guest.resident_data() <= 48 * MIB);
    assert!(
        service.count(Action::DropLazy) == 0.0 && guest.swapped() < 16 * MIB,
        "{}",
        service.process.log()
    );
}

fn a_swap_file_on_btrfs_has_its_disks_latency_and_zswap_hits_do_not() {
    host::add_slow_disk(Duration::from_millis(20));
    host::change(
        "load crc32c_generic btrfs; mkfs.btrfs -q /dev/nullb0; mkdir /tmp/btrfs; mount -t btrfs /dev/nullb0 /tmp/btrfs
         btrfs filesystem mkswapfile -s 256M /tmp/btrfs/swap; swapon /tmp/btrfs/swap",
    );
    // The service learns the disk's latency from these reads.
    let _reader = Running::start(std::process::Command::new("dd").args([
        "if=/dev/nullb0",
        "of=/dev/null",
        "bs=4k",
        "iflag=direct",
    ]));
    host::change("sysctl vm.page-cluster=0");
    // Six evicted pages a second are too few to count as harm, unless each waits 20 ms for the disk. They
    // are touched from here, so that the guest's PSI stays still and a stall can only be estimated.
    let stall_back_offs = |has_zswap: u8| {
        host::change(&format!("echo {has_zswap} >/sys/module/zswap/parameters/enabled"));
        let mut guest =
            run("--name slow --cgroup guests --backing small --workload burst,size=8M,hold=1h");
        guest.expect("filled");
        let cgroup = Cgroup::of("/sys/fs/cgroup/guests".as_ref(), "slow");
        cgroup.evict_all();
        let mut pages = guest.swapped_pages().into_iter();
        let memory = fs::File::open(format!("/proc/{}/mem", guest.pid())).unwrap();
        // The VMM's own pages come back when it is first asked, before the service counts anything.
        (0..3).for_each(|_| drop(output_of(&mut ebb("ls"))));
        let service = Service::start("");
        let faults_seen = || service.sum("ebb_guest_major_faults_total", "slow");
        let before = faults_seen();
        service.wait_until("the service to see the faults", || {
            memory.read_exact_at(&mut [0], pages.next().unwrap()).unwrap();
            faults_seen() > before + 40.0
        });
        // Wait for the policy's next step, which sees those faults.
        sleep(2 * ebb_host::Service::TICK);
        service.count_for(Action::BackOff, Reason::Stall)
    };
    assert_eq!([1, 0].map(stall_back_offs), [0.0, 1.0]);
}
