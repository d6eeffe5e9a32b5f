//! `--reclaim-idle`, and what counts as idle.

use super::*;

#[test]
fn a_pause_between_two_jobs_is_not_sleep() {
    let mut host = host_with_reclaim_idle(&[Guest { file: 400, ..runner() }]);
    for _ in 0..4 {
        run_job(&mut host, 0);
        for _ in 0..25 {
            host.run(1);
            assert_eq!(host.guests[0].report.activity, "working", "at {:?}", host.now);
        }
    }
    assert_eq!(host.guests[0].decisions, []);
    host.run(10);
    assert_eq!(host.guests[0].report.activity, "sleeping");
}

#[test]
fn cpu_disks_and_network_each_keep_a_guest_from_being_trimmed() {
    let idle = Guest { file: 400, cpu: Some(1), ..runner() };
    let others = [
        Guest { cpu: Some(8), ..idle },
        Guest { writes: 1, ..idle },
        Guest { request_period: 3, ..idle },
    ];
    let mut host = host_with_reclaim_idle(&[&[idle][..], &others].concat());
    host.run(600);
    assert!(
        (30..=32).contains(&host.guests[0].times(Action::Trim)[0]) && host.guests[0].held() <= 16
    );
    assert!(
        host.guests[1..].iter().all(|guest| guest.decisions.is_empty() && guest.cache() == 400)
    );
}

#[test]
fn scrapes_of_a_vmm_neither_pass_for_work_nor_hide_it() {
    for scrape_period in [1, 7, 15] {
        let scraped = Guest { file: 400, scrape_period, ..runner() };
        let mut host = host_with_reclaim_idle(&[scraped, Guest { cpu: Some(12), ..scraped }]);
        host.run(90);
        assert!(host.guests[0].held() <= 16, "{scrape_period}: {:?}", host.guests[0].decisions);
        for _ in 0..200 {
            host.run(1);
            assert_eq!(host.guests[0].report.activity, "sleeping", "{scrape_period}");
        }
        assert_eq!(host.guests[1].decisions, [], "{scrape_period}");

        // The scrapes stop, and real work starts that uses less CPU time than the most frequent
        // scrapes did.
        *host.guests[0].guest() = Guest { scrape_period: 0, cpu: Some(12), ..scraped };
        host.run(12);
        assert_eq!(host.guests[0].report.activity, "working", "{scrape_period}");
    }
}

#[test]
fn an_idle_guest_is_trimmed_and_parked_after_each_job_and_is_then_left_alone() {
    let mut host = host_with_reclaim_idle(&[runner()]);
    for _ in 0..3 {
        run_job(&mut host, 0);
        host.run(45);
        let guest = &host.guests[0];
        assert!(
            guest.held() < 24 && guest.swapped() <= 96 && guest.balloon() == 0,
            "{:?}",
            guest.decisions
        );
        let decisions = guest.decisions.len();
        host.run(1200);
        assert_eq!(host.guests[0].decisions.len(), decisions);
        // With so much room, a limit would never bind, and renewing one would wake the VMM.
        assert_eq!(host.guests[0].fetch_limit(), None);
    }
}

#[test]
fn a_park_leaves_no_remainder_whatever_the_guests_size() {
    for anonymous in (40..100).step_by(3) {
        let mut host = host_with_reclaim_idle(&[busy(anonymous, 0)]);
        host.run(45);
        assert_eq!(host.guests[0].held(), 16, "{:?}", host.guests[0].decisions);
    }
}

#[test]
fn a_guest_that_takes_its_memory_straight_back_is_parked_ever_less_often() {
    let mut host = host_with_reclaim_idle(&[Guest { cpu: Some(1), ..busy(128, 128) }]);
    host.run(3600);
    let guest = &host.guests[0];
    let late = guest.times(Action::Park).into_iter().filter(|&second| second > 1800).count();
    assert!(guest.refaults() > 0 && late <= 8, "{:?}", guest.times(Action::Park));
    assert!(
        guest.report.estimated_stall < Duration::from_secs(36),
        "{:?}",
        guest.report.estimated_stall
    );
}

#[test]
fn a_minimum_is_kept_and_a_guest_without_a_cgroup_is_not_parked() {
    let mut host = host_with_reclaim_idle(&[
        Guest { minimum: 100, ..busy(256, 0) },
        Guest { has_no_cgroup: true, ..busy(256, 0) },
    ]);
    host.run(600);
    assert!((100..=116).contains(&host.guests[0].held()) && host.guests[1].held() == 256);
    assert_eq!(
        [0, 1].map(|guest| host.guests[guest].reasons(Action::Hold)),
        [[Reason::Minimum], [Reason::NoCgroup]]
    );
}

#[test]
fn a_wake_ends_a_trim_and_the_guest_is_then_left_alone_for_two_minutes() {
    let mut host = host_with_reclaim_idle(&[Guest { file: 400, ..runner() }]);
    host.run_until(|host| host.guests[0].cache() < 380);
    host.guests[0].wake();
    let woken = host.now.as_secs();
    host.run(119);
    let guest = &host.guests[0];
    assert_eq!((guest.reasons(Action::Release), guest.balloon()), (vec![Reason::Woken], 0));
    assert!(guest.decisions.last().unwrap().0 <= woken + 1, "{:?}", guest.decisions);
    host.run_until(|host| host.guests[0].held() <= 16);
}

#[test]
fn a_park_waits_for_a_balloon_that_is_still_deflating_but_not_for_one_that_has_stopped() {
    for (rate, is_empty) in [(10, true), (0, false)] {
        let mut host = host_with_reclaim_idle(&[Guest {
            driver: Driver::SlowToDeflate(rate),
            file: 400,
            ..runner()
        }]);
        host.run_until(|host| !host.guests[0].times(Action::Park).is_empty());
        assert!(
            host.now < Duration::from_secs(200) && (host.guests[0].balloon() == 0) == is_empty,
            "{rate}"
        );
    }
}

#[test]
fn growth_that_is_no_refault_does_not_stop_a_park() {
    let mut host = host_with_reclaim_idle(&[busy(400, 0)]);
    host.run_until(|host| host.guests[0].swapped() > 64);
    host.guests[0].guest().anonymous += 100;
    host.run(45);
    assert!(host.guests[0].held() <= 24, "{:?}", host.guests[0].decisions);
}
