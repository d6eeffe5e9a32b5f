//! What flintlock and fireactions send, as their sources of 2026 have it. Only MMDS's address differs.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ebb_integration_tests::firecracker;
use ebb_integration_tests::lab::{self, COMMAND_LINE, Clock, Kernel, Lab, Root, Shell, host};
use ebb_integration_tests::linux;
use ebb_integration_tests::process::{Running, shell};
use ebb_integration_tests::product::{binary, runtime_dir};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::MMDS;
use super::mmds::{get_token, provide};

fn installed() -> Command {
    std::os::unix::fs::symlink(binary(), "/bin/firecracker").unwrap();
    let mut command = Command::new("/bin/firecracker");
    command.env("EBB_RUNTIME_DIR", runtime_dir());
    command
}

const USER_DATA: &str = "#cloud-config
users:
  - name: runner
write_files:
  - path: /etc/motd
    content: from MMDS
runcmd:
  - touch /ran
";

fn provide_cloud_image(lab: &mut Lab) {
    lab.root.add_kernel(Kernel::Cloud);
    lab.root.add_program("/sbin/ip", &lab::program("ip"));
    lab.root.add_modules(&["macvtap", "veth"]);
    let mut initramfs =
        Root::new(Kernel::Cloud, &["virtio_mmio", "virtio_blk", "virtio_net", "ext4"], &[]);
    initramfs.add("/switch-to-root-disk", "");
    lab.root.add(linux::INITRAMFS, initramfs.archive());
    let mut debian = Root::new(Kernel::Cloud, &[], &[]);
    debian.boot_systemd(
        "systemctl -q enable systemd-networkd cloud-init-local cloud-init cloud-config cloud-final",
    );
    lab.root.add("/guest/root.img", debian.ext4(400));
    lab.disk_mib = Some(1024);
    lab.clock = Clock::BENCHMARK;
}

/// flintlock writes two files, starts the VMM with no API, and ends it with `SIGHUP`. Its guests have
/// a tap for MMDS and a macvtap for the rest.
#[test]
fn lab_stock_cloud_init_configures_a_debian_guest_that_is_started_as_flintlock_does() {
    lab::inside_with(provide_cloud_image, || {
        host::change(
            "load tun macvtap veth; tunctl -t tap0; ip link set tap0 up
             /sbin/ip link add lan up type veth peer name router; /sbin/ip address add 10.0.0.1/24 dev router; ip link set router up
             /sbin/ip link add macvtap0 link lan address 02:00:00:00:00:02 up type macvtap mode bridge
             mkdir /state; touch /state/firecracker.log /state/firecracker.metrics",
        );
        let macvtap =
            format!("/dev/tap{}", shell("cat /sys/class/net/macvtap0/ifindex").trim_end());
        let network = json!({ "version": 2, "ethernets": {
            "eth0": { "match": { "macaddress": "aa:ff:00:00:00:01" }, "addresses": ["169.254.0.1/16"] },
            "eth1": { "match": { "macaddress": "02:00:00:00:00:02" }, "addresses": ["10.0.0.2/24"] },
        }});
        let boot_args = format!(
            "{COMMAND_LINE} reboot=k pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
             ds=nocloud-net;s=http://{MMDS}/latest/ network-config={}",
            STANDARD.encode(network.to_string())
        );
        let config = json!({
            "drives": [{ "drive_id": "root", "path_on_host": "/guest/root.img", "is_root_device": true, "is_read_only": false, "cache_type": "Unsafe" }],
            "boot-source": { "kernel_image_path": Kernel::Cloud.path(), "initrd_path": linux::INITRAMFS, "boot_args": boot_args },
            "logger": { "log_path": "/state/firecracker.log", "level": "Debug", "show_level": true, "show_log_origin": true },
            "machine-config": { "vcpu_count": 1, "mem_size_mib": 1024, "smt": true, "track_dirty_pages": false },
            "metrics": { "metrics_path": "/state/firecracker.metrics" },
            "mmds-config": { "version": "V1", "network_interfaces": ["eth0"], "ipv4_address": MMDS },
            "network-interfaces": [
                { "iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "AA:FF:00:00:00:01" },
                { "iface_id": "eth1", "host_dev_name": macvtap, "guest_mac": "02:00:00:00:00:02" },
            ],
            "vsock": { "vsock_id": "guest-agent", "guest_cid": 3, "uds_path": "/state/vsock" },
        });
        let metadata = json!({ "latest": {
            "meta-data": "instance_id: ns1/mvm0\nlocal-hostname: mvm0\nplatform: liquid_metal\n",
            "user-data": USER_DATA,
            "vendor-data": "#cloud-config\n{}\n",
        }});
        fs::write("/state/firecracker.cfg", config.to_string()).unwrap();
        fs::write("/state/metadata.json", metadata.to_string()).unwrap();
        let arguments = "--id 01FWVBD3PDQ8FHGSPKWVZ7J4YX --boot-timer --no-api \
                         --config-file /state/firecracker.cfg --metadata /state/metadata.json";
        let mut guest = Shell::attach(Running::start(installed().args(arguments.split(' '))));

        let wait = "until [ -e /run/cloud-init/result.json ] && [ -e /var/lib/cloud/instance/boot-finished ]; do sleep 1; done";
        guest.try_run(wait, Duration::from_secs(600));
        let result: Value =
            serde_json::from_str(&guest.run("cat /run/cloud-init/result.json")).unwrap();
        assert_eq!(result["v1"]["errors"], json!([]), "{result}");
        assert!(result["v1"]["datasource"].as_str().unwrap().contains(MMDS), "{result}");
        assert_eq!(
            guest.run("id -un runner; ls /ran; hostname; cat /etc/motd"),
            "runner\n/ran\nmvm0\nfrom MMDS"
        );
        guest.run("ping -c 1 10.0.0.1");

        guest.vmm.signal(Signal::HUP);
        assert_eq!(guest.vmm.wait().status, Some(129));
        let metrics: Value =
            serde_json::from_str(&shell("tail -n 1 /state/firecracker.metrics")).unwrap();
        assert!(metrics["net"]["tx_bytes_count"].as_u64() > Some(0), "{metrics}");
    });
}

/// fireactions sends these requests through firecracker-go-sdk, and its agent then reads its settings.
#[test]
fn lab_a_runner_that_is_started_as_fireactions_does_reads_its_settings() {
    lab::counted(provide, || {
        host::change(
            "load tun; tunctl -t tap0; ip link set tap0 up; mkdir /pool; truncate -s 1M /pool/rootfs",
        );
        File::create("/pool/runner.firecracker.log").unwrap();
        let (vmm, api) = firecracker::start(&mut installed(), "/pool/runner.sock".as_ref());
        let settings = json!({ "runner_id": "runner", "runner_jit_config": "e30=".repeat(1000), "hostname": "runner", "shutdown_on_exit": true });
        api.get("/machine-config");
        for (path, body) in [
            (
                "/logger",
                json!({ "level": "Debug", "log_path": "/pool/runner.firecracker.log", "show_level": true, "show_log_origin": false }),
            ),
            ("/machine-config", json!({ "mem_size_mib": 512, "vcpu_count": 1 })),
            ("/boot-source", firecracker::linux()),
            (
                "/drives/rootfs",
                json!({ "drive_id": "rootfs", "is_read_only": false, "is_root_device": true, "path_on_host": "/pool/rootfs" }),
            ),
            (
                "/network-interfaces/1",
                json!({ "guest_mac": "02:00:00:00:00:02", "host_dev_name": "tap0", "iface_id": "1" }),
            ),
            ("/vsock", json!({ "guest_cid": 3, "uds_path": "/pool/runner.vsock" })),
            (
                "/mmds/config",
                json!({ "ipv4_address": MMDS, "network_interfaces": ["1"], "version": "V2" }),
            ),
            ("/mmds", json!({ "latest": { "meta-data": { "fireactions": settings } } })),
            ("/actions", json!({ "action_type": "InstanceStart" })),
        ] {
            api.change("PUT", path, body);
        }
        let mut guest = Shell::attach(vmm);
        let read = guest.run(&format!(
            r#"ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up; ip route add {MMDS} dev eth0
               curl -sSf -H 'Accept: application/json' -H 'Accept-Encoding: gzip' -H "X-Metadata-Token: $({})" {MMDS}/latest/meta-data/fireactions"#,
            get_token()
        ));
        assert_eq!(serde_json::from_str::<Value>(&read).unwrap(), settings);
        guest.begin("reboot -f");
        guest.vmm.succeed();
    });
}
