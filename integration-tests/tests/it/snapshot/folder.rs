//! `ebb snapshot` and `ebb run --restore`, on the built-in guest.

use std::fs;
use std::os::unix::fs::MetadataExt;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::{MIB, eventually};

use super::{filled, finish, restore, save, stalled_save};
use crate::bad_input::refuses;

#[test]
fn the_memory_file_has_only_live_pages_and_a_clone_maps_them_until_it_frees_them() {
    with_kvm(|| {
        for backing in ["thp", "small", "memfd"] {
            let temporary = tempfile::tempdir().unwrap();
            let parent = filled(&format!("--name parent --backing {backing}"));
            let folder = temporary.path().join("saved");
            let dense = temporary.path().join("dense");
            save("parent", &folder);
            let memory = folder.join("memory").metadata().unwrap();
            let contents = fs::read(folder.join("memory")).unwrap();
            assert!(
                (64 * MIB..70 * MIB).contains(&(memory.blocks() * 512)),
                "{backing}: {}",
                memory.blocks()
            );
            assert_eq!(memory.mode() & 0o777, 0o600);
            finish(parent);

            // A copy of the snapshot whose memory file has no holes must behave in the same way.
            fs::create_dir(&dense).unwrap();
            fs::copy(folder.join("state"), dense.join("state")).unwrap();
            fs::write(dense.join("memory"), &contents).unwrap();
            for source in [&folder, &dense] {
                let mut clone = restore(source, "--name clone");
                let api = Api::of("clone");
                assert!(clone.resident_data() < 8 * MIB && api.status("/resident_bytes") < 4 * MIB);
                assert!(
                    api.status("/images/0/inode")
                        == source.join("memory").metadata().unwrap().ino()
                );
                clone.send("\n");
                clone.expect("burst 1: freed 64 MiB, every page intact");
                let mapped_bytes = |clone: &Running| {
                    let files = clone
                        .mappings()
                        .into_iter()
                        .filter(|map| format!("{:?}", map.pathname).contains("/memory"));
                    files.map(|map| map.address.1 - map.address.0).sum::<u64>()
                };
                eventually(
                    "the file to be unmapped",
                    || mapped_bytes(&clone),
                    |&bytes| bytes <= 8 * MIB,
                );
                clone.send("\n");
                clone.expect("burst 2: filled");
                assert_eq!(
                    api.status("/huge_page_bytes") >= 56 * MIB,
                    backing != "small",
                    "{backing}"
                );
                finish(clone);
            }
            assert!(fs::read(folder.join("memory")).unwrap() == contents);
        }
    });
}

#[test]
fn a_clone_is_saved_over_its_own_snapshot_with_its_balloon_and_runs_on() {
    with_kvm_and(&["curl"], || {
        let folder = tempfile::tempdir().unwrap();
        let _parent = filled("--name parent --weight 5");
        output_of(&mut ebb("balloon parent 101M"));
        Api::of("parent").get("/balloon/statistics");
        save("parent", folder.path());
        let first = restore(folder.path(), "--name first");
        save("first", folder.path());

        let second = restore(folder.path(), "--name second");
        let api = Api::of("second");
        assert_eq!((api.status("/balloon/actual_bytes"), api.status("/weight")), (101 * MIB, 5));
        for mib in [150, 0] {
            output_of(&mut ebb(&format!("balloon second {mib}M")));
            assert_eq!(api.status("/balloon/actual_bytes"), mib * MIB);
        }
        let is_fresh = |now: &serde_json::Value| now["free_memory"].as_u64() > Some(150 * MIB);
        eventually("statistics", || api.get("/balloon/statistics"), is_fresh);
        [first, second].into_iter().for_each(finish);
    });
}

/// Each save catches the guest at a different point: in a write to its console, in a report, or
/// with pages that have been freed lazily.
#[test]
fn a_busy_guest_is_saved_at_any_moment_without_a_wrong_page() {
    with_kvm(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut guest = run(
            "--name g0 --memory 128M --advice free --workload burst,size=24M,hold=5ms,idle=60ms",
        );
        guest.expect("burst 3: freed");
        for generation in 1..=12 {
            std::thread::sleep(std::time::Duration::from_millis(generation * 7));
            save(&format!("g{}", generation - 1), folder.path());
            guest = restore(folder.path(), &format!("--name g{generation}"));
            guest.expect("every page intact");
            guest.expect("every page intact");
        }
    });
}

#[test]
fn each_clone_has_its_own_copy_of_a_writable_disk_and_a_changed_image_is_refused() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let path = |name| work.path().join(name);
        let folder = work.path().join("saved");
        shell(&format!(
            "cd {:?}; echo old >disk; truncate -s 1G disk; truncate -s 1M base",
            work.path()
        ));
        let _parent = filled(&format!(
            "--name parent --disk {},ro --disk {}",
            path("base").display(),
            path("disk").display()
        ));
        save("parent", &folder);
        fs::write(path("disk"), "new").unwrap();

        let own = format!("--disk {}", path("own").display());
        refuses(ebb("run --restore").arg(&folder), 2, &["would be lost", "--disk", "--ephemeral"]);
        let _clones = [restore(&folder, "--name unnamed --ephemeral"), restore(&folder, &own)];
        let copy = path("own").metadata().unwrap();
        assert!(copy.len() == 1 << 30 && copy.blocks() < 1024);
        assert_eq!(shell(&format!("head -c 3 {:?}", path("own"))), "old");
        save("unnamed", &path("again"));
        assert_eq!(shell(&format!("head -c 3 {:?}", path("again/disk1.img"))), "old");

        // A clone that reads the snapshot's disk lives on when that snapshot is replaced.
        let _reader = restore(&path("again"), "--name reader --ephemeral");
        save("parent", &path("again"));
        save("reader", &path("last"));
        assert_eq!(shell(&format!("head -c 3 {:?}", path("last/disk1.img"))), "old");

        let refused = |flags: &str, cause| {
            refuses(ebb(&format!("run {flags} --restore")).arg(&folder), 1, &[cause])
        };
        refused(&own, "--disk names a new file");
        refused("--ephemeral --vsock v", "no vsock device");
        for image in [folder.join("disk1.img"), path("base")] {
            shell(&format!("echo x | dd of={image:?} bs=1k seek=900 conv=notrunc"));
            refused("--ephemeral", &*format!("{image:?} has changed").leak());
        }
        refused(&format!("--disk {}", path("retry").display()), "has changed");
        assert!(!path("retry").exists());
    });
}

#[test]
fn a_snapshot_never_replaces_a_disk_that_is_not_its_own() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let path = |name| work.path().join(name);
        shell(&format!("cd {:?}; mkdir vm empty; truncate -s 1M vm/disk0.img", work.path()));
        let _parent = filled(&format!("--name parent --disk {}", path("vm/disk0.img").display()));
        let refused = |name, folder, cause| {
            refuses(ebb(&format!("snapshot {name}")).arg(path(folder)), 1, &[cause])
        };
        refused("parent", "vm", "no part of a snapshot");
        refuses(ebb("snapshot parent .").current_dir(path("empty")), 1, &["working directory"]);

        save("parent", &path("saved"));
        let _direct =
            filled(&format!("--name direct --disk {}", path("saved/disk0.img").display()));
        refused("direct", "saved", "the guest uses");
        refused("parent", "saved", "a guest uses");
        shell(&format!(
            "cd {:?}; echo x | dd of=saved/disk0.img conv=notrunc; mv vm/disk0.img moved; cp moved vm/disk0.img",
            work.path()
        ));
        refused("parent", "saved", "has changed since");
        refused("parent", "other", "no longer the file");
    });
}

#[test]
fn a_snapshot_that_fails_leaves_the_guest_running_and_the_last_one_whole() {
    with_kvm_and(&["curl"], || {
        let work = tempfile::tempdir().unwrap();
        let parent = filled("--name parent");
        let api = Api::of("parent");
        let folder = work.path().join("saved");
        save("parent", &folder);
        let state = fs::read(folder.join("state")).unwrap();

        let mut limited = ebb("snapshot parent");
        let limit = rustix::process::Rlimit { current: Some(MIB), maximum: None };
        // SAFETY: this makes one system call, which is safe between fork and exec.
        unsafe {
            std::os::unix::process::CommandExt::pre_exec(&mut limited, move || {
                Ok(rustix::process::setrlimit(rustix::process::Resource::Fsize, limit)?)
            })
        };
        refuses(limited.arg(&folder), 1, &["cannot write to", "File too large"]);
        assert_eq!(fs::read_dir(work.path()).unwrap().count(), 1);
        refuses(ebb("snapshot parent").arg(work.path()), 1, &["no part of a snapshot"]);

        // Dropping the connection imitates an `ebb snapshot` that is killed in the middle of a
        // save.
        let stream = stalled_save(&api);
        assert_eq!(api.get("/")["state"], "Paused");
        drop(stream);
        finish(parent);
        assert!(fs::read(folder.join("state")).unwrap() == state);
        finish(restore(&folder, ""));
    });
}
