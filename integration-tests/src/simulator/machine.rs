//! A simulated guest as it runs, with its VMM. Amounts are in MiB, and times in seconds, unless
//! they say otherwise.
//!
//! From its lowest address up, the guest has anonymous memory and tmpfs, then the pages that stand
//! for its scattered free memory, and then a job's memory. Its page cache grows down from the
//! highest address.

use std::ops::Range;
use std::time::Duration;

use ebb_reclaim::mechanisms::{BalloonLeases, Leased};
use tokio::time::Instant;

use super::lru::{Fault, Pages};
use super::{Driver, Guest, Job, STEP, costs};
use crate::MIB;
use crate::lab::host::Lru;

pub(super) const PAGES_PER_MIB: u64 = 256;
/// What a guest that sweeps goes through in a second.
const SWEEP_RATE: u64 = 100;
/// A first job leaves this much in free blocks that are too small to report, and each later job
/// adds to that.
const SCATTERED: Scattered = Scattered { first: 36, later: 7, most: 60 };
/// Linux reports freed memory after this long.
const REPORTING_DELAY: Duration = Duration::from_secs(2);
/// The page faults that a job takes in its guest in a second.
const JOB_FAULT_RATE: f64 = 30_000.0;

struct Scattered {
    first: u64,
    later: u64,
    most: u64,
}

struct RunningJob {
    job: Job,
    /// From 0 to 1.
    progress: f64,
    time: f64,
}

/// Paging that the VMM or the service has yet to do.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Paging {
    #[default]
    None,
    /// This many bytes are still to be paged out.
    Out(u64),
    /// Swapped pages from this index on are still to be fetched.
    In(usize),
}

#[derive(Default)]
pub(super) struct Counters {
    pub vcpu: f64,
    /// The CPU time of the VMM's threads other than the vCPU.
    pub vmm: f64,
    /// The part of `vmm` that was spent on the API.
    pub api: f64,
    pub reads: u64,
    pub written: u64,
    /// The minor faults that the guest's own kernel has counted.
    pub own_faults: f64,
    pub paged_out: u64,
    pub fetched: u64,
}

pub(super) struct Machine {
    pub guest: Guest,
    pub pages: Pages,
    pub cache: u64,
    pub balloon: u64,
    pub balloon_leases: BalloonLeases,
    pub protection: Leased<u64>,
    /// The lease on the guest's `memory.high`, in bytes.
    pub limit: Leased<u64>,
    pub fetch_limit: Leased<u64>,
    pub oom_score: Leased<u64>,
    pub drop_behind: Leased<u64>,
    /// What has been fetched since the limit was set, in bytes.
    pub fetched_under_limit: u64,
    pub paging: Paging,
    pub counters: Counters,
    /// The time that each finished job has taken.
    pub job_times: Vec<f64>,
    pub last_io: Instant,
    /// CPU time that the vCPU has to spend before any other work, for example on direct reclaim.
    pub backlog: f64,
    /// CPU time that the service has yet to spend on reclaim from this guest.
    pub service_backlog: f64,
    pub steps: u64,
    job: Option<RunningJob>,
    /// The end address of the memory that jobs have freed, and when the guest will report it.
    unreported: Option<(u64, Instant)>,
    /// Free memory in blocks that are too small to report.
    scattered: u64,
    /// The part of `scattered` that is in the balloon.
    scattered_in_balloon: u64,
    /// The anonymous memory and tmpfs that the guest has touched so far.
    filled: u64,
    /// The page that the sweep of the hot memory has reached.
    cursor: u64,
    /// The page at which the last page-out stopped.
    hand: usize,
    random: fastrand::Rng,
}

fn index(page: u64) -> usize {
    usize::try_from(page).unwrap()
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub(super) fn to_u64(amount: f64) -> u64 {
    amount as u64
}

impl Machine {
    pub fn new(guest: Guest, lru: Lru) -> Self {
        let mut machine = Self {
            guest,
            pages: Pages::new(lru, index(guest.size * PAGES_PER_MIB)),
            cache: 0,
            balloon: 0,
            balloon_leases: BalloonLeases::default(),
            protection: Leased::default(),
            limit: Leased::default(),
            fetch_limit: Leased::default(),
            oom_score: Leased::default(),
            drop_behind: Leased::default(),
            fetched_under_limit: 0,
            paging: Paging::None,
            counters: Counters::default(),
            job_times: Vec::new(),
            last_io: Instant::now(),
            backlog: 0.0,
            service_backlog: 0.0,
            steps: 0,
            job: None,
            unreported: None,
            scattered: 0,
            scattered_in_balloon: 0,
            filled: 0,
            cursor: 0,
            hand: 0,
            random: fastrand::Rng::with_seed(guest.size),
        };
        machine.fill();
        machine.resize_cache(guest.file);
        machine
    }

    fn used(&self) -> u64 {
        self.guest.anonymous + self.guest.tmpfs
    }

    /// The memory that neither the guest's programs nor its balloon have.
    pub fn available(&self) -> u64 {
        let job = self.job.as_ref().map_or(0, |it| to_u64(it.job.fresh as f64 * it.progress));
        self.guest.size.saturating_sub(self.used() + self.balloon + job)
    }

    /// The host memory that the guest and its VMM hold, in bytes.
    pub fn held(&self) -> u64 {
        self.pages.resident() * 4096 + (self.guest.lazy + self.guest.overhead) * MIB
    }

    /// Accesses a page, and returns the CPU time of any fault.
    fn touch(&mut self, page: u64) -> f64 {
        let is_scattered =
            (self.used()..self.used() + self.scattered).contains(&(page / PAGES_PER_MIB));
        let cost = match self.pages.touch(index(page)) {
            None => 0.0,
            Some(Fault::Major) => costs::SWAP_IN,
            Some(Fault::Minor) if is_scattered => costs::SMALL_FAULT,
            Some(Fault::Minor) => costs::HUGE_FAULT,
        };
        cost / PAGES_PER_MIB as f64
    }

    fn touch_all(&mut self, mib: Range<u64>) -> f64 {
        (mib.start * PAGES_PER_MIB..mib.end * PAGES_PER_MIB).map(|page| self.touch(page)).sum()
    }

    fn discard(&mut self, mib: Range<u64>) {
        self.pages.discard(index(mib.start * PAGES_PER_MIB)..index(mib.end * PAGES_PER_MIB));
    }

    /// Applies a change in the guest's anonymous memory or tmpfs, and returns the CPU time of that.
    fn fill(&mut self) -> f64 {
        let before = std::mem::replace(&mut self.filled, self.guest.anonymous + self.guest.tmpfs);
        self.discard(self.filled..before);
        self.touch_all(before..self.filled)
    }

    fn resize_cache(&mut self, cache: u64) -> f64 {
        let old = self.guest.size - self.cache;
        let new = self.guest.size - cache;
        // Like Debian's kernel, the guest zeroes each page that the balloon takes.
        let cost = self.touch_all(old..new) + self.touch_all(new..old);
        self.discard(old..new);
        self.cache = cache;
        cost
    }

    /// Drops the page cache and the scattered free memory, as ebb's init does in a trim.
    pub fn drop_cache(&mut self) {
        let size = self.guest.size;
        let used = self.used();
        let cache = std::mem::take(&mut self.cache);
        self.discard(size - cache..size);
        self.discard(used..used + self.scattered);
        self.backlog += (cache + self.scattered) as f64 * costs::DROP;
    }

    pub fn start_job(&mut self, job: Job) {
        self.job = Some(RunningJob { job, progress: 0.0, time: 0.0 });
        self.last_io = Instant::now();
    }

    pub fn has_job(&self) -> bool {
        self.job.is_some()
    }

    fn wanted_balloon(&self) -> u64 {
        let target = self.balloon_leases.target() / MIB;
        let second = u64::from(self.is_new_second());
        let wanted = match self.guest.driver {
            Driver::Absent => 0,
            Driver::Honest => target,
            Driver::StuckAt(most) => target.min(most),
            Driver::SlowToDeflate(rate) => target.max(self.balloon.saturating_sub(rate * second)),
            Driver::Clinging => target.max(self.balloon),
            Driver::Lying => target.min(self.balloon + second),
            Driver::Eager => self.balloon + second,
        };
        // The driver deflates on OOM, so the balloon never holds memory that programs need.
        wanted.min((self.available() + self.balloon).min(self.guest.size - self.used()))
    }

    fn is_new_second(&self) -> bool {
        self.uptime().subsec_nanos() == 0
    }

    fn uptime(&self) -> Duration {
        STEP * u32::try_from(self.steps).unwrap()
    }

    fn is_spinning(&self) -> bool {
        self.guest.cpu.is_none() && (self.guest.hot > 0 || self.guest.rereads)
    }

    /// The number of threads that want a CPU for this guest: its vCPU, its VMM's pager and the
    /// service.
    pub fn runnable(&self) -> usize {
        let vcpu = self.backlog > 0.0
            || self.has_job()
            || self.is_spinning()
            || self.wanted_balloon() != self.balloon;
        usize::from(vcpu)
            + usize::from(self.paging != Paging::None)
            + usize::from(self.service_backlog > 0.0)
    }

    /// Runs for one step, in which each thread gets `share` seconds of CPU time. `swap_room` is in
    /// bytes.
    pub fn step(&mut self, share: f64, swap_room: u64) {
        self.steps += 1;
        self.service_backlog = (self.service_backlog - share).max(0.0);
        self.page(share, swap_room);
        if let Some((end, _)) =
            self.unreported.take_if(|(_, due)| Instant::now() >= *due && self.job.is_none())
        {
            self.discard(self.used() + self.scattered..end);
        }
        let mut spent = std::mem::take(&mut self.backlog) + self.fill();
        spent += self.move_balloon(if self.has_job() { share / 2.0 } else { share });
        if self.is_new_second() {
            spent += self.run_periodic_work();
        }
        let swept_per_second = self.guest.hot.min(SWEEP_RATE) * PAGES_PER_MIB;
        for _ in 0..to_u64(STEP.as_secs_f64() * swept_per_second as f64) {
            if spent < share {
                self.cursor = (self.cursor + 1) % (self.guest.hot * PAGES_PER_MIB);
                spent += self.touch(self.cursor);
            }
        }
        spent = self.run_job(share, spent);
        let excess = self.limit.get().map_or(0, |limit| self.held().saturating_sub(limit));
        if excess > 0 {
            spent += self.evict(excess.min(swap_room)) as f64 / MIB as f64 * costs::SWAP_OUT;
        }
        self.backlog = (spent - share).max(0.0);
        let background = self.guest.cpu.unwrap_or(0) as f64 / 100.0 * STEP.as_secs_f64();
        self.counters.vcpu +=
            if self.is_spinning() { share } else { spent.min(share) + background };
    }

    fn move_balloon(&mut self, share: f64) -> f64 {
        let before = self.balloon;
        let wanted = self.wanted_balloon();
        let inflates = to_u64(share / costs::INFLATE);
        let deflates = to_u64(share / costs::DEFLATE);
        // A guest that is out of memory deflates at once, without the limit on the balloon's speed.
        let lowest = before.saturating_sub(deflates).min(self.guest.size - self.used());
        self.balloon = wanted.clamp(lowest, before + inflates);
        let added = self.balloon.saturating_sub(before);
        // The smallest free blocks go in first, and come out last.
        let used = self.used();
        let first = self.scattered_in_balloon;
        self.scattered_in_balloon = (first + added).min(self.scattered).min(self.balloon);
        let taken = used + first..used + self.scattered_in_balloon;
        let cost = self.touch_all(taken.clone())
            + taken.end.saturating_sub(taken.start) as f64 * costs::SPLIT;
        self.discard(taken);
        let moving = added as f64 * costs::INFLATE
            + before.saturating_sub(self.balloon) as f64 * costs::DEFLATE;
        cost + moving + self.resize_cache(self.cache.min(self.available()))
    }

    /// Does the work that the guest does once a second, and returns its CPU time.
    fn run_periodic_work(&mut self) -> f64 {
        let guest = self.guest;
        let mut cost = 0.0;
        let missing = if guest.rereads { guest.file - self.cache } else { 0 };
        if guest.rereads {
            cost += self.resize_cache(guest.file.min(self.available()))
                + missing as f64 * costs::REREAD;
            cost += self.touch_all(guest.size - self.cache..guest.size);
        }
        for _ in 0..guest.random_touches {
            let page = self.random.u64(..guest.anonymous * PAGES_PER_MIB);
            cost += self.touch(page);
        }
        self.counters.reads += missing * MIB;
        self.counters.written += guest.writes * MIB;
        let seconds = self.uptime().as_secs();
        if missing + guest.writes > 0 || seconds.checked_rem(guest.request_period) == Some(0) {
            self.last_io = Instant::now();
        }
        if seconds.checked_rem(guest.scrape_period) == Some(0) {
            self.counters.vmm += costs::SLOW_SCRAPE;
            self.counters.api += costs::SLOW_SCRAPE;
        }
        cost
    }

    /// Advances the job. `spent` is the CPU time already used in this step, and the result is the
    /// new total.
    fn run_job(&mut self, share: f64, mut spent: f64) -> f64 {
        let Some(mut running) = self.job.take() else { return spent };
        let Job { work, fresh, reused } = running.job;
        let start = self.used() + self.scattered_in_balloon;
        // A job touches fresh and reused memory at even rates, one MiB of fresh memory at a time.
        let mut done = to_u64((running.progress * fresh as f64).round());
        let stride = self.guest.anonymous / reused;
        while done < fresh && spent < share {
            let own = |done: u64| done * reused * PAGES_PER_MIB / fresh;
            spent += (own(done)..own(done + 1)).map(|page| self.touch(page * stride)).sum::<f64>();
            spent += self.touch_all(start + done..start + done + 1) + work / fresh as f64;
            self.counters.own_faults += JOB_FAULT_RATE * work / fresh as f64;
            done += 1;
        }
        running.progress = done as f64 / fresh as f64;
        if done < fresh {
            running.time += STEP.as_secs_f64();
            self.job = Some(running);
            return spent;
        }
        self.job_times.push(running.time + STEP.as_secs_f64() * spent / share);
        let outside = self.scattered - self.scattered_in_balloon;
        self.scattered += if self.scattered == 0 {
            SCATTERED.first
        } else {
            SCATTERED.later.min(SCATTERED.most.saturating_sub(outside))
        };
        let end = self.unreported.map_or(0, |(end, _)| end).max(start + fresh);
        self.unreported = Some((end, Instant::now() + REPORTING_DELAY));
        spent
    }

    fn page(&mut self, share: f64, swap_room: u64) {
        let pages_for = |cost: f64| to_u64(share / cost * PAGES_PER_MIB as f64);
        match self.paging {
            Paging::None => {}
            Paging::Out(bytes) => {
                let count = pages_for(costs::SWAP_OUT).min(bytes.min(swap_room) / 4096);
                let moved = self.pages.page_out(
                    &mut self.hand,
                    count,
                    index(self.guest.locked * PAGES_PER_MIB),
                );
                self.counters.paged_out += moved * 4096;
                self.counters.vmm += moved as f64 / PAGES_PER_MIB as f64 * costs::SWAP_OUT;
                let is_done = moved < pages_for(costs::SWAP_OUT);
                self.paging =
                    if is_done { Paging::None } else { Paging::Out(bytes - moved * 4096) };
            }
            Paging::In(first) => {
                let allowed = self
                    .fetch_limit
                    .get()
                    .map_or(u64::MAX, |limit| limit.saturating_sub(self.fetched_under_limit));
                let swapped = (first..self.pages.len()).filter(|&page| self.pages.is_swapped(page));
                let pages: Vec<_> =
                    swapped.take(index(pages_for(costs::FETCH).min(allowed / 4096))).collect();
                pages.iter().for_each(|&page| _ = self.pages.touch(page));
                self.counters.fetched += pages.len() as u64 * 4096;
                self.fetched_under_limit += pages.len() as u64 * 4096;
                self.counters.vmm += pages.len() as f64 / PAGES_PER_MIB as f64 * costs::FETCH;
                self.paging = pages.last().map_or(Paging::None, |&last| Paging::In(last));
            }
        }
    }

    /// Offloads up to `bytes` of the guest's coldest memory, and returns the bytes that were
    /// offloaded.
    pub fn evict(&mut self, bytes: u64) -> u64 {
        let evictable = self.pages.resident().saturating_sub(self.guest.locked * PAGES_PER_MIB);
        self.pages.evict(evictable.min(bytes / 4096)) * 4096
    }
}
