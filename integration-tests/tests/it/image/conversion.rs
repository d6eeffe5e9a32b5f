//! What a source converts to, according to erofs-utils and e2fsprogs.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use ebb_image::Cache;
use ebb_integration_tests::lab::program;
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::product::cache_dir;
use ebb_units::Size;

use super::archives::Item::*;
use super::archives::{docker_archive, saved, tar};
use super::{add, unpack};

/// Prints each file's path, type, mode, link target and checksum.
const LIST: &str = "find . -mindepth 1 -printf '%p %y %m %l\\n' | LC_ALL=C sort; find . -type f -exec cksum {} + | LC_ALL=C sort";

#[test]
fn a_folder_and_every_kind_of_tar_file_of_it_give_the_same_files() {
    let work = tempfile::tempdir().unwrap();
    let run = |script: &str| shell(&format!("cd '{}'; {script}", work.path().display()));
    run(r#"mkdir root; cd root
        long=$(printf '%0255d' 0); mkdir -p many "deep/$long/$long" empty
        for n in $(seq 700); do echo $n >many/file-number-$n; done
        for n in 0 1 4095 4096 4097 300000; do head -c $n /dev/urandom >size-$n; done
        truncate -s 3M sparse; echo end >>sparse; truncate -s 5M sparse
        echo before-the-dot >'!' ; echo odd >"$(printf 'a b\377')"; echo kept >.wh.name
        ln -s "$(printf '%0200d\nb' 0)" "$(printf '%0200d\nc' 0)"
        ln -s "deep/$long/$long" link; ln -s /nowhere dangling; ln size-4097 deep/hard; mkfifo pipe
        chmod 751 size-1; chmod 1777 empty; chmod 600 size-0
        cd ..; tar -C root -cSf gnu.tar .; tar -C root --format=pax -cf pax.tar .
        gzip -k gnu.tar; xz -0k gnu.tar
        { head -c 70000 pax.tar | zstd; printf 'P*M\30\1\0\0\0x'; tail -c +70001 pax.tar | zstd; } >frames.tar.zst"#);
    let expected = run(&format!("cd root; {LIST}"));
    for source in ["root", "gnu.tar", "pax.tar", "gnu.tar.gz", "gnu.tar.xz", "frames.tar.zst"] {
        let found = unpack(&add(&work.path().join(source)));
        assert_eq!(
            shell(&format!("cd '{}/root'; {LIST}", found.path().display())),
            expected,
            "{source}"
        );
    }
}

#[test]
fn layers_replace_and_delete_what_is_below_them_and_leave_none_of_its_data() {
    let secret = b"a secret".repeat(1 << 17);
    let layers = [
        tar(&[
            ("gone", File(&secret)),
            ("replaced", File(&secret)),
            ("opaque/old", File(b"")),
            ("opaque/inner/old", File(b"")),
            ("kept/old", File(b"")),
            ("was-a-folder/old", File(b"")),
            ("first-name", File(b"linked")),
            ("second-name", HardLink("first-name")),
            ("usr/lib", Folder),
            ("lib", Symlink("usr/lib")),
            ("bin/moved", File(b"")),
        ]),
        tar(&[
            (".wh.gone", File(b"")),
            (".wh.first-name", File(b"")),
            (".wh.never-there", File(b"")),
            ("replaced", File(b"new")),
            // A whiteout hides only lower layers, wherever it comes in its own layer.
            ("opaque/inner/new", File(b"")),
            ("opaque/.wh..wh..opq", File(b"")),
            ("kept", Folder),
            ("kept/new", File(b"")),
            ("kept/.wh.new", File(b"")),
            ("was-a-folder", File(b"")),
            ("lib/through-a-link", File(b"")),
            // umoci lists the contents of a folder that something else has replaced.
            ("was-a-folder/.wh.old", File(b"")),
            ("bin", Symlink("kept")),
            ("bin/.wh.old", File(b"")),
        ]),
    ];
    let image = add(saved(&docker_archive(&layers, |_| {})).path());
    let found = unpack(&image);
    let listing = shell(&format!(
        "cd '{}/root'; find * ! -type d | LC_ALL=C sort | xargs; cat replaced second-name",
        found.path().display()
    ));
    assert_eq!(
        listing,
        "bin kept/new kept/old lib opaque/inner/new replaced second-name usr/lib/through-a-link was-a-folder\nnewlinked"
    );
    let bytes = std::fs::read(image).unwrap();
    assert!(bytes.len() < 64 << 10 && !bytes.windows(8).any(|window| window == b"a secret"));
}

#[test]
fn zeros_take_no_space_even_when_a_file_moves_over_a_deleted_one() {
    let mut sparse = vec![0; 4 << 20];
    sparse.iter_mut().step_by(128 << 10).for_each(|byte| *byte = 1);
    let first = tar(&[("gone", File(&[1; 1 << 20])), ("sparse", File(&sparse))]);
    let layers = [first, tar(&[(".wh.gone", File(b""))])];
    let image = add(saved(&docker_archive(&layers, |_| {})).path());
    assert!(std::fs::read(unpack(&image).path().join("root/sparse")).unwrap() == sparse);
    let stored = image.metadata().unwrap().blocks() * 512;
    assert!(stored < 256 << 10, "{stored} bytes");
}

#[test]
fn a_scratch_disk_of_any_size_is_a_clean_file_system_that_takes_almost_no_space() {
    for mib in [128, 1000, 32 << 10] {
        let disk = Cache::at(&cache_dir()).unwrap().scratch_disk(Size::mib(mib)).unwrap();
        let path = format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd());
        let report = output_of(Command::new(program("e2fsck")).args(["-fn", &path]));
        assert!(report.contains(": 11/") && !report.contains("? no"), "{report}");
        let metadata = disk.metadata().unwrap();
        assert!(metadata.len() >= mib << 20 && metadata.blocks() * 512 < 256 << 10, "{metadata:?}");
    }
}
