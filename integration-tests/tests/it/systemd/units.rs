//! The packaged units, from their installation to their removal.

use std::fs;

use ebb_integration_tests::environment::checkout;
use ebb_integration_tests::lab::{self, Lab, Shell};
use ebb_integration_tests::process::shell;
use ebb_integration_tests::{libvirt, product};
use serde_json::json;

use super::{boot, commands, wait_for};
use crate::image::archives::docker_archive;
use crate::packaging::PACKAGE;

const INSTALL: &str = include_str!("../../../../docs/install.md");
const OTHER_VMMS: &str = include_str!("../../../../docs/other-vmms.md");
const RELEASE: &str = "041fbe2";

const DOMAIN: &str = "<domain type='kvm'><name>domain</name><memory unit='MiB'>128</memory>
    <os><type machine='pc'>hvm</type><kernel>/srv/guest</kernel></os>
    <devices><controller type='usb' model='none'/><memballoon model='virtio'/></devices></domain>";

/// The job of a guest that holds a write in its page cache, and that ends when it is told to.
const JOB: &str = "trap 'exit 0' TERM; echo 360000 >/proc/sys/vm/dirty_writeback_centisecs
    exec 3>/dev/vdb; echo the last words >&3; echo written; busybox sleep 1d & wait";

/// systemd runs this just before it turns the host off.
const LAST_STEP: &str = "#!/bin/sh
    echo 3 >/proc/sys/vm/drop_caches; echo \"the disk has: $(head -n 1 /var/lib/ebb/data.img)\" >/dev/console";

/// Returns the package, with the binary and the units of [`RELEASE`].
fn released_package() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("ebb.deb"), &*PACKAGE).unwrap();
    shell(&format!(
        "cd '{}'; dpkg-deb -R ebb.deb root; cp '{}' root/usr/bin/ebb; git -C '{}' archive {RELEASE} packaging | tar -x
         cp packaging/*.service root/usr/lib/systemd/system; cp packaging/ebb.tmpfiles root/usr/lib/tmpfiles.d/ebb.conf
         dpkg-deb --root-owner-group -Znone -b root ebb.deb",
        folder.path().display(),
        product::released_binary(RELEASE).display(),
        checkout().display()
    ));
    fs::read(folder.path().join("ebb.deb")).unwrap()
}

fn image() -> Vec<u8> {
    let busybox = lab::packaged("busybox", "busybox");
    let layer = tempfile::NamedTempFile::new().unwrap();
    shell(&format!(
        "tar -cf '{}' -C '{}/..' bin",
        layer.path().display(),
        busybox.parent().unwrap().display()
    ));
    docker_archive(&[fs::read(layer).unwrap()], |config| {
        config["config"] = json!({ "Cmd": ["/bin/busybox", "sh", "-c", JOB] })
    })
}

fn provide(lab: &mut Lab) {
    libvirt::provide(lab);
    for unit in [
        "libvirtd.service",
        "virtlogd.socket",
        "virtlogd.service",
        "virtlockd.socket",
        "virtlockd.service",
    ] {
        lab.root.add(
            format!("/lib/systemd/system/{unit}"),
            fs::read(lab::packaged("libvirt-units", unit)).unwrap(),
        );
    }
    crate::image::registry::provide_registry(lab);
    lab.root.install_kernel(lab.root.kernel());
    lab.root.add("/job.tar", image());
    lab.root.add("/released.deb", released_package());
    lab.root.add("/lib/systemd/system-shutdown/last-step", LAST_STEP);
    lab.root.add_programs(&["curl"]);
}

fn pid_of(host: &mut Shell, unit: &str) -> String {
    let pid = host.run(&format!("systemctl show -P MainPID {unit}"));
    assert_ne!(pid, "0\n", "{}", host.run(&format!("journalctl -u {unit}")));
    pid
}

#[test]
fn lab_the_units_start_recover_upgrade_and_are_removed() {
    let mut lab = Lab::default();
    provide(&mut lab);
    let mut host = boot(lab);
    host.run("dpkg -i /released.deb");
    host.run(commands(INSTALL, "enable --now"));
    wait_for(&mut host, "ebb why web; journalctl -u ebb-guest@web | grep -q filled");

    an_upgrade_restarts_only_the_service(&mut host);
    host.run("systemctl restart ebb-guest@web");
    wait_for(&mut host, "ebb why web");
    an_upgrade_restarts_only_the_service(&mut host);
    wait_for(&mut host, "ebb why web");

    for unit in ["ebb-host", "ebb-guest@web"] {
        let pid = pid_of(&mut host, unit);
        host.run(&format!("kill -9 {pid}"));
        wait_for(&mut host, &format!("[ $(systemctl show -P NRestarts {unit}) = 1 ]; ebb why web"));
    }
    let limit = "systemctl set-property ebb.slice MemoryMax=24G";
    assert!(INSTALL.contains(limit));
    assert_eq!(
        host.run(&format!("{limit}; cat /sys/fs/cgroup/ebb.slice/memory.max")),
        format!("{}\n", 24_u64 << 30)
    );
    a_block_device_needs_a_line_in_the_unit(&mut host);
    the_service_starts_after_libvirt_and_manages_qemu(&mut host);

    host.run(
        r#"dpkg --purge ebb; ! pidof ebb || exit 1; [ -e /etc/ebb/web.conf ]; [ -d /var/lib/ebb ]
           [ -z "$(find /etc/systemd/system/*.wants -name 'ebb*'; systemctl --failed --no-legend 'ebb*')" ]"#,
    );
    a_job_is_pulled_in_the_sandbox_and_keeps_its_writes_when_the_host_shuts_down(host);
}

fn an_upgrade_restarts_only_the_service(host: &mut Shell) {
    let [service, guest] = ["ebb-host", "ebb-guest@web"].map(|unit| pid_of(host, unit));
    host.run("dpkg -i /ebb.deb");
    wait_for(host, "curl -sSf --unix-socket /run/ebb/_host.sock host/metrics");
    assert_ne!(pid_of(host, "ebb-host"), service);
    assert_eq!(pid_of(host, "ebb-guest@web"), guest);
}

fn a_block_device_needs_a_line_in_the_unit(host: &mut Shell) {
    host.run(
        r#"load null_blk; udevadm settle; chown ebb /dev/nullb0
           echo 'EBB_FLAGS="--disk /dev/nullb0 --workload burst,size=8M,hold=1h"' >/etc/ebb/block.conf; systemctl start ebb-guest@block"#,
    );
    wait_for(host, "journalctl -u ebb-guest@block | grep -q 'nullb0.*not permitted'");
    host.run(
        r"printf '[Service]\nDeviceAllow=/dev/nullb0 rw\n' >/tmp/line; systemctl stop ebb-guest@block
          SYSTEMD_EDITOR='cp /tmp/line' systemctl edit ebb-guest@block >/dev/console 2>&1
          systemctl reset-failed; systemctl start ebb-guest@block",
    );
    wait_for(host, "ebb why block");
}

fn the_service_starts_after_libvirt_and_manages_qemu(host: &mut Shell) {
    host.run(
        "useradd -r libvirt-qemu; systemctl stop ebb-host; systemctl --no-block start libvirtd",
    );
    host.run(commands(OTHER_VMMS, "/etc/default/ebb-host"));
    host.run(
        "[ $(systemctl show -P ActiveEnterTimestampMonotonic libvirtd) -lt $(systemctl show -P ExecMainStartTimestampMonotonic ebb-host) ]
         systemctl is-active libvirtd",
    );
    host.run(&format!("ebb guest-image >/srv/guest; echo \"{DOMAIN}\" >/srv/domain.xml; virsh create /srv/domain.xml"));
    wait_for(host, "ebb why domain");

    let qemu = commands(OTHER_VMMS, "systemd-run").split(" &\n").next().unwrap();
    host.run(&format!(
        "cd /srv; truncate -s 1M db.img; {qemu} -display none -nic none -vga none >/srv/log 2>&1 &"
    ));
    host.run(r#"echo 'EBB_HOST_FLAGS="--manage qemu=/run/guests/*.qmp"' >/etc/default/ebb-host; systemctl restart ebb-host"#);
    wait_for(host, "ebb why db");
    host.run("kill $(pidof qemu-system-x86_64); systemctl stop libvirtd");
}

fn a_job_is_pulled_in_the_sandbox_and_keeps_its_writes_when_the_host_shuts_down(mut host: Shell) {
    host.run("dpkg -i /ebb.deb; systemd-run docker-registry serve /registry.yml");
    wait_for(
        &mut host,
        "skopeo copy -q --dest-tls-verify=false docker-archive:/job.tar docker://127.0.0.1:5000/job:1",
    );
    host.run(
        r#"truncate -s 1M /var/lib/ebb/data.img; chown ebb /var/lib/ebb/data.img
           echo 'EBB_FLAGS="--disk data.img --image 127.0.0.1:5000/job:1"' >/etc/ebb/job.conf; systemctl start ebb-host ebb-guest@job"#,
    );
    wait_for(&mut host, "journalctl -u ebb-guest@job | grep -q ': written'; ebb why job");
    host.run("find /var/cache/ebb -name '*.erofs' | grep .; [ $(grep -c words /var/lib/ebb/data.img) = 0 ]");
    host.begin("systemctl poweroff");
    let line = host.vmm.expect("the disk has:");
    assert!(line.contains("the disk has: the last words"), "{line}");
}
