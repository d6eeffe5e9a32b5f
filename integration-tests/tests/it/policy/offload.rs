//! Offloading a working guest in steps.

use super::*;

#[test]
fn a_guest_settles_at_its_hot_set_and_is_then_hardly_disturbed() {
    for lru in LRUS {
        let mut host = Host::new(lru, &[busy(384, 96)]);
        host.run(300);
        let before = host.guests[0].refaults();
        host.run(1800);
        let guest = &host.guests[0];
        assert!((94..=104).contains(&guest.held()), "{lru:?}: {:?}", guest.decisions);
        assert!(guest.report.working_set.abs_diff(96 * MIB) < 8 * MIB);
        assert!((guest.refaults() - before) / 30 < 96 * 256 / 100, "{lru:?}");
    }
}

#[test]
fn a_hot_set_that_triples_stops_reclaim_and_one_that_shrinks_is_found_again() {
    for lru in LRUS {
        let mut host = Host::new(lru, &[busy(384, 96)]);
        host.run_until(|host| host.guests[0].held() < 200);
        host.guests[0].guest().hot = 288;
        let tripled = host.now;
        host.run(123);
        let guest = &host.guests[0];
        assert!(guest.times(Action::Offload).iter().all(|&second| second <= tripled + 3));
        assert_eq!(
            guest.times(Action::BackOff).iter().filter(|&&second| second > tripled).count(),
            1
        );
        assert!(guest.protection() >= 288 * MIB);

        // The classic LRU at its worst offers a probe only hot pages, and the guest is then left alone.
        if lru == Lru::Generations {
            guest.guest().hot = 48;
            host.run_until(|host| host.guests[0].held() < 60);
        }
    }
}

#[test]
fn a_trickle_is_tolerated_and_more_slows_offloading_before_it_stops() {
    let mut host =
        host(&[Guest { strays: 1, ..busy(384, 96) }, Guest { strays: 30, ..busy(384, 96) }]);
    host.run(150);
    let [quiet, restless] = &host.guests[..] else { unreachable!() };
    assert!(quiet.held() < 110 && restless.held() > 200, "{} {}", quiet.held(), restless.held());
    assert!(restless.times(Action::Slow)[0] < restless.times(Action::Hold)[0]);
}

#[test]
fn a_balloon_that_nobody_asked_for_hides_no_refaults() {
    let mut host = host(&[Driver::Absent, Driver::Eager].map(|driver| Guest {
        strays: 30,
        driver,
        ..busy(384, 96)
    }));
    host.run(150);
    let [plain, eager] = &host.guests[..] else { unreachable!() };
    assert!(eager.balloon() >= 150 && !eager.times(Action::Hold).is_empty());
    assert_eq!(eager.decisions, plain.decisions);
}

#[test]
fn offloading_stops_and_says_why_once_when_swap_is_absent_full_or_slow() {
    for (swap, millis, reason, held) in [
        (0, 0, Reason::NoSwap, 384),
        (100, 0, Reason::SwapFull, 294),
        (1024, 100, Reason::SwapSlow, 384),
    ] {
        let latency = Duration::from_millis(millis);
        let mut host = host(&[busy(384, 96)]).with_swap(swap * MIB, latency);
        host.run(300);
        assert_eq!(host.guests[0].reasons(Action::Hold), [reason]);
        assert!(host.guests[0].held().abs_diff(held) <= 2, "{}", host.guests[0].held());
    }
}

#[test]
fn faults_on_a_disk_count_as_stalls_that_psi_does_not_see() {
    let latency = Duration::from_millis(10);
    let mut host = host(&[Guest { strays: 4, ..busy(384, 96) }]);
    host.latency = latency;
    host.run(100);
    assert_eq!(host.guests[0].reasons(Action::BackOff).last(), Some(&Reason::Stall));
}
