//! The metrics endpoint.

use std::process::Command;

use ebb_integration_tests::lab::{program, with_kvm_and};
use ebb_integration_tests::process::{Memory, output_of, shell};
use ebb_integration_tests::product::run;
use ebb_integration_tests::{GIB, MIB, eventually, number_after};

#[test]
fn promtool_accepts_the_endpoint_and_its_figures_are_the_kernels() {
    with_kvm_and(&["curl", "promtool"], || {
        let mut ebb = run(
            "--name wéb-1 --memory 1G --metrics-addr 127.0.0.1:0 --workload fragment,size=512M,keep=50%,hold=0,idle=1h",
        );
        let url = ebb.expect_log("metrics are at ");
        ebb.expect("fragment: compacted");
        let scrape = |accept| output_of(Command::new("curl").args(["-sSf", "-H", accept, &url]));
        let value = |page: &str, series: &str| number_after::<u64>(page, &format!("\n{series} "));

        let discarded =
            r#"ebb_discarded_bytes_total{vm="wéb-1",source="report",advice="dontneed"}"#;
        let is_settled = |page: &String| {
            value(page, discarded) > 240 * MIB && page.contains("ebb_guest_free_bytes")
        };
        let page = eventually(
            "the reports",
            || scrape("Accept: application/openmetrics-text"),
            is_settled,
        );
        assert!(page.ends_with("# EOF\n"), "{page}");
        assert_eq!(value(&page, r#"ebb_guest_memory_bytes{vm="wéb-1"}"#), GIB);
        assert!(!page.contains("ebb_guest_cache_bytes"), "this guest has no cache figure");

        let kernel = Memory::sum(ebb.guest_ram()).resident;
        let process = ebb.resident();
        let ours = value(&scrape("Accept: */*"), r#"ebb_guest_resident_bytes{vm="wéb-1"}"#);
        assert!(
            kernel > 250 * MIB && ours.abs_diff(kernel) * 50 <= kernel && ours <= process,
            "{ours} {kernel}"
        );

        let checked = shell(&format!(
            "curl -sSf {url} | '{}' check metrics 2>&1",
            program("promtool").display()
        ));
        assert_eq!(checked, "");
    });
}
