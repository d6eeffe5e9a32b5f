//! The host's need decides what is reclaimed, and how many orders run at once.

use super::*;

#[test]
fn with_enough_headroom_nothing_is_done() {
    let guests = [cached(Driver::Honest), runner(), busy(384, 96), Guest { lazy: 100, ..runner() }];
    let mut host = host(4096, &guests);
    for _ in 0..5 {
        run_job(&mut host, 1);
        host.run(200);
    }
    for guest in &host.guests {
        assert_eq!(guest.decisions, []);
        assert_eq!((guest.swapped(), guest.protection(), guest.fetch_limit()), (0, 0, None));
    }
    assert_eq!((host.guests[0].cache(), host.report.need.need_bytes), (400, 0));
}

#[test]
fn only_what_is_needed_is_taken_and_the_cheapest_goes_first() {
    let guests =
        [Guest { lazy: 100, ..runner() }, cached(Driver::Honest), busy(300, 0), busy(200, 200)];
    let mut host = after_a_minute(&guests);
    let mut taken = Vec::new();
    for budget in [1250, 1000, 600] {
        host.hardware().budget = budget;
        host.run(20);
        let [lazy, cached, idle, working] = &host.guests[..] else { unreachable!() };
        let is_dropped = lazy.guest().lazy == 0;
        let is_gone = [is_dropped, cached.cache() < 32, idle.swapped() + lazy.swapped() > 0];
        taken.push(is_gone);
        assert_eq!((working.swapped(), host.report.need.need_bytes), (0, 0));
    }
    assert_eq!(taken, [[true, false, false], [true, true, false], [true, true, true]]);
    assert!(total(&host) > 500, "{}", total(&host));
}

#[test]
fn headroom_follows_what_jobs_have_needed_and_the_next_job_does_not_wait_for_reclaim() {
    let mut host = host(720, &[runner(); 6]);
    host.hardware().ram = Some(760);
    host.run(10);
    let before = host.report.need.headroom_bytes;
    for (guest, pause) in [(0, 30), (1, 30), (2, 30)] {
        run_job(&mut host, guest);
        host.run(pause);
    }
    let headroom = host.report.need.headroom_bytes;
    assert!(before < 40 * MIB && (100 * MIB..160 * MIB).contains(&headroom), "{before} {headroom}");
    assert!(host.report.charged + headroom <= 720 * MIB);
    assert_eq!(host.evicted_by_kernel(), 0);

    host.run(3600);
    assert!(host.report.need.headroom_bytes < 40 * MIB);
}

/// Lets a host regain its headroom. Returns the largest number of guests that lost memory in one
/// step, and the MiB that went to swap.
fn regain_headroom(cpus: usize, spinners: usize) -> (usize, u64) {
    let guests = [vec![busy(100, 0); 40], vec![busy(16, 16); spinners]].concat();
    let mut host = after_a_minute(&guests);
    // With this budget the guests fit, but the host lacks headroom.
    host.hardware().cpus = cpus;
    host.hardware().budget = total(&host) * 106 / 100;
    let mut most = 0;
    for _ in 0..40 {
        let before: Vec<_> = host.guests.iter().map(Simulated::held).collect();
        host.step();
        most = most.max(
            host.guests.iter().zip(before).filter(|(guest, before)| guest.held() < *before).count(),
        );
    }
    (most, host.guests.iter().map(Simulated::swapped).sum())
}

#[test]
fn headroom_is_regained_on_half_of_the_idle_cpus() {
    let [one, four, busy] =
        [(1, 0), (4, 0), (2, 2)].map(|(cpus, spinners)| regain_headroom(cpus, spinners));
    assert!(one.0 == 1 && one.1 > 100 && four.0 == 2 && four.1 > 100, "{one:?} {four:?}");
    assert_eq!(busy, (0, 0));
}

#[test]
fn a_host_that_is_never_idle_still_regains_its_headroom() {
    let mut host = after_a_minute(&[busy(400, 0), busy(16, 16)]);
    host.hardware().cpus = 1;
    host.hardware().budget = 440;
    host.run(30);
    assert!(host.guests[0].swapped() > 16 && host.report.need.need_bytes == 0);
}

#[test]
fn fetch_limits_add_up_to_no_more_than_the_spare_memory_and_end_when_there_is_room() {
    let mut host = host_with_reclaim_idle(&[busy(200, 0); 6]);
    host.run(60);
    assert!(host.guests.iter().all(|guest| guest.held() <= 16 && guest.fetch_limit().is_none()));
    host.hardware().budget = 500;
    host.run(2);
    let limits: u64 = host.guests.iter().map(|guest| guest.fetch_limit().unwrap()).sum();
    assert!(limits > 0 && total(&host) + limits <= 450, "{limits}");

    host.guests.iter().for_each(Simulated::wake);
    for _ in 0..100 {
        host.step();
        assert!(total(&host) <= 450, "{}", total(&host));
    }
    assert!(total(&host) > 150);
    host.hardware().budget = ROOMY;
    host.run(2);
    assert!(
        host.guests.iter().all(|guest| guest.fetch_limit().unwrap_or(u64::MAX) >= guest.swapped())
    );
    host.run(120);
    assert!(host.guests.iter().all(|guest| guest.fetch_limit().is_none()));
}

#[test]
fn prices_are_measured_and_the_cpu_time_of_reclaim_is_counted() {
    let mut host = after_a_minute(&[cached(Driver::Honest), busy(300, 0)]);
    let offer = |host: &Host, guest, action: &str| {
        host.explain(guest).offers.into_iter().find(|offer| offer.action == action).unwrap()
    };
    assert!(
        offer(&host, 0, "trim").price_ms < offer(&host, 1, "park").price_ms
            && host.report.costs.is_empty()
    );

    let cpu = host.cpu_seconds();
    host.hardware().budget = 250;
    host.run(10);
    assert!((7.4..7.9).contains(&offer(&host, 1, "park").cpu_ms), "{:?}", host.explain(1));
    let counted: Duration =
        host.guests.iter().flat_map(|guest| &guest.report.reclaimed).map(|&(.., cpu)| cpu).sum();
    let share = counted.as_secs_f64() / (host.cpu_seconds() - cpu);
    assert!((0.85..=1.0).contains(&share), "{share}");
}

#[test]
fn a_new_guest_is_polled_soon_again_while_its_figures_are_read() {
    let mut host = host(ROOMY, &[busy(16, 0)]);
    host.run(1);
    host.guests[0].guest().driver = Driver::Honest;
    host.run(4);
    assert!(host.guests[0].report.status.as_ref().is_some_and(|it| it.statistics.is_some()));
}

#[test]
fn guests_that_start_together_leave_no_lasting_headroom() {
    let mut host = host(4096, &[busy(0, 0); 8]);
    host.run(5);
    host.guests.iter().for_each(|guest| guest.guest().anonymous = 100);
    host.run(5);
    assert!(host.report.need.headroom_bytes > 700 * MIB);
    host.run(180);
    assert!(host.report.need.headroom_bytes < 200 * MIB);
}

#[test]
fn an_offloaded_guest_may_fetch_ahead_once_the_host_has_room() {
    let mut host = host(200, &[busy(300, 50)]);
    host.run(30);
    host.hardware().budget = ROOMY;
    host.run(3);
    let guest = &host.guests[0];
    assert!(guest.swapped() > 100 && guest.fetch_limit() >= Some(guest.swapped()));
}
