//! Firecracker's snapshot routes.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::faults::{damage, under_strace};
use ebb_integration_tests::firecracker::{boot, built_in};
use ebb_integration_tests::lab::with_kvm_and;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::{ebb, guest_image};
use ebb_integration_tests::{MIB, eventually, firecracker};
use serde_json::json;

use super::{WORKLOAD, filled, finish};
use crate::firecracker::{refused, start};

#[test]
fn a_client_creates_and_loads_a_snapshot_and_can_retry_what_is_refused() {
    with_kvm_and(&["curl"], || {
        let folder = tempfile::tempdir().unwrap();
        let image = guest_image();
        let path = |name| folder.path().join(name);
        let files = || json!({ "snapshot_path": path("state"), "mem_file_path": path("memory") });
        let with = |key: &str, value| {
            let mut body = files();
            body[key] = value;
            body
        };
        let (mut parent, api) = start(&path("parent.sock"), "");
        api.change("PUT", "/boot-source", built_in(image.path(), WORKLOAD));
        api.change("PUT", "/vsock", json!({ "guest_cid": 3, "uds_path": path("parent.vsock") }));
        refused(&api, "PUT /snapshot/load", files(), "once the machine has been configured");
        boot(&api);
        parent.send("\n");
        parent.expect("filled");
        refused(&api, "PUT /snapshot/create", files(), "pause it first");
        api.change("PATCH", "/vm", json!({ "state": "Paused" }));
        refused(&api, "PUT /snapshot/create", with("snapshot_type", json!("Diff")), "Diff");
        refused(
            &api,
            "PUT /snapshot/create",
            with("mem_file_path", json!(path("absent/memory"))),
            "cannot create",
        );
        refused(
            &api,
            "PUT /snapshot/create",
            with("mem_file_path", json!(path("state"))),
            "different paths",
        );
        api.change("PUT", "/snapshot/create", files());

        let (clone, clone_api) = start(&path("clone.sock"), "");
        let uffd = json!({ "snapshot_path": path("state"), "mem_backend": { "backend_type": "Uffd", "backend_path": "x" } });
        refused(&clone_api, "PUT /snapshot/load", uffd, "Uffd");
        refused(&clone_api, "PUT /snapshot/load", files(), "something is listening");
        let load = |api: &Api, vsock| {
            api.change(
                "PUT",
                "/snapshot/load",
                with("vsock_override", json!({ "uds_path": path(vsock) })),
            );
            assert_eq!(api.get("/")["state"], "Paused");
            api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        };
        load(&clone_api, "clone.vsock");

        // Leave the files as they would be if a save were killed between its two renames: the
        // earlier state file, the new memory file, and the earlier memory file as
        // `.memory.partial`.
        fs::hard_link(path("state"), path("old")).unwrap();
        fs::hard_link(path("memory"), path("older")).unwrap();
        api.change("PUT", "/snapshot/create", files());
        fs::rename(path("old"), path("state")).unwrap();
        fs::rename(path("older"), path(".memory.partial")).unwrap();
        let (second, second_api) = start(&path("second.sock"), "");
        load(&second_api, "second.vsock");
        api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        [parent, clone, second].into_iter().for_each(finish);

        let _confined = filled("--name confined");
        refused(&Api::of("confined"), "PUT /snapshot/create", files(), "use `ebb snapshot`");
    });
}

/// Starts `vmm`, boots a guest that has the drive `NAME.img`, and pauses it once it has filled its
/// memory.
fn paused_with_drive(vmm: &mut Command, folder: &Path, name: &str) -> (Running, Api) {
    let image = guest_image();
    let drive = folder.join(format!("{name}.img"));
    fs::write(&drive, vec![7; 2 << 20]).unwrap();
    let (mut guest, api) = firecracker::start(vmm, &folder.join(format!("{name}.sock")));
    api.change("PUT", "/boot-source", built_in(image.path(), WORKLOAD));
    let body = json!({ "drive_id": "data", "path_on_host": drive, "is_root_device": false });
    api.change("PUT", "/drives/data", body);
    boot(&api);
    guest.send("\n");
    guest.expect("filled");
    api.change("PATCH", "/vm", json!({ "state": "Paused" }));
    (guest, api)
}

#[test]
fn a_snapshot_replaces_no_drive_and_no_snapshot_in_progress_and_damage_is_refused() {
    with_kvm_and(&["curl", "strace"], || {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let files =
            |state, memory| json!({ "snapshot_path": path(state), "mem_file_path": path(memory) });
        let (first, api) = paused_with_drive(&mut ebb("firecracker"), folder.path(), "first");
        // strace makes the second VMM's file system seem to lack `RENAME_EXCHANGE`, and delays an
        // fsync so that the first VMM can start a save in the middle of the second's.
        let faults = "inject=renameat2:error=EINVAL --inject=fsync:delay_exit=2s:when=2";
        let mut slow = under_strace(&ebb("firecracker --no-seccomp"), faults);
        let (second, second_api) = paused_with_drive(&mut slow, folder.path(), "second");

        std::os::unix::fs::symlink("first.img", path("link")).unwrap();
        for drive in ["first.img", "second.img", "link"] {
            refused(&api, "PUT /snapshot/create", files("state", drive), "a guest is using");
            refused(&api, "PUT /snapshot/create", files(drive, "memory"), "a guest is using");
        }
        assert!(fs::read(path("link")).unwrap() == vec![7; 2 << 20]);
        fs::rename(path("first.img"), path("moved")).unwrap();
        fs::copy(path("moved"), path("first.img")).unwrap();
        refused(&api, "PUT /snapshot/create", files("state", "memory"), "no longer the file");
        fs::rename(path("moved"), path("first.img")).unwrap();
        api.change("PUT", "/snapshot/create", files("state", "memory"));

        std::thread::scope(|scope| {
            scope.spawn(|| second_api.change("PUT", "/snapshot/create", files("state", "memory")));
            eventually("the save to start", || path(".state.partial").exists(), |&exists| exists);
            refused(&api, "PUT /snapshot/create", files("state", "memory"), "is being written");
        });
        second.signal(rustix::process::Signal::TERM);
        second.wait();
        drop(first);

        let (clone, api) = start(&path("clone.sock"), "");
        for (name, offset) in [("memory", 32 * MIB), ("second.img", MIB)] {
            damage(&path(name), offset);
            refused(&api, "PUT /snapshot/load", files("state", "memory"), "is damaged");
            damage(&path(name), offset);
        }
        // A load must not read the whole memory file again just because it has been hard-linked, as
        // it is into a jail.
        fs::hard_link(path("memory"), path("jailed")).unwrap();
        let bytes_read = || procfs::process::Process::new(clone.pid()).unwrap().io().unwrap().rchar;
        let before = bytes_read();
        api.change("PUT", "/snapshot/load", files("state", "jailed"));
        assert!(bytes_read() - before < 8 * MIB);
        api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        finish(clone);
        let names = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name());
        assert_eq!(names.filter(|name| name.as_encoded_bytes()[0] == b'.').count(), 0);
    });
}
