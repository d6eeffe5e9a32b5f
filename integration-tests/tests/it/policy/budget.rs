//! Keeping a tight budget, and sharing it.

use super::*;

#[test]
fn nothing_takes_a_guest_below_its_minimum() {
    let mut host = host(
        64,
        &[Guest { minimum: 200, ..cached(Driver::Honest) }, Guest { minimum: 100, ..busy(384, 0) }],
    );
    for _ in 0..3000 {
        host.step();
        assert!(host.guests[0].held() >= 200 && host.guests[1].held() >= 100);
    }
    assert!(
        host.guests.iter().all(|guest| guest.protection() + 8 >= guest.held()),
        "{:?}",
        host.guests[0].decisions
    );
    assert!(host.guests[0].held() <= 216 && host.guests[1].held() <= 116);
}

/// What each guest holds on average, over half a minute.
fn mean_held<const N: usize>(host: &mut Host) -> [u64; N] {
    let mut sums = [0; N];
    for _ in 0..300 {
        host.step();
        sums.iter_mut().zip(&host.guests).for_each(|(sum, guest)| *sum += guest.held());
    }
    sums.map(|sum| sum / 300)
}

#[test]
fn a_guest_that_lies_or_has_no_driver_gains_nothing_over_its_neighbour() {
    for driver in [Driver::Lying, Driver::Absent] {
        let mut host = host(
            400,
            &[
                Guest { driver, ..busy(384, 384) },
                Guest { driver: Driver::Honest, ..busy(384, 384) },
            ],
        );
        host.run(15);
        let mut sums = [0; 2];
        for _ in 0..20 {
            let [one, other] = mean_held(&mut host);
            assert!(
                other >= 176 && host.guests[0].protection() <= 200,
                "{driver:?}: {one} {other}"
            );
            sums = [sums[0] + one, sums[1] + other];
        }
        assert!(sums[0] <= sums[1] * 105 / 100, "{driver:?}: {sums:?}");
    }
}

#[test]
fn equally_busy_guests_share_by_weight() {
    for (lru, hot) in LRUS.into_iter().flat_map(|lru| [(lru, 200), (lru, 600)]) {
        let mut host =
            host_with(lru, 256, &[1, 3].map(|weight| Guest { weight, ..busy(hot, hot) }));
        host.run(90);
        let [light, heavy] = mean_held(&mut host);
        assert!(
            (2.7..=3.3).contains(&(heavy as f64 / light as f64)),
            "{lru:?} {hot}: {light} {heavy}"
        );
        assert!((220..=256).contains(&(light + heavy)), "{lru:?} {hot}: {light} {heavy}");
        let ceilings = [0, 1].map(|guest| host.guests[guest].report.ceiling.unwrap() / MIB);
        assert_eq!(ceilings, [60, 182]);
    }
}

#[test]
fn of_two_idle_guests_the_lighter_gives_first() {
    let mut host = after_a_minute(&[3, 1].map(|weight| Guest { weight, ..busy(200, 0) }));
    host.hardware().budget = 330;
    host.run(10);
    assert!(
        host.guests[0].swapped() <= 32 && host.guests[1].swapped() >= 64,
        "{}",
        host.guests[0].swapped()
    );
}

#[test]
fn a_running_job_is_not_offloaded_while_an_idle_guest_has_something_to_give() {
    let mut host = after_a_minute(&[runner(); 4]);
    host.hardware().budget = 430;
    run_job(&mut host, 0);
    host.run(1);
    assert!(total(&host) <= 430 && host.guests[0].swapped() == 0, "{:?}", host.guests[0].decisions);
}

#[test]
fn a_job_has_the_reserve_of_the_budget_for_its_first_seconds() {
    let mut host = after_a_minute(&[busy(300, 0)]);
    host.guests[0].guest().hot = 100;
    host.run(2);
    host.hardware().budget = 305;
    host.run(5);
    assert_eq!(host.guests[0].swapped(), 0);
    host.run(10);
    assert!(total(&host) <= 290, "{}", total(&host));
}

#[test]
fn a_working_set_is_kept_whole_at_the_cost_of_a_sleeper_and_a_streamer() {
    for lru in LRUS {
        let mut host = host_with(lru, 280, &[busy(160, 160), busy(96, 0), busy(512, 512)]);
        host.run(180);
        let activities = [0, 1, 2].map(|guest| host.guests[guest].report.activity);
        assert_eq!(activities, ["working", "sleeping", "streaming"], "{lru:?}");
        let before = host.guests[0].report.estimated_stall;
        let [working, ..] = mean_held::<3>(&mut host);
        let stall = host.guests[0].report.estimated_stall - before;
        assert!(
            working >= 158 && stall < Duration::from_millis(300),
            "{lru:?}: {working} {stall:?}"
        );
        assert!(
            host.guests[0].protection() >= 160
                && host.guests[2].protection() < host.guests[2].held()
        );
    }
}

#[test]
fn without_swap_the_balloon_holds_a_budget_and_gives_back_when_there_is_room() {
    let mut host = without_swap(host(
        300,
        &[Guest { rereads: true, cpu: Some(50), ..cached(Driver::Honest) }],
    ));
    host.run(20);
    let trims = host.guests[0].times(Action::Trim).len();
    for _ in 0..120 {
        host.run(1);
        assert!((260..=300).contains(&host.guests[0].held()), "{:?}", host.guests[0].decisions);
    }
    assert_eq!(host.guests[0].times(Action::Trim).len(), trims, "it keeps resizing");
    host.hardware().budget = 1200;
    host.run(3);
    assert_eq!((host.guests[0].balloon(), host.guests[0].cache()), (0, 400));
}

#[test]
fn the_budget_is_kept_beside_a_guest_that_cannot_be_offloaded() {
    for (unreclaimable, reason) in [
        (Guest { has_no_cgroup: true, ..busy(220, 220) }, Reason::NoCgroup),
        (Guest { locked: 220, ..busy(220, 220) }, Reason::Done),
    ] {
        let mut host = host(300, &[unreclaimable, busy(220, 220)]);
        host.run(15);
        for _ in 0..5 {
            let held = mean_held::<2>(&mut host);
            assert!(held[0] + held[1] <= 300, "{held:?}");
        }
        assert!(
            host.guests[0].times(Action::Offload).len() <= 12,
            "{:?}",
            host.guests[0].decisions
        );
        assert_eq!(host.guests[0].reasons(Action::Hold)[0], reason);
    }
}

#[test]
fn a_guest_that_faults_faster_than_the_service_swaps_is_held_to_the_budget_until_it_is_idle() {
    let mut host = host(200, &[busy(600, 600)]);
    host.run(30);
    for _ in 0..600 {
        host.step();
        assert!((160..=200).contains(&total(&host)), "{}", total(&host));
    }
    assert!(matches!(host.guests[0].limit(), Some(198..=200)));
    host.guests[0].guest().hot = 0;
    host.run(10);
    assert_eq!(host.guests[0].limit(), None);
}

#[test]
fn a_limit_leaves_a_guest_its_minimum_and_its_share_whatever_its_neighbour_holds() {
    for (minimum, least) in [(0, 140), (200, 200)] {
        let unreclaimable = Guest { has_no_cgroup: true, ..busy(320, 320) };
        let mut host = host(300, &[Guest { minimum, ..busy(400, 400) }, unreclaimable]);
        host.run(30);
        host.guests[0].guest().hot = 50;
        host.guests[0].guest().anonymous = 50;
        host.run(5);
        assert!(host.guests[0].limit() >= Some(least), "{:?}", host.guests[0].limit());
        assert_eq!(host.guests[0].reasons(Action::Limit), [Reason::Budget]);
    }
}

#[test]
fn a_limit_ends_when_swap_is_full() {
    let mut host = host(200, &[busy(600, 600)]);
    host.run_until(|host| host.guests[0].limit().is_some());
    host.hardware().swap = host.guests[0].swapped();
    host.run(2);
    assert_eq!(host.guests[0].limit(), None);
}

#[test]
fn memory_that_was_unevictable_is_tried_again_and_shared_fairly() {
    let mut host = host(300, &[Guest { locked: 220, ..busy(220, 220) }, busy(220, 220)]);
    host.run(30);
    host.guests[0].guest().locked = 0;
    host.run(120);
    let [one, other] = mean_held(&mut host);
    assert!(one.abs_diff(other) <= 16, "{one} {other}");
}

#[test]
fn without_swap_a_cache_makes_room_for_a_guest_that_has_none() {
    let reader = Guest { rereads: true, cpu: Some(50), ..cached(Driver::Honest) };
    let mut host = without_swap(host(450, &[busy(300, 300), reader]));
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
    let mut host = host(400, &[busy(300, 8), busy(300, 8)]);
    host.hardware().compressed = 30;
    host.run(10);
    let charged = host.report.charged / MIB;
    assert!((340..=400).contains(&charged) && total(&host) < 320, "{charged} {}", total(&host));
}

#[test]
fn memory_that_does_not_compress_does_not_shrink_the_guests_to_nothing() {
    for compressed in [90, 100] {
        let mut host = host(400, &[busy(300, 300), busy(300, 300)]);
        host.hardware().compressed = compressed;
        host.run(60);
        assert!(total(&host) >= 170, "{}", total(&host));
    }
}

#[test]
fn host_cache_is_dropped_before_a_guest_is_offloaded_and_only_when_the_budget_needs_it() {
    let mut host = after_a_minute(&[Guest { image: 400, ..busy(200, 200) }]);
    assert_eq!(host.report.charged, 600 * MIB);
    host.hardware().budget = 400;
    host.run(15);
    let guest = &host.guests[0];
    assert!((340 * MIB..=400 * MIB).contains(&host.report.charged), "{}", host.report.charged);
    assert!(guest.times(Action::Offload).is_empty() && !guest.times(Action::DropCache).is_empty());
}

#[test]
fn a_shared_image_counts_once_and_is_not_put_at_risk_for_headroom() {
    let mut host = host(500, &[Guest { image: 150, ..busy(200, 50) }; 2]);
    host.run(300);
    assert!(host.guests[0].held() == 200 && host.guests[1].held() < 200);
    assert_eq!(host.guests[0].report.charge.charged_bytes, 275 * MIB);
}

#[test]
fn image_guests_drop_behind_only_while_the_headroom_would_displace_what_they_share() {
    let guest = Guest { image: 300, has_init: true, driver: Driver::Honest, ..busy(50, 50) };
    let guests = [guest, Guest { minimum: 100, ..guest }, Guest { has_init: false, ..guest }];
    let mut host = host(ROOMY, &guests);
    for (budget, seconds, expected) in [(ROOMY, 60, false), (450, 3, true), (ROOMY, 65, false)] {
        host.hardware().budget = budget;
        host.run(seconds);
        let leases = [0, 1, 2].map(|guest| host.guests[guest].drops_behind());
        assert_eq!(leases, [expected, false, false], "with a budget of {budget}");
    }
    assert_eq!(total(&host), 150);
}

#[test]
fn under_the_kernels_limit_a_working_guest_is_only_protected() {
    for lru in LRUS {
        let mut host = host_with(lru, ROOMY, &[busy(200, 200), busy(200, 0)]);
        host.hardware().limit = Some(256);
        host.run(180);
        let before = host.guests[0].refaults();
        host.run(60);
        assert!(
            host.guests
                .iter()
                .flat_map(|guest| &guest.decisions)
                .all(|(_, it)| it.reason != Reason::Budget)
        );
        assert!(
            host.guests[0].held() >= 196 && host.guests[0].refaults() - before <= 1024,
            "{lru:?}"
        );
    }
}

#[test]
fn nothing_is_fetched_while_the_host_is_over_its_budget() {
    let mut host = host(200, &[busy(384, 384)]);
    host.run(30);
    assert_eq!(host.guests[0].fetch_limit(), Some(0));
}

#[test]
fn the_oom_killer_is_steered_to_the_lightest_and_away_from_a_guest_within_its_minimum() {
    let guests = [(1, 0), (9, 0), (1, 100)].map(|(weight, minimum)| Guest {
        weight,
        minimum,
        ..busy(64, 64)
    });
    let mut host = without_swap(host(ROOMY, &guests));
    let scores = |host: &Host| [0, 1, 2].map(|guest| host.guests[guest].oom_score().unwrap());
    host.run(300);
    assert_eq!(scores(&host), [1000, 500, 0]);
    host.guests[2].guest().anonymous = 200;
    host.run(3);
    assert_eq!(scores(&host), [1000, 0, 1000]);
}

#[test]
fn a_trim_that_drags_on_does_not_keep_a_guest_from_the_budget() {
    let mut host =
        host_with_reclaim_idle(&[Guest { size: 2048, driver: Driver::Lying, ..busy(600, 0) }]);
    host.hardware().swap = 0;
    host.run_until(|host| host.guests[0].balloon() > 3);
    host.hardware().swap = Hardware::default().swap;
    host.hardware().budget = 300;
    host.run(20);
    assert!(total(&host) < 300, "{} {:?}", total(&host), host.guests[0].decisions);
}

#[test]
fn an_idle_guest_that_keeps_growing_is_held_to_the_budget() {
    let mut host = after_a_minute(&[Guest { size: 4096, ..runner() }]);
    host.hardware().budget = 300;
    for _ in 0..600 {
        host.guests[0].guest().anonymous += 1;
        host.step();
    }
    assert!(total(&host) < 330, "{}", total(&host));
}

#[test]
fn a_users_guests_that_cannot_be_offloaded_leave_the_others_their_share() {
    let hog = Guest { user: Some(1), has_no_cgroup: true, driver: Driver::Absent, ..busy(900, 0) };
    let mut host = host(600, &[Guest { user: Some(2), ..busy(400, 400) }, hog, hog]);
    host.run(60);
    let [held] = mean_held(&mut host);
    assert!((240..=300).contains(&held), "{held}");
}
