//! Archives that are hostile or damaged, and flags that cannot work.

use std::fs;
use std::process::Command;

use ebb_integration_tests::lab::{self, Kernel};
use ebb_integration_tests::process::shell;
use ebb_integration_tests::product::ebb;
use serde_json::json;
use tar::EntryType;

use super::archives::Item::*;
use super::archives::{docker_archive, header, saved, tar};
use super::layouts::Layout;
use super::{add, cache_files, outcome, unpack};

#[track_caller]
pub fn assert_refused(command: &mut Command, status: i32, cause: &str) {
    let ended = outcome(command);
    assert!(
        ended.status == Some(status) && ended.stderr.contains(cause) && ended.stdout.is_empty(),
        "{cause}: {ended:?}"
    );
    assert!(!ended.stderr.contains('\x1b'), "{ended:?}");
}

#[track_caller]
pub fn assert_archive_refused(archive: &[u8], cause: &str) {
    assert_refused(ebb("image add").arg(saved(archive).path()), 1, cause);
}

#[test]
fn links_that_point_out_of_an_archive_lead_to_its_own_root() {
    let outside = tempfile::tempdir().unwrap();
    let path = outside.path().to_str().unwrap();
    let archive = tar(&[
        ("absolute", Symlink(path)),
        ("absolute/one", File(b"1")),
        ("up", Symlink(&format!("../../../../../..{path}"))),
        ("up/two", File(b"2")),
        (&format!("{path}/three"), File(b"3")),
    ]);
    let found = unpack(&add(saved(&archive).path()));
    assert_eq!(
        shell(&format!("cd '{}/root{path}'; cat one two three", found.path().display())),
        "123"
    );
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn a_bad_archive_is_refused_with_its_cause_and_leaves_nothing() {
    let whole = tar(&[("file", File(&[1; 2048]))]);
    let data = vec![b'x'; 2 << 20];
    let only_header = |kind, bytes| header("huge", kind, bytes, "").as_bytes().to_vec();
    let image = |change: &dyn Fn(&mut serde_json::Value)| {
        docker_archive(std::slice::from_ref(&whole), change)
    };
    let names: Vec<_> = (0..3000).map(|number| number.to_string()).collect();
    let opaque_markers: Vec<_> = names
        .iter()
        .map(String::as_str)
        .chain([".wh..wh..opq"; 3000])
        .map(|name| (name, File(b"")))
        .collect();
    let arm_program = [&b"\x7fELF"[..], &[0; 14], &[183, 0]].concat();
    let layout = |digest: &str| Layout::default().archive(&[json!({ "digest": digest })], &[]);
    let mut deep = Layout::default();
    let nested = (0..300).fold(deep.index(&[]), |inner, _| deep.index(&[inner]));
    let bundle = br#"{"ociVersion": "1.0.0", "root": {"path": "../rootfs"}}"#;
    for (archive, cause) in [
        (tar(&[("a/../../\x1b[2Jb", File(b""))]), "`..`"),
        (tar(&[("a", HardLink("../../etc/passwd"))]), "`..`"),
        (tar(&[("a", HardLink("/etc/passwd"))]), "no file of the image"),
        (tar(&[("a", Folder), ("a/b", HardLink("a"))]), "no file of the image"),
        (tar(&[("a", Symlink("a")), ("a/b", File(b""))]), "loop"),
        (tar(&[("a", File(b"")), ("a/b", File(b""))]), "not a folder"),
        (tar(&[(".", Symlink("/etc"))]), "replace the root"),
        (tar(&[]), "no files"),
        (tar(&[("rootfs/bin/sh", File(b""))]), "inside the folder \"rootfs\""),
        (tar(&[("manifest.json", File(b"[{"))]), "manifest.json is damaged"),
        (
            [only_header(EntryType::Directory, 1 << 40), data.clone()].concat(),
            "too much that is not",
        ),
        (docker_archive(&[tar(&opaque_markers)], |_| {}), "too long to follow"),
        (Vec::new(), "empty"),
        (b"\x1b[2J".repeat(500), "not a tar file"),
        (whole[..1500].into(), "cut short"),
        (whole[..2560].into(), "cut short"),
        (only_header(EntryType::Regular, 1 << 40), "limit of 16 GiB"),
        ([only_header(EntryType::GNULongName, 1 << 40), data].concat(), "too much that is not"),
        (
            tar(&[("bin", Symlink("usr/bin")), ("usr/bin/sh", File(&arm_program))]),
            "another architecture",
        ),
        (image(&|config| config["architecture"] = "arm64".into()), "linux/arm64"),
        (image(&|config| config["rootfs"]["diff_ids"][0] = "sha256:00".into()), "digest"),
        (layout("sha256:../../../etc/passwd"), "not a digest"),
        (layout(&deep.digest(b"absent")), "lacks"),
        (tar(&[("config.json", File(bundle))]), "lacks its root file system"),
        ([&whole[..], &whole].concat(), "entries after its end marker"),
        (only_header(EntryType::new(b'M'), 0), "--multi-volume"),
        (b"\x04\x22\x4d\x18".into(), "compressed with lz4"),
        (deep.archive(&[nested], &[]), "more than 256 indexes"),
    ] {
        assert_archive_refused(&archive, cause);
        assert_eq!(cache_files(), [""; 0], "{cause}");
    }
}

#[test]
fn the_limit_is_on_what_an_archive_unpacks_to() {
    let archive = saved(&tar(&[("a", File(&[0; 3 << 20])), ("b", File(&[0; 3 << 20]))]));
    let packed = saved(b"");
    shell(&format!("gzip <'{}' >'{}'", archive.path().display(), packed.path().display()));
    assert_refused(ebb("image add --image-limit 5M").arg(packed.path()), 1, "--image-limit");
    assert_eq!(outcome(ebb("image add --image-limit 7M").arg(packed.path())).status, Some(0));
}

#[test]
fn a_job_that_cannot_start_has_the_status_125_and_a_remedy() {
    let archive = saved(&tar(&[("file", File(b""))]));
    let empty = tempfile::tempdir().unwrap();
    let run = |flags: &str| {
        let mut command = ebb("run --kernel");
        command
            .arg(Kernel::Cloud.path())
            .arg("--image")
            .arg(archive.path())
            .args(flags.split_whitespace());
        command
    };
    let others = lab::packaged("generic-kernel", "modules.builtin").with_file_name("");
    for (flags, cause) in [
        ("", "names no command"),
        ("--no-such-flag -- true", "--no-such-flag"),
        ("--env =1 -- true", "needs a name"),
        ("--ip 10.0.0.2 -- true", "prefix length"),
        ("--ip 10.0.0.2/24 -- true", "needs a --net"),
        ("--pull sometimes -- true", "missing, always, never"),
        ("--scratch 1M -- true", "from 128 MiB"),
        (
            &format!("--modules {} -- true", empty.path().display()),
            "lacks the drivers virtio_mmio, virtio_balloon, nd_pmem",
        ),
        (&format!("--modules {} -- true", others.display()), "they are for Linux \"6.1."),
    ] {
        assert_refused(&mut run(flags), 125, cause);
    }
    for (arguments, cause) in [
        ("run --image missing.tar -- true", "cannot open the image"),
        ("run --image rootfs -- true", "NAME:TAG"),
        ("run -- true", "for a guest of --image"),
        ("exec nobody -- true", "no guest named nobody"),
        ("exec nobody", "name a command"),
    ] {
        assert_refused(&mut ebb(arguments), 125, cause);
    }
    assert_refused(ebb("image add localhost:1/job").env("PATH", empty.path()), 1, "needs skopeo");
}
