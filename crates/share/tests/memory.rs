//! The server's memory. This test has a process to itself, because it measures the whole process.

use std::fs::{self, File};
use std::time::Instant;

use ebb_share::protocol::{EntryOut, InHeader, Opcode, OutHeader, ROOT_ID};
use ebb_share::{Outcome, Server, Volume, Volumes};
use zerocopy::{FromBytes, IntoBytes};

fn look_up(server: &mut Server, nodeid: u64, name: &str) -> u64 {
    let header = InHeader { opcode: Opcode::Lookup as u32, nodeid, ..InHeader::default() };
    let request = [header.as_bytes(), name.as_bytes(), &[0]].concat();
    let Outcome::Done(reply) = server.handle(&request, Instant::now()) else { unreachable!() };
    EntryOut::read_from_bytes(&reply[size_of::<OutHeader>()..]).unwrap().nodeid
}

fn peak_resident_mib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<u64>().unwrap() >> 10
}

#[test]
fn a_million_lookups_of_the_longest_names_take_less_than_50_mib() {
    let folder = tempfile::tempdir().unwrap();
    let names: Vec<_> = (0..4000).map(|number| format!("{number:0255}")).collect();
    names.iter().for_each(|name| drop(File::create(folder.path().join(name)).unwrap()));
    // A file has a node of its own in each volume, which saves making a million files.
    let volumes =
        vec![Volume { host: folder.path().into(), guest: "/v".into(), is_read_only: true }; 250];
    let mut server = Server::new(Volumes::open(&volumes).unwrap());
    let before = peak_resident_mib();
    for volume in 0..volumes.len() {
        let root = look_up(&mut server, ROOT_ID, &volume.to_string());
        assert!(names.iter().all(|name| look_up(&mut server, root, name) != 0));
    }
    let growth = peak_resident_mib() - before;
    assert!(growth < 50, "it has grown by {growth} MiB");
}
