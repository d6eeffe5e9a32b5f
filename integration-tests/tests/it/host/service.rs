//! The service on any host: what it can do with the balloon alone, and how it copes with guests
//! that hang.

use std::os::unix::net::UnixListener;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{program, with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::{ebb, run, runtime_dir};
use ebb_integration_tests::service::Service;
use ebb_integration_tests::{MIB, eventually, number_after};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::bad_input::refuses;
use crate::control::start;

/// A guest that has freed 128 MiB, which the host still holds.
fn wasteful(name: &str, flags: &str) -> Running {
    let mut guest = run(&format!(
        "--name {name} --memory 256M --workload burst,size=128M,hold=0,idle=1h {flags}"
    ));
    guest.expect("freed");
    guest
}

#[test]
fn guests_come_and_go_on_one_endpoint_and_a_second_service_is_refused() {
    with_kvm_and(&["curl", "promtool"], || {
        let (first, _) = start("first", "--min-memory 100M");
        let service = Service::start("--budget 1G --metrics-addr 127.0.0.1:0");
        refuses(&mut ebb("host"), 1, &["running already"]);
        let (_second, api) = start("sécond", "");
        service.wait_until("both", || {
            service.sum("ebb_guest_up", "") == 2.0
                && service.sum("ebb_host_minimum_bytes", "") > 0.0
        });

        let page = service.scrape();
        let own = api.fetch("/metrics").unwrap();
        for series in own.lines().filter(|line| !line.starts_with('#')) {
            assert!(
                page.contains(series.rsplit_once(' ').unwrap().0),
                "{series} is not in\n{page}"
            );
        }
        assert_eq!(number_after::<u64>(&page, "\nebb_host_budget_bytes "), 1024 * MIB);
        assert_eq!(number_after::<u64>(&page, "\nebb_host_minimum_bytes "), 100 * MIB);
        let url = service.process.expect_log("metrics are at ");
        let promtool = program("promtool");
        assert_eq!(
            shell(&format!("curl -sSf {url} | '{}' check metrics 2>&1", promtool.display())),
            ""
        );

        drop(first);
        service.wait_until("one to go", || !service.scrape().contains("first"));
        let (_again, _) = start("first", "");
        service.wait_until("the new guest of that name", || {
            service.sum("ebb_guest_up", "first") == 1.0
        });

        // A new service finds the guests again, although the one that was killed has left its
        // socket behind.
        drop(service);
        let service = Service::start("");
        service.wait_until("both again", || service.sum("ebb_guest_up", "") == 2.0);
    });
}

#[test]
fn lazy_and_unreported_memory_come_back_while_other_guests_hang() {
    with_kvm(|| {
        let lazy = wasteful("lazy", "--advice free");
        let unreported = wasteful("unreported", "--no-reporting");
        let config = runtime_dir().join("config.json");
        std::fs::write(&config, r#"{"balloon": {"deflate_on_oom": false}}"#).unwrap();
        let frail =
            wasteful("frail", &format!("--no-reporting --config-file {}", config.display()));
        let (stopped, _) = start("a-stopped", "");
        stopped.signal(Signal::STOP);
        let _mute = UnixListener::bind(Api::of("a-mute").0).unwrap();

        let dry_run = Service::start("--budget 64M --dry-run");
        dry_run.process.expect_log("unreported: would take unreported free memory");
        dry_run.process.expect_log("lazy: would drop lazily freed memory");
        // Lazily freed memory has a metric of its own, so that it does not look like a leak.
        dry_run.wait_until("all the lazy memory to be reported", || {
            dry_run.sum("ebb_guest_lazy_free_bytes", r#""lazy""#) > 120.0 * MIB as f64
        });
        assert_eq!(Api::of("unreported").status("/balloon/target_bytes"), 0);
        assert!(lazy.resident() > 128 * MIB);
        drop(dry_run);

        let service = Service::start("--budget 64M");
        service.wait_until("the memory", || {
            lazy.resident() < 32 * MIB && unreported.resident() < 48 * MIB
        });
        service.wait_until("its count", || {
            service.sum("ebb_reclaim_bytes_total", "") > 180.0 * MIB as f64
        });
        service.wait_until("the hung guests", || {
            service.scrape().contains("ebb_guest_up{vm=\"a-stopped\"} 0")
        });
        assert_eq!(service.process.log().matches("lacks statistics or deflate-on-OOM").count(), 1);
        assert!(
            frail.resident() > 128 * MIB && Api::of("frail").status("/balloon/target_bytes") == 0
        );
        assert_eq!(Api::of("unreported").status("/balloon/operator_bytes"), 0);
    });
}

#[test]
fn without_swap_a_full_balloon_takes_the_free_pages_that_a_small_one_has_missed() {
    with_kvm(|| {
        let mut guest =
            run("--name holes --memory 512M --workload fragment,size=384M,compact=off,idle=1h");
        guest.expect("freed");
        let service = Service::start("--budget 120M");
        service.wait_until("the budget to be met", || guest.resident() < 120 * MIB);
    });
}

#[test]
fn why_gives_the_need_the_offers_and_the_decisions_with_their_prices() {
    with_kvm(|| {
        let _guest = wasteful("sécond+", "--no-reporting");
        refuses(&mut ebb("why sécond+"), 1, &["`ebb host` is not running"]);
        let service = Service::start("--budget 1G");
        let why = || Running::start(&mut ebb("why sécond+")).wait().stdout;
        let text = eventually("its offers", why, |text| text.contains("trim_free"));
        assert!(
            text.contains("It needs nothing back") && text.contains("Nothing has been decided"),
            "{text}"
        );
        refuses(&mut ebb("why absent"), 1, &["no guest named absent"]);
        drop(service);

        let service = Service::start("--budget 64M --dry-run");
        service.process.expect_log("sécond+: would take unreported free memory (");
        let text = why();
        assert!(
            text.contains("of that to keep the budget")
                && text.contains(" ms per MiB): the budget is tight"),
            "{text}"
        );
        let json: Value = serde_json::from_str(&output_of(&mut ebb("why sécond+ --json"))).unwrap();
        let need = |name: &str| json["need"][name].as_u64().unwrap();
        assert_eq!(need("deficit_bytes"), need("charged_bytes") - need("capacity_bytes"), "{json}");
        assert!(
            json["offers"][0]["bytes"].as_u64() > Some(100 * MIB)
                && json["offers"][0]["price_ms"].as_f64() > Some(0.0),
            "{json}"
        );
    });
}

#[test]
fn an_oom_score_lease_expires_and_restores_the_operators_value() {
    with_kvm_and(&["curl"], || {
        let (guest, api) = start("scored", "");
        let path = format!("/proc/{}/oom_score_adj", guest.pid());
        let score = || std::fs::read_to_string(&path).unwrap().trim().to_owned();
        std::fs::write(&path, "950").unwrap();
        api.change("PUT", "/ebb/v1/oom-score", json!({ "score": 1000, "ttl_ms": 60_000 }));
        assert_eq!(score(), "1000");
        api.change("PUT", "/ebb/v1/oom-score", json!({ "score": 990, "ttl_ms": 500 }));
        eventually("the lease to lapse", score, |score| score == "950");
        assert_eq!(
            api.request("PUT", "/ebb/v1/oom-score", r#"{"score": 1001, "ttl_ms": 1}"#).0,
            400
        );
    });
}
