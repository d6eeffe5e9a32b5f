//! `--detach` and `ebb logs`, with the built-in guest.

use std::fs;

use ebb_integration_tests::eventually;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, run};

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
        assert!(follower.succeed().contains("powered off"));
        assert!(output_of(&mut ebb("logs apart")).contains("filled"));

        let attached = run("--name apart --workload burst,size=2M,hold=1h");
        eventually(
            "its own answer",
            || outcome(&mut ebb("logs apart")).stderr,
            |text| text.contains("has no log"),
        );
        drop(attached);
        assert!(
            fs::read_dir(ebb_integration_tests::product::runtime_dir())
                .unwrap()
                .all(|entry| !entry.unwrap().path().ends_with("apart.ebb-log"))
        );
    });
}

#[test]
fn a_log_keeps_the_last_256_kib() {
    with_kvm(|| {
        // This prints over 300 KiB.
        let workload = "burst,size=2M,hold=0,idle=0,rounds=4200";
        output_of(&mut ebb(&format!(
            "run --detach --name chatty --memory 64M --workload {workload}"
        )));
        let _guest = Detached("chatty");
        let log = || outcome(&mut ebb("logs chatty")).stdout;
        let log = eventually("the last burst", log, |log| log.contains("burst 4200: freed"));
        assert_eq!(log.len(), 256 << 10);
    });
}
