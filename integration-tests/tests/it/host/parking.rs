//! `ebb park`, `ebb wake`, and fetching from swap by the block.

use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Lab, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, eventually, linux};
use serde_json::json;

use crate::bad_input::refuses;
use crate::control::start;

/// Longer than the VMM waits after a page-out before it watches for refaults.
const SETTLE_TIME: Duration = Duration::from_secs(4);

#[test]
fn a_paused_or_missing_guest_cannot_be_parked_or_woken() {
    lab::with_kvm_and(&["curl"], || {
        let (_guest, api) = start("still", "");
        api.change("PATCH", "/vm", json!({ "state": "Paused" }));
        for command in ["park", "wake"] {
            refuses(&mut ebb(&format!("{command} still")), 1, &["paused", "resume it"]);
            refuses(&mut ebb(&format!("{command} absent")), 1, &["no guest named absent"]);
        }
    });
}

#[test]
fn lab_every_backing_keeps_its_data_through_a_park_and_a_wake() {
    let prepare = |lab: &mut Lab| lab.root.add_programs(&["curl"]);
    lab::counted(prepare, || {
        let filled = |backing| {
            let workload = "burst,size=48M,rounds=1,cue=on";
            let mut guest = run(&format!("--name job --backing {backing} --workload {workload}"));
            guest.send("\n");
            guest.expect("filled");
            guest
        };
        let guest = filled("thp");
        let ended = Running::start(&mut ebb("park job")).wait();
        assert!(
            ended.status == Some(0) && ended.stderr.contains("the host has no swap"),
            "{ended:?}"
        );
        assert!(Api::of("job").status("/huge_page_bytes") >= 48 * MIB, "nothing is split in vain");
        drop(guest);

        host::add_swap();
        for backing in ["thp", "small", "memfd"] {
            let mut guest = filled(backing);
            let api = Api::of("job");
            let swap_used = || (host::meminfo("SwapTotal") - host::meminfo("SwapFree")) << 10;
            output_of(&mut ebb("park job"));
            assert!(
                guest.resident_data() < 8 * MIB && swap_used() >= 48 * MIB,
                "{backing}: {} {}",
                guest.resident_data(),
                swap_used()
            );

            api.change(
                "PUT",
                "/ebb/v1/fetch-limit",
                json!({ "bytes": 8 * MIB, "on_refault": false, "ttl_ms": 60_000 }),
            );
            let ended = Running::start(&mut ebb("wake job")).wait();
            assert!(
                ended.stderr.contains("no room") && guest.resident_data() < 20 * MIB,
                "{backing}: {ended:?}"
            );
            api.change(
                "PUT",
                "/ebb/v1/fetch-limit",
                json!({ "bytes": 0, "on_refault": false, "ttl_ms": 0 }),
            );
            output_of(&mut ebb("wake job"));
            assert!(guest.resident_data() >= 48 * MIB && guest.swapped() < MIB, "{backing}");
            assert_eq!(api.status("/huge_page_bytes") >= 48 * MIB, backing == "thp");
            guest.send("\n\n");
            assert!(guest.succeed().contains("every page intact"), "{backing}");
        }
    });
}

#[test]
fn lab_parked_linux_gets_its_memory_back_by_the_block_but_not_for_a_few_touches() {
    lab::counted(linux::provide, || {
        let parent = host::prepare_for_reclaim(host::Lru::Generations);
        let mut guest = linux::boot("--name job --memory 384M --cgroup guests", "");
        let api = Api::of("job");
        let cgroup = Cgroup::of(&parent, "job");
        let sum = guest.run(&format!("{} | tee /tmp/data | md5sum", linux::yes(100_000_000)));
        output_of(&mut ebb("park job"));
        assert!(guest.vmm.resident_data() < 24 * MIB, "{}", guest.vmm.resident_data());
        // Running any command faults in a part of the guest's kernel, so let that happen before
        // counting.
        guest.run("dd if=/tmp/data bs=4k count=1");
        let wait_for_fetching = |quiet| {
            let fetched = || api.status("/paging/fetched_bytes");
            let around_a_wait = || {
                let before = fetched();
                sleep(quiet);
                [before, fetched()]
            };
            eventually("fetching to end", around_a_wait, |[before, after]| before == after)[0]
        };
        let fetched = wait_for_fetching(SETTLE_TIME);

        guest.run("for block in $(seq 20); do dd if=/tmp/data bs=4k skip=${block}000 count=1; done >/dev/null");
        sleep(Duration::from_secs(1));
        assert_eq!(api.status("/paging/fetched_bytes"), fetched);
        assert!(guest.vmm.swapped() > 90 * MIB);

        // An emulated CPU fetches a page hardly faster than a guest faults on one. So that the count does not depend
        // on that race, the guest reads a piece at a time, and each fetch ends before the next piece.
        let faults = cgroup.stat("pgmajfault");
        for piece in 0..24 {
            guest.run(&format!("dd if=/tmp/data bs=4M skip={piece} count=1 >/dev/null"));
            wait_for_fetching(Duration::from_millis(500));
        }
        assert_eq!(guest.run("md5sum </tmp/data"), sum);
        let faults = cgroup.stat("pgmajfault") - faults;
        assert!(faults < 100_000_000 / 4096 / 3, "{faults}");
        eventually("huge pages", || api.status("/huge_page_bytes"), |&huge| huge > 48 * MIB);
    });
}
