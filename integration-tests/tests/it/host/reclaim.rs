//! The policy on a real kernel. The benchmarks run these at full size, on both LRUs.

use std::time::Duration;

use ebb_integration_tests::lab::host::{self, Lru, prepare_for_reclaim};
use ebb_integration_tests::lab::{Kernel, Lab};
use ebb_integration_tests::product::run;
use ebb_integration_tests::service::Service;
use ebb_integration_tests::trials::cold::{BUDGET, HotCold, weights};
use ebb_integration_tests::trials::linux::Guest;
use ebb_integration_tests::{lab, linux};

const WATCH: Duration = Duration::from_secs(8);

fn settles_and_backs_off(lru: Lru) {
    let mut trial = HotCold::start(&prepare_for_reclaim(lru), 96, 64, 96);
    let settled = trial.settle(Duration::from_secs(12));
    assert!(settled["held less base, over the hot set"] <= 1.25, "{settled:?}");
    // The limit is below one huge page, which would count as 16% over so short a time.
    assert!(settled["refaults, % of the hot set a minute"] < 8.0, "{settled:?}");
    let grown = trial.grow(4 * WATCH);
    trial.finish();
    assert!(
        grown["charge over the budget, on average"] <= 1.05 && grown["protected, MiB"] >= 48.0,
        "{grown:?}"
    );
}

#[test]
fn lab_a_hot_set_is_found_and_protected_under_mglru() {
    lab::counted(|_| {}, || settles_and_backs_off(Lru::Generations));
}

#[test]
fn lab_a_hot_set_is_found_and_protected_under_the_classic_lru() {
    lab::counted(|_| {}, || settles_and_backs_off(Lru::Classic));
}

/// The MGLRU of Linux 6.1 counts only recent refaults.
#[test]
fn lab_a_hot_set_is_found_and_protected_on_linux_6_1() {
    lab::counted(|lab| *lab = Lab::on(Kernel::Generic), || settles_and_backs_off(Lru::Generations));
}

#[test]
fn lab_busy_guests_share_a_budget_by_weight() {
    lab::inside(|| {
        let figures = weights(&prepare_for_reclaim(Lru::Generations), "zipf,size=256M", 32, WATCH);
        assert!((2.4..=3.6).contains(&figures["their ratio"]), "{figures:?}");
        assert!(
            figures["weight 1, MiB"] + figures["weight 3, MiB"] <= BUDGET as f64,
            "{figures:?}"
        );
        assert!(figures["either at least, MiB"] >= 32.0, "{figures:?}");
    });
}

#[test]
fn lab_linux_keeps_a_busy_cache_outlives_the_service_gives_up_an_idle_cache_and_keeps_its_text() {
    lab::counted(linux::provide, || {
        let mut guest =
            Guest::boot(&prepare_for_reclaim(Lru::Generations), "db", "--min-memory 32M");
        guest.fill_cache(200);
        let busy = guest.reread(Duration::from_secs(2));
        assert!(
            busy["rereading: cache kept, %"] > 95.0 && busy["rereading: trims"] == 0.0,
            "{busy:?}"
        );
        guest.outlive_service();
        let idle = guest.idle(Duration::ZERO);
        assert!(
            idle["idle: cache given up, %"] >= 70.0 && idle["idle: back with the host, %"] >= 60.0,
            "{idle:?}"
        );
        assert_eq!(idle["idle: OOM kills"], 0.0);
        assert_eq!((guest.text_faults(), guest.has_locked_vmm()), (0, true));
    });
}

#[test]
fn lab_offloading_stops_at_slow_swap_and_at_full_swap() {
    lab::counted(
        |_| {},
        || {
            host::cgroup("guests");
            host::add_disk_swap(Duration::from_millis(60));
            let mut guest = run("--cgroup guests --workload stream,size=64M,pause=20ms");
            guest.expect("filled");
            let service = Service::start("--budget 48M");
            service.process.expect_log("the host's swap is slow");
            drop((guest, service));

            host::change(&format!("swapoff /dev/nullb0; {}", host::ADD_SWAP.replace("2G", "32M")));
            let mut guest = run("--cgroup guests --workload burst,size=128M,rounds=1,cue=on");
            guest.send("\n");
            guest.expect("filled");
            let service = Service::start("--budget 48M");
            service.process.expect_log("the host's swap is nearly full");
            let free = host::meminfo("SwapFree");
            assert!((512..8192).contains(&free), "{free} KiB");
            guest.send("\n\n");
            assert!(guest.succeed().contains("every page intact"));
        },
    );
}
