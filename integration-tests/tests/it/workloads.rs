//! Stock Linux doing real work, from a root disk and over a network.

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Lab, Root, host};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::{MIB, eventually, linux, number_after, trials};

use crate::storage::assert_is_unmounted_with;

fn with_redis_disk(lab: &mut Lab) {
    linux::provide(lab);
    lab.root.add_programs(&["redis-cli"]);
    let mut initramfs = linux::root();
    initramfs.add("/switch-to-root-disk", "");
    lab.root.add(linux::INITRAMFS, initramfs.archive());

    let mut disk = Root::new(lab::Kernel::Cloud, &[], &["button", "evdev"]);
    // Debian's server is this program under another name.
    disk.add_program("/bin/redis-server", &lab::program("redis-check-rdb"));
    lab.root.add("/root.ext4", disk.ext4(64));
}

#[test]
fn lab_redis_on_a_root_disk_serves_over_tap_and_gives_back_what_it_drops() {
    lab::inside_with(with_redis_disk, || {
        host::change(
            "load tun; tunctl -t tap0; ip addr add 192.0.2.1/24 dev tap0; ip link set tap0 up",
        );
        let mut guest = linux::boot(
            "--name db --memory 1G --cpus 2 --disk /root.ext4 --net tap0,mac=02:00:00:00:00:07",
            // ebb's default command line has this setting, and the test's command line replaces
            // that one.
            "sysctl.vm.percpu_pagelist_high_fraction=256",
        );
        crate::bad_input::refuses(&mut ebb("run --net tap0"), 1, &["another guest has it"]);
        assert!(guest.run("grep ' / ' /proc/mounts").starts_with("/dev/vda / ext4 rw"));
        let topology = "cd /sys/devices/system/cpu; cat online; cd cpu1/topology; cat core_id package_cpus_list thread_siblings_list";
        assert_eq!(guest.run(topology), "0-1\n1\n0-1\n1\n");
        assert_eq!(
            guest.run("cat /sys/class/net/eth0/address; head -c 600 /dev/hwrng | wc -c"),
            "02:00:00:00:00:07\n600\n"
        );
        guest.run("ip addr add 192.0.2.2/24 dev eth0; ip link set eth0 up
                   redis-server --protected-mode no --save '' --enable-debug-command yes --daemonize yes");
        let redis = |command: &str| shell(&format!("redis-cli -h 192.0.2.2 {command}"));
        eventually(
            "Redis",
            || shell("redis-cli -h 192.0.2.2 ping || true"),
            |reply| reply == "PONG\n",
        );

        // The kept half and the dropped half each have 16 values of 8 MiB. Every value is the same
        // random data, with its own number written over the first four bytes.
        shell("dd if=/dev/urandom of=/tmp/value bs=1M count=8");
        redis("-x set seed </tmp/value");
        for half in ["kept", "dropped"] {
            redis(&format!(
                "eval \"for n = 1, 16 do redis.call('copy', 'seed', '{half}' .. n); redis.call('setrange', '{half}' .. n, 0, 1000 + n) end\" 0"
            ));
        }
        let full = guest.vmm.resident();
        redis("eval \"for n = 1, 16 do redis.call('del', 'dropped' .. n) end\" 0");
        redis("memory purge");
        // Only a quarter of the dropped 128 MiB has to return. How much more does depends on where
        // Linux has put the pages that are still in use.
        let returned = || full.saturating_sub(guest.vmm.resident()) / MIB;
        eventually("a quarter of that to return", returned, |&mib| mib >= 32);
        let expected = shell(
            "for n in $(seq 1001 1016); do printf $n; tail -c +5 /tmp/value; echo; done | md5sum",
        );
        assert_eq!(redis("mget $(seq 1 16 | sed s/^/kept/) | md5sum"), expected);

        println!("{} MiB returned", returned());

        // Packets larger than the link's 1,500 bytes show that segmentation was offloaded, both
        // ways.
        let counter = |name: &str| {
            shell(&format!("cat /sys/class/net/tap0/statistics/{name}"))
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        assert!(counter("rx_bytes") / counter("rx_packets") > 1514);
        let bytes = counter("tx_bytes");
        let packets = counter("tx_packets");
        redis("-x set probe </tmp/value");
        let mean = (counter("tx_bytes") - bytes) / (counter("tx_packets") - packets);
        assert!(mean > 1514, "{mean} bytes in a packet");

        crate::control::openapi::check_every_get(&Api::of("db"));
        // The guest starts to listen for the power button only after the first press, so `ebb stop`
        // has to press it again.
        guest.run(
            "(sleep 3; load evdev button; dd if=/dev/input/event1 bs=24 count=1
              echo pressed-and-saved >/note; poweroff -f) >/dev/null 2>&1 &",
        );
        assert_eq!(output_of(&mut ebb("stop db --timeout 2m")), "db has shut down\n");
        guest.vmm.succeed();
        shell("grep -q pressed-and-saved /root.ext4");
    });
}

#[test]
fn lab_trim_returns_the_page_cache_and_leaves_the_guest_as_it_was() {
    let prepare = |lab: &mut Lab| {
        linux::provide(lab);
        lab.root.add("/data.ext4", Root::new(lab::Kernel::Cloud, &[], &[]).ext4(512));
    };
    lab::inside_with(prepare, || {
        let mut guest = linux::boot("--name ci --memory 1G --disk /data.ext4", "");
        let fresh = guest.vmm.resident();
        guest.run("mkdir /data; mount /dev/vda /data; dd if=/dev/zero of=/data/file bs=1M count=400 oflag=direct
                   sleep 9999 >/dev/null 2>&1 &");
        let state = "grep MemTotal /proc/meminfo; grep oom_kill /proc/vmstat; pidof sleep";
        let before = guest.run(state);
        // Trims the guest. Returns the VMM's resident bytes before the trim, and some seconds after
        // it.
        let trim = |vmm: &Running| {
            let full = vmm.resident();
            println!("{}", output_of(&mut ebb("trim ci")));
            assert_eq!(Api::of("ci").get("/ebb/v1/guest")["balloon"]["actual_bytes"], 0);
            let trimmed = vmm.resident();
            // Neither the VMM's own check for refilled blocks nor khugepaged may undo the gain.
            std::thread::sleep(std::time::Duration::from_secs(6));
            host::run_khugepaged();
            let later = vmm.resident();
            let figures = format!(
                "fresh, full, trimmed, later: {:?} MiB",
                [fresh, full, trimmed, later].map(|bytes| bytes / MIB)
            );
            println!("{figures}");
            assert!(later <= trimmed + 8 * MIB, "{figures}");
            (full, later)
        };

        guest.run(trials::linux::FRAGMENT);
        let (full, left) = trim(&guest.vmm);
        assert!(full >= fresh + 140 * MIB && left <= fresh + 32 * MIB, "{fresh} when fresh");

        guest.run("cat /data/file >/dev/null");
        assert!(number_after::<u64>(&guest.run("cat /proc/meminfo"), "\nCached:") > 400 << 10);
        let (full, left) = trim(&guest.vmm);
        assert!(left <= full - 320 * MIB);
        assert_eq!(guest.run(state), before);

        // Nothing in this guest handles the power button, and Ctrl-Alt-Del is made to signal only
        // `sleep`. So `ebb stop` has to use force, and must still save the unsynced write.
        guest.run("cd /proc/sys/kernel; echo 0 >ctrl-alt-del; pidof sleep >cad_pid");
        guest.run("printf 'last %s' words >/data/note");
        assert_eq!(output_of(&mut ebb("stop ci --timeout 1s")), "ci was stopped by force\n");
        assert_eq!(guest.vmm.wait().status, Some(1));
        assert_is_unmounted_with("/data.ext4".as_ref(), "last words");
    });
}
