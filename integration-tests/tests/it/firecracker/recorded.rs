//! Replays the requests in `recorded.txt`, and compares the status and the fields of each reply
//! with those that Firecracker gave.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::firecracker;
use ebb_integration_tests::lab::{self, Lab, host};
use ebb_integration_tests::product::{ebb, guest_image};
use serde_json::Value;

/// The dotted path of each field that is not null. The items of a list share the list's path.
fn fields(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Object(object) if !object.is_empty() => object
            .iter()
            .flat_map(|(name, field)| fields(field, &format!("{path}.{name}")))
            .collect(),
        Value::Array(items) if !items.is_empty() => {
            items.iter().flat_map(|item| fields(item, path)).collect()
        }
        Value::Null => BTreeSet::new(),
        _ => path.strip_prefix('.').map(Into::into).into_iter().collect(),
    }
}

fn replay(mut vmm: Command, is_ebb: bool) {
    std::fs::copy(guest_image(), "/tmp/kernel").unwrap();
    host::change("load tun; cd /tmp; truncate -s 2M root data other image; mkfifo fifo");
    let (_vmm, api) = firecracker::start(vmm.current_dir("/tmp"), Path::new("/tmp/api.sock"));
    let lines = include_str!("recorded.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut differences = String::new();
    for line in lines {
        let (request, listed) = line.split_once(" =>").unwrap_or((line, ""));
        let mut words = request.splitn(4, ' ');
        let [statuses, method, path, body] =
            std::array::from_fn(|_| words.next().unwrap_or_default());
        let (firecracker_status, ebb_status) =
            statuses.split_once('/').unwrap_or((statuses, statuses));
        let expected = if is_ebb { ebb_status } else { firecracker_status };
        // A field that only ebb sends is marked with +, and one that only Firecracker sends with -.
        let own_mark = if is_ebb { '+' } else { '-' };
        let other_mark = if is_ebb { '-' } else { '+' };
        let listed = listed.split_whitespace().filter(|field| !field.starts_with(other_mark));
        let listed = match expected {
            "400" => BTreeSet::from(["fault_message".into()]),
            _ => listed.map(|field| field.trim_start_matches(own_mark).to_owned()).collect(),
        };
        let (status, reply) = api.request(method, path, body);
        if status.to_string() != expected || fields(&reply, "") != listed {
            let found = fields(&reply, "");
            let mismatched: Vec<_> = found.symmetric_difference(&listed).collect();
            differences +=
                &format!("{request}\n    got {status} {mismatched:?} {}\n", reply["fault_message"]);
        }
    }
    assert!(differences.is_empty(), "\n{differences}");
}

#[test]
fn lab_ebb_replies_as_firecracker_does_but_for_the_marked_differences() {
    lab::inside_with(|lab| lab.root.add_programs(&["curl"]), || replay(ebb("firecracker"), true));
}

#[test]
#[ignore = "needs a Firecracker binary in $EBB_TEST_FIRECRACKER"]
fn lab_firecracker_replies_as_recorded() {
    let prepare = |lab: &mut Lab| {
        let binary = std::env::var("EBB_TEST_FIRECRACKER").unwrap();
        lab.root.add_program("/bin/firecracker", Path::new(&binary));
        lab.root.add_programs(&["curl"]);
    };
    lab::inside_with(prepare, || replay(Command::new("firecracker"), false));
}
