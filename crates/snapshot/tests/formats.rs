//! State files of every format, as releases wrote them, are read without losing a field.

use std::collections::BTreeSet;

use ebb_snapshot::{Snapshot, format};
use serde_json::{Value, json};

const HEADER_BYTES: usize = 24;

/// The state files that also seed the fuzzer, with their formats.
fn state_files() -> Vec<(u32, Vec<u8>)> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fuzz/seeds/snapshot");
    let files = std::fs::read_dir(folder).unwrap().map(|it| std::fs::read(it.unwrap().path()));
    let with_version = |file: Vec<u8>| (u32::from_le_bytes(file[8..12].try_into().unwrap()), file);
    files.map(|file| with_version(file.unwrap())).collect()
}

fn json_of(file: &[u8]) -> Value {
    serde_json::from_slice(&file[HEADER_BYTES..]).unwrap()
}

/// Whether every field of `old` is in `new`, with the same value.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| contains(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

fn take(object: &mut Value, key: &str) -> Value {
    object.as_object_mut().unwrap().remove(key).unwrap_or_default()
}

/// Moves each field of format 1 to its place in format 2. Any field that this does not name must
/// stay where it is.
fn moved_to_format_2(mut state: Value) -> Value {
    let mut config = take(&mut state, "config");
    let checksums = take(&mut state, "checksums");
    state["memory_contents"] = checksums["memory"].clone();
    state["init_version"] = json!((take(&mut state, "has_init") == true).then_some(1));

    let machine = &mut state["machine"];
    let fingerprints = take(machine, "images");
    let mut index = 0;
    for kind in ["disks", "pmem"] {
        for device in config[kind].as_array_mut().unwrap() {
            device["image"] = json!({
                "path": take(device, "path"),
                "fingerprint": fingerprints[index],
                "contents": checksums["images"][index],
            });
            index += 1;
        }
    }
    machine["config"] = config;

    let mut balloon = take(machine, "balloon");
    for device in machine["devices"].as_array_mut().unwrap() {
        *device = json!({ "transport": device });
    }
    // This is bit 0 of the features, which is why format 2 does not store it again.
    let features = machine["devices"][0]["transport"]["driver_features"].as_u64().unwrap();
    assert_eq!(take(&mut balloon, "must_tell_host"), features & 1 == 1);
    machine["devices"][0]["state"] = json!({ "V1": balloon });
    state
}

#[test]
fn every_field_of_every_format_survives_being_read_and_written_again() {
    let files = state_files();
    let versions: BTreeSet<_> = files.iter().map(|(version, _)| *version).collect();
    assert_eq!(versions, (1..=format::VERSION).collect());
    for (version, file) in files {
        let written = json_of(&Snapshot::decode(&file).unwrap().encode().unwrap());
        let stored = json_of(&file);
        let expected = if version == 1 { moved_to_format_2(stored) } else { stored };
        assert!(contains(&written, &expected), "format {version}");
    }
}

#[test]
fn the_devices_of_format_1_get_the_ids_that_a_machine_gives_them() {
    let ids = |file: &[u8]| -> Vec<String> {
        let devices = Snapshot::decode(file).unwrap().machine.devices;
        devices.iter().map(|device| device.id.to_string()).collect()
    };
    let expected =
        ["balloon", "disk/scratch", "disk/disk0", "pmem/image", "net/tap0", "entropy", "vsock"];
    // The second is the state of a clone of the first.
    assert_eq!(ids(include_bytes!("../../../fuzz/seeds/snapshot/format-1-image-guest")), expected);
    assert_eq!(ids(include_bytes!("../../../fuzz/seeds/snapshot/format-2")), expected);
}

#[test]
fn lists_of_format_1_that_do_not_match_its_configuration_are_refused() {
    let has_checksums = |state: &Value| state.get("checksums").is_some();
    let mut states = state_files().into_iter().map(|(_, file)| json_of(&file));
    let state = states.find(has_checksums).unwrap();
    for (list, cause) in [
        ("/config/disks", "its devices do not match"),
        ("/machine/images", "its images do not match"),
        ("/checksums/images", "its images do not match"),
    ] {
        let mut state = state.clone();
        state.pointer_mut(list).unwrap().as_array_mut().unwrap().pop().unwrap();
        let error = Snapshot::decode(&format::frame(1, state.to_string().as_bytes())).err();
        assert!(error.unwrap().to_string().contains(cause), "{list}");
    }
}

#[test]
fn two_disks_with_one_id_are_refused() {
    let mut state = json_of(include_bytes!("../../../fuzz/seeds/snapshot/format-2"));
    state["machine"]["config"]["disks"][1]["id"] = "scratch".into();
    let error = Snapshot::decode(&format::frame(2, state.to_string().as_bytes())).err();
    assert_eq!(error.unwrap().to_string(), "it has two devices with the ID disk/scratch");
}
