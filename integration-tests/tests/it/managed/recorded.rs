//! The adapters for Firecracker and Cloud Hypervisor, against replies that were recorded from those programs.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::service::Service;
use ebb_integration_tests::{MIB, eventually};
use serde_json::{Value, json};

use super::listed;
use crate::bad_input::refuses;

/// Serves recorded replies by their paths. A PATCH changes the fields that it names, as Firecracker does.
pub(super) struct Replay {
    replies: Arc<Mutex<Value>>,
    folder: tempfile::TempDir,
}

fn answer(stream: UnixStream, replies: &Mutex<Value>) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while stream.read_line(&mut head)? > 2 {}
    let Some(path) = head.split(' ').nth(1) else { return Ok(()) };
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    let mut replies = replies.lock().unwrap();
    let reply = if head.starts_with("PATCH") {
        for (name, value) in serde_json::from_slice::<serde_json::Map<_, _>>(&body)? {
            assert!(
                replies["/vm/config"]["balloon"].get(&name).is_some()
                    && (name == "amount_mib") == (path == "/balloon"),
                "{path} has no {name}"
            );
            replies["/vm/config"]["balloon"][name] = value;
        }
        replies["/balloon/statistics"]["actual_pages"] =
            (replies["/vm/config"]["balloon"]["amount_mib"].as_u64().unwrap() * 256).into();
        "204 \r\n\r\n".into()
    } else {
        let body =
            replies.get(path).unwrap_or_else(|| panic!("{path} was not recorded")).to_string();
        format!("200 \r\nContent-Length: {}\r\n\r\n{body}", body.len())
    };
    write!(stream.get_mut(), "HTTP/1.1 {reply}")
}

impl Replay {
    /// Starts to serve `recording`, and starts a service that manages it as the guest `job-1`.
    pub(super) fn start(vmm: &str, recording: &str) -> (Self, Service) {
        let replay = Self {
            replies: Arc::new(Mutex::new(serde_json::from_str(recording).unwrap())),
            folder: tempfile::tempdir().unwrap(),
        };
        let jail = replay.folder.path().join("job-1/root");
        std::fs::create_dir_all(&jail).unwrap();
        let listener = UnixListener::bind(jail.join("api.socket")).unwrap();
        let replies = Arc::clone(&replay.replies);
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(answer(stream, &replies)))
        });
        let service = Service::start(&format!(
            "--manage {vmm}={}/*/root/api.socket",
            replay.folder.path().display()
        ));
        eventually("the guest", listed, |guests| {
            guests.len() == 1 && guests[0]["managed"]["vmm"] == vmm
        });
        (replay, service)
    }

    /// The balloon's target in MiB, and the period of its statistics.
    fn balloon(&self) -> [u64; 2] {
        ["amount_mib", "stats_polling_interval_s"].map(|name| {
            self.replies.lock().unwrap()["/vm/config"]["balloon"][name].as_u64().unwrap()
        })
    }
}

/// Takes a lease on the balloon of `job-1`, as a trim would.
pub(super) fn lease(mib: u64, ttl_ms: u64) {
    let lease = json!({ "bytes": mib * MIB, "ttl_ms": ttl_ms }).to_string();
    Api::of("_host").send("PUT", "/ebb/v1/guests/job-1/leases/trim", &lease).unwrap();
}

#[test]
fn a_firecracker_guests_lease_expires_is_undone_after_a_kill_and_yields_to_the_operator() {
    let (replay, service) = Replay::start("firecracker", include_str!("firecracker.json"));
    let guest = &listed()[0];
    assert_eq!(
        [&guest["name"], &guest["memory_bytes"], &guest["cpus"]],
        [&json!("job-1"), &json!(256 * MIB), &json!(1)]
    );
    assert_eq!(
        guest["statistics"]["available_bytes"],
        replay.replies.lock().unwrap()["/balloon/statistics"]["available_memory"]
    );
    let reaches = |replay: &Replay, wanted| {
        eventually("the balloon", || replay.balloon(), |&now| now == wanted)
    };
    lease(100, 3000);
    reaches(&replay, [100, 1]);
    eventually("the lease to expire", || replay.balloon(), |now| now[0] == 0);

    lease(100, 60_000);
    reaches(&replay, [100, 1]);
    refuses(&mut ebb("host --undo"), 1, &["running already"]);
    drop(service);
    output_of(&mut ebb("host --undo"));
    assert_eq!(replay.balloon(), [0, 60]);

    let (replay, service) = Replay::start("firecracker", include_str!("firecracker.json"));
    lease(100, 60_000);
    reaches(&replay, [100, 1]);
    replay.replies.lock().unwrap()["/vm/config"]["balloon"]["amount_mib"] = 30.into();
    service.process.expect_log("someone else has set its balloon");
    lease(120, 60_000);
    refuses(&mut ebb("trim job-1"), 1, &["the operator has set the balloon"]);
    drop(service);
    output_of(&mut ebb("host --undo"));
    assert_eq!(replay.balloon(), [30, 60]);
}

#[test]
fn a_cloud_hypervisor_guest_is_listed_and_never_trimmed() {
    let (replay, _service) =
        Replay::start("cloud-hypervisor", include_str!("cloud-hypervisor.json"));
    replay.replies.lock().unwrap()["/api/v1/vm.counters"]["_disk0"]["read_bytes"] = 4096.into();
    let guest = &listed()[0];
    assert_eq!([&guest["state"], &guest["memory_bytes"]], [&json!("Running"), &json!(1024 * MIB)]);
    assert_eq!(guest["disk_read_bytes"], 4096);
    refuses(&mut ebb("trim job-1"), 1, &["lacks statistics"]);
    assert!(output_of(&mut ebb("doctor")).contains("Cloud Hypervisor has none"));
    replay.replies.lock().unwrap()["/api/v1/vm.info"]["state"] = "Paused".into();
    assert_eq!(listed()[0]["state"], "Paused");
}
