//! What is done about a guest that pauses, sleeps and wakes.

use super::*;

#[test]
fn a_pause_between_two_jobs_is_not_sleep() {
    let mut host = without_swap(busy(64, 64));
    for (hot, seconds) in [(64, 10), (0, 25), (64, 12), (0, 25)] {
        host.guests[0].guest().hot = hot;
        for _ in 0..seconds {
            host.run(1);
            assert_eq!(host.guests[0].report.activity, "working", "at {}", host.now);
        }
    }
    host.run(40);
    assert_eq!(host.guests[0].report.activity, "sleeping");
    host.guests[0].guest().hot = 64;
    host.run(12);
    assert_eq!(host.guests[0].report.activity, "working");
}

/// One that has a cache to trim and memory to offload.
fn runner() -> Guest {
    Guest { anonymous: 128, hot: 0, ..cached(Driver::Honest) }
}

fn work(host: &mut Host, cpu: u64, seconds: u64) {
    let mut guest = host.guests[0].guest();
    (guest.cpu, guest.hot) = (Some(cpu), if cpu > 10 { 128 } else { 0 });
    drop(guest);
    host.run(seconds);
}

#[test]
fn a_guest_is_trimmed_only_once_its_cpu_and_its_disks_are_idle() {
    let mut host = host(&[(1, 0), (8, 0), (100, 0), (1, 1)].map(|(cpu, writes)| Guest {
        cpu: Some(cpu),
        writes,
        ..runner()
    }));
    host.run(150);
    assert!((30..=45).contains(&host.guests[0].times(Action::Trim)[0]));
    assert!(
        host.guests[1..].iter().all(|guest| guest.decisions.is_empty() && guest.cache() == 400)
    );

    host.budget = 1200;
    host.run(10);
    assert!(host.guests[1..].iter().all(|guest| guest.reasons(Action::Trim)[0] == Reason::Budget));
}

#[test]
fn a_guest_between_jobs_a_few_seconds_apart_is_left_alone() {
    let mut host = host(&[runner()]);
    for _ in 0..4 {
        work(&mut host, 100, 20);
        work(&mut host, 1, 15);
    }
    assert_eq!(host.guests[0].decisions, []);
}

#[test]
fn a_sleeping_guest_is_trimmed_and_parked_once_and_its_next_job_is_no_harm() {
    for lru in LRUS {
        let mut host = Host::new(lru, &[runner()]);
        for parks in 1..=2 {
            work(&mut host, 1, 90);
            assert!(host.guests[0].held() < 16 && host.guests[0].balloon() == 0);
            host.run(1200);
            // With so much room, a limit would never bind, and renewing one would wake the VMM.
            assert_eq!(host.guests[0].fetch_limit(), None);
            assert_eq!(host.guests[0].times(Action::Park).len(), parks);
            work(&mut host, 100, 15);
        }
        let guest = &host.guests[0];
        assert_eq!(guest.reasons(Action::Release), [Reason::Done]);
        assert!(
            guest.times(Action::BackOff).is_empty() && guest.times(Action::Offload).is_empty(),
            "{:?}",
            guest.decisions
        );
    }
}

#[test]
fn a_guest_that_takes_its_memory_straight_back_is_parked_ever_less_often() {
    let mut host = host(&[Guest { cpu: Some(1), ..busy(128, 128) }]);
    host.run(3600);
    let parks = host.guests[0].times(Action::Park);
    assert!((2..=6).contains(&parks.len()), "{parks:?}");
}

#[test]
fn a_guest_with_a_minimum_or_no_right_to_swap_is_not_parked() {
    let mut host = host(&[
        Guest { minimum: 100, ..busy(256, 0) },
        Guest { has_no_cgroup: true, ..busy(256, 0) },
    ]);
    host.run(600);
    assert!(host.guests.iter().all(|guest| guest.times(Action::Park).is_empty()));
    assert!((100..=110).contains(&host.guests[0].held()) && host.guests[1].held() == 256);
}

#[test]
fn a_wake_ends_a_trim_and_the_guest_is_then_left_alone_for_two_minutes() {
    let mut host = host(&[runner()]);
    host.run_until(|host| host.guests[0].cache() < 380);
    host.guests[0].wake();
    let woken = host.now;
    host.run(120);
    let guest = &host.guests[0];
    assert_eq!((guest.reasons(Action::Release), guest.balloon()), (vec![Reason::Woken], 0));
    assert!(guest.decisions.last().unwrap().0 <= woken + 1, "{:?}", guest.decisions);
    host.run_until(|host| host.guests[0].held() < 16);
}

#[test]
fn every_decision_has_its_figure_on_the_right_side_of_its_threshold() {
    let mut host = host(&[runner()]);
    host.run(90);
    for (_, decision) in &host.guests[0].decisions {
        let evidence = decision.evidence.unwrap();
        assert_eq!(
            evidence.value < evidence.threshold,
            decision.reason == Reason::Done,
            "{decision:?}"
        );
    }
    assert!(host.guests[0].decisions.len() >= 3);
}

#[test]
fn a_tight_budget_leaves_a_parked_guest_what_its_timers_use() {
    let mut host = host(&[Guest { cpu: Some(1), ..runner() }, busy(256, 256)]);
    host.run(90);
    host.guests[0].guest().hot = 22;
    host.run(60);
    let decisions = host.guests[0].decisions.len();
    host.budget = 250;
    host.run(60);
    assert_eq!(host.guests[0].decisions[decisions..], []);
    assert!(host.guests[0].held() >= 22 && host.guests[1].held() < 228);
}

#[test]
fn a_park_waits_for_a_balloon_that_is_still_deflating_but_not_for_one_that_has_stopped() {
    for (rate, is_empty) in [(10, true), (0, false)] {
        let mut host = host(&[Guest { driver: Driver::SlowToDeflate(rate), ..runner() }]);
        while host.guests[0].times(Action::Park).is_empty() {
            assert!(host.now < 200, "{rate}");
            work(&mut host, 1, 1);
        }
        assert_eq!(host.guests[0].balloon() == 0, is_empty);
    }
}
