//! MMDS, as a Linux guest and the host see it.

use std::fs;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::firecracker::{self, boot};
use ebb_integration_tests::lab::{self, Lab, Shell, host};
use ebb_integration_tests::{linux, number_after};
use serde_json::json;

use super::{MMDS, refused, start};

/// Gives a lab host a guest that has `curl`.
pub fn provide(lab: &mut Lab) {
    linux::provide(lab);
    let mut root = linux::root();
    root.add_programs(&["curl"]);
    lab.root.add(linux::INITRAMFS, root.archive());
}

/// A script that prints a new session token.
pub fn get_token() -> String {
    format!("curl -sSf -X PUT -H 'X-Metadata-Token-TTL-Seconds: 21600' {MMDS}/latest/api/token")
}

#[test]
fn the_data_is_kept_as_it_is_given_within_its_limit() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("data.json");
    fs::write(&file, "\u{feff}{\r\n  \"kept\": null\r\n}\r\n").unwrap();
    let (_vmm, api) = start(
        &folder.path().join("api"),
        &format!("--mmds-size-limit 30 --metadata {}", file.display()),
    );
    assert_eq!(api.get("/mmds"), json!({ "kept": null }));
    for method in ["PUT", "PATCH"] {
        let (status, reply) =
            api.request(method, "/mmds", &json!({ "a": "x".repeat(23) }).to_string());
        assert!(
            status == 413 && reply["fault_message"].as_str().unwrap().contains("the limit is 30"),
            "{reply}"
        );
    }
    api.change("PATCH", "/mmds", json!({ "a": "b" }));
    assert_eq!(api.get("/mmds"), json!({ "kept": null, "a": "b" }));
    api.change("PUT", "/mmds", json!({ "a": "x".repeat(22) }));
}

#[test]
fn lab_the_vmm_answers_on_its_own_through_a_flood_and_a_snapshot() {
    lab::counted(provide, || {
        // The host has the address too, so a frame that reached the tap would be counted.
        host::change(&format!(
            "load tun; tunctl -t tap0; ip addr add 10.0.0.1/24 dev tap0; ip addr add {MMDS}/32 dev tap0; ip link set tap0 up"
        ));
        let (vmm, api) = start("/tmp/api".as_ref(), "");
        api.change("PUT", "/boot-source", firecracker::linux());
        api.change(
            "PUT",
            "/network-interfaces/a",
            json!({ "iface_id": "a", "host_dev_name": "tap0" }),
        );
        let config = json!({ "version": "V2", "network_interfaces": ["a"], "ipv4_address": MMDS, "imds_compat": false });
        api.change("PUT", "/mmds/config", config.clone());
        boot(&api);
        api.change("PUT", "/mmds", json!({ "key": "first", "large": "x".repeat(50_000) }));

        let mut guest = Shell::attach(vmm);
        guest.run("echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up; ip route add 169.254.0.0/16 dev eth0");
        let token = guest.run(&get_token());
        let get = |path: &str, token: &str| {
            format!("curl -sS -w ' %{{http_code}}' -H 'X-metadata-token: {token}' {MMDS}/{path}")
        };
        assert_eq!(guest.run(&get("key", &token)), "first 200");
        assert_eq!(guest.run(&get("large", &token)), "x".repeat(50_000) + " 200");
        guest.run(&format!("! ping -c 1 -W 1 {MMDS}; ! curl -sS {MMDS}:81"));
        a_flood_does_not_grow_the_vmm(&mut guest, &api, &token);
        assert_eq!(fs::read_to_string("/sys/class/net/tap0/statistics/rx_packets").unwrap(), "0\n");
        guest.run("ping -c 1 -s 1000 10.0.0.1");

        api.change("PATCH", "/vm", json!({ "state": "Paused" }));
        let files = json!({ "snapshot_path": "/tmp/state", "mem_file_path": "/tmp/memory" });
        api.change("PUT", "/snapshot/create", files.clone());
        drop(guest);
        assert!(!fs::read("/tmp/state").unwrap().windows(5).any(|bytes| bytes == b"xxxxx"));
        let (vmm, api) = start("/tmp/clone".as_ref(), "");
        api.change("PUT", "/snapshot/load", files);
        assert_eq!((api.get("/mmds"), &api.get("/vm/config")["mmds-config"]), (json!({}), &config));
        refused(&api, "PATCH /mmds", json!({}), "no data to patch");
        api.change("PUT", "/mmds", json!({ "key": "second" }));
        api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        let mut clone = Shell { vmm };
        assert!(clone.run(&get("key", &token)).ends_with(" 401"));
        let token = clone.run(&get_token());
        assert_eq!(clone.run(&get("key", &token)), "second 200");
    });
}

/// The guest opens more connections than it may have, asks on each for far more than it reads, and
/// takes thousands of tokens.
fn a_flood_does_not_grow_the_vmm(guest: &mut Shell, api: &Api, token: &str) {
    let own_kib = || {
        let status = fs::read_to_string(format!("/proc/{}/status", api.status("/pid"))).unwrap();
        number_after::<u64>(&status, "RssAnon:").saturating_sub(api.status("/resident_bytes") >> 10)
    };
    let before = own_kib();
    let lines = guest.vmm.log().lines().count();
    guest.run(&format!(
        r"yes 'GET /large HTTP/1.1@X-metadata-token: {token}@' | head -n 1000 | tr @ '\n' >/tmp/large
          yes 'PUT /latest/api/token HTTP/1.1@X-metadata-token-ttl-seconds: 21600@' | head -n 5000 | tr @ '\n' >/tmp/tokens
          [ $(nc {MMDS} 80 </tmp/tokens | grep -c '200 OK') = 5000 ]
          for client in $(seq 60); do nc {MMDS} 80 -e sh -c 'cat /tmp/large; exec sleep 1000' 2>/dev/null & done; sleep 20"
    ));
    let during = own_kib();
    assert!(during < before + 4096, "{before} KiB became {during}");
    assert_eq!(guest.vmm.log().lines().count(), lines);
    guest.run("killall sleep; sleep 1");
}
