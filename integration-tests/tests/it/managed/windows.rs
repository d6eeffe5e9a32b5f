//! A guest whose balloon driver gives statistics but does not deflate on OOM, behind a stand-in for QEMU.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::service::Service;
use ebb_integration_tests::{GIB, MIB, eventually};
use serde_json::{Deserializer, Value, json};

use super::listed;
use super::recorded::lease;
use crate::bad_input::refuses;

const FREE: u64 = 500 * MIB;
const CACHE: u64 = 300 * MIB;
/// The available memory, as the Windows driver computes it.
const AVAILABLE_ON_WINDOWS: u64 = FREE + CACHE / 2;
const AVAILABLE_ON_LINUX: u64 = FREE + CACHE - 20 * MIB;

/// A guest whose balloon is on PCI, and offers every feature.
#[derive(Default)]
struct Guest {
    available: u64,
    /// The features that the driver has accepted. With `None`, QEMU does not say, which is also the
    /// case under libvirt.
    accepted: Option<&'static [&'static str]>,
    balloon_commands: u32,
}

impl Guest {
    fn execute(&mut self, command: &str, arguments: &Value) -> Option<Value> {
        Some(match (command, arguments["property"].as_str()) {
            ("qom-list", _) => json!([{ "name": "balloon0", "type": "child<virtio-balloon-pci>" }]),
            ("qom-get", Some("deflate-on-oom" | "free-page-reporting")) => true.into(),
            ("qom-get", Some("guest-stats-polling-interval")) => 1.into(),
            ("qom-get", Some("guest-stats")) => json!({
                "last-update": SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs(),
                "stats": {
                    "stat-total-memory": GIB,
                    "stat-free-memory": FREE,
                    "stat-disk-caches": CACHE,
                    "stat-available-memory": self.available,
                },
            }),
            ("query-status", _) => json!({ "running": true }),
            ("query-memory-size-summary", _) => json!({ "base-memory": GIB }),
            ("query-balloon", _) => json!({ "actual": GIB }),
            ("x-query-virtio-status", _) => {
                assert_eq!(arguments["path"], "/machine/peripheral/balloon0/virtio-backend");
                json!({ "guest-features": { "dev-features": self.accepted? } })
            }
            ("balloon", _) => {
                self.balloon_commands += 1;
                json!({})
            }
            _ => json!({}),
        })
    }
}

fn serve(mut stream: &UnixStream, guest: &Mutex<Guest>) -> std::io::Result<()> {
    writeln!(stream, "{}", json!({ "QMP": {} }))?;
    for request in Deserializer::from_reader(stream).into_iter::<Value>() {
        let request = request?;
        let command = request["execute"].as_str().unwrap();
        let reply = match guest.lock().unwrap().execute(command, &request["arguments"]) {
            Some(value) => json!({ "return": value }),
            None => json!({ "error": { "class": "CommandNotFound", "desc": "no such command" } }),
        };
        stream.write_all(format!("{reply}\n").as_bytes())?;
    }
    Ok(())
}

#[test]
fn a_guest_whose_driver_does_not_deflate_on_oom_is_never_trimmed() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("job-1.qmp")).unwrap();
    let guest = Arc::new(Mutex::new(Guest::default()));
    let served = Arc::clone(&guest);
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(serve(&stream, &served)))
    });
    let manage = format!("--manage qemu={}/*.qmp", folder.path().display());
    let _service = Service::start(&manage);
    eventually("the guest", listed, |guests| guests.len() == 1);

    let statistics_only: &[&str] = &["VIRTIO_BALLOON_F_STATS_VQ: Guest memory stats VQ available"];
    for (available, accepted) in
        [(AVAILABLE_ON_WINDOWS, None), (AVAILABLE_ON_LINUX, Some(statistics_only))]
    {
        *guest.lock().unwrap() = Guest { available, accepted, balloon_commands: 0 };
        assert_eq!(
            listed()[0]["balloon"]["driver"],
            json!({ "reporting": false, "statistics": true, "deflate_on_oom": false })
        );
        refuses(&mut ebb("trim job-1"), 1, &["safely", "ebb doctor"]);
        let report = output_of(&mut ebb(&format!("doctor {manage}")));
        assert!(report.contains("driver does not deflate on OOM"), "{report}");

        // A balloon is left alone until it has rested for 0.4 s, so this is ample time to inflate it.
        lease(100, 60_000);
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(listed()[0]["balloon"]["target_bytes"], 100 * MIB);
        assert_eq!(guest.lock().unwrap().balloon_commands, 0);
    }

    // The guest reboots into Linux.
    guest.lock().unwrap().accepted = None;
    assert_eq!(listed()[0]["balloon"]["driver"]["deflate_on_oom"], true);
    eventually("the lease", || guest.lock().unwrap().balloon_commands, |&count| count > 0);
}
