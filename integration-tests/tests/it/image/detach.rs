//! `--detach`, `ebb logs`, and the records of ended guests, with the built-in guest.

use std::fs;

use ebb_integration_tests::eventually;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, run, runtime_dir};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::user::{Detached, outcome};

#[test]
fn a_detached_guest_closes_its_standard_streams_and_its_log_outlives_it() {
    with_kvm(|| {
        let start = "run --detach --name apart --workload burst,size=2M,hold=1h";
        let _guest = Detached("apart");
        let ended = outcome(&mut ebb(start));
        assert_eq!((ended.status, &*ended.stdout), (Some(0), "apart\n"), "{ended:?}");
        let again = outcome(&mut ebb(start));
        assert!(again.status == Some(1) && again.stderr.contains("running already"), "{again:?}");
        let refused = outcome(&mut ebb("exec apart -- true"));
        assert!(
            refused.status == Some(125) && refused.stderr.contains("does not run ebb's init"),
            "{refused:?}"
        );

        let mut follower = Running::start(&mut ebb("logs --follow apart"));
        follower.expect("filled");
        output_of(&mut ebb("stop apart"));
        let followed = follower.wait();
        assert!(
            followed.status == Some(0) && followed.stderr.contains("powered off"),
            "{followed:?}"
        );
        assert!(output_of(&mut ebb("logs apart")).contains("filled"));

        let attached = run("--name apart --workload burst,size=2M,hold=1h");
        eventually(
            "its own answer",
            || outcome(&mut ebb("logs apart")).stderr,
            |text| text.contains("has no log"),
        );
        drop(attached);
        assert!(
            fs::read_dir(runtime_dir())
                .unwrap()
                .all(|entry| !entry.unwrap().path().ends_with("apart.ebb-log"))
        );
    });
}

/// A guest that ends by itself at once.
const BRIEF: &str = "--memory 64M --workload burst,size=2M,hold=0,idle=0,rounds=1";
const LASTING: &str = "--memory 64M --workload burst,size=2M,hold=1h";

/// The name, the exit status and the reason of each guest that has ended.
fn ended_guests() -> Vec<Value> {
    let all: Vec<Value> = serde_json::from_str(&output_of(&mut ebb("ls --all --json"))).unwrap();
    let ended = all.iter().filter(|guest| guest["state"] == "Ended");
    ended.map(|guest| json!([guest["name"], guest["exit_status"], guest["reason"]])).collect()
}

#[test]
fn each_way_to_end_is_recorded_unless_the_guest_has_rm() {
    with_kvm(|| {
        run(&format!("--name brief {BRIEF}")).succeed();
        assert_eq!(run(&format!("--name late --timeout 200ms {LASTING}")).wait().status, Some(124));
        for flags in ["--name killed", "--name unseen --rm"] {
            let mut guest = run(&format!("{flags} {LASTING}"));
            guest.expect("filled");
            guest.signal(Signal::KILL);
            guest.wait();
        }
        let expected = [
            json!(["killed", 137, "its VMM was killed"]),
            json!(["late", 124, "the guest was stopped, because its --timeout had passed"]),
            json!(["brief", 0, "the guest reset the machine, which ends it"]),
        ];
        assert_eq!(ended_guests(), expected);
        assert_eq!(output_of(&mut ebb("ls -aq")), "killed\nlate\nbrief\n");
        let waited = outcome(&mut ebb("wait brief late killed"));
        assert_eq!((waited.status, &*waited.stdout), (Some(124), "0\n124\n137\n"));

        output_of(&mut ebb(&format!("run --detach --rm --name temporary {LASTING}")));
        let _guest = Detached("temporary");
        let waiter = Running::start(&mut ebb("wait temporary"));
        let is_blocked = || {
            let mut locks = fs::read_to_string("/proc/locks").unwrap();
            locks.retain(|letter| letter != ' ');
            locks.contains(&format!("->FLOCKADVISORYREAD{}", waiter.pid()))
        };
        eventually("the wait", is_blocked, |&is_blocked| is_blocked);
        output_of(&mut ebb("stop temporary"));
        assert_eq!(waiter.succeed().trim(), "0");
        assert_eq!(ended_guests(), expected);
        assert_eq!(fs::read_dir(runtime_dir()).unwrap().count(), expected.len());
    });
}

#[test]
fn the_oldest_records_and_logs_make_room_for_new_ones() {
    with_kvm(|| {
        run(&format!("--name model {BRIEF}")).succeed();
        let path = |name: &str| runtime_dir().join(name);
        for age in 1..300 {
            let record = path(&format!("old{age}.ebb-record"));
            fs::copy(path("model.ebb-record"), &record).unwrap();
            let time = std::time::SystemTime::now() - std::time::Duration::from_secs(60 * age);
            fs::File::open(record).unwrap().set_modified(time).unwrap();
            fs::File::create(path(&format!("old{age}.ebb-log")))
                .unwrap()
                .set_len(10 << 20)
                .unwrap();
        }
        run(&format!("--name new {BRIEF}")).succeed();
        let ended = ended_guests();
        assert_eq!(
            (ended.len(), &ended[0][0], &ended[255][0]),
            (256, &json!("new"), &json!("old254"))
        );
        assert_eq!(fs::read_dir(runtime_dir()).unwrap().count(), 256 + 12);
        assert!(path("old12.ebb-log").exists());
    });
}
