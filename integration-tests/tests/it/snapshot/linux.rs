//! Clones of stock Linux.

use std::io::Read;
use std::path::Path;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Clock, Lab, Shell, host};
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::service::Service;
use ebb_integration_tests::vsock::{self, Port, check_echo, connect};
use ebb_integration_tests::{MIB, eventually, linux, number_after, page_cache};

use super::{filled, finish, restore, save};

/// A script that keeps both vCPUs and the disk busy until `/tmp/stop` exists. It creates
/// `/tmp/wrong` if it ever reads back wrong data.
const JOB: &str = "cd /tmp; sum=$(md5sum <data)
    check() { until [ -e stop ]; do [ \"$($1 | md5sum)\" = \"$sum\" ] || touch wrong; done; }
    through_disk() { dd if=data of=/dev/vda bs=1M oflag=direct; dd if=/dev/vda bs=1M count=2 iflag=direct; }
    (check through_disk & check 'cat data'; wait; touch done) >/dev/null 2>&1 &";

/// A script that lets [`JOB`] run a little longer, stops it, and fails if it has read wrong data.
const STOP_JOB: &str =
    "cd /tmp; sleep 2; touch stop; until [ -e done ]; do sleep 0.2; done; [ ! -e wrong ]";

#[test]
fn lab_clones_of_linux_finish_its_job_with_their_own_disk_tap_vsock_and_random_numbers() {
    let prepare = |lab: &mut Lab| {
        vsock::provide(lab, Path::new(env!("CARGO_BIN_EXE_vsock")));
        lab.clock = Clock::Real { cpus: 2 };
    };
    lab::inside_with(prepare, || {
        host::change(
            "load tun; for n in 0 1 2; do tunctl -t tap$n; done; truncate -s 16M /tmp/disk",
        );
        // With `init_on_free`, Linux counts on reported pages reading as zeros.
        let flags = "--name parent --cpus 2 --disk /tmp/disk --net tap0 --vsock /tmp/v0";
        let mut parent = linux::boot(flags, "init_on_free=1 page_reporting.page_reporting_order=0");
        vsock::serve(&mut parent);
        parent.run(&format!(
            "ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up; head -c 2097152 /dev/urandom >/tmp/data
             {} >/tmp/large; cat /proc/sys/kernel/random/uuid",
            linux::yes(60_000_000)
        ));
        output_of(&mut ebb("balloon parent 101M"));
        let mut open = connect(Path::new("/tmp/v0"), Port::Echo).unwrap();
        // Whatever else Linux logs as it boots, it must not complain of ebb's ACPI tables.
        assert_eq!(
            parent.run(
                "dmesg | grep -E 'ACPI (BIOS )?(Error|Warning)|WARNING.*(acpi|vmgenid)' || true"
            ),
            ""
        );
        // Clear the kernel's log, so that later checks see only what follows the boot.
        parent.run("dmesg -c >/dev/null");
        parent.run(JOB);
        let uptime = |guest: &mut Shell| {
            number_after::<f64>(&guest.run("echo up $(cat /proc/uptime)"), "up")
        };
        let before = uptime(&mut parent);
        save("parent", Path::new("/tmp/saved"));
        check_echo(&open, 1, 1);
        drop(parent);
        assert_eq!(open.read(&mut [0]).unwrap(), 0);

        let numbers = [1, 2].map(|n| {
            let flags = format!("--name clone{n} --ephemeral --net tap{n} --vsock /tmp/v{n}");
            let mut clone = Shell { vmm: restore(Path::new("/tmp/saved"), &flags) };
            let api = Api::of(&format!("clone{n}"));
            check_echo(&connect(Path::new(&format!("/tmp/v{n}")), Port::Echo).unwrap(), n, 4);
            let number = clone.run("head -c 16 /dev/urandom | md5sum");
            assert!(clone.run("dmesg").contains("crng reseeded due to virtual machine fork"));
            assert!(uptime(&mut clone) >= before);
            clone.run(STOP_JOB);
            // The guest's vsock server has a thread for each connection. Once the parent's
            // connection has been reset, only the main thread and the three listeners are left.
            let threads = || clone.run("ls /proc/$(pidof vsock)/task | wc -l");
            eventually("the parent's connection to be reset", threads, |count| count == "4\n");

            host::change(&format!("ip addr add 10.0.0.1/24 dev tap{n}; ip link set tap{n} up"));
            clone.run("ping -c 1 -W 20 10.0.0.1");
            host::change(&format!("ip addr flush dev tap{n}"));
            assert_eq!(api.status("/balloon/actual_bytes"), 101 * MIB);
            output_of(&mut ebb(&format!("balloon clone{n} 0")));
            eventually(
                "statistics",
                || api.get("/balloon/statistics"),
                |now| now["actual_mib"] == 0 && now["free_memory"].is_u64(),
            );

            clone.run("dd if=/dev/zero of=/tmp/large bs=1M count=57 conv=notrunc");
            let reported = api.status("/discards/reported_bytes");
            let private = api.status("/resident_bytes");
            clone.run("rm /tmp/large");
            eventually(
                "its copies to be freed",
                || api.status("/resident_bytes"),
                |&now| now + 40 * MIB < private,
            );
            assert!(
                api.status("/discards/reported_bytes") > reported
                    && clone.vmm.mappings().len() < 8000
            );
            clone.run(&format!("{} >/tmp/again", linux::yes(30_000_000)));
            clone.run("! dmesg | grep -E 'BUG|Call Trace'");
            clone.begin("poweroff -f");
            assert_eq!(clone.vmm.wait().status, Some(0));
            number
        });
        assert_ne!(numbers[0], numbers[1]);
    });
}

#[test]
fn lab_swapped_memory_is_saved_and_what_clones_share_is_counted_once_and_not_paged_out() {
    lab::inside_with(
        |lab| lab.disk_mib = Some(1024),
        || {
            host::prepare_for_reclaim(host::Lru::Generations);
            let folder = Path::new("/saved");
            let parent = filled("--name parent");
            output_of(&mut ebb("park parent"));
            assert!(parent.swapped() > 60 * MIB);
            save("parent", folder);
            drop(parent);

            let clones =
                ["a", "b"].map(|name| restore(folder, &format!("--name {name} --cgroup guests")));
            // Saving the clone reads all of its memory, which maps every page of the shared file.
            save("a", Path::new("/again"));
            output_of(&mut ebb("park a"));
            assert!(page_cache::cached(&folder.join("memory")) >= 64 * MIB);
            let service = Service::start("");
            let figure = |name: &str| {
                let page = service.scrape();
                page.contains(name).then(|| number_after::<f64>(&page, name) / MIB as f64)
            };
            let shared = eventually(
                "the service",
                || figure("\nebb_guest_shared_bytes{vm=\"b\"}"),
                |now| *now >= Some(64.0),
            );
            assert!(
                figure("\nebb_guest_charged_bytes{vm=\"b\"}")
                    < shared.map(|shared| shared / 2.0 + 12.0)
            );
            clones.into_iter().for_each(finish);
        },
    );
}
