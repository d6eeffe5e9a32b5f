//! Trimming.

use super::*;

/// One that has just begun to trim the guest's cache.
fn trimming(driver: Driver) -> Host {
    let mut host = without_swap(cached(driver));
    host.run_until(|host| host.guests[0].cache() < 380);
    host
}

#[test]
fn a_target_out_of_reach_is_given_up_and_its_shortfall_is_reported() {
    let mut host = without_swap(cached(Driver::StuckAt(300)));
    host.run(60);
    let guest = &host.guests[0];
    assert_eq!(guest.reasons(Action::Release), [Reason::NoProgress]);
    assert_eq!((guest.balloon_lease(), guest.report.shortfall / MIB), (0, 460));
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
    assert!(host.guests[0].balloon_lease() == 0 && host.guests[0].balloon() >= balloon);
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
fn a_small_cache_is_left_alone_and_a_large_one_goes_in_seconds() {
    let mut host = host(&[Guest { file: 12, ..cached(Driver::Honest) }, cached(Driver::Honest)])
        .with_swap(0, Duration::ZERO);
    host.run(600);
    let (cache, trimmed) = (host.guests[1].cache(), &host.guests[1]);
    assert!(trimmed.times(Action::Release)[0] <= trimmed.times(Action::Trim)[0] + 10);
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
fn tmpfs_is_not_taken_for_cache() {
    let mut host = without_swap(Guest { tmpfs: 800, file: 100, ..cached(Driver::Honest) });
    for _ in 0..120 {
        host.run(1);
        assert!(host.guests[0].balloon_lease() <= (1024 - 864 - 16) * MIB);
    }
    assert_eq!(host.guests[0].reasons(Action::Release), [Reason::Done]);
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
fn a_guest_with_the_init_is_trimmed_once_without_its_balloon_unless_it_has_a_minimum() {
    let guest = Guest { has_init: true, ..cached(Driver::Honest) };
    let mut host = host(&[guest, Guest { minimum: 200, ..guest }]).with_swap(0, Duration::ZERO);
    host.run(900);
    let (plain, with_minimum) = (&host.guests[0], &host.guests[1]);
    assert_eq!(
        (plain.cache(), plain.times(Action::TrimByInit).len(), plain.times(Action::Trim)),
        (0, 1, vec![])
    );
    assert!(
        with_minimum.times(Action::TrimByInit).is_empty()
            && !with_minimum.times(Action::Trim).is_empty()
    );
}

#[test]
fn a_cache_that_the_init_has_dropped_and_that_is_read_again_is_soon_left_alone() {
    let mut host = without_swap(Guest { has_init: true, rereads: true, ..cached(Driver::Honest) });
    host.run(1500);
    let guest = &host.guests[0];
    assert_eq!(guest.cache(), 400);
    assert_eq!(
        (guest.times(Action::TrimByInit).len(), guest.reasons(Action::BackOff)),
        (4, vec![Reason::DiskReads; 4])
    );
}
