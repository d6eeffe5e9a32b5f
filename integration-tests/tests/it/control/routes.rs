//! The effects and the replies of the routes of a running guest.

use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::with_kvm_and;
use ebb_integration_tests::product::run;
use ebb_integration_tests::{MIB, eventually};
use serde_json::json;

use super::start;

#[test]
fn firecrackers_routes_describe_the_guest_and_move_its_balloon() {
    with_kvm_and(&["curl"], || {
        let (_guest, api) = start("web", "--cpus 2");
        assert_eq!(
            api.get("/"),
            json!({ "app_name": "ebb", "id": "web", "state": "Running", "vmm_version": env!("CARGO_PKG_VERSION") })
        );
        let machine = json!({ "vcpu_count": 2, "mem_size_mib": 256, "smt": false, "track_dirty_pages": false, "huge_pages": "Transparent" });
        assert_eq!(api.get("/machine-config"), machine);

        api.change("PATCH", "/balloon", json!({ "amount_mib": 100 }));
        api.change("PATCH", "/balloon/statistics", json!({ "stats_polling_interval_s": 7 }));
        let balloon = json!({
            "amount_mib": 100, "deflate_on_oom": true, "stats_polling_interval_s": 7,
            "free_page_hinting": false, "free_page_reporting": true,
        });
        assert_eq!(api.get("/balloon"), balloon);
        assert_eq!(
            api.get("/vm/config"),
            json!({ "machine-config": machine, "balloon": balloon, "drives": [], "network-interfaces": [], "pmem": [] })
        );

        let is_done = |now: &serde_json::Value| {
            now["actual_mib"] == 100
                && now["free_memory"].as_u64().is_some_and(|free| free < 92 * MIB)
        };
        let statistics = eventually("the balloon", || api.get("/balloon/statistics"), is_done);
        assert!(
            statistics["target_pages"] == 25_600 && statistics["actual_pages"] == 25_600,
            "{statistics}"
        );
        assert!(
            statistics["free_memory"].as_u64() > Some(80 * MIB)
                && statistics.get("disk_caches").is_none()
        );
    });
}

#[test]
fn a_paused_guest_uses_no_cpu_and_goes_on_when_resumed() {
    with_kvm_and(&["curl"], || {
        let mut guest = run("--name busy --cpus 2 --workload stream,size=16M,pause=0");
        guest.expect("filled");
        let api = Api::of("busy");
        let ticks = || {
            let tasks = procfs::process::Process::new(guest.pid()).unwrap().tasks().unwrap();
            let vcpus = tasks
                .filter_map(|task| task.ok()?.stat().ok())
                .filter(|task| task.comm.starts_with("vcpu"));
            vcpus.map(|task| task.utime + task.stime).sum::<u64>()
        };
        for _ in 0..2 {
            api.change("PATCH", "/vm", json!({ "state": "Paused" }));
        }
        assert_eq!(api.get("/")["state"], "Paused");
        api.change("PATCH", "/balloon", json!({ "amount_mib": 8 }));
        let before = ticks();
        std::thread::sleep(Duration::from_millis(500));
        assert!(ticks() <= before + 1 && api.get("/balloon/statistics")["actual_mib"] == 0);

        api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        eventually("the balloon", || api.get("/balloon/statistics"), |now| now["actual_mib"] == 8);
        eventually("the guest to run", ticks, |&now| now > before + 5);
    });
}

#[test]
fn the_balloon_target_is_the_largest_of_the_operators_target_and_the_unexpired_leases() {
    with_kvm_and(&["curl"], || {
        let (_guest, api) = start("leased", "");
        let targets = || {
            [
                api.get("/balloon")["amount_mib"].clone(),
                api.get("/balloon/statistics")["target_mib"].clone(),
            ]
        };
        api.change("PATCH", "/balloon", json!({ "amount_mib": 10 }));
        api.change("PUT", "/ebb/v1/leases/trim", json!({ "bytes": 30 * MIB, "ttl_ms": 60_000 }));
        api.change("PUT", "/ebb/v1/leases/policy", json!({ "bytes": 20 * MIB, "ttl_ms": 60_000 }));
        assert_eq!(targets(), [10, 30]);
        assert_eq!(api.request("DELETE", "/ebb/v1/leases/trim", "").0, 204);
        assert_eq!(targets(), [10, 20]);
        api.change("PUT", "/ebb/v1/leases/policy", json!({ "bytes": 20 * MIB, "ttl_ms": 300 }));
        eventually("the lease to expire", targets, |now| *now == [10, 10]);
    });
}

#[test]
fn a_bad_request_gets_a_fault_message_and_changes_nothing() {
    with_kvm_and(&["curl"], || {
        let (_guest, api) = start("target", "");
        let before = (api.get("/vm/config"), api.get("/"));
        let oversized = format!("{{\"amount_mib\": 1{}}}", " ".repeat(60_000));
        for (method, path, body, words) in [
            ("PATCH", "/balloon", "", "expected a JSON object"),
            ("PATCH", "/balloon", "[1]", "expected a JSON object"),
            ("PATCH", "/balloon", "{", "EOF"),
            ("PATCH", "/balloon", "{}", "missing field `amount_mib`"),
            ("PATCH", "/balloon", r#"{"amount_mib": -1}"#, "amount_mib: invalid value"),
            ("PATCH", "/balloon", r#"{"amount_mib": 1, "x": 2}"#, "unknown field `x`"),
            ("PATCH", "/balloon", r#"{"amount_mib": 1} 2"#, "trailing characters"),
            (
                "PATCH",
                "/balloon",
                r#"{"amount_mib": 257}"#,
                "257 MiB is larger than the guest's 256 MiB",
            ),
            ("PATCH", "/balloon", &oversized, "limit of 51200 bytes"),
            (
                "PATCH",
                "/balloon/statistics",
                r#"{"stats_polling_interval_s": 0}"#,
                "cannot be turned off",
            ),
            ("PATCH", "/vm", r#"{"state": "paused"}"#, "expected `Paused` or `Resumed`"),
            ("POST", "/balloon", "{}", "Invalid request method and/or path: POST /balloon."),
            ("PUT", "/balloon", "{}", "PUT /balloon is not supported after starting"),
            ("GET", "/hotplug/memory", "", "does not support"),
            ("PATCH", "/drives/a", r#"{"drive_id": "a"}"#, "no drive \"a\""),
            ("PATCH", "/drives/a", r#"{"drive_id": "b"}"#, "make them the same"),
            ("PUT", "/ebb/v1/leases/me", r#"{"bytes": 1, "ttl_ms": 1}"#, "use trim or policy"),
            ("PUT", "/ebb/v1/leases/%ff", r#"{"bytes": 1, "ttl_ms": 1}"#, "use trim or policy"),
            ("PUT", "/ebb/v1/leases/trim", r#"{"bytes": 1, "ttl_ms": 60001}"#, "limit of 60000"),
        ] {
            let (status, reply) = api.request(method, path, body);
            assert!(
                status == 400
                    && reply["fault_message"].as_str().is_some_and(|text| text.contains(words)),
                "{words}: {reply}"
            );
        }
        assert_eq!((api.get("/vm/config"), api.get("/")), before);
    });
}
