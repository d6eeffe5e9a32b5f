//! `--config-file`. The built-in guest's image stands in for a kernel.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::with_kvm_and;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::{ebb, guest_image};
use serde_json::{Value, json};

use crate::bad_input::refuses;

/// Writes `contents` to a config file in `folder`, and returns an `ebb run` that reads it.
fn with_file(folder: &Path, contents: &[u8], flags: &str) -> Command {
    fs::write(folder.join("vm.json"), contents).unwrap();
    let mut command = ebb(&format!("run --name filed --config-file vm.json {flags}"));
    command.current_dir(folder);
    command
}

/// Starts the guest, and returns its `GET /vm/config` and its log.
fn config_and_log(command: &mut Command) -> (Value, String) {
    let mut guest = Running::start(command);
    guest.expect("to allocate");
    guest.expect_log("starting filed");
    (Api::of("filed").get("/vm/config"), guest.log())
}

#[test]
fn a_config_file_is_honoured_in_utf8_or_utf16_and_flags_override_it() {
    with_kvm_and(&["curl"], || {
        let folder = tempfile::tempdir().unwrap();
        let kernel = guest_image();
        for disk in ["data.img", "räder.img", "other.img"] {
            fs::write(folder.path().join(disk), [0; 4096]).unwrap();
        }
        let file = json!({
            "boot-source": { "kernel_image_path": kernel.path(), "boot_args": "ebb.workload=burst,size=2M", "initrd_path": null },
            "drives": [
                { "drive_id": "data", "path_on_host": "data.img", "is_root_device": false, "cache_type": "Unsafe",
                  "rate_limiter": { "bandwidth": { "size": 0, "refill_time": 0 }, "ops": null } },
                { "drive_id": "root", "path_on_host": "räder.img", "is_root_device": true, "is_read_only": true, "partuuid": null },
            ],
            "machine-config": { "vcpu_count": 2, "mem_size_mib": 129, "huge_pages": "None", "smt": true, "cpu_template": "None" },
            "balloon": { "amount_mib": 16, "deflate_on_oom": false, "stats_polling_interval_s": 0 },
            "logger": { "log_path": "fc.log" },
            "network-interfaces": null, "vsock": null, "pmem": [], "cpu-config": null,
            "network_interfaces": null, "device-passthrough": [], "_comment": "for CI", "entropy": { "new": { "on": false } },
        });
        let text = format!("{file:#}\n");
        let (config, log) = config_and_log(&mut with_file(folder.path(), text.as_bytes(), ""));
        let drive = |id, path, is_root, cache| {
            json!({
                "drive_id": id, "path_on_host": path, "is_root_device": is_root, "is_read_only": is_root, "cache_type": cache, "io_engine": "Sync",
            })
        };
        assert_eq!(
            config["drives"],
            json!([
                drive("root", "räder.img", true, "Writeback"),
                drive("data", "data.img", false, "Unsafe")
            ])
        );
        assert_eq!(
            config["machine-config"],
            json!({ "vcpu_count": 2, "mem_size_mib": 129, "huge_pages": "None", "smt": true, "track_dirty_pages": false })
        );
        let balloon = json!({ "amount_mib": 16, "deflate_on_oom": false, "stats_polling_interval_s": 0, "free_page_hinting": false, "free_page_reporting": true });
        assert_eq!(config["balloon"], balloon);
        assert!(log.contains("logger is ignored"), "{log}");
        for key in ["network_interfaces", "device-passthrough", "_comment", "entropy.new"] {
            assert!(log.contains(&format!("the unknown key {key} ")), "{log}");
        }

        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [windows.as_bytes(), &utf16, config.to_string().as_bytes()] {
            assert_eq!(config_and_log(&mut with_file(folder.path(), saved, "")).0, config);
        }

        let (odd, log) = config_and_log(&mut with_file(folder.path(), text.as_bytes(), "--cpus 3"));
        assert!(odd["machine-config"]["smt"] == false && log.contains("smt is ignored"), "{log}");

        let flags = "--memory 64M --cpus 1 --backing thp --disk other.img --no-reporting";
        let (config, _) = config_and_log(&mut with_file(folder.path(), text.as_bytes(), flags));
        let machine = &config["machine-config"];
        assert!(
            machine["mem_size_mib"] == 64
                && machine["vcpu_count"] == 1
                && machine["huge_pages"] == "Transparent"
        );
        assert!(
            config["drives"][0]["path_on_host"] == "other.img" && config["drives"][1].is_null()
        );
        assert!(
            config["balloon"]["free_page_reporting"] == false
                && config["balloon"]["amount_mib"] == 16
        );
    });
}

#[test]
fn an_unsupported_or_malformed_setting_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (contents, status, words) in [
        ("", 1, "expected a JSON object"),
        ("{\n\"drives\": [],\n}", 1, "trailing comma at line 3"),
        (
            r#"{"machine_config": {"vcpu_count": 2}}"#,
            1,
            "unknown key machine_config (did you mean machine-config?)",
        ),
        (
            r#"{"device-passthrough": [{"id": "gpu"}]}"#,
            1,
            "cannot honour the unknown key device-passthrough",
        ),
        (
            r#"{"drives": [{"num_queues": 4, "topology": {"x": true}}]}"#,
            1,
            "drives[0].num_queues, the unknown key drives[0].topology.x",
        ),
        (
            r#"{"drives": [{"path_on_host": "a", "blk_size": 1000}]}"#,
            2,
            "drives[0].blk_size is 1000",
        ),
        (r#"{"\u001b[31m\n": 1}"#, 1, "unknown key \\u{1b}"),
        (
            r#"{"machine-config": {"mem_size_mib": "1G"}}"#,
            1,
            "machine-config.mem_size_mib: invalid type",
        ),
        (r#"{"balloon": {}, "balloon": {}}"#, 1, "duplicate field"),
        (
            r#"{"memory-hotplug": {"total_size_mib": 128}, "drives": [{"socket": "vhost.sock"}]}"#,
            1,
            "cannot honour memory-hotplug, drives[0].socket",
        ),
        (r#"{"vsock": {"guest_cid": 3}}"#, 1, "vsock: missing field `uds_path`"),
        (
            r#"{"drives": [{"rate_limiter": {"ops": {"size": 5}}}]}"#,
            1,
            "drives[0].rate_limiter: missing field `refill_time`",
        ),
        (r#"{"balloon": {"freePageReporting": false}}"#, 1, "(did you mean free_page_reporting?)"),
        (r#"{"new": {"size": 0, "enabled": true}}"#, 1, "the unknown key new"),
        (r#"{"machine-config": {"vcpu_count": 0}}"#, 2, "from 1 to 32"),
        (r#"{"balloon": {"amount_mib": 513}}"#, 2, "does not fit in 512 MiB"),
        (r#"{"drives": [{"drive_id": "a"}]}"#, 2, "drives[0] has no path_on_host"),
        (
            r#"{"drives": [{"path_on_host": "a", "is_root_device": true}, {"path_on_host": "b", "is_root_device": true}]}"#,
            2,
            "second root device",
        ),
        (
            r#"{"network-interfaces": [{"host_dev_name": "t", "guest_mac": "02:00"}]}"#,
            2,
            "guest_mac: \"02:00\" is not a MAC",
        ),
    ] {
        refuses(&mut with_file(folder.path(), contents.as_bytes(), ""), status, &[words]);
    }
    let replaced =
        br#"{"drives": [{"socket": "vhost.sock", "rate_limiter": {"ops": {"size": 5}}}]}"#;
    refuses(
        &mut with_file(folder.path(), replaced, "--disk missing"),
        1,
        &["cannot open the disk"],
    );
    refuses(&mut ebb("run --config-file /dev/zero"), 1, &["limit of 1 MiB"]);
    refuses(&mut ebb("run --config-file /no/such/file"), 1, &["No such file"]);
}
