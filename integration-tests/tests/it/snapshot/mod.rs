//! Snapshots and clones.

mod bad_files;
mod damage;
mod folder;
mod linux;
mod parallel;
mod races;
mod released;
mod routes;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, run};

/// A guest that has filled 64 MiB. Each line of input takes it one phase further: it frees that, and fills it again.
const WORKLOAD: &str = "burst,size=64M,rounds=2,cue=on";

fn filled(flags: &str) -> Running {
    let mut guest = run(&format!("--memory 256M --workload {WORKLOAD} {flags}"));
    guest.send("\n");
    guest.expect("burst 1: filled");
    guest
}

fn save(name: &str, folder: &Path) {
    output_of(ebb(&format!("snapshot {name}")).arg(folder));
}

/// A save that has paused the guest, and gets no further until this is dropped.
pub fn stalled_save(api: &Api) -> UnixStream {
    let mut stream = UnixStream::connect(&api.0).unwrap();
    let request =
        "POST /ebb/v1/snapshot HTTP/1.1\r\nconnection: upgrade\r\nupgrade: ebb-snapshot\r\n\r\n";
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_exact(&mut [0; 4096]).unwrap();
    stream
}

fn restore(folder: &Path, flags: &str) -> Running {
    let clone = run(&format!("{flags} --restore {}", folder.display()));
    clone.expect_log("starting");
    clone
}

/// Takes a guest of [`WORKLOAD`] to its end.
#[track_caller]
fn finish(mut guest: Running) {
    guest.send("\n\n\n\n");
    assert!(guest.succeed().contains("burst 2: freed 64 MiB, every page intact"));
}
