//! Debian's unmodified kernel, with its own virtio_balloon driver.

use ebb_integration_tests::lab::Shell;
use ebb_integration_tests::{MIB, eventually, linux};

/// Fills and frees `mib` in the guest, and waits for 85% of that to leave the monitor.
pub fn fill_and_free(guest: &mut Shell, mib: u64) {
    guest.run(&format!("dd if=/dev/zero of=/tmp/fill bs=1M count={mib}"));
    let full = guest.monitor.resident();
    assert!(full > mib * MIB, "{full}");
    guest.run("rm /tmp/fill");
    eventually(
        "85% to return",
        || guest.monitor.resident(),
        |&now| now <= full - mib * MIB / 100 * 85,
    );
}

#[test]
fn linux_boots_from_its_vmlinuz_reports_what_it_frees_and_powers_off() {
    linux::with_kvm(|| {
        let mut guest = linux::boot("--memory 1G", "");
        assert!(guest.run("uname -r").starts_with("6.12."));
        assert!(
            guest
                .run("readlink /sys/bus/virtio/devices/virtio0/driver")
                .ends_with("/virtio_balloon\n")
        );
        let kept = guest.run("head -c 8000000 /dev/urandom >/tmp/kept; md5sum /tmp/kept");
        fill_and_free(&mut guest, 512);
        assert_eq!(guest.run("md5sum /tmp/kept"), kept);
        assert_eq!(guest.run("dmesg | grep -E 'ACPI.*(Error|Warning)|Firmware Bug' || true"), "");
        guest.begin("poweroff -f");
        guest.monitor.succeed();
    });
}

#[test]
fn linux_reports_with_init_on_free_and_after_reloading_its_driver() {
    linux::with_kvm(|| {
        let mut guest = linux::boot("--memory 512M --advice dontneed", "init_on_free=1");
        assert!(guest.run("dmesg | grep auto-init").contains("heap free:on"));
        fill_and_free(&mut guest, 256);
        guest.run("rmmod virtio_balloon; insmod /modules/virtio_balloon.ko");
        fill_and_free(&mut guest, 256);
        guest.begin("reboot -f");
        guest.monitor.succeed();
    });
}
