//! Disks: their locks and options, flushes, discards, and a host file system that is full or fails.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, host, with_kvm};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::{TIMEOUT, eventually, firecracker, linux, page_cache};
use serde_json::json;

use crate::bad_input::refuses;

#[test]
fn a_disk_has_one_writer_or_many_readers() {
    with_kvm(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let disk = file.path().display();
        let assert_in_use = |option| {
            refuses(&mut ebb(&format!("run --disk {disk}{option}")), 1, &["in use by a guest"])
        };
        let writer = crate::control::start("writer", &format!("--disk {disk}"));
        assert_in_use("");
        assert_in_use(",ro");
        drop(writer);
        let _readers =
            ["a", "b"].map(|name| crate::control::start(name, &format!("--disk {disk},ro")));
        assert_in_use("");
    });
}

#[test]
fn a_missing_disk_or_tap_is_explained() {
    refuses(&mut ebb("run --disk /no/such/image"), 1, &["cannot open the disk", "No such file"]);
    refuses(&mut ebb("run --disk /,ro"), 1, &["not a file or a block device"]);
    refuses(
        &mut ebb("run --net ebb-no-such-tap"),
        1,
        &["no tap device", "ip tuntap add ebb-no-such-tap"],
    );
    refuses(&mut ebb("run --net tap0,mac=01:00:00:00:00:01"), 2, &["multicast"]);
    refuses(&mut ebb(&format!("run {}", "--disk a ".repeat(17))), 2, &["at most 16"]);
}

fn flushes_wait_for_the_sync_writes_wait_for_room_and_a_failed_sync_is_an_io_error() {
    host::change(
        "mkdir /small; mount -t tmpfs -o size=1M tmpfs /small; cd /tmp; rm -f a b; truncate -s 8M a b /small/c; yes | head -c 4096 >ro",
    );
    let mut guest = linux::boot(
        "--name disks --disk /tmp/a --disk /tmp/ro,ro --disk /small/c --disk /tmp/b --disk /ext4",
        "",
    );
    let stderr_of = |guest: &mut lab::Shell, script: &str| guest.try_run(script, TIMEOUT).stderr;
    assert_eq!(
        guest.run("cd /sys/block; cat vda/queue/write_cache vda/size vdb/ro vdd/serial"),
        "write back\n16384\n1\ndisk3"
    );
    assert_eq!(guest.run("head -c 4 /dev/vdb"), "y\ny\n");
    assert!(stderr_of(&mut guest, "dd if=/dev/zero of=/dev/vdb count=1").contains("not permitted"));
    let digest = guest.run("head -c 4194304 /dev/urandom >/tmp/large; md5sum </tmp/large");
    guest.begin("dd if=/tmp/large of=/dev/vdc bs=1M oflag=direct");
    eventually(
        "the disk to be full",
        || Api::of("disks").get("/ebb/v1/guest"),
        |status| status["disk_full"] == true,
    );
    host::change("mount -o remount,size=5M /small");
    assert_eq!(guest.finish(TIMEOUT).status, Some(0));
    assert_eq!(shell("head -c 4194304 /small/c | md5sum"), digest);
    assert_eq!(guest.vmm.log().matches("No space left").count(), 1);

    let thread_of = |guest: &lab::Shell, name: &str| {
        let tasks = procfs::process::Process::new(guest.vmm.pid()).unwrap().tasks().unwrap();
        tasks.map(Result::unwrap).find(|task| task.stat().unwrap().comm == name).unwrap().tid
    };
    let trace = |thread: i32, injection: &str| {
        let arguments = format!(
            "-y -o /tmp/trace -e trace=pwritev2,fdatasync,write -e inject=fdatasync:{injection} -p {thread}"
        );
        let strace = Running::start(Command::new("strace").args(arguments.split(' ')));
        strace.expect_log("attached");
        strace
    };
    let detach = |strace: Running| {
        strace.signal(rustix::process::Signal::INT);
        strace.wait();
    };

    // A sync that fails once has lost data, so no later flush may succeed. strace injects the error
    // by replacing the system call with another, which the VMM's seccomp filter must allow.
    let strace = trace(thread_of(&guest, "disk disk3"), "error=EIO:when=1:syscall=getpid");
    for _ in 0..2 {
        assert!(
            stderr_of(&mut guest, "dd if=/dev/zero of=/dev/vdd bs=4k count=1 conv=fsync")
                .contains("Input/output error")
        );
    }
    detach(strace);

    // strace delays the host's sync, and the guest's flush must wait for it.
    let written = guest.run("head -c 65536 /dev/urandom >/tmp/data; md5sum </tmp/data");
    let strace = trace(thread_of(&guest, "disk disk0"), "delay_exit=3s");
    let started = std::time::Instant::now();
    guest.run("dd if=/tmp/data of=/dev/vda bs=64k oflag=direct conv=fsync");
    assert!(started.elapsed().as_secs() >= 3);
    detach(strace);
    let calls = fs::read_to_string("/tmp/trace").unwrap();
    let names: Vec<_> = calls.lines().filter_map(|call| Some(call.split_once('(')?.0)).collect();
    // Each `write` is to the irqfd, and tells the guest that a request has completed.
    assert_eq!(names, ["pwritev2", "write", "fdatasync", "write"], "{calls}");
    assert!(calls.contains("</tmp/a>)") && calls.contains("eventfd"), "{calls}");

    // This guest does not handle the power button, and Ctrl-Alt-Del would reset it at once. It
    // keeps writing to its page cache while it is stopped, and must still lose no write.
    guest.run("mkdir /m; mount /dev/vde /m");
    guest.begin("n=0; while echo $((n += 1)) >>/m/count; do echo wrote $n >/dev/console; sleep 0.1; done; sleep 999");
    guest.vmm.expect("wrote 1");
    guest.vmm.signal(rustix::process::Signal::TERM);
    let ended = guest.vmm.wait();
    assert_eq!(ended.status, Some(143));
    let last = ended.stdout.lines().rev().find_map(|line| line.strip_prefix("wrote ")).unwrap();
    assert_is_unmounted_with("/ext4".as_ref(), "1\n2\n3\n");
    assert_eq!(shell(&format!("grep -cx {last} /ext4")), "1\n");
    assert_eq!(shell("head -c 65536 /tmp/a | md5sum"), written);
    output_of(&mut ebb("run --disk /tmp/a --workload burst,size=2M,hold=0,idle=0,rounds=1"));
}

#[test]
fn disk_options_have_several_spellings_and_a_path_may_have_commas() {
    lab::with_kvm_and(&["curl"], || {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name).display().to_string();
        ["a.img", "b,readonly"].iter().for_each(|name| fs::write(path(name), [0; 512]).unwrap());
        for (flag, file, is_read_only) in [
            ("a.img,readonly", "a.img", true),
            ("a.img,RO", "a.img", true),
            ("a.img,read-only=on,nodiscard", "a.img", true),
            ("a.img,readonly=off", "a.img", false),
            ("b,readonly", "b,readonly", false),
            ("b,readonly,ro", "b,readonly", true),
        ] {
            let (_guest, api) = crate::control::start("spelled", &format!("--disk {}", path(flag)));
            let drive = &api.get("/vm/config")["drives"][0];
            assert!(
                drive["path_on_host"] == path(file) && drive["is_read_only"] == is_read_only,
                "{flag}: {drive}"
            );
        }
        refuses(
            ebb("run --disk").arg(path("a.img,cache=none,ro")),
            2,
            &["\"cache=none\" is not an option"],
        );
    });
}

#[test]
fn lab_linux_uses_disks() {
    let prepare = |lab: &mut lab::Lab| {
        linux::provide(lab);
        lab.root.add_programs(&["strace"]);
        lab.disk_mib = Some(256);
        lab.root.add("/ext4", lab::Root::new(lab::Kernel::Cloud, &[], &[]).ext4(32));
    };
    lab::inside_with(prepare, || {
        linux_sees_a_disks_geometry_and_its_discards_make_the_image_sparse();
        flushes_wait_for_the_sync_writes_wait_for_room_and_a_failed_sync_is_an_io_error();
        in_firecrackers_place_a_full_disk_is_an_io_error();
        large_writes_bypass_the_hosts_cache_and_keep_their_order_with_small_ones();
    });
}

fn large_writes_bypass_the_hosts_cache_and_keep_their_order_with_small_ones() {
    host::change("truncate -s 4M /mixed");
    let mut guest = linux::boot("--disk /mixed", "");
    guest.run("head -c 4194304 /dev/urandom >/tmp/data");
    let mut write = |options: &str| guest.run(&format!("dd of=/dev/vda oflag=direct {options}"));
    write("if=/dev/urandom bs=4k seek=3 count=8");
    assert!(page_cache::cached("/mixed".as_ref()) >= 32 << 10);
    write("if=/tmp/data bs=1M");
    assert!(page_cache::cached("/mixed".as_ref()) < 512 << 10);
    write("if=/dev/zero bs=512 seek=25 count=2");
    let expected =
        guest.run("dd if=/dev/zero of=/tmp/data seek=25 count=2 conv=notrunc; md5sum </tmp/data");
    assert_eq!(guest.run("dd if=/dev/vda bs=1M iflag=direct | md5sum"), expected);
    assert_eq!(shell("md5sum </mixed"), expected);
}

fn in_firecrackers_place_a_full_disk_is_an_io_error() {
    let (vmm, api) = firecracker::start(&mut ebb("firecracker"), "/tmp/api.sock".as_ref());
    api.change("PUT", "/boot-source", firecracker::linux());
    let drive = json!({ "drive_id": "c", "path_on_host": "/small/c", "is_root_device": false });
    api.change("PUT", "/drives/c", drive);
    firecracker::boot(&api);
    let mut guest = lab::Shell::attach(vmm);
    let ended = guest.try_run("dd if=/dev/zero of=/dev/vda bs=1M count=8 oflag=direct", TIMEOUT);
    assert!(ended.stderr.contains("Input/output error"), "{ended:?}");
    assert_eq!(guest.vmm.log().matches("No space left").count(), 1);
}

fn linux_sees_a_disks_geometry_and_its_discards_make_the_image_sparse() {
    host::add_swap();
    host::change(
        "cd /tmp; dd if=/dev/urandom of=a bs=1M count=8; cp a b; swapoff /dev/zram0; dd if=a of=/dev/zram0 bs=1M conv=fsync",
    );
    let file = json!({ "drives": [
        { "path_on_host": "/tmp/a" },
        { "path_on_host": "/tmp/b", "discard": false, "blk_size": 4096,
          "topology": { "physical_block_exp": 1, "alignment_offset": 0, "min_io_size": 2, "opt_io_size": 16 } },
        { "path_on_host": "/dev/zram0" },
    ]});
    fs::write("/tmp/vm.json", file.to_string()).unwrap();
    let mut guest = linux::boot("--config-file /tmp/vm.json", "");
    let sizes =
        "logical_block_size physical_block_size minimum_io_size optimal_io_size discard_max_bytes";
    assert_eq!(
        guest.run(&format!("cd /sys/block/vdb/queue; cat {sizes}")),
        "4096\n8192\n8192\n65536\n0\n"
    );

    let stored = || shell("stat -c %b /tmp/a; awk '{ print $1 }' /sys/block/zram0/mm_stat");
    assert_eq!(stored(), "16384\n8388608\n");
    guest.run("for disk in vda vdc; do blkdiscard -o 1048576 -l 6291456 /dev/$disk; done");
    assert_eq!(stored(), "4096\n2097152\n");
    let kept = "head -c 1048576 /tmp/b; head -c 6291456 /dev/zero; tail -c 1048576 /tmp/b";
    shell(&format!("({kept}) | cmp - /tmp/a"));
}

/// Checks that an ext4 image has no journal to replay, and has a file that starts with `text`.
#[track_caller]
pub fn assert_is_unmounted_with(image: &Path, text: &str) {
    const INCOMPATIBLE_FEATURES: usize = 1024 + 0x60;
    const NEEDS_RECOVERY: u8 = 4;
    let disk = fs::read(image).unwrap();
    assert!(
        disk.chunks(4096).any(|block| block.starts_with(text.as_bytes())),
        "{image:?} lost a write"
    );
    assert_eq!(disk[INCOMPATIBLE_FEATURES] & NEEDS_RECOVERY, 0, "{image:?} was not unmounted");
}
