//! The service on any host: what it can do with the balloon alone, and what it puts up with.

use std::os::unix::net::UnixListener;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{program, with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::{ebb, run, runtime_dir};
use ebb_integration_tests::service::Service;
use ebb_integration_tests::{MIB, number_after};
use rustix::process::Signal;
use serde_json::Value;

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

        let (page, own) = (service.scrape(), api.fetch("/metrics").unwrap());
        for series in own.lines().filter(|line| !line.starts_with('#')) {
            assert!(
                page.contains(series.rsplit_once(' ').unwrap().0),
                "{series} is not in\n{page}"
            );
        }
        assert_eq!(number_after::<u64>(&page, "\nebb_host_budget_bytes "), 1024 * MIB);
        assert_eq!(number_after::<u64>(&page, "\nebb_host_minimum_bytes "), 100 * MIB);
        let (url, promtool) = (service.process.expect_log("metrics are at "), program("promtool"));
        assert_eq!(
            shell(&format!("curl -sSf {url} | '{}' check metrics 2>&1", promtool.display())),
            ""
        );

        drop(first);
        service.wait_until("one to go", || !service.scrape().contains("first"));
        let (_again, _) = start("first", "");
        service.wait_until("its namesake", || service.sum("ebb_guest_up", "first") == 1.0);

        // It has kept nothing, and its socket is no obstacle.
        drop(service);
        let service = Service::start("");
        service.wait_until("both again", || service.sum("ebb_guest_up", "") == 2.0);
    });
}

#[test]
fn lazy_and_unreported_memory_come_back_while_other_guests_hang() {
    with_kvm(|| {
        let (lazy, unreported) =
            (wasteful("lazy", "--advice free"), wasteful("unreported", "--no-reporting"));
        let config = runtime_dir().join("config.json");
        std::fs::write(&config, r#"{"balloon": {"deflate_on_oom": false}}"#).unwrap();
        let frail =
            wasteful("frail", &format!("--no-reporting --config-file {}", config.display()));
        let (stopped, _) = start("a-stopped", "");
        stopped.signal(Signal::STOP);
        let _mute = UnixListener::bind(Api::of("a-mute").0).unwrap();

        let rehearsal = Service::start("--budget 64M --dry-run");
        rehearsal.process.expect_log("unreported: would inflate the balloon");
        rehearsal.process.expect_log("lazy: would drop lazily freed memory");
        // It is exported apart, so that it does not look like a leak.
        rehearsal.wait_until("all the lazy memory to be reported", || {
            rehearsal.sum("ebb_guest_lazy_free_bytes", r#""lazy""#) > 120.0 * MIB as f64
        });
        assert_eq!(Api::of("unreported").status("/balloon/target_bytes"), 0);
        assert!(lazy.resident() > 128 * MIB);
        drop(rehearsal);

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
fn why_gives_each_decision_with_its_figure_and_its_threshold() {
    with_kvm(|| {
        let _guest = wasteful("sécond+", "--no-reporting");
        refuses(&mut ebb("why sécond+"), 1, &["`ebb host` is not running"]);
        let service = Service::start("--budget 64M");
        service.process.expect_log("sécond+: inflate the balloon (step ");
        refuses(&mut ebb("why absent"), 1, &["no guest named absent"]);

        let text = output_of(&mut ebb("why sécond+"));
        assert!(
            text.contains("use of a CPU: ") && text.contains("the budget is tight (memory held: "),
            "{text}"
        );
        let json: Value = serde_json::from_str(&output_of(&mut ebb("why sécond+ --json"))).unwrap();
        let decisions = json["decisions"].as_array().unwrap();
        let trim = decisions.iter().find(|decision| decision["action"] == "trim").unwrap();
        let figure = |name: &str| trim["evidence"][name].as_u64().unwrap();
        assert!(figure("threshold") <= 64 * MIB && figure("value") > figure("threshold"), "{json}");
    });
}
