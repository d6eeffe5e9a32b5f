//! The service and its policy, in the simulator.

use std::time::Duration;

use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::host::Lru;
use ebb_integration_tests::simulator::{Driver, Guest, Host, Simulated};
use ebb_reclaim::{Action, Reason};

const LRUS: [Lru; 2] = [Lru::Generations, Lru::Classic];

fn busy(anonymous: u64, hot: u64) -> Guest {
    Guest { size: 1024, anonymous, hot, ..Guest::default() }
}

fn cached(driver: Driver) -> Guest {
    Guest { file: 400, driver, ..busy(64, 64) }
}

fn host(guests: &[Guest]) -> Host {
    Host::new(Lru::Generations, guests)
}

fn without_swap(guest: Guest) -> Host {
    host(&[guest]).with_swap(0, Duration::ZERO)
}

/// One that has just begun to trim the guest's cache.
fn trimming(driver: Driver) -> Host {
    let mut host = without_swap(cached(driver));
    host.run_until(|host| host.guests[0].cache() < 380);
    host
}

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
fn the_cheapest_memory_goes_first() {
    let mut host = host(&[Guest { lazy: 100, anonymous: 256, ..cached(Driver::Honest) }]);
    host.budget = 600;
    host.run(300);
    let guest = &host.guests[0];
    let first =
        [Action::DropLazy, Action::Trim, Action::Offload].map(|action| guest.times(action)[0]);
    assert!(first.is_sorted_by(|one, next| one < next), "{:?}", guest.decisions);
    assert!(guest.held() < 80 && guest.balloon() == 0, "{:?}", guest.decisions);
}

#[test]
fn a_target_out_of_reach_is_given_up_and_its_shortfall_is_reported() {
    let mut host = without_swap(cached(Driver::StuckAt(300)));
    host.run(60);
    let guest = &host.guests[0];
    assert_eq!(guest.reasons(Action::Release), [Reason::NoProgress]);
    assert_eq!((guest.balloon_lease(), guest.report.shortfall / MIB), (0, 268));
}

#[test]
fn deflation_on_oom_ends_the_lease_at_once() {
    let mut host = trimming(Driver::Honest);
    host.guests[0].guest().anonymous = 600;
    host.run(1);
    assert_eq!(host.guests[0].balloon_lease(), 0);
    assert_eq!(host.guests[0].reasons(Action::Release), [Reason::Distress]);
}

#[test]
fn distress_ends_the_lease_whatever_the_balloon_still_holds() {
    let mut host = trimming(Driver::Clinging);
    let balloon = host.guests[0].balloon();
    host.guests[0].guest().anonymous = 1024 - balloon - 1;
    host.run(1);
    assert_eq!((host.guests[0].balloon_lease(), host.guests[0].balloon()), (0, balloon));
}

#[test]
fn a_cache_that_is_read_again_is_kept_and_each_back_off_is_followed_by_a_longer_cooldown() {
    let mut host = without_swap(Guest { rereads: true, ..cached(Driver::Honest) });
    host.run(1500);
    let guest = &host.guests[0];
    assert_eq!(guest.cache(), 400);
    assert_eq!(guest.reasons(Action::BackOff), [Reason::DiskReads; 4]);
    let cooldowns: Vec<_> =
        guest.times(Action::BackOff).windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(cooldowns[0] >= 180 && cooldowns[1] >= 360 && cooldowns[2] >= 720, "{cooldowns:?}");
    assert!(guest.report.working_set >= 464 * MIB);
}

#[test]
fn a_small_cache_is_left_alone_and_a_large_one_goes_slowly() {
    let mut host = host(&[Guest { file: 24, ..cached(Driver::Honest) }, cached(Driver::Honest)])
        .with_swap(0, Duration::ZERO);
    let mut cache = 400;
    for _ in 0..600 {
        host.run(1);
        assert!(std::mem::replace(&mut cache, host.guests[1].cache()) - cache <= 100);
    }
    assert!(host.guests[0].times(Action::Trim).is_empty());
    assert!(cache <= 32 && host.guests[1].reasons(Action::Release) == [Reason::Done], "{cache}");
}

/// One whose cache was offloaded before its driver was loaded, and that has begun to lose it.
fn trimming_from_swap(lru: Lru) -> (Host, u64) {
    let mut host = Host::new(lru, &[Guest { file: 400, ..busy(256, 0) }]);
    host.run_until(|host| host.guests[0].held() < 40);
    host.guests[0].guest().driver = Driver::Honest;
    host.run_until(|host| host.guests[0].cache() < 380);
    let now = host.now;
    (host, now)
}

#[test]
fn pages_that_come_back_only_to_enter_the_balloon_do_not_stop_a_trim() {
    for lru in LRUS {
        let (mut host, _) = trimming_from_swap(lru);
        host.run(60);
        let guest = &host.guests[0];
        assert_eq!(guest.reasons(Action::Release), [Reason::Done], "{lru:?}");
        assert!(guest.cache() <= 32 && guest.refaults() > 300 * 256, "{lru:?}");
    }
}

#[test]
fn pages_that_come_back_to_be_used_stop_a_trim() {
    for lru in LRUS {
        let (mut host, woken) = trimming_from_swap(lru);
        host.guests[0].guest().hot = 256;
        host.run(60);
        let guest = &host.guests[0];
        assert_eq!(guest.reasons(Action::Release)[0], Reason::Refaults, "{lru:?}");
        assert!(guest.times(Action::Release)[0] <= woken + 3, "{lru:?}");
    }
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
fn tmpfs_is_not_taken_for_cache() {
    let mut host = without_swap(Guest { tmpfs: 800, file: 100, ..cached(Driver::Honest) });
    for _ in 0..120 {
        host.run(1);
        assert!(host.guests[0].balloon_lease() <= (1024 - 864 - 16) * MIB);
    }
    assert_eq!(host.guests[0].reasons(Action::Release), [Reason::Done]);
}

#[test]
fn nothing_takes_a_guest_below_its_minimum() {
    let mut host = host(&[
        Guest { minimum: 200, ..cached(Driver::Honest) },
        Guest { minimum: 100, ..busy(384, 0) },
    ]);
    host.budget = 64;
    for _ in 0..300 {
        host.run(1);
        assert!(host.guests[0].held() >= 200 && host.guests[1].held() >= 100);
    }
    assert!(
        host.guests.iter().all(|guest| guest.protection() >= guest.held() * MIB),
        "{:?}",
        host.guests[0].decisions
    );
    assert!(host.guests[0].held() <= 210 && host.guests[1].held() <= 110);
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

#[test]
fn a_guest_that_lies_or_has_no_driver_gains_nothing_over_its_neighbour() {
    for driver in [Driver::Lying, Driver::Absent] {
        let mut host = host(&[
            Guest { driver, ..busy(384, 384) },
            Guest { driver: Driver::Honest, ..busy(384, 384) },
        ]);
        host.budget = 400;
        host.run(15);
        for _ in 0..300 {
            host.run(1);
            let [one, other] = [0, 1].map(|guest| host.guests[guest].held());
            assert!(one <= 200 && other >= 180, "{driver:?} at {}: {one} {other}", host.now);
            assert!(host.guests[0].protection() <= 200 * MIB);
        }
    }
}

#[test]
fn equally_busy_guests_share_by_weight() {
    for (lru, hot) in LRUS.into_iter().flat_map(|lru| [(lru, 200), (lru, 600)]) {
        let mut host = Host::new(lru, &[1, 3].map(|weight| Guest { weight, ..busy(hot, hot) }));
        host.budget = 256;
        host.run(60);
        assert_eq!([0, 1].map(|guest| host.guests[guest].held()), [60, 182], "{lru:?} {hot}");
    }
}

#[test]
fn unbroken_harm_is_one_back_off_and_is_then_reported_every_ten_seconds_as_the_alert_expects() {
    let mut host = host(&[busy(384, 384)]);
    host.budget = 200;
    host.run(305);
    assert_eq!(
        [Action::BackOff, Action::Protect].map(|action| host.guests[0].times(action).len()),
        [1, 29]
    );
}

#[test]
fn a_working_set_is_kept_whole_at_the_cost_of_a_sleeper_and_a_streamer() {
    for lru in LRUS {
        let mut host = Host::new(lru, &[busy(160, 160), busy(96, 0), busy(512, 512)]);
        host.budget = 280;
        host.run(180);
        let activities = [0, 1, 2].map(|guest| host.guests[guest].report.activity);
        assert_eq!(activities, ["working", "sleeping", "streaming"], "{lru:?}");
        let before = host.guests[0].refaults();
        host.run(60);
        assert!(host.guests[0].refaults() - before <= 512, "{lru:?}");
        assert!(
            host.guests[0].protection() >= 160 * MIB
                && host.guests[2].protection() < host.guests[2].held() * MIB
        );
    }
}

#[test]
fn without_swap_the_balloon_holds_a_budget_and_gives_back_when_there_is_room() {
    let mut host = without_swap(Guest { rereads: true, ..cached(Driver::Honest) });
    host.budget = 300;
    host.run(20);
    let trims = host.guests[0].times(Action::Trim).len();
    for _ in 0..120 {
        host.run(1);
        assert!((260..=300).contains(&host.guests[0].held()), "{:?}", host.guests[0].decisions);
    }
    assert_eq!(host.guests[0].times(Action::Trim).len(), trims, "it keeps resizing");
    host.budget = 1024;
    host.run(3);
    assert_eq!((host.guests[0].balloon(), host.guests[0].cache()), (0, 400));
}

fn total(host: &Host) -> u64 {
    host.guests.iter().map(Simulated::held).sum()
}

#[test]
fn the_budget_is_kept_beside_a_guest_that_cannot_be_offloaded() {
    for (stubborn, reason) in [
        (Guest { has_no_cgroup: true, ..busy(220, 220) }, Reason::NoCgroup),
        (Guest { locked: 220, ..busy(220, 220) }, Reason::Done),
    ] {
        let mut host = host(&[stubborn, busy(220, 220)]);
        host.budget = 300;
        host.run(15);
        let attempts = host.guests[0].reasons(Action::Offload);
        for _ in 0..150 {
            host.run(1);
            assert!(total(&host) <= 300, "{}: {:?}", total(&host), host.guests[0].decisions);
        }
        let later = &host.guests[0].reasons(Action::Offload)[attempts.len()..];
        assert!(!later.contains(&Reason::Budget), "{:?}", host.guests[0].decisions);
        assert_eq!(host.guests[0].reasons(Action::Hold)[0], reason);
    }
}

#[test]
fn memory_that_was_unevictable_is_tried_again_and_shared_fairly() {
    let mut host = host(&[Guest { locked: 220, ..busy(220, 220) }, busy(220, 220)]);
    host.budget = 300;
    host.run(30);
    host.guests[0].guest().locked = 0;
    host.run(200);
    assert_eq!([0, 1].map(|guest| host.guests[guest].held()), [142, 142]);
}

#[test]
fn without_swap_a_cache_makes_room_for_a_guest_that_has_none() {
    let reader = Guest { rereads: true, ..cached(Driver::Honest) };
    let mut host = host(&[busy(300, 300), reader]).with_swap(0, Duration::ZERO);
    host.budget = 450;
    host.run(30);
    for _ in 0..120 {
        host.run(1);
        assert!(
            (400..=450).contains(&total(&host)),
            "{}: {:?}",
            total(&host),
            host.guests[1].decisions
        );
    }
}

#[test]
fn a_guests_own_oom_kills_end_a_trim_but_neither_stop_offloading_nor_earn_protection() {
    let crashing = |guest| Guest { is_crash_looping: true, driver: Driver::Honest, ..guest };
    let mut host = host(&[crashing(busy(384, 0)), crashing(Guest { file: 400, ..busy(64, 0) })]);
    for _ in 0..300 {
        host.run(1);
        assert_eq!([0, 1].map(|guest| host.guests[guest].protection()), [0; 2]);
    }
    assert!(host.guests.iter().all(|guest| guest.held() < 64), "{:?}", host.guests[1].decisions);
    assert!(host.guests[0].reasons(Action::BackOff).is_empty());
    assert_eq!(host.guests[1].reasons(Action::Release)[0], Reason::Distress);
}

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
