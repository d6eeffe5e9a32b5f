//! What Linux sees of the settings that come through Firecracker's API.

use std::fs;
use std::path::Path;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::firecracker::{self, boot};
use ebb_integration_tests::lab::{self, Shell, host};
use ebb_integration_tests::{TIMEOUT, eventually, linux};
use serde_json::{Value, json};

use super::{refused, start};

/// A token bucket that in effect never refills, so that a test need not depend on time.
fn allowance(size: u64) -> Value {
    json!({ "size": size, "refill_time": 1_000_000_000_000_u64 })
}

#[test]
fn lab_linux_gets_smt_swapped_images_and_rate_limits() {
    lab::inside_with(linux::provide_with_two_cpus, || {
        host::change(
            "load tun; mkdir /tmp/a /tmp/b; echo first >/tmp/a/disk; echo second >/tmp/b/disk
             truncate -s 1M /tmp/a/disk; truncate -s 2M /tmp/b/disk",
        );
        let (vmm, api) = start(Path::new("/tmp/api.sock"), "--metrics-path /tmp/metrics");
        api.change(
            "PUT",
            "/machine-config",
            json!({ "vcpu_count": 2, "mem_size_mib": 256, "smt": true }),
        );
        api.change("PUT", "/boot-source", firecracker::linux());
        api.change(
            "PUT",
            "/drives/d",
            json!({ "drive_id": "d", "path_on_host": "/tmp/a/disk", "is_root_device": false }),
        );
        api.change(
            "PUT",
            "/network-interfaces/n",
            json!({ "iface_id": "n", "host_dev_name": "tap0" }),
        );
        host::change(
            "echo 1 >/proc/sys/net/ipv6/conf/tap0/disable_ipv6; ip addr add 10.0.0.1/24 dev tap0; ip link set tap0 up",
        );
        boot(&api);
        let mut guest = Shell::attach(vmm);
        assert_eq!(
            guest.run("cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list"),
            "0-1\n"
        );
        swap_images(&mut guest, &api);
        limit_the_disk(&mut guest, &api);
        limit_the_network(&mut guest, &api);
    });
}

fn swap_images(guest: &mut Shell, api: &Api) {
    let swap = |path| json!({ "drive_id": "d", "path_on_host": path });
    let mut expect = |text: &str| {
        let look =
            "cat /sys/block/vda/size; dd if=/dev/vda bs=512 count=1 iflag=direct | head -n 1";
        eventually("the disk to change", || guest.run(look), |now| now == text);
    };
    refused(api, "PATCH /drives/d", swap("/tmp/absent"), "cannot open the disk");
    expect("2048\nfirst\n");
    api.change("PATCH", "/drives/d", swap("/tmp/b/disk"));
    expect("4096\nsecond\n");
    host::change("truncate -s 4M /tmp/b/disk");
    api.change("PATCH", "/drives/d", swap("/tmp/b/disk"));
    expect("8192\nsecond\n");
    guest.run("echo written | dd of=/dev/vda conv=fsync");
    assert!(fs::read("/tmp/b/disk").unwrap().starts_with(b"written"));
    assert!(fs::read("/tmp/a/disk").unwrap().starts_with(b"first"));
    assert_eq!(api.get("/vm/config")["drives"][0]["path_on_host"], "/tmp/b/disk");
}

fn limit_the_disk(guest: &mut Shell, api: &Api) {
    let limit = |limiter| {
        api.change("PATCH", "/drives/d", json!({ "drive_id": "d", "rate_limiter": limiter }))
    };
    let start = api.status("/disk_read_bytes");
    let read = || (api.status("/disk_read_bytes") - start) / 4096;
    let stalls_at = |blocks| {
        eventually("the allowance to be used", read, |&now| now >= blocks);
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(read(), blocks);
    };
    limit(json!({ "ops": allowance(10) }));
    guest.begin("dd if=/dev/vda of=/dev/null bs=4k count=100 iflag=direct");
    stalls_at(10);
    limit(json!({ "ops": allowance(0), "bandwidth": allowance(20 * 4096) }));
    stalls_at(30);
    limit(json!({ "bandwidth": { "size": 10 * 4096, "refill_time": 100 } }));
    assert_eq!((guest.finish(TIMEOUT).status, read()), (Some(0), 100));
}

fn limit_the_network(guest: &mut Shell, api: &Api) {
    guest.run("echo 1 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up");
    let mut replies = || guest.run("ping -c 8 -i 0.1 -W 2 10.0.0.1 | grep -c 'bytes from' || true");
    assert_eq!(replies(), "8\n");
    for direction in ["rx_rate_limiter", "tx_rate_limiter"] {
        let limit = |size| {
            let body = json!({ "iface_id": "n", direction: { "ops": allowance(size) } });
            api.change("PATCH", "/network-interfaces/n", body);
        };
        limit(3);
        // An ARP packet may take one of the tokens.
        let limited = replies();
        assert!(["2\n", "3\n"].contains(&limited.as_str()), "{direction}: {limited}");
        limit(0);
        assert_eq!(replies(), "8\n");
    }
    api.change("PUT", "/actions", json!({ "action_type": "FlushMetrics" }));
    let lines = fs::read_to_string("/tmp/metrics").unwrap();
    let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let read: u64 = lines.map(|line| line["block"]["read_bytes"].as_u64().unwrap()).sum();
    assert_eq!(read, api.status("/disk_read_bytes"));
}
