//! Snapshots that cannot be restored.

use std::fs;

use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::product::ebb;
use serde_json::Value;

use super::{filled, save};
use crate::bad_input::refuses;

/// The size of a state file's header: 12 bytes of magic number and version, and then the CRC-32 and
/// the length of the JSON that follows.
const HEADER_BYTES: usize = 24;

/// Returns a state file with `edit` applied to its JSON, and with a header to match.
pub fn edited(state: &[u8], edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let mut json = serde_json::from_slice(&state[HEADER_BYTES..]).unwrap();
    edit(&mut json);
    let body = json.to_string().into_bytes();
    [&state[..12], &crc32fast::hash(&body).to_le_bytes(), &(body.len() as u64).to_le_bytes(), &body]
        .concat()
}

/// Returns a state file in which every bit of one byte is set in the first vCPU's
/// `kvm_cpuid_entry2` for `leaf`.
fn with_cpuid_byte_set(state: &[u8], leaf: u8, byte: usize) -> Vec<u8> {
    edited(state, |json| {
        let entries = json["machine"]["platform"]["cpu"]["cpuid"][0].as_array_mut().unwrap();
        entries.iter_mut().find(|entry| entry[0] == leaf && entry[3] == 0).unwrap()[byte] =
            0xff.into();
    })
}

#[test]
fn a_damaged_or_foreign_snapshot_is_refused_with_its_cause() {
    with_kvm(|| {
        let work = tempfile::tempdir().unwrap();
        let _parent = filled("--name parent");
        let folder = work.path().join("saved");
        let other = work.path().join("other");
        save("parent", &folder);
        save("parent", &other);
        let refused = |cause| refuses(ebb("run --restore").arg(&folder), 1, &[cause]);
        let state = fs::read(folder.join("state")).unwrap();
        let with_byte =
            |index: usize, value| [&state[..index], &[value], &state[index + 1..]].concat();
        for (contents, cause) in [
            (Vec::new(), "truncated"),
            (state[..1000].to_vec(), "truncated"),
            (with_byte(1000, b'!'), "checksum is wrong"),
            (with_byte(8, 3), "format version 3, and this ebb reads up to 2"),
            (b"#!/bin/sh\necho".to_vec(), "not a state file"),
            (0x0710_1984_8664_0000_u64.to_le_bytes().repeat(4), "Firecracker's"),
            (fs::read(other.join("state")).unwrap(), "from another snapshot"),
            // Byte 16 is in EBX, which in leaf 0 has the start of the vendor's name.
            (with_cpuid_byte_set(&state, 0, 16), "was saved on a CPU from"),
            // Byte 25 has bit 10 of EDX, which is reserved, so no CPU has that feature.
            (with_cpuid_byte_set(&state, 1, 25), "this CPU lacks features"),
            (
                edited(&state, |json| json["machine"]["live_blocks"][0]["end"] = 9999.into()),
                "does not fit the RAM",
            ),
            (edited(&state, |json| json["machine"]["config"]["cpus"] = 0.into()), "0 vCPUs"),
            (
                edited(&state, |json| json["machine"]["devices"][0]["id"] = "disk/a".into()),
                "cannot restore the device balloon: the snapshot has disk/a in its place",
            ),
            (
                edited(&state, |json| {
                    json["machine"]["devices"][0]["state"] = serde_json::json!({ "V9": {} })
                }),
                "cannot restore the device balloon: unknown variant `V9`",
            ),
        ] {
            fs::write(folder.join("state"), contents).unwrap();
            refused(cause);
        }
        let invalid = edited(&state, |json| json["machine"]["config"]["cpus"] = 0.into());
        fs::write(folder.join("state"), invalid).unwrap();
        let mut describe = ebb("firecracker --describe-snapshot");
        refuses(describe.arg(folder.join("state")), 1, &["saved/state", "0 vCPUs"]);
        fs::write(folder.join("state"), state).unwrap();
        fs::File::options()
            .write(true)
            .open(folder.join("memory"))
            .unwrap()
            .set_len(1 << 20)
            .unwrap();
        refused("it is truncated");
        fs::remove_file(folder.join("memory")).unwrap();
        refused("cannot use the memory file");
    });
}
