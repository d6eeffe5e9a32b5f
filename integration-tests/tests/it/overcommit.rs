//! Runs the overcommit suite with `--short`. The tests in `dashboards` run the other scenarios,
//! with `--cgroup`.

use std::process::Command;

use ebb_integration_tests::faults::break_discards;
use ebb_integration_tests::lab::{self, Lab, host};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::{debian, number_after};

pub const SUITE: &str = env!("CARGO_BIN_EXE_overcommit");

#[test]
fn lab_workingset_and_zipf_keep_their_data_and_write_tables_json_and_charts() {
    let out = tempfile::tempdir().unwrap();
    let tables = output_of(
        Command::new(SUITE).args(["workingset", "zipf", "--short", "--out"]).arg(out.path()),
    );
    let read = |name| std::fs::read_to_string(out.path().join(name)).unwrap();
    assert_eq!(read("results.md"), tables);
    assert_eq!(tables.matches("| no reporting | reporting | reporting and ebb host |").count(), 2);
    let results: serde_json::Value = serde_json::from_str(&read("results.json")).unwrap();
    assert_eq!(results["runs"].as_array().unwrap().len(), 6);
    assert!(
        read("workingset.svg").contains("<polyline") && read("zipf-0.7.svg").contains("in swap")
    );
}

#[test]
fn a_discard_that_does_nothing_fails_the_suite() {
    let test = || {
        let out = tempfile::tempdir().unwrap();
        let mut suite = Command::new(if ebb_integration_tests::environment::is_in_lab() {
            "/bin/overcommit"
        } else {
            SUITE
        });
        suite.args(["runners", "--short", "--modes", "reporting", "--out"]).arg(out.path());
        assert!(!output_of(&mut suite).contains("missed"));
        let ended = Running::start(break_discards(&mut suite, 0)).wait();
        assert!(ended.status == Some(1) && ended.stdout.contains("**missed**"), "{ended:?}");
        assert!(ended.stderr.contains("memory is not coming back"), "{ended:?}");
    };
    if lab::has_kvm() {
        return test();
    }
    lab::inside_with(|lab| lab.root.add_program("/bin/overcommit", SUITE.as_ref()), test);
}

#[test]
fn lab_fleet_compares_a_cell_with_the_reference_and_plots_it() {
    let out = tempfile::tempdir().unwrap();
    let flags = "fleet --short --columns service --overcommit 2 --out";
    let table = output_of(Command::new(SUITE).args(flags.split(' ')).arg(out.path()));
    assert!(table.contains("| 1× ebb, no service | 1.00 | 1.00 | 1.00 |"), "{table}");
    assert!(table.contains("| median request, ms |"), "{table}");
    let mean: f64 = number_after(&table, "| 2× ebb host |");
    assert!(mean > 0.0 && table.ends_with("| ≤ 0 | 0 | met |\n\n"), "{table}");
    let plot = std::fs::read_to_string(out.path().join("fleet.svg")).unwrap();
    assert!(plot.contains("ebb host") && plot.contains("<circle"), "{plot}");
}

#[test]
fn a_fleet_that_cannot_start_a_lab_host_says_why_and_records_no_run() {
    let out = tempfile::tempdir().unwrap();
    let mut suite = Command::new(SUITE);
    suite.args(["fleet", "--short", "--out"]).arg(out.path()).env("EBB_TEST_BINARY", "/absent");
    let ended = Running::start(&mut suite).wait();
    assert!(ended.status != Some(0) && ended.stderr.contains("/absent"), "{ended:?}");
    assert_eq!(shell(&format!("find '{}' -type f", out.path().display())), "");
}

/// The lab host stands in for a user's own machine, on which the suite runs with `--cgroup`.
#[test]
#[ignore = "takes several minutes"]
fn lab_an_ordinary_user_runs_the_fleet_in_a_delegated_cgroup_and_leaves_nothing_behind() {
    let prepare = |lab: &mut Lab| {
        debian::provide(lab);
        lab.root.add_program("/bin/overcommit", SUITE.as_ref());
        lab.root.add_programs(&["ip", "unshare"]);
    };
    lab::inside_with(prepare, || {
        host::add_swap();
        host::add_user();
        let cgroup = host::cgroup("user").display().to_string();
        host::change(&format!(
            "load tun; chmod 666 /dev/net/tun; chmod 1777 /tmp; mkdir /out; chown -R 1000 /out {cgroup}"
        ));
        let flags = "fleet --cgroup . --short --columns service --overcommit 4 --out /out";
        let script =
            format!("echo $$ >{cgroup}/cgroup.procs; exec su user -c 'exec overcommit {flags}'");
        let table = output_of(Command::new("sh").args(["-c", &script]));
        assert!(
            table.contains("by the real clock") && table.contains("| 4× ebb host |"),
            "{table}"
        );
        assert_eq!(shell(&format!("find {cgroup} -name 'overcommit-*'")), "");
    });
}
