//! Files that have been damaged, copied or replaced since they were saved, and file systems that
//! are full or lack `O_TMPFILE`.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ebb_integration_tests::faults::{damage, without_unnamed_files};
use ebb_integration_tests::lab::{self, host, with_kvm};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::{MIB, number_after};

use super::bad_files::edited;
use super::{filled, finish, restore, save};
use crate::bad_input::refuses;

/// Makes a disk, a read-only disk and a pmem image in `work`, and starts the guest `parent` with
/// them.
fn parent_with_images(work: &Path) -> Running {
    shell(&format!(
        "cd {work:?}; for name in disk base pmem; do yes | head -c 2097152 >$name; done"
    ));
    let work = work.display();
    filled(&format!("--name parent --disk {work}/disk --disk {work}/base,ro --pmem {work}/pmem"))
}

/// Replaces `path` with a copy that has the same size and mtime, but differs in one bit after the
/// first MiB. The original is kept as `PATH.old`.
fn replace_by_rename(path: &Path) {
    shell(&format!(
        "cp -p {path:?} {path:?}.new; mv {path:?} {path:?}.old; mv {path:?}.new {path:?}"
    ));
    damage(path, MIB);
}

#[test]
fn a_damaged_file_is_refused_and_a_copy_is_read_only_once() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let path = |name: &str| work.path().join(name);
        let _parent = parent_with_images(work.path());
        save("parent", &path("saved"));
        shell(&format!("cp -a {:?} {:?}", path("saved"), path("copy")));

        let bytes_read = |folder| {
            let clone = restore(&path(folder), "--ephemeral");
            let figures = fs::read_to_string(format!("/proc/{}/io", clone.pid())).unwrap();
            finish(clone);
            number_after::<u64>(&figures, "rchar:")
        };
        // A restore trusts the files that the save wrote. It reads a copy in full to verify it, but
        // only the first time.
        assert!(bytes_read("saved") < 8 * MIB);
        assert!(bytes_read("copy") > 64 * MIB);
        assert!(bytes_read("copy") < 8 * MIB);

        for folder in ["saved", "copy"] {
            // One of the two offsets in the memory file is in a hole.
            let places = [("memory", 32 * MIB), ("memory", 250 * MIB), ("disk0.img", MIB)];
            for (name, offset) in places {
                let file = path(folder).join(name);
                damage(&file, offset);
                let mut clone = ebb("run --ephemeral --restore");
                refuses(clone.arg(path(folder)), 1, &[&format!("{file:?}"), "is damaged"]);
                damage(&file, offset);
            }
            finish(restore(&path(folder), "--ephemeral"));
        }

        // Making a hard link updates the ctime, as a write does. The link must not hide an earlier
        // write.
        damage(&path("saved/memory"), 32 * MIB);
        shell(&format!("cp -al {:?} {:?}", path("saved"), path("links")));
        refuses(ebb("run --ephemeral --restore").arg(path("links")), 1, &["is damaged"]);

        // A disk that has been written to since the save holds the user's data, so a save must not
        // replace it, even in a copy of the folder.
        damage(&path("copy/disk0.img"), MIB);
        refuses(ebb("snapshot parent").arg(path("copy")), 1, &["has changed since"]);
    });
}

#[test]
fn an_image_that_was_replaced_by_a_rename_is_refused_by_a_save_and_by_a_restore() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let _parent = parent_with_images(work.path());
        let folder = work.path().join("saved");
        save("parent", &folder);
        for image in ["base", "pmem"].map(|name| work.path().join(name)) {
            replace_by_rename(&image);
            let named = format!("{image:?}");
            refuses(ebb("snapshot parent").arg(&folder), 1, &[&named, "no longer the file"]);
            refuses(ebb("run --ephemeral --restore").arg(&folder), 1, &[&named, "has changed"]);
            // Flipping the bit back makes the new file an exact copy, which a restore accepts.
            damage(&image, MIB);
            finish(restore(&folder, "--ephemeral"));
            fs::rename(image.with_extension("old"), image).unwrap();
        }
    });
}

#[test]
fn a_snapshot_without_checksums_restores_and_is_saved_over() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let _parent = parent_with_images(work.path());
        let folder = work.path().join("saved");
        save("parent", &folder);
        let state = edited(&fs::read(folder.join("state")).unwrap(), |json| {
            assert!(json["memory_contents"].take().is_object());
            for kind in ["disks", "pmem"] {
                for device in json["machine"]["config"][kind].as_array_mut().unwrap() {
                    assert!(device["image"]["contents"].take().is_object());
                }
            }
        });
        fs::write(folder.join("state"), state).unwrap();
        let clone = restore(&folder, "--name clone --ephemeral");

        let base = fs::File::options().write(true).open(work.path().join("base")).unwrap();
        base.write_all_at(b"y", MIB).unwrap();
        refuses(ebb("run --ephemeral --restore").arg(&folder), 1, &["has changed"]);
        save("clone", &folder);
        finish(clone);
        finish(restore(&folder, "--ephemeral"));
    });
}

#[test]
fn snapshots_and_clones_work_without_o_tmpfile() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let _parent = parent_with_images(work.path());
        let folder = work.path().join("saved");
        output_of(without_unnamed_files(ebb("snapshot parent").arg(&folder)));
        for flags in ["--ephemeral", "--disk own"] {
            let mut clone = ebb(&format!("run {flags} --restore saved"));
            finish(Running::start(without_unnamed_files(clone.current_dir(&work))));
        }
        assert_eq!(
            shell(&format!("cd {:?}; cmp disk own; ls -A . saved | xargs", work.path())),
            ".: base disk own pmem saved saved: disk0.img memory state\n"
        );
    });
}

/// Reading a hole in a mapped tmpfs file allocates a page, and raises `SIGBUS` if the tmpfs is
/// full.
#[test]
fn lab_a_full_tmpfs_is_an_error_before_a_clone_starts_and_cannot_hurt_one_that_runs() {
    lab::inside(|| {
        host::change(
            "mkdir /small; mount -t tmpfs -o size=100M tmpfs /small; truncate -s 1G /small/pmem",
        );
        let fill = || host::change("cat /dev/zero >/small/filler || true");
        let parent = filled("--name parent");
        let folder = Path::new("/small/saved");
        save("parent", folder);
        refuses(&mut ebb("snapshot parent /small"), 1, &["mount point"]);
        fill();
        refuses(
            &mut ebb("snapshot parent /small/other"),
            1,
            &["\"/small/other\"", "No space left"],
        );
        refuses(ebb("run --restore").arg(folder), 1, &["the tmpfs that it is on is full"]);

        host::change("rm /small/filler");
        let clone = restore(folder, "--name clone");
        fill();
        // A save reads every page that the clone has mapped.
        save("clone", Path::new("/tmp/again"));
        [parent, clone].into_iter().for_each(finish);

        let guest = run("--pmem /small/pmem --workload burst,size=2M,hold=1h");
        guest.expect_log("starting");
        let maps_the_file =
            |map: &procfs::process::MemoryMap| format!("{:?}", map.pathname).contains("/small");
        assert!(!guest.mappings().iter().any(maps_the_file));
    });
}
