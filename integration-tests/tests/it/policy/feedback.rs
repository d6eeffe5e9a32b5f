//! Activity cancels an order, and refaults raise the price of a guest's memory.

use super::*;

/// Starts a job in the middle of an order. Returns the host, and the job's time relative to that of
/// an undisturbed job.
fn interrupt(guest: Guest, has_begun: impl Fn(&Simulated) -> bool) -> (Host, f64) {
    let undisturbed = run_job(&mut after_a_minute(&[guest]), 0);
    let mut host = host_with_reclaim_idle(&[guest]);
    host.hardware().cpus = 1;
    host.run_until(|host| has_begun(&host.guests[0]));
    let slowdown = run_job(&mut host, 0) / undisturbed;
    (host, slowdown)
}

#[test]
fn a_job_ends_a_trim_at_once() {
    let (mut host, slowdown) =
        interrupt(Guest { file: 400, ..runner() }, |guest| guest.balloon() > 100);
    host.run(1);
    let guest = &host.guests[0];
    assert_eq!(
        (guest.reasons(Action::Release), guest.balloon(), guest.cache()),
        (vec![Reason::Busy], 0, 400)
    );
    assert!(slowdown < 1.2, "{slowdown}");
}

#[test]
fn a_job_ends_a_page_out_at_once() {
    let (host, slowdown) =
        interrupt(Guest { anonymous: 400, ..runner() }, |guest| guest.swapped() > 0);
    assert!(
        host.guests[0].swapped() < 32 && slowdown < 1.2,
        "{} {slowdown}",
        host.guests[0].swapped()
    );
}

#[test]
fn use_of_the_cpu_alone_ends_a_page_out() {
    let mut host = host_with_reclaim_idle(&[busy(400, 0)]);
    host.run_until(|host| host.guests[0].swapped() > 0);
    host.guests[0].guest().cpu = Some(100);
    host.run(20);
    assert!(host.guests[0].swapped() < 40, "{}", host.guests[0].swapped());
}

#[test]
fn a_guest_whose_memory_keeps_refaulting_is_left_in_memory() {
    let regular = Job { reused: 96, ..Job::CI };
    let mut host = host(400, &[runner(); 3]);
    for _ in 0..20 {
        host.guests[0].start_job(regular);
        host.run(20);
    }
    assert!(host.guests[0].refaults() <= 96 * 256 * 2, "{:?}", host.guests[0].decisions);
    assert!(host.guests[0].held() >= 90 && host.guests[1..].iter().all(|guest| guest.held() < 80));
}

/// A host that lacks headroom, and can get it only from its first guest, which is active.
fn short_of_headroom(lru: Lru, guest: Guest) -> Host {
    let mut host = host_with(lru, ROOMY, &[guest, runner()]);
    // A burst in the second guest teaches the policy to want much headroom. That guest then frees
    // its memory, and so has nothing left to give.
    host.run(15);
    host.guests[1].guest().anonymous = 1000;
    host.run(2);
    host.guests[1].guest().anonymous = 0;
    host.run(1);
    host.hardware().budget = 420;
    host
}

#[test]
fn a_working_guest_gives_cold_memory_for_headroom_but_not_at_the_start_of_its_job() {
    let mut host = short_of_headroom(Lru::Generations, busy(384, 96));
    host.run(35);
    assert_eq!(host.guests[0].swapped(), 0);
    host.run(300);
    // The first step takes hot pages, since the kernel has yet to put them in any useful order.
    let guest = &host.guests[0];
    assert!(guest.held() <= 240 && guest.refaults() <= 12 * 256, "{:?}", guest.decisions);
    assert!(guest.reasons(Action::Offload).iter().all(|&reason| reason == Reason::Headroom));
}

#[test]
fn a_hot_set_is_hardly_disturbed_however_much_headroom_is_missing() {
    for lru in LRUS {
        let mut host = short_of_headroom(lru, busy(384, 288));
        host.run(300);
        let before = host.guests[0].report.estimated_stall;
        host.run(600);
        let guest = &host.guests[0];
        assert!(
            host.report.need.need_bytes > 0 && guest.held() >= 280,
            "{lru:?}: {:?}",
            guest.decisions
        );
        assert!(guest.report.estimated_stall - before < Duration::from_millis(600), "{lru:?}");
    }
}

#[test]
fn a_hot_set_that_triples_stops_reclaim_and_is_protected() {
    let mut host = short_of_headroom(Lru::Generations, busy(384, 96));
    host.run_until(|host| host.guests[0].held() < 220);
    host.guests[0].guest().hot = 288;
    let tripled = host.now.as_secs();
    host.run(123);
    let guest = &host.guests[0];
    assert!(guest.times(Action::Offload).iter().all(|&second| second <= tripled + 3));
    assert_eq!(guest.times(Action::BackOff).iter().filter(|&&second| second >= tripled).count(), 1);
    assert!(guest.protection() >= 288);
}

#[test]
fn a_lasting_stall_is_one_back_off_and_is_then_reported_every_ten_seconds_as_the_alert_expects() {
    let mut host = host(200, &[busy(384, 384)]);
    host.run(305);
    let [back_offs, protections] =
        [Action::BackOff, Action::Protect].map(|action| host.guests[0].times(action).len());
    assert!(back_offs == 1 && (28..=30).contains(&protections), "{back_offs} {protections}");
}

#[test]
fn a_balloon_that_nobody_asked_for_hides_no_refaults() {
    let stall = |driver| {
        let mut host = host(300, &[Guest { random_touches: 300, driver, ..busy(384, 96) }]);
        host.run(60);
        host.guests[0].report.estimated_stall
    };
    assert!(
        stall(Driver::Eager) >= stall(Driver::Absent).mul_f64(0.9)
            && !stall(Driver::Absent).is_zero()
    );
}

#[test]
fn offloading_stops_and_says_why_once_when_swap_is_absent_full_or_slow() {
    for (swap, millis, reason, held) in [
        (0, 0, Reason::NoSwap, 384),
        (100, 0, Reason::SwapFull, 294),
        (1024, 100, Reason::SwapSlow, 384),
    ] {
        let mut host = host(200, &[busy(384, 96)]);
        host.hardware().swap = swap;
        host.hardware().latency = Duration::from_millis(millis);
        host.run(300);
        assert_eq!(host.guests[0].reasons(Action::Hold), [reason]);
        assert!(host.guests[0].held().abs_diff(held) <= 2, "{}", host.guests[0].held());
    }
}

#[test]
fn faults_on_a_disk_count_as_stalls_that_psi_does_not_see() {
    let mut host = host(300, &[Guest { random_touches: 16, ..busy(384, 96) }]);
    host.hardware().latency = Duration::from_millis(10);
    host.run(100);
    assert_eq!(host.guests[0].reasons(Action::BackOff).last(), Some(&Reason::Stall));
}
