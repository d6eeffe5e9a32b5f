//! The host's OOM killer.

use std::fs;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::run;
use ebb_integration_tests::service::Service;
use rustix::process::Signal;

fn score(guest: &Running) -> String {
    fs::read_to_string(format!("/proc/{}/oom_score_adj", guest.pid())).unwrap().trim().into()
}

#[test]
fn lab_an_oom_kill_without_swap_spares_the_guest_within_its_minimum_and_is_reported() {
    let prepare = |lab: &mut lab::Lab| lab.root.add_programs(&["curl"]);
    lab::inside_with(prepare, || {
        let parent = host::cgroup("guests");
        fs::write(parent.join("memory.max"), "400M").unwrap();
        let start = |name: &str, flags: &str, size: &str| {
            let mut guest =
                run(&format!("--name {name} {flags} --workload burst,size={size},rounds=1,cue=on"));
            guest.expect("to allocate");
            guest
        };
        let mut large =
            start("large", "--cgroup guests --weight 9 --memory 512M --min-memory 370M", "350M");
        let mut small = start("small", "--cgroup guests", "100M");
        // This guest is outside the parent cgroup, and the service must still find the limit that
        // the others are under.
        let outside = start("outside", "--weight 9", "2M");
        let service = Service::start("");
        service.wait_until("the scores", || {
            [&large, &small, &outside].map(score) == ["0", "1000", "500"]
        });
        assert!(service.sum("ebb_host_budget_bytes", "") < 430e6);

        large.send("\n");
        large.expect("filled");
        small.send("\n");
        assert_eq!(small.wait().status, None);
        service.process.expect_log("small: ended by the host's OOM killer");
        outside.signal(Signal::KILL);
        service.process.expect_log("outside: gone");
        assert_eq!(service.sum("ebb_guest_oom_killed_total", ""), 1.0);

        let mut late = start("late", "--cgroup guests", "26M");
        late.send("\n");
        service.process.expect_log("the budget cannot be kept");
        service.wait_until("its score", || score(&late) == "1000");
        service.process.signal(Signal::TERM);
        service.process.wait();
        assert_eq!(score(&late), "0");
        large.send("\n\n");
        assert!(large.succeed().contains("every page intact"));
    });
}
