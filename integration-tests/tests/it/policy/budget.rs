//! Sharing a tight budget.

use super::*;

#[test]
fn the_cheapest_memory_goes_first() {
    let mut host = host(&[Guest { lazy: 100, anonymous: 256, ..cached(Driver::Honest) }]);
    host.budget = 600;
    host.run(900);
    let guest = &host.guests[0];
    let first = [Action::DropLazy, Action::Trim, Action::Park].map(|action| guest.times(action)[0]);
    assert!(first.is_sorted_by(|one, next| one < next), "{:?}", guest.decisions);
    assert!(guest.held() < 80 && guest.balloon() == 0, "{:?}", guest.decisions);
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
fn zram_counts_against_the_budget() {
    let mut host = host(&[busy(300, 8), busy(300, 8)]);
    (host.budget, host.compressed) = (400, 30);
    host.run(10);
    assert!(
        (360..=400).contains(&host.charged) && total(&host) < 320,
        "{} {}",
        host.charged,
        total(&host)
    );
}

#[test]
fn memory_that_does_not_compress_does_not_squeeze_the_guests_to_nothing() {
    let mut host = host(&[busy(300, 300), busy(300, 300)]);
    (host.budget, host.compressed) = (400, 100);
    host.run(60);
    assert!(total(&host) >= 180, "{}", total(&host));
}

#[test]
fn host_cache_is_dropped_before_a_guest_is_offloaded_and_only_when_the_budget_needs_it() {
    let mut host = host(&[Guest { image: 400, ..busy(200, 200) }]).with_swap(0, Duration::ZERO);
    host.run(60);
    assert_eq!(host.charged, 600);
    (host.budget, host.swap) = (400, 1024 * MIB);
    host.run(5);
    let guest = &host.guests[0];
    assert!((395..=400).contains(&host.charged), "{}", host.charged);
    assert!(
        !guest.reasons(Action::Offload).contains(&Reason::Budget)
            && !guest.times(Action::DropCache).is_empty()
    );
}

#[test]
fn a_shared_image_counts_once_and_is_not_evicted_by_a_probe() {
    let mut host = host(&[Guest { image: 150, ..busy(200, 50) }; 2]);
    host.run(300);
    for guest in &host.guests {
        assert_eq!((guest.held(), guest.reasons(Action::Hold)), (200, vec![Reason::SharedCache]));
        assert_eq!(guest.report.charge.charged_bytes, 275 * MIB);
    }
}

#[test]
fn under_the_kernels_limit_the_policy_only_steers() {
    for lru in LRUS {
        let mut host = Host::new(lru, &[busy(200, 200), busy(200, 0)]);
        host.limit = Some(256);
        host.run(180);
        let before = host.guests[0].refaults();
        host.run(60);
        assert!(
            host.guests
                .iter()
                .all(|guest| !guest.reasons(Action::Offload).contains(&Reason::Budget))
        );
        assert!(
            host.guests[0].held() >= 196 && host.guests[0].refaults() - before <= 1024,
            "{lru:?}"
        );
    }
}

#[test]
fn a_guest_at_its_ceiling_gets_no_fault_around() {
    let mut host = host(&[busy(384, 384)]);
    host.budget = 200;
    host.run(30);
    assert!(
        host.guests[0].fetch_limit().is_some_and(|limit| limit.bytes == 0 && !limit.on_refault)
    );
}

#[test]
fn the_oom_killer_is_steered_to_the_lightest_and_away_from_a_guest_within_its_minimum() {
    let guests = [(1, 0), (9, 0), (1, 100)].map(|(weight, minimum)| Guest {
        weight,
        minimum,
        ..busy(64, 64)
    });
    let mut host = host(&guests).with_swap(0, Duration::ZERO);
    let scores = |host: &Host| [0, 1, 2].map(|guest| host.guests[guest].oom_score().unwrap());
    host.run(3);
    assert_eq!(scores(&host), [1000, 500, 0]);
    host.guests[2].guest().anonymous = 200;
    host.run(3);
    assert_eq!(scores(&host), [1000, 0, 1000]);
}
