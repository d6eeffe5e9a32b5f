//! What Debian guests cost their host once their job is done.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use ebb_integration_tests::debian::{self, Guest, Launcher, Meter, Setup, Vmm};
use ebb_integration_tests::lab::{self, Clock, Lab, host};
use ebb_integration_tests::service::{Cgroup, RECLAIM_IDLE};
use ebb_integration_tests::{MIB, TIMEOUT, eventually, number_after};

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

#[test]
fn lab_debian_guests_run_a_job_and_then_cost_little() {
    // The service decides that a guest is idle by its share of a CPU. On the tests' slower clock,
    // even an idle Debian guest uses too large a share.
    let prepare = |lab: &mut Lab| {
        debian::provide(lab);
        lab.clock = Clock::BENCHMARK;
    };
    lab::inside_with(prepare, || {
        host::add_swap();
        host::change("echo 1 >/sys/block/pmem0/queue/iostats");
        let setup = Setup {
            vmm: Vmm::Ebb,
            reports_single_pages: false,
            service: Some(RECLAIM_IDLE.into()),
        };
        let launcher = Launcher::new(setup, Cgroup(host::cgroup("guests")), "/".as_ref());
        let mut guests = ["first", "second"].map(|name| launcher.boot(name, None));
        let service = launcher.start_service().unwrap();
        let known = || service.scrape().matches("\nebb_guest_up{").count();
        eventually("the service to find the guests", known, |&known| known == guests.len());
        sleep(2 * SAMPLE_PERIOD);

        let meter = &launcher.meter;
        let charged = service.reader_of("ebb_host_charged_bytes");
        let (keep_sampling, stop) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let sampler = scope.spawn(move || {
                let mut errors = Vec::new();
                while stop.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    errors.extend(charge_error(meter, &charged));
                }
                errors
            });
            jobs_leave_little_behind(meter, &mut guests);
            // One guest comes back from swap by itself, and the other is woken.
            guests[0].run_job(3, TIMEOUT);
            guests[1].wake();
            guests[1].run_job(4, TIMEOUT);
            drop(keep_sampling);
            let errors = sampler.join().unwrap();
            assert!(!errors.is_empty() && errors.iter().all(|&error| error <= 0.05), "{errors:?}");
        });
        assert_eq!(meter.oom_kills(), 0);
    });
}

/// Returns how far the service's charge lies outside the kernel's figures from just before and just
/// after it, as a fraction of the latter.
fn charge_error(meter: &Meter, charged: impl Fn() -> Option<f64>) -> Option<f64> {
    let before = meter.total() as f64;
    let charged = charged()?;
    let after = meter.total() as f64;
    let nearest = charged.clamp(before.min(after), before.max(after));
    Some((charged - nearest).abs() / after)
}

/// The page cache in the guests and on the host, other than the host's copy of the image.
fn other_cache(meter: &Meter, guests: &mut [Guest]) -> u64 {
    let mut bytes =
        (meter.cgroup.stat("file") - meter.cgroup.stat("shmem")).saturating_sub(meter.image());
    for guest in guests {
        let meminfo = guest.shell.run("cat /proc/meminfo");
        bytes += number_after::<u64>(&meminfo, "\nBuffers:") << 10;
        bytes += number_after::<u64>(&meminfo, "\nCached:") << 10;
    }
    bytes
}

fn jobs_leave_little_behind(meter: &Meter, guests: &mut [Guest]) {
    let count = guests.len() as u64;
    let cache = other_cache(meter, guests);
    let reads = meter.disk_reads();
    thread::scope(|scope| {
        for (guest, number) in guests.iter_mut().zip(1..) {
            scope.spawn(move || guest.run_job(number, TIMEOUT));
        }
    });
    let left = other_cache(meter, guests).saturating_sub(cache);
    assert!(left <= count * 16 * MIB, "the jobs have left {left} bytes of page cache");

    let ended = Instant::now();
    let mut lowest = vec![u64::MAX; guests.len()];
    let largest_low_point = || {
        for (guest, lowest) in guests.iter().zip(&mut lowest) {
            *lowest = guest.cgroup.stat("anon").min(*lowest);
        }
        lowest.iter().copied().max()
    };
    eventually("each guest to be parked", largest_low_point, |&bytes| bytes < Some(24 * MIB));
    sleep(Duration::from_secs(120).saturating_sub(ended.elapsed()));
    let costs: Vec<_> = guests.iter().map(|guest| meter.of_guest(&guest.cgroup)).collect();
    assert!(costs.iter().all(|&bytes| bytes <= 64 * MIB), "{costs:?}");
    let read = meter.disk_reads() - reads;
    let image = meter.image();
    assert!(
        read > 0 && read <= image + image / 10,
        "{read} bytes were read, for {image} of the image"
    );
}
