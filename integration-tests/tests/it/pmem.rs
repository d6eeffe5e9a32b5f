//! pmem images, which guests map and share, and the host's page cache of writable disks.

use std::fs;
use std::path::Path;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Shell};
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::{MIB, TIMEOUT, debian, eventually, linux, number_after, page_cache};
use serde_json::{Value, json};

use crate::bad_input::refuses;
use crate::control::start;

#[test]
fn a_bad_pmem_image_is_explained() {
    let empty = tempfile::NamedTempFile::new().unwrap();
    refuses(
        &mut ebb("run --pmem /no/such/image"),
        1,
        &["cannot open the pmem image", "No such file"],
    );
    refuses(&mut ebb("run --pmem /"), 1, &["not a file or a block device"]);
    refuses(ebb("run --pmem").arg(empty.path()), 1, &["is empty"]);
}

#[test]
fn the_first_disk_or_pmem_image_is_the_root_and_a_mapped_image_has_no_writer() {
    lab::with_kvm_and(&["curl"], || {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, [1; 4096]).unwrap();
        let path = file.path().display();
        let pmem = format!("--pmem {path}");
        let disk = format!("--disk {path},ro");
        for (flags, is_pmem) in
            [(format!("{pmem} {disk}"), true), (format!("{disk} {pmem}"), false)]
        {
            let (_guest, api) = start("rooted", &flags);
            let config = api.get("/vm/config");
            assert_eq!(config["pmem"][0]["root_device"], is_pmem, "{config}");
            assert_eq!(config["drives"][0]["is_root_device"], !is_pmem, "{config}");
            crate::control::openapi::check_every_get(&api);
        }
        let config = tempfile::NamedTempFile::new().unwrap();
        let settings =
            json!({ "pmem": [{ "id": "tools", "path_on_host": file.path(), "read_only": true }] });
        fs::write(&config, settings.to_string()).unwrap();
        let (_guest, api) = start("mapped", &format!("--config-file {}", config.path().display()));
        assert_eq!(api.get("/vm/config")["pmem"][0]["id"], "tools");
        refuses(&mut ebb(&format!("run --disk {path}")), 1, &["in use by a guest"]);
        refuses(&mut ebb(&format!("run --pmem {path},ro")), 1, &["leave out ,ro"]);
    });
}

#[test]
fn lab_guests_share_one_copy_of_a_pmem_image_and_a_writable_disk_is_not_cached_twice() {
    lab::inside_with(debian::provide, || {
        shell("cd /; dd if=/dev/urandom of=data bs=1M count=40; truncate -s 64M plain direct");
        let mut first = boot("first", "--disk /plain --disk /direct,direct");
        a_second_guest_reads_the_image_without_using_more_memory(&mut first);
        writes_to_pmem_change_nothing(&mut first);
        the_host_keeps_no_cache_of_a_writable_disk(&mut first);
    });
}

fn boot(name: &str, flags: &str) -> Shell {
    let flags = format!("--name {name} --pmem {} --pmem /data {flags}", debian::image().display());
    let mut guest = linux::boot(&flags, "");
    // Linux probes the two pmem devices in the background, and either can appear first.
    guest.run("until true </dev/pmem0 && true </dev/pmem1; do sleep 0.1; done 2>/dev/null");
    guest.run("mkdir /image; mount -t ext4 -o ro,dax /dev/pmem0 /image");
    guest
}

fn a_second_guest_reads_the_image_without_using_more_memory(first: &mut Shell) {
    let image = debian::image();
    let mut second = boot("second", "");
    // Reads files from the image, and returns how much the guest's and the host's page caches have
    // grown together.
    let read = |guest: &mut Shell| {
        let cache = |guest: &mut Shell| {
            number_after::<u64>(&guest.run("cat /proc/meminfo"), "\nCached:") << 10
        };
        let before = cache(guest) + page_cache::cached(&image);
        guest.run("cat /image/sources.tar /image/usr/lib/gcc/*/*/cc1 >/dev/null");
        (cache(guest) + page_cache::cached(&image)).saturating_sub(before)
    };
    assert!(read(first) > 64 * MIB);
    assert!(read(&mut second) < 2 * MIB);

    let listed: Value = serde_json::from_str(&output_of(&mut ebb("ls --json"))).unwrap();
    let cached = page_cache::cached(&image);
    let figure = |name| listed[1][name].as_u64().unwrap();
    assert!((cached..=cached + 40 * MIB).contains(&figure("shared_bytes")), "{listed}");
    assert_eq!(
        figure("host_cache_bytes").div_ceil(MIB),
        (figure("shared_bytes") / 2).div_ceil(MIB)
    );
    assert!(figure("charged_bytes") > figure("host_cache_bytes") + figure("resident_bytes"));
}

fn writes_to_pmem_change_nothing(guest: &mut Shell) {
    let sum = shell("head -c 1048576 /data | md5sum");
    guest.try_run("dd if=/dev/zero of=/dev/pmem1 bs=4k count=2 conv=fsync", TIMEOUT);
    assert_eq!(
        guest.run("echo 3 >/proc/sys/vm/drop_caches; head -c 1048576 /dev/pmem1 | md5sum"),
        sum
    );
    assert_eq!(shell("head -c 1048576 /data | md5sum"), sum);
}

fn the_host_keeps_no_cache_of_a_writable_disk(guest: &mut Shell) {
    let copy = |disk| format!("dd if=/dev/pmem1 of=/dev/{disk} bs=1M iflag=direct oflag=direct");
    guest.run(&copy("vdb"));
    assert!(page_cache::cached(Path::new("/direct")) < MIB);
    guest.run(&copy("vda"));
    eventually(
        "the cache to go",
        || page_cache::cached(Path::new("/plain")),
        |&cached| cached < MIB,
    );
    assert_eq!(Api::of("first").status("/disk_written_bytes"), 80 * MIB);
    shell(
        "cd /; for disk in plain direct; do [ \"$(dd if=$disk bs=1M count=40 | md5sum)\" = \"$(md5sum <data)\" ] || exit 1; done",
    );
}
