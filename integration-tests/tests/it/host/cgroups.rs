//! A guest's own cgroup, in the lab host.

use std::fs;
use std::process::Command;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::{ebb, run, runtime_dir};
use ebb_integration_tests::service::{Cgroup, Service};
use ebb_integration_tests::{MIB, eventually};
use rustix::process::Signal;
use serde_json::json;

use crate::bad_input::refuses;
use crate::control::start;

#[test]
fn lab_a_guest_is_charged_to_its_own_cgroup_which_goes_with_it_and_no_other_is_touched() {
    lab::inside_with(
        |lab| lab.root.add_programs(&["curl"]),
        || {
            let parent = host::prepare_for_reclaim(host::Lru::Generations);
            refuses(&mut ebb("run --cgroup nowhere"), 1, &["no cgroup", "make it first"]);
            refuses(&mut ebb("run --cgroup ../../../tmp"), 1, &["no cgroup"]);
            host::change("mkdir -p /sys/fs/cgroup/guests/other/inner");
            refuses(
                &mut ebb("run --cgroup guests/other/inner"),
                1,
                &["no memory controller", "+memory"],
            );

            let (kept, api) = start("kept", "--cgroup guests");
            let cgroup = Cgroup::of(&parent, "kept");
            assert!(cgroup.stat("anon") >= 64 * MIB);

            // A lease raises the operator's `memory.low`, and restores it when it expires.
            fs::write(cgroup.0.join("memory.low"), "48M").unwrap();
            api.change("PUT", "/ebb/v1/protection", json!({ "bytes": 100 * MIB, "ttl_ms": 3000 }));
            assert_eq!(cgroup.amount("memory.low"), 100 * MIB);
            eventually(
                "the lease to lapse",
                || cgroup.amount("memory.low"),
                |&low| low == 48 * MIB,
            );

            // A lease on `memory.high` never goes above the operator's value, nor below what the
            // guest holds.
            fs::write(cgroup.0.join("memory.high"), "1G").unwrap();
            let limit = |mib: u64, ttl_ms: u64| {
                api.change("PUT", "/ebb/v1/limit", json!({ "bytes": mib * MIB, "ttl_ms": ttl_ms }));
                cgroup.amount("memory.high") / MIB
            };
            assert_eq!([2048, 512].map(|mib| limit(mib, 60_000)), [1024, 512]);
            assert!((64..96).contains(&limit(1, 3000)));
            eventually(
                "the limit to lapse",
                || cgroup.amount("memory.high"),
                |&high| high == 1 << 30,
            );

            // The kernel ignores a cgroup's own `memory.low` in `memory.reclaim`, so the service
            // has to keep the minimum of `kept` itself. The guest `shared` is in the test's cgroup,
            // and must not be offloaded.
            let mut shared = run("--name shared --workload stream,size=32M,pause=50ms");
            shared.expect("filled");
            let (killed, _) = start("killed", "--cgroup /sys/fs/cgroup/guests");
            let service = Service::start("--budget 16M");
            service.wait_until("offloading", || {
                killed.swapped() > 40 * MIB && kept.swapped() > 8 * MIB
            });
            service.process.expect_log("is below the guests' minimums of 48 MiB");
            service.process.expect_log("without a cgroup of its own is not offloaded or protected (first seen with shared)");
            assert!(kept.resident() >= 48 * MIB && shared.swapped() == 0);

            // For `shared`, the process's major faults and `/proc/vmstat` stand in for a cgroup's
            // counters.
            host::change("echo 1G >/sys/fs/cgroup/memory.reclaim || true");
            service.process.expect_log("shared: back off and protect");

            drop(killed);
            let left =
                || [Cgroup::of(&parent, "killed").0, Api::of("killed").0].map(|path| path.exists());
            service.wait_until("the killed guest to be cleared away", || left() == [false; 2]);
            drop(service);
            kept.signal(Signal::TERM);
            kept.wait();
            assert!(!cgroup.0.exists() && parent.join("other/inner").exists());

            // Run both as an ordinary user in a delegated cgroup, as systemd would.
            host::add_user();
            host::change(
                "cd /sys/fs/cgroup/guests; mkdir unit; chown 1000 unit unit/cgroup.procs unit/cgroup.subtree_control",
            );
            let as_user = |script: &str| {
                let mut command = Command::new("sh");
                Running::start(command.env("EBB_RUNTIME_DIR", runtime_dir()).args(["-ec", script]))
            };
            drop(shared);
            fs::remove_file(Api::of("shared").0).unwrap();
            fs::remove_file(Api::of("_host").0).unwrap();
            let mut guest = as_user(
            "echo 0 >/sys/fs/cgroup/guests/unit/cgroup.procs
             exec su user -c 'exec ebb run --name own --cgroup . --min-memory 20M --workload burst,size=64M,hold=1h'",
        );
            guest.expect("filled");
            let service =
                Service { process: as_user("exec su user -c 'exec ebb host --budget 40M'") };
            let cgroup = Cgroup::of(&parent.join("unit"), "own");
            service.wait_until("offloading", || {
                guest.swapped() > 16 * MIB && cgroup.amount("memory.low") > 0
            });
            assert!(!service.process.log().contains("WARN"), "{}", service.process.log());
        },
    );
}
