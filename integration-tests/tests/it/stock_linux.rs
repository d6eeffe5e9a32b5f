//! Debian's unmodified kernel, with its own virtio_balloon driver.

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::Shell;
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::{MIB, eventually, linux};

/// Fills and frees `mib` in the guest, and waits for 85% of that to leave the VMM.
pub fn fill_and_free(guest: &mut Shell, mib: u64) {
    guest.run(&format!("dd if=/dev/zero of=/tmp/fill bs=1M count={mib}"));
    let full = guest.vmm.resident();
    assert!(full > mib * MIB, "{full}");
    guest.run("rm /tmp/fill");
    eventually("85% to return", || guest.vmm.resident(), |&now| now <= full - mib * MIB / 100 * 85);
}

#[test]
fn lab_linux_reports_inflates_and_gives_statistics() {
    linux::with_kvm(|| {
        linux_boots_from_its_vmlinuz_reports_what_it_frees_and_powers_off();
        linux_reports_with_init_on_free_and_after_reloading_its_driver();
        linux_inflates_deflates_gives_statistics_and_deflates_when_out_of_memory();
    });
}

fn linux_boots_from_its_vmlinuz_reports_what_it_frees_and_powers_off() {
    let mut guest = linux::boot("--memory 1G", "");
    assert!(guest.run("uname -r").starts_with("6.12."));
    assert!(
        guest.run("readlink /sys/bus/virtio/devices/virtio0/driver").ends_with("/virtio_balloon\n")
    );
    // Linux reads at most 256 bytes from its console for each interrupt, so the UART must interrupt
    // again while input is left.
    for length in [190, 200, 220, 390, 1000] {
        assert_eq!(guest.run(&format!("echo {}", "x".repeat(length))).len(), length + 1);
    }
    let kept = guest.run("dd if=/dev/urandom of=/tmp/kept bs=1M count=8; md5sum /tmp/kept");
    fill_and_free(&mut guest, 512);
    assert_eq!(guest.run("md5sum /tmp/kept"), kept);
    assert_eq!(guest.run("dmesg | grep -E 'ACPI.*(Error|Warning)|Firmware Bug' || true"), "");
    guest.begin("poweroff -f");
    guest.vmm.succeed();
}

fn linux_reports_with_init_on_free_and_after_reloading_its_driver() {
    let mut guest = linux::boot("--memory 512M --advice dontneed", "init_on_free=1");
    assert!(guest.run("dmesg | grep auto-init").contains("heap free:on"));
    fill_and_free(&mut guest, 256);
    guest.run("rmmod virtio_balloon; insmod /modules/virtio_balloon.ko");
    fill_and_free(&mut guest, 256);
    guest.begin("reboot -f");
    guest.vmm.succeed();
}

fn linux_inflates_deflates_gives_statistics_and_deflates_when_out_of_memory() {
    let mut guest = linux::boot("--name linux --memory 512M --no-reporting", "");
    let api = Api::of("linux");
    let total = guest.run("grep MemTotal /proc/meminfo");
    guest.run("dd if=/dev/zero of=/tmp/fill bs=1M count=300; rm /tmp/fill");
    let full = guest.vmm.resident();
    let await_balloon = |mib: u64| {
        eventually("the balloon", || api.get("/balloon/statistics"), |now| now["actual_mib"] == mib)
    };

    output_of(&mut ebb("balloon linux 300M"));
    await_balloon(300);
    eventually("the memory to leave", || guest.vmm.resident(), |&now| now < full - 200 * MIB);
    assert_eq!(guest.run("grep MemTotal /proc/meminfo"), total);
    let is_inflated =
        |now: &serde_json::Value| now["free_memory"].as_u64().is_some_and(|free| free < 180 * MIB);
    let statistics = eventually("statistics", || api.get("/balloon/statistics"), is_inflated);
    assert_eq!(statistics.as_object().unwrap().len(), 4 + 16, "{statistics}");
    assert_eq!(
        statistics["total_memory"],
        ebb_integration_tests::number_after::<u64>(&total, ":") * 1024
    );

    // Write more than the guest has free while the balloon's target is still set, so that the guest
    // has to deflate on OOM.
    let fill = "head -c 1048576 /dev/urandom >/tmp/one; for n in $(seq 200); do cp /tmp/one /tmp/fill$n; done";
    let check = "cd /tmp; for n in $(seq 1 9 200); do cmp one fill$n; done";
    guest.run(&format!("{fill}; {check}"));

    assert!(api.get("/balloon/statistics")["actual_mib"].as_u64().unwrap() < 300);
    assert_eq!(guest.run("grep oom_kill /proc/vmstat"), "oom_kill 0\n");

    // Unloading the driver empties the balloon. Once reloaded, the driver inflates to the same
    // target.
    guest.run("rmmod virtio_balloon");
    await_balloon(0);
    guest.run(&format!("{check}; rm fill*; insmod /modules/virtio_balloon.ko"));
    await_balloon(300);
    output_of(&mut ebb("balloon linux 0"));
    await_balloon(0);

    guest.begin("load pvpanic-mmio; echo c >/proc/sysrq-trigger");
    assert_eq!(guest.vmm.wait().status, Some(3));
}
