//! `ebb ls`, `ebb balloon` and `ebb stop`, and the sockets by which they find guests.

use std::fs;
use std::os::unix::fs::MetadataExt;

use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::{ebb, runtime_dir};
use rustix::process::Signal;
use serde_json::Value;

use super::start;
use crate::bad_input::refuses;

fn listed() -> Value {
    serde_json::from_str(&output_of(&mut ebb("ls --json"))).unwrap()
}

/// The number of files in the runtime folder, apart from the records that guests leave there.
fn runtime_folder_entries() -> usize {
    let paths = fs::read_dir(runtime_dir()).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension() != Some("ebb-record".as_ref())).count()
}

#[test]
fn guests_are_listed_resized_and_stopped_by_name() {
    with_kvm(|| {
        let folder = tempfile::tempdir().unwrap();
        let elsewhere = folder.path().join("api");
        let (one, api) = start("one", "");
        let (two, _) = start("two", &format!("--api-sock {}", elsewhere.display()));
        for socket in [&api.0, &elsewhere] {
            assert_eq!(fs::metadata(socket).unwrap().mode() & 0o777, 0o600);
        }

        assert_eq!(
            output_of(&mut ebb("balloon two 100mb")),
            "two: the balloon holds 100 MiB, which leaves the guest 156 MiB of 256 MiB\n"
        );
        let guests = listed();
        assert!(guests[0]["name"] == "one" && guests[0]["pid"] == one.pid(), "{guests}");
        assert!(
            guests[1]["balloon"]["actual_bytes"] == 100 * MIB
                && guests[1]["resident_bytes"].as_u64() > Some(64 * MIB)
        );
        let table = output_of(&mut ebb("ls"));
        assert!(
            table.starts_with("NAME  STATE") && table.lines().nth(2).unwrap().contains("100 MiB"),
            "{table}"
        );

        refuses(&mut ebb("balloon one 1G"), 1, &["1024 MiB is larger than the guest's 256 MiB"]);
        assert!(
            output_of(&mut ebb("balloon one 250M")).contains("the guest has stopped short of it")
        );
        refuses(&mut ebb("balloon one 100"), 2, &["needs a unit"]);
        for command in ["balloon three 0", "trim three", "stop three"] {
            refuses(&mut ebb(command), 1, &["no guest named three", "ebb ls"]);
        }

        for (name, guest) in [("one", one), ("two", two)] {
            assert_eq!(
                output_of(&mut ebb(&format!("stop {name}"))),
                format!("{name} has shut down\n")
            );
            guest.succeed();
        }
        // A confined VMM may not remove anything outside the runtime folder.
        assert!(
            runtime_folder_entries() == 0
                && std::os::unix::net::UnixStream::connect(&elsewhere).is_err()
        );
    });
}

#[test]
fn a_name_is_held_while_its_vmm_lives_and_is_free_once_that_is_killed() {
    with_kvm(|| {
        let (first, api) = start("db", "");
        refuses(&mut ebb("run --name db"), 1, &["db is running already", "another --name"]);
        refuses(ebb("run --api-sock").arg(&api.0), 1, &["something is listening"]);
        assert_eq!(listed()[0]["pid"], first.pid());

        drop(first);
        assert_eq!(runtime_folder_entries(), 1);
        let (second, _) = start("db", "");
        second.signal(Signal::STOP);
        refuses(&mut ebb("run --name db"), 1, &["running already"]);
        assert_eq!(listed()[0]["state"], "Unreachable");
        assert_eq!(
            output_of(&mut ebb("stop db --timeout 0")),
            "db did not answer, and was killed\n"
        );
        assert_eq!((listed(), runtime_folder_entries()), (Value::Array(Vec::new()), 0));

        // When a new guest reuses a killed guest's socket path, the killed guest's name must not
        // lead to it.
        let folder = tempfile::tempdir().unwrap();
        let flags = format!("--api-sock {}/api", folder.path().display());
        drop(start("old", &flags));
        let _new = start("new", &flags);
        assert_eq!(output_of(&mut ebb("stop old")), "old has already ended\n");
        assert_eq!(listed()[0]["name"], "new");
    });
}

#[test]
fn an_unusable_socket_path_is_refused_with_its_cause_and_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    refuses(ebb("run --api-sock").arg(file.path()), 1, &["is not a socket"]);
    assert!(file.path().is_file());
    refuses(
        &mut ebb(&format!("run --api-sock /tmp/{}", "x".repeat(120))),
        1,
        &["limit of 107 bytes"],
    );
    refuses(&mut ebb("run --api-sock /no/such/folder/api"), 1, &["cannot make the socket"]);
    refuses(ebb("ls").env("EBB_RUNTIME_DIR", file.path()), 1, &["set EBB_RUNTIME_DIR"]);
}
