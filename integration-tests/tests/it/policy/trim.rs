//! Trimming.

use super::*;

/// A host that has just begun to trim its guest's page cache.
fn trimming(driver: Driver) -> Host {
    let mut host = without_swap(host_with_reclaim_idle(&[cached(driver)]));
    host.run_until(|host| host.guests[0].cache() < 380);
    host
}

#[test]
fn scattered_free_memory_is_taken_with_a_small_balloon_which_stays_while_the_host_is_short() {
    let mut host = without_swap(host(240, &[runner()]));
    host.run(5);
    let first = run_job(&mut host, 0);
    host.run(10);
    assert_eq!(
        (host.guests[0].held(), host.guests[0].balloon()),
        (96, 36),
        "{:?}",
        host.guests[0].decisions
    );
    assert!(run_job(&mut host, 0) <= first * 1.02 && host.guests[0].times(Action::Trim).is_empty());

    host.hardware().budget = ROOMY;
    host.run(3);
    assert_eq!(
        (host.guests[0].balloon(), host.guests[0].reasons(Action::Release).pop()),
        (0, Some(Reason::Fits))
    );
}

#[test]
fn a_balloon_that_has_stayed_is_released_when_the_guest_needs_all_its_memory() {
    let mut host = without_swap(host(240, &[runner()]));
    host.run(5);
    run_job(&mut host, 0);
    host.run(10);
    assert!(host.guests[0].balloon() > 0);
    host.guests[0].guest().anonymous = 1000;
    host.run(3);
    assert_eq!(host.guests[0].balloon_target(), 0);
}

#[test]
fn a_cache_is_dropped_and_not_compressed_unless_it_is_too_small_to_repay_a_trim() {
    let mut host = host_with_reclaim_idle(&[400, 20].map(|file| Guest { file, ..runner() }));
    host.run(60);
    let [large, small] = &host.guests[..] else { unreachable!() };
    assert!(large.cache() <= 24 && large.swapped() <= 96 + 24, "{:?}", large.decisions);
    assert!(small.times(Action::Trim).is_empty() && small.held() < 24, "{:?}", small.decisions);
}

#[test]
fn what_no_trim_reaches_is_learnt_from_one_guest_and_remembered_through_jobs() {
    let mut host = host(ROOMY, &[Guest { overhead: 40, ..runner() }; 4]);
    host.run(60);
    host.hardware().cpus = 1;
    host.hardware().budget = total(&host) * 106 / 100;
    let trims = |host: &Host| host.guests.iter().flat_map(|it| it.times(Action::TrimFree)).count();
    host.run(60);
    assert!(trims(&host) == 1 && host.report.need.need_bytes == 0, "{}", trims(&host));

    host.hardware().budget = ROOMY;
    let trimmed = host.guests.iter().position(|it| !it.times(Action::TrimFree).is_empty()).unwrap();
    run_job(&mut host, trimmed);
    host.run(30);
    let offers = host.explain(trimmed).offers;
    let offer = offers.iter().find(|offer| offer.action == "trim_free").unwrap();
    assert_eq!(offer.bytes / MIB, 36);
}

#[test]
fn a_target_out_of_reach_is_given_up_and_its_shortfall_is_reported() {
    let mut host = without_swap(host_with_reclaim_idle(&[cached(Driver::StuckAt(300))]));
    host.run(40);
    let guest = &host.guests[0];
    assert_eq!(guest.reasons(Action::Release), [Reason::NoProgress]);
    assert_eq!((guest.balloon_target(), guest.report.shortfall / MIB), (0, 644));
    host.run(3600);
    assert!(
        host.guests[0].times(Action::Trim).len() <= 12,
        "{:?}",
        host.guests[0].times(Action::Trim)
    );
}

#[test]
fn deflation_on_oom_ends_the_trim_at_once() {
    let mut host = trimming(Driver::Honest);
    host.guests[0].guest().anonymous = 600;
    host.run(1);
    assert_eq!(host.guests[0].balloon_target(), 0);
    assert_eq!(host.guests[0].reasons(Action::Release), [Reason::Distress]);
}

#[test]
fn distress_ends_the_lease_whatever_the_balloon_still_holds() {
    let mut host = trimming(Driver::Clinging);
    let balloon = host.guests[0].balloon();
    host.guests[0].guest().anonymous = 1024 - balloon - 1;
    host.run(1);
    assert!(host.guests[0].balloon_target() == 0 && host.guests[0].balloon() >= balloon);
}

#[test]
fn a_cache_that_is_read_again_at_once_is_trimmed_ever_less_often() {
    for (has_init, action) in [(false, Action::Trim), (true, Action::TrimByInit)] {
        let mut host = without_swap(host_with_reclaim_idle(&[Guest {
            rereads: true,
            has_init,
            ..cached(Driver::Honest)
        }]));
        host.run(3600);
        let guest = &host.guests[0];
        assert!(
            guest.cache() == 400 && (1..=12).contains(&guest.times(action).len()),
            "{:?}",
            guest.decisions
        );
    }
}

#[test]
fn tmpfs_is_not_taken_for_cache() {
    let mut host = without_swap(host_with_reclaim_idle(&[Guest {
        tmpfs: 800,
        file: 100,
        ..cached(Driver::Honest)
    }]));
    for _ in 0..1200 {
        host.step();
        assert!(host.guests[0].balloon_target() <= 1024 - 864);
    }
    assert_eq!(host.guests[0].reasons(Action::Release), [Reason::Done]);
}

#[test]
fn a_guests_own_oom_kills_end_a_trim_but_neither_stop_swapping_nor_earn_protection() {
    let mut host =
        host_with_reclaim_idle(&[Guest { is_crash_looping: true, file: 400, ..runner() }]);
    for _ in 0..300 {
        host.run(1);
        assert_eq!(host.guests[0].protection(), 0);
    }
    assert!(host.guests[0].held() < 24, "{:?}", host.guests[0].decisions);
    assert_eq!(host.guests[0].reasons(Action::Release)[0], Reason::Distress);
}

#[test]
fn a_guest_with_the_init_is_trimmed_once_without_its_balloon_unless_it_has_a_minimum() {
    let guest = Guest { has_init: true, ..cached(Driver::Honest) };
    let mut host = without_swap(host_with_reclaim_idle(&[guest, Guest { minimum: 200, ..guest }]));
    host.run(900);
    let plain = &host.guests[0];
    let with_minimum = &host.guests[1];
    assert_eq!(
        (plain.cache(), plain.times(Action::TrimByInit).len(), plain.times(Action::Trim)),
        (0, 1, vec![])
    );
    assert!(
        with_minimum.times(Action::TrimByInit).is_empty()
            && !with_minimum.times(Action::Trim).is_empty()
    );
}
