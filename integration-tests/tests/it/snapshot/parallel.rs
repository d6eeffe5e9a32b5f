//! A Linux guest whose vCPUs, balloon and saves run at the same moment, on a host with two CPUs.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Shell};
use ebb_integration_tests::{MIB, eventually, linux, number_after};
use fastrand::Rng;
use serde_json::json;

use super::{restore, save};

/// A script that runs a loop on each vCPU until `/tmp/stop` exists. The loop copies a file into new
/// pages, checks the copy and frees it.
const JOB: &str = "cd /tmp; head -c 2000000 /dev/urandom >data
    for cpu in 1 2; do
        taskset $cpu sh -c 'until [ -e stop ]; do
            cp data copy$0 && cmp data copy$0 && rm copy$0 || touch wrong; echo >>laps$0
        done; touch done$0' $cpu >/dev/null 2>&1 &
    done";

/// The guest is replaced by a clone of its latest save after this many rounds.
const ROUNDS_PER_CLONE: u64 = 3;

#[test]
fn lab_two_vcpus_keep_their_data_while_the_balloon_is_resized_and_the_guest_is_saved() {
    resize_and_save(4);
}

#[test]
#[ignore = "takes several minutes"]
fn lab_two_vcpus_keep_their_data_through_100_resizes_and_saves() {
    resize_and_save(100);
}

fn resize_and_save(rounds: u64) {
    lab::inside_with(linux::provide_with_two_cpus, || {
        assert_eq!(std::thread::available_parallelism().unwrap().get(), 2);
        let api = Api::of("busy");
        let saved = Path::new("/tmp/saved");
        let mut guest = linux::boot("--name busy --cpus 2 --memory 256M", "");
        // Clear the kernel's log, so that the last check sees only what follows the boot.
        guest.run("dmesg -c >/dev/null");
        guest.run(JOB);
        let mut random = Rng::with_seed(rounds);
        for round in 1..=rounds {
            let mib = if round % 2 == 1 { random.u64(48..96) } else { random.u64(..16) };
            let target = json!({ "amount_mib": mib }).to_string();
            api.send("PATCH", "/balloon", &target).unwrap();
            // The random delay makes the saves catch the balloon at different points of a resize.
            sleep(Duration::from_millis(random.u64(..200)));
            save("busy", saved);
            if round % ROUNDS_PER_CLONE == 0 {
                drop(guest);
                guest = Shell { vmm: restore(saved, "--name busy") };
            }
            await_progress_on_both_vcpus(&mut guest);
            let actual = || api.status("/balloon/actual_bytes");
            eventually("the balloon", actual, |&bytes| bytes == mib * MIB);
            eprintln!("round {round} of {rounds} has passed");
        }
        guest.run("cd /tmp; touch stop; until [ -e done1 ] && [ -e done2 ]; do sleep 0.1; done");
        assert_eq!(
            guest.run("ls /tmp/wrong || true; dmesg | grep -E 'BUG|Call Trace' || true"),
            ""
        );
    });
}

fn await_progress_on_both_vcpus(guest: &mut Shell) {
    let mut laps = || {
        let counts = guest.run("cd /tmp; [ ! -e wrong ]; touch laps1 laps2; stat -c '%n %s' laps?");
        ["laps1", "laps2"].map(|file| number_after::<u64>(&counts, file))
    };
    let before = laps();
    eventually("a lap on each vCPU", laps, |now| now[0] > before[0] && now[1] > before[1]);
}
