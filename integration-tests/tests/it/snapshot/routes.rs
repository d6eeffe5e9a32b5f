//! Firecracker's snapshot routes.

use std::fs;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::firecracker::{boot, built_in};
use ebb_integration_tests::lab::with_kvm_and;
use ebb_integration_tests::product::guest_image;
use serde_json::json;

use super::{WORKLOAD, filled, finish};
use crate::firecracker::{refused, start};

#[test]
fn a_client_creates_and_loads_a_snapshot_and_can_retry_what_is_refused() {
    with_kvm_and(&["curl"], || {
        let (folder, image) = (tempfile::tempdir().unwrap(), guest_image());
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

        let (clone, clones_api) = start(&path("clone.sock"), "");
        let uffd = json!({ "snapshot_path": path("state"), "mem_backend": { "backend_type": "Uffd", "backend_path": "x" } });
        refused(&clones_api, "PUT /snapshot/load", uffd, "Uffd");
        refused(&clones_api, "PUT /snapshot/load", files(), "something is listening");
        let load = |api: &Api, vsock| {
            api.change(
                "PUT",
                "/snapshot/load",
                with("vsock_override", json!({ "uds_path": path(vsock) })),
            );
            assert_eq!(api.get("/")["state"], "Paused");
            api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        };
        load(&clones_api, "clone.vsock");

        // Put the files as a kill between the two renames would leave them.
        [("state", "old"), ("memory", "older")]
            .iter()
            .for_each(|(from, to)| fs::hard_link(path(from), path(to)).unwrap());
        api.change("PUT", "/snapshot/create", files());
        [("old", "state"), ("older", ".memory.partial")]
            .iter()
            .for_each(|(from, to)| fs::rename(path(from), path(to)).unwrap());
        let (second, seconds_api) = start(&path("second.sock"), "");
        load(&seconds_api, "second.vsock");
        api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        [parent, clone, second].into_iter().for_each(finish);

        let _confined = filled("--name confined");
        refused(&Api::of("confined"), "PUT /snapshot/create", files(), "use `ebb snapshot`");
    });
}
