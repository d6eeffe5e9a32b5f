//! From the first request to a running guest that ebb's commands can find.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use ebb_integration_tests::eventually;
use ebb_integration_tests::firecracker::{boot, built_in};
use ebb_integration_tests::lab::with_kvm_and;
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::product::{ebb, guest_image};
use ebb_integration_tests::service::Service;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{HOLDING, refused, start};

#[test]
fn a_start_that_fails_can_be_tried_again_with_other_files_and_ends_confined() {
    with_kvm_and(&["curl"], || {
        let folder = tempfile::tempdir().unwrap();
        let image = guest_image();
        let path = |name| folder.path().join(name);
        shell(&format!(
            "cd {:?}; mkfifo log metrics console; truncate -s 1M junk first second",
            folder.path()
        ));
        let (mut vmm, api) = start(&path("api.sock"), "");
        let start = || json!({ "action_type": "InstanceStart" });
        let drive =
            |name| json!({ "drive_id": "d", "path_on_host": path(name), "is_root_device": false });
        // These FIFOs never get a reader, which must not block the VMM.
        api.change("PUT", "/logger", json!({ "log_path": path("log"), "level": "Debug" }));
        api.change("PUT", "/metrics", json!({ "metrics_path": path("metrics") }));
        refused(&api, "PUT /actions", start(), "no kernel");

        api.change("PUT", "/drives/d", drive("first"));
        api.change("PUT", "/vsock", json!({ "guest_cid": 3, "uds_path": path("vsock.sock") }));
        api.change("PUT", "/boot-source", json!({ "kernel_image_path": path("junk") }));
        let before = api.get("/vm/config");
        refused(&api, "PUT /actions", start(), "neither ELF nor a bzImage");
        assert_eq!(
            (api.get("/vm/config"), &api.get("/")["state"]),
            (before, &json!("Not started"))
        );
        assert_eq!(output_of(&mut ebb("ls --json")).matches("guest-").count(), 0);

        api.change("PUT", "/drives/d", drive("second"));
        api.change("PUT", "/boot-source", built_in(image.path(), HOLDING));
        boot(&api);
        vmm.expect("filled");
        for task in fs::read_dir(format!("/proc/{}/task", vmm.pid())).unwrap() {
            let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
            assert!(status.contains("Seccomp:\t2"), "{status}");
        }
        // This writes several times what the metrics FIFO holds.
        for _ in 0..2000 {
            api.send("PUT", "/actions", r#"{"action_type": "FlushMetrics"}"#).unwrap();
        }
        vmm.signal(Signal::TERM);
        assert_eq!(api.send("PATCH", "/vm", r#"{"state": "Resumed"}"#), None);
        assert_eq!(vmm.wait().status, Some(143));
    });
}

#[test]
fn a_refusal_waits_for_the_body_and_keeps_the_connection() {
    let folder = tempfile::tempdir().unwrap();
    let (_vmm, api) = start(&folder.path().join("api.sock"), "");
    let mut stream = UnixStream::connect(&api.0).unwrap();
    stream.write_all(b"PUT /hotplug/memory HTTP/1.1\r\ncontent-length: 2\r\n\r\n").unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    stream.write_all(b"{}GET /version HTTP/1.1\r\nconnection: close\r\n\r\n").unwrap();
    let replies = std::io::read_to_string(stream).unwrap();
    assert!(
        replies.contains("not support") && replies.contains("firecracker_version"),
        "{replies}"
    );
}

#[test]
fn guests_with_one_id_or_none_each_get_a_name_and_are_managed() {
    with_kvm_and(&["curl"], || {
        let folder = tempfile::tempdir().unwrap();
        let image = guest_image();
        let ids = ["--id job", "--id job", "", "", &format!("--id=-{}", "x".repeat(63))];
        let guests: Vec<_> = (0..)
            .zip(ids)
            .map(|(number, id)| {
                let socket = folder.path().join(format!("{number}.sock"));
                let (mut vmm, api) = start(&socket, id);
                api.change("PUT", "/boot-source", built_in(image.path(), HOLDING));
                boot(&api);
                vmm.expect("filled");
                assert!(number != 1 || api.get("/")["id"] == "job");
                fs::remove_file(socket).unwrap();
                vmm
            })
            .collect();

        let listing = output_of(&mut ebb("ls --json"));
        let generated = [2, 3].map(|index| format!("guest-{}", guests[index].pid()));
        for name in ["job", "job-2", &generated[0], &generated[1], &"x".repeat(40)] {
            assert!(listing.contains(&Value::from(name).to_string()), "{name}: {listing}");
        }
        let service = Service::start("");
        let managed = || service.scrape().matches("\nebb_guest_up{").count();
        eventually("the service to find them", managed, |&count| count == guests.len());
        output_of(&mut ebb("balloon job-2 64M"));
    });
}
