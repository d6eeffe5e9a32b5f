//! Firecracker's flags, and its config file.

use std::fs;
use std::process::Command;

use ebb_integration_tests::firecracker::built_in;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{binary, ebb, guest_image};
use serde_json::json;

use crate::bad_input::refuses;

#[test]
fn any_name_that_contains_firecracker_selects_its_flags() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("firecracker-v1.17.0-x86_64");
    std::os::unix::fs::symlink(binary(), &link).unwrap();
    let version = output_of(Command::new(&link).arg("--version"));
    assert_eq!(version.lines().next(), Some("Firecracker v1.17.0"));
    refuses(Command::new(&link).arg("ls"), 153, &["unexpected argument"]);
}

#[test]
fn a_flag_that_ebb_cannot_honour_is_refused_by_name() {
    for (flags, status, cause) in [
        ("--id a/b", 153, "letters, digits and hyphens"),
        ("--level Off --metadata data.json", 1, "the metadata in \"data.json\""),
        ("--seccomp-filter filter.bpf", 1, "seccomp filter"),
        ("--enable-pci", 1, "PCI"),
        ("--level Loud", 1, "not a log level"),
        ("--log-path /absent/log", 1, "cannot open the log"),
        ("--level Off --api-sock /absent/api.sock", 1, "give --api-sock a path"),
    ] {
        refuses(&mut ebb(&format!("firecracker {flags}")), status, &[cause]);
    }
}

#[test]
fn a_config_file_starts_the_guest_and_sets_its_log_and_metrics() {
    with_kvm(|| {
        let folder = tempfile::tempdir().unwrap();
        let image = guest_image();
        let command = |config: serde_json::Value| {
            fs::write(folder.path().join("vm.json"), config.to_string()).unwrap();
            let jailer_flags = "--start-time-us 1 --start-time-cpu-us 2 --parent-cpu-time-us 3";
            let mut command =
                ebb(&format!("firecracker --id job --no-api --config-file vm.json {jailer_flags}"));
            command.current_dir(folder.path());
            command
        };
        let output = Running::start(&mut command(json!({
            "boot-source": built_in(image.path(), "burst,size=8M,rounds=1,hold=0,idle=0"),
            "drives": [],
            "logger": { "log_path": "log", "level": "Warning", "show_level": true },
            "metrics": { "metrics_path": "metrics", "emit_id": true },
        })));
        assert!(output.succeed().contains("every page intact"));
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(read("log"), "");
        let line: serde_json::Value =
            serde_json::from_str(read("metrics").lines().last().unwrap()).unwrap();
        assert!(line["id"] == "job" && line["utc_timestamp_ms"].is_u64(), "{line}");

        // Many jobs end with a guest panic, so the exit status for one is 0, as under Firecracker.
        let source = built_in(image.path(), "nonsense");
        let config =
            json!({ "boot-source": source, "logger": { "log_path": "log", "show_level": true } });
        Running::start(&mut command(config)).succeed();
        assert!(read("log").contains(" [job:main:ERROR] the guest crashed"), "{}", read("log"));

        let with_mmds =
            json!({ "boot-source": source, "mmds-config": { "network_interfaces": ["a"] } });
        refuses(command(with_mmds).args(["--level", "Off"]), 2, &["vm.json", "no interface"]);
    });
}
