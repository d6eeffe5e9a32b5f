//! What the guests do, and what is measured meanwhile.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use ebb_integration_tests::report::{Figures, rounded};
use ebb_integration_tests::service::Service;
use ebb_integration_tests::{MIB, TIMEOUT, eventually, eventually_within};

use super::fleet::{Fleet, Guest, Meter};
use super::setup::Setup;

pub const FRESH: &str = "each guest when fresh, MiB";
pub const TOTAL: &str = "the host's whole cost when idle, MiB";
pub const IMAGE: &str = "of that the image, MiB";
pub const EACH: &str = "each guest beside the image, MiB";
pub const PARKED: &str = "each guest a minute after that, MiB";
pub const IDLE_FAULTS: &str = "major faults of an idle guest in a minute";
pub const OWN_CACHE: &str = "page cache that the job leaves for each guest, MiB";
pub const HOST_READS: &str = "read from the host's disk, MiB";
pub const PARK_TIME: &str = "the longest park, s";
pub const COLD_FAULTS: &str = "second job: major faults";
pub const WOKEN_FAULTS: &str = "second job after a wake: major faults";
pub const UNFETCHED_FAULTS: &str = "second job with fetching off: major faults";
pub const CHARGE_ERROR: &str = "largest error of ebb_host_charged_bytes, %";
pub const JOBS_FAILED: &str = "jobs that failed or never ran";
pub const OOM_KILLS: &str = "OOM kills";

/// How long a guest gets to report what booting has freed.
const BOOT_SETTLE_TIME: Duration = Duration::from_secs(8);
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

/// The size of a trial.
#[derive(Clone, Copy)]
pub struct Size {
    pub guests: usize,
    /// How long after the job the cost is measured.
    pub idle: Duration,
    /// How long the idle guests' faults are then counted.
    pub watch: Duration,
    /// Whether the measurement also waits for the service to park the guests, so that a slow machine passes too.
    pub awaits_parking: bool,
}

/// Records a figure, and shows it at once, since a trial takes minutes.
fn record(figures: &mut Figures, setup: Setup, name: &str, value: f64) {
    eprintln!("{}: {name}: {}", setup.title(), rounded(value));
    figures.set(name, value);
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

fn run_jobs(guests: &mut [Guest]) -> f64 {
    let started = Instant::now();
    guests.iter_mut().for_each(Guest::begin_job);
    guests.iter_mut().for_each(Guest::finish_job);
    started.elapsed().as_secs_f64()
}

/// Runs `work`, and calls `sample` once a second meanwhile. Returns the largest sample.
fn largest_during(mut sample: impl FnMut() -> f64 + Send, work: impl FnOnce()) -> f64 {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let samples = std::iter::repeat_with(|| (sample(), sleep(SAMPLE_PERIOD)).0);
            samples.take_while(|_| !is_over.load(SeqCst)).fold(f64::NAN, f64::max)
        });
        let stop = Stop(&is_over);
        work();
        drop(stop);
        sampler.join().unwrap()
    })
}

/// How far the service's figure lies outside the kernel's from just before and just after it, in percent.
fn charge_error(meter: &Meter, charged: impl Fn() -> Option<f64>) -> f64 {
    let (before, charged, after) = (meter.total() as f64, charged(), meter.total() as f64);
    charged.map_or(f64::NAN, |charged| {
        (charged - charged.clamp(before.min(after), before.max(after))).abs() / after * 100.0
    })
}

/// All the guests run the job at once, and idle. Then one runs it again, and under ebb another does after a wake.
pub fn job_idle_job(fleet: &Fleet<'_>, size: Size, figures: &mut Figures) {
    let (setup, meter) = (fleet.setup, &fleet.meter);
    let mut guests = fleet.boot(0..size.guests);
    sleep(BOOT_SETTLE_TIME);
    record(figures, setup, FRESH, mib(meter.total() - meter.image()) / size.guests as f64);
    if !setup.has_service() {
        return measure_jobs(fleet, &mut guests, size, figures);
    }
    let Logged(service) = &Logged(Service::start(&fleet.service_flags()));
    let is_known = || service.scrape().matches("\nebb_guest_up{").count();
    eventually("the service to find the guests", is_known, |&known| known == size.guests);
    sleep(2 * SAMPLE_PERIOD);
    let charged = service.reader_of("ebb_host_charged_bytes");
    let error = largest_during(
        || charge_error(meter, &charged),
        || measure_jobs(fleet, &mut guests, size, figures),
    );
    record(figures, setup, CHARGE_ERROR, error);
}

fn measure_jobs(fleet: &Fleet<'_>, guests: &mut [Guest], size: Size, figures: &mut Figures) {
    let (setup, meter, count) = (fleet.setup, &fleet.meter, guests.len() as f64);
    let mut record = |name, value| record(figures, setup, name, value);
    let other_cache = |guests: &mut [Guest]| {
        let in_guests: u64 = guests.iter_mut().map(Guest::cache).sum();
        let on_host = meter.cgroup.stat("file") - meter.cgroup.stat("shmem");
        mib(in_guests + on_host.saturating_sub(meter.image()))
    };
    let host_reads = || meter.disk_reads().map_or(f64::NAN, mib);
    let (cache, reads) = (other_cache(guests), host_reads());
    record("first job, all guests at once, s", run_jobs(guests));
    let ended = Instant::now();
    record("the host's whole cost as the job ends, MiB", mib(meter.total()));
    record(OWN_CACHE, (other_cache(guests) - cache) / count);
    if setup == Setup::EbbPark {
        let park = |guest: &Guest| (Instant::now(), guest.tell("park")).0.elapsed().as_secs_f64();
        record(PARK_TIME, guests.iter().map(park).fold(0.0, f64::max));
        record("each guest once parked, MiB", mib(meter.total() - meter.image()) / count);
    }

    sleep(size.idle.saturating_sub(ended.elapsed()));
    if size.awaits_parking && matches!(setup, Setup::Ebb | Setup::EbbPmem | Setup::EbbImage) {
        let largest = || guests.iter().map(|guest| guest.cgroup.stat("anon")).max();
        eventually("the guests to be parked", largest, |&bytes| bytes < Some(24 * MIB));
    }
    let (total, image, faults) = (meter.total(), meter.image(), meter.major_faults());
    record(TOTAL, mib(total));
    record(IMAGE, mib(image));
    record("of that zram, MiB", mib(meter.pool()));
    record(EACH, mib(total - image) / count);
    record(HOST_READS, host_reads() - reads);
    sleep(size.watch);
    record(
        IDLE_FAULTS,
        (meter.major_faults() - faults) as f64 / count * 60.0 / size.watch.as_secs_f64(),
    );
    record("each guest after that, MiB", mib(meter.total() - meter.image()) / count);

    // The peers' balloons are slow, so in the lab host their trims are still going on.
    if setup.unmanaged().is_some() {
        let is_parked =
            |guest: &Guest| guest.cgroup.amount("memory.swap.current") > guest.cgroup.stat("anon");
        eventually_within(
            5 * TIMEOUT,
            "the guests to be parked",
            || (sleep(SAMPLE_PERIOD), guests.iter().all(is_parked)).1,
            |&all| all,
        );
        record("seconds from the job until all are parked", ended.elapsed().as_secs_f64());
        sleep(size.watch);
        record(PARKED, mib(meter.total() - meter.image()) / count);
    }

    let second_job = |guest: &mut Guest| {
        let faults = guest.cgroup.stat("pgmajfault");
        let seconds = run_jobs(std::slice::from_mut(guest));
        (seconds, (guest.cgroup.stat("pgmajfault") - faults) as f64)
    };
    let (seconds, faults) = second_job(&mut guests[0]);
    record("second job, one guest, s", seconds);
    record(COLD_FAULTS, faults);
    if setup.is_ebb() {
        record("a wake, s", (Instant::now(), guests[1].tell("wake")).0.elapsed().as_secs_f64());
        let (seconds, faults) = second_job(&mut guests[1]);
        record("second job after a wake, s", seconds);
        record(WOKEN_FAULTS, faults);
    }
    // The service would set the limit again.
    if let Some(guest) = guests.get_mut(2).filter(|_| setup == Setup::EbbPark) {
        guest.forbid_fetching();
        record(UNFETCHED_FAULTS, second_job(guest).1);
    }
}

/// The guests boot, and then take turns at the job, two at a time. `passed` counts the jobs that have passed.
pub fn take_turns(fleet: &Fleet<'_>, count: usize, passed: &mut usize, figures: &mut Figures) {
    let (setup, meter) = (fleet.setup, &fleet.meter);
    let _service = setup.has_service().then(|| Logged(Service::start(&fleet.service_flags())));
    let pairs = (0..count).step_by(2).map(|first| fleet.boot(first..first + 2));
    let mut guests: Vec<_> = pairs.flatten().collect();
    let (faults, mut seconds) = (meter.major_faults(), 0.0);
    let peak = largest_during(
        || mib(meter.total()),
        || {
            for pair in guests.chunks_mut(2) {
                seconds += run_jobs(pair);
                *passed += pair.len();
                eprintln!("{}: {passed} jobs have passed in {seconds:.0} s", setup.title());
                if setup == Setup::EbbPark {
                    pair.iter().for_each(|guest| guest.tell("park"));
                }
            }
        },
    );
    let mut record = |name, value| record(figures, setup, name, value);
    record("all jobs, s", seconds);
    record("major faults", (meter.major_faults() - faults) as f64);
    record("the host's whole cost at its peak, MiB", peak);
    record("the host's whole cost at the end, MiB", mib(meter.total()));
}

/// One guest runs the job and is saved. Its clones all start, and then run the job one at a time.
pub fn clones(fleet: &Fleet<'_>, count: usize, passed: &mut usize, figures: &mut Figures) {
    let (setup, meter) = (fleet.setup, &fleet.meter);
    std::fs::write(meter.cgroup.0.join("memory.swap.max"), "0").unwrap();
    let mut parent = fleet.boot(0..1);
    run_jobs(&mut parent);
    sleep(BOOT_SETTLE_TIME);
    let saved = fleet.save(parent.remove(0));
    let mut record = |name, value| record(figures, setup, name, value);
    let shared = || meter.cgroup.stat("file");
    let each = || mib(meter.total().saturating_sub(shared())) / count as f64;

    let mut guests: Vec<_> = (0..count).map(|number| fleet.restore(&saved, number)).collect();
    record("each clone's own memory after resuming, MiB", each());
    record("page cache then, MiB", mib(shared()));
    let mut seconds = 0.0;
    let peak = largest_during(
        || mib(meter.total()),
        || {
            for guest in guests.chunks_mut(1) {
                seconds += run_jobs(guest);
                *passed += 1;
                eprintln!(
                    "{}: {passed} jobs in {seconds:.0} s, with {:.0} MiB of the clones' own",
                    setup.title(),
                    each() * count as f64
                );
            }
        },
    );
    sleep(BOOT_SETTLE_TIME);
    record("each clone's own memory after the job, MiB", each());
    record("page cache at the end, MiB", mib(shared()));
    record("the host's whole cost at its peak, MiB", peak);
    record("all jobs, s", seconds);
}

/// With `RUST_LOG` set, this shows the service's log when a trial ends or fails.
struct Logged(Service);

impl Drop for Logged {
    fn drop(&mut self) {
        if std::env::var_os("RUST_LOG").is_some() {
            eprintln!("{}", self.0.process.log());
        }
    }
}
