//! The files that a request can name once the guest runs.

use std::fs;

use ebb_integration_tests::firecracker::{self, boot, built_in};
use ebb_integration_tests::lab;
use ebb_integration_tests::product::{ebb, guest_image};
use serde_json::json;

use super::{HOLDING, refused};

#[test]
fn lab_requests_reach_only_the_clients_own_folders_and_those_that_the_operator_adds() {
    lab::inside_with(
        |lab| lab.root.add_programs(&["curl"]),
        || {
            let places = [
                "/tmp/socket",
                "/tmp/drives",
                "/tmp/work",
                "/tmp/added",
                "/tmp/other",
                "/tmp/base",
                "/tmp/home",
            ];
            for place in places {
                fs::create_dir_all(format!("{place}/below")).unwrap();
                fs::write(format!("{place}/disk"), [0; 512]).unwrap();
            }
            std::os::unix::fs::symlink("/tmp/other", "/tmp/work/link").unwrap();
            let mut command = ebb("firecracker");
            command
                .current_dir("/tmp/work")
                .env("HOME", "/tmp/home")
                .env("EBB_API_FOLDERS", "/absent:/tmp/added");
            let (_vmm, api) = firecracker::start(&mut command, "/tmp/socket/api".as_ref());
            let image = guest_image();
            api.change("PUT", "/boot-source", built_in(image.path(), HOLDING));
            let drive = json!({ "drive_id": "data", "path_on_host": "/tmp/drives/disk", "is_root_device": false });
            api.change("PUT", "/drives/data", drive);
            for (id, is_read_only) in [("base", true), ("home", false)] {
                let drive = json!({ "drive_id": id, "path_on_host": format!("/tmp/{id}/disk"), "is_root_device": false, "is_read_only": is_read_only });
                api.change("PUT", &format!("/drives/{id}"), drive);
            }
            boot(&api);
            api.change("PATCH", "/vm", json!({ "state": "Paused" }));

            let swap =
                |place| json!({ "drive_id": "data", "path_on_host": format!("{place}/disk") });
            let save = |place| json!({ "snapshot_path": format!("{place}/below/state"), "mem_file_path": format!("{place}/memory") });
            for place in &places[..4] {
                api.change("PATCH", "/drives/data", swap(place));
                api.change("PUT", "/snapshot/create", save(place));
            }
            for place in &["/tmp/other", "link", "../other"] {
                refused(&api, "PATCH /drives/data", swap(place), "EBB_API_FOLDERS");
                refused(&api, "PUT /snapshot/create", save(place), "EBB_API_FOLDERS");
            }
            for place in &places[5..] {
                refused(&api, "PUT /snapshot/create", save(place), "EBB_API_FOLDERS");
            }
            fs::write("/tmp/base/next", [0; 512]).unwrap();
            api.change(
                "PATCH",
                "/drives/base",
                json!({ "drive_id": "base", "path_on_host": "/tmp/base/next" }),
            );
            assert_eq!(fs::read_dir("/tmp/other").unwrap().count(), 2);
        },
    );
}
