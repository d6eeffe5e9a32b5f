//! Feature negotiation, queue numbering, and serving the queues.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use ebb_memory::{BalloonedPages, Discarder, Timing};
use ebb_virtio::{Chain, Description, Device, Fault, Notifiers, Ring};
use vm_memory::GuestMemoryMmap;

use crate::protocol::{MAX_DESCRIPTORS, QUEUE_SIZE, feature};
use crate::statistics::StatisticsQueue;
use crate::{Control, frames};

const DEVICE_ID: u32 = 5;
const INFLATE_QUEUE: usize = 0;
const DEFLATE_QUEUE: usize = 1;
const STATISTICS_QUEUE: usize = 2;
/// The specification defines five queues, and a driver may put the reporting queue at any of the
/// last three.
const QUEUES: usize = 5;
/// The most requests to process from one queue in a batch. The other queues, a reset and a pause
/// all wait for the batch to end.
const FRAME_LISTS_PER_BATCH: usize = 8;
const REPORTS_PER_BATCH: usize = 1;

/// Which of the optional features the device offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OfferedFeatures {
    /// Free page reporting.
    pub reporting: bool,
    /// Statistics.
    pub statistics: bool,
    /// Deflation when the guest runs out of memory.
    pub deflate_on_oom: bool,
}

impl Default for OfferedFeatures {
    fn default() -> Self {
        Self { reporting: true, statistics: true, deflate_on_oom: true }
    }
}

/// The state of a balloon that a snapshot must save, apart from that of its transport.
#[derive(Clone, Debug)]
pub struct BalloonState {
    /// The configuration space, as the driver has written it.
    pub config_space: [u8; 16],
    /// The head of the descriptor chain that the device returns when it wants new statistics.
    pub held_statistics_buffer: Option<u16>,
    /// The pages that are in the balloon.
    pub ballooned_pages: BalloonedPages,
}

/// The virtio-balloon device.
pub struct Balloon {
    offer: OfferedFeatures,
    control: Arc<Control>,
    discarder: Discarder,
    statistics: Option<StatisticsQueue>,
    /// The index of the reporting queue, if the driver has negotiated it and set it up.
    reporting_queue: Option<usize>,
    /// Whether the driver has negotiated `PAGE_POISON`.
    has_page_poison: bool,
    /// The buffer that requests are copied into. It is kept to avoid an allocation for each one.
    scratch: Vec<u8>,
}

impl Balloon {
    /// Creates a device that returns memory to the host through `discarder`, and signals its driver
    /// through `notifiers`.
    pub fn new(discarder: Discarder, offer: OfferedFeatures, notifiers: Arc<Notifiers>) -> Self {
        Self {
            offer,
            control: Arc::new(Control::new(
                notifiers,
                Arc::clone(discarder.totals()),
                Arc::clone(discarder.paging()),
            )),
            discarder,
            statistics: None,
            reporting_queue: None,
            has_page_poison: false,
            scratch: Vec::new(),
        }
    }

    /// The handle through which the VMM controls the balloon.
    pub fn control(&self) -> Arc<Control> {
        Arc::clone(&self.control)
    }

    /// Returns the device's state, for a snapshot. The device must be paused.
    pub fn state(&mut self) -> BalloonState {
        BalloonState {
            config_space: *self.control.driver_config.lock(),
            held_statistics_buffer: self.statistics.as_ref().and_then(|queue| queue.held_buffer),
            ballooned_pages: self.discarder.ballooned_pages(),
        }
    }

    /// The ballooned pages, whose contents a snapshot can leave out. Returns `None` without
    /// `MUST_TELL_HOST`, since the guest may then reuse a ballooned page before it deflates it.
    pub fn pages_known_unused(&mut self) -> Option<BalloonedPages> {
        self.discarder.must_tell_host().then(|| self.discarder.ballooned_pages())
    }

    /// Puts a new device into a saved state. Its transport must have been restored.
    pub fn set_state(&mut self, state: &BalloonState) {
        *self.control.driver_config.lock() = state.config_space;
        if let Some(queue) = &mut self.statistics {
            queue.held_buffer = state.held_statistics_buffer;
        }
        self.discarder.restore_ballooned(&state.ballooned_pages, Instant::now());
        self.control.ballooned_bytes.store(self.discarder.ballooned(), SeqCst);
    }

    /// Processes one batch from each queue. Returns whether more requests may be waiting.
    fn serve_queues(&mut self, rings: &mut [Ring], now: Instant) -> Result<bool, Fault> {
        let ram = Arc::clone(self.discarder.ram());
        let memory = ram.memory();
        let mut more = false;
        if let Some(statistics) = &mut self.statistics {
            more |= statistics.serve(
                &mut rings[STATISTICS_QUEUE],
                memory,
                &self.control,
                &mut self.scratch,
            )?;
        }
        let handlers: [(usize, frames::Handler); 2] =
            [(INFLATE_QUEUE, frames::inflate), (DEFLATE_QUEUE, frames::deflate)];
        for (queue, handle) in handlers {
            more |= rings[queue].drain(memory, FRAME_LISTS_PER_BATCH, |chain| {
                handle(&mut self.discarder, chain, &mut self.scratch, now);
                self.control.ballooned_bytes.store(self.discarder.ballooned(), SeqCst);
                0
            })?;
        }
        if let Some(queue) = self.reporting_queue {
            more |= rings[queue].drain(memory, REPORTS_PER_BATCH, |chain| {
                self.report(chain, now);
                0
            })?;
        }
        Ok(more)
    }

    /// Handles a free page report, whose descriptors point at the free pages themselves.
    fn report(&mut self, chain: Chain<'_>, now: Instant) {
        let ranges =
            chain.take(MAX_DESCRIPTORS).map(|descriptor| (descriptor.addr(), descriptor.len()));
        let ranges: Vec<_> = ranges.collect();
        if self.has_page_poison && self.control.has_nonzero_poison() {
            self.discarder.report_poisoned(&ranges);
        } else {
            self.discarder.report(&ranges, now);
        }
    }
}

impl Device for Balloon {
    fn describe(&self) -> Description {
        let optional = [
            (self.offer.reporting, feature::REPORTING),
            (self.offer.statistics, feature::STATISTICS),
            (self.offer.deflate_on_oom, feature::DEFLATE_ON_OOM),
        ];
        let optional: u64 = optional.iter().filter(|(on, _)| *on).map(|(_, bit)| bit).sum();
        Description {
            name: "balloon".into(),
            id: DEVICE_ID,
            features: feature::MUST_TELL_HOST | feature::PAGE_POISON | optional,
            queue_sizes: vec![QUEUE_SIZE; QUEUES],
            config: self.control(),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.discarder.ram().memory()
    }

    fn activate(&mut self, features: u64, rings: &[Ring]) {
        let has = |feature| features & feature != 0;
        let timing =
            if has(feature::MUST_TELL_HOST) { Timing::UntilDeflated } else { Timing::AtOnce };
        self.discarder.reset_balloon(timing, Instant::now());
        self.has_page_poison = has(feature::PAGE_POISON);
        self.discarder.expect_zeros(self.has_page_poison);
        self.statistics = has(feature::STATISTICS).then(StatisticsQueue::default);
        // Linux numbers only the queues that it negotiated, and other drivers follow the
        // specification. Either way the reporting queue is the last that was set up.
        let first = STATISTICS_QUEUE + usize::from(has(feature::STATISTICS));
        self.reporting_queue =
            (first..QUEUES).rfind(|&queue| has(feature::REPORTING) && rings[queue].is_ready());
        self.control.features.store(features, SeqCst);
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        if self.control.wants_lazy_dropped.swap(false, SeqCst) {
            self.discarder.drop_lazy(now);
        }
        if self.control.has_paging_changed.swap(false, SeqCst) {
            self.discarder.update_paging(now);
        }
        let more = !rings.is_empty() && self.serve_queues(rings, now)?;
        let more = more || rings.iter_mut().any(|ring| ring.busy_poll(self.memory()));
        // Deferred work waits until the queues are empty, unless the discarder has a backlog of it.
        let due = if !more || self.discarder.has_backlog(now) {
            self.discarder.run_due_work(now)
        } else {
            None
        };
        Ok(if more { Some(now) } else { due })
    }

    fn reset(&mut self) {
        self.discarder.deflate_all(Instant::now());
        self.control.ballooned_bytes.store(0, SeqCst);
        self.control.reset_driver_state();
    }
}

#[cfg(test)]
mod tests {
    use ebb_memory::{Backing, GuestRam, Options};

    use super::*;

    #[test]
    fn optional_features_follow_the_offer_and_hinting_is_never_offered() {
        let features = |offer| {
            let options = Options { size: 2 << 20, backing: Backing::Small, ..Options::default() };
            let discarder = Discarder::new(Arc::new(GuestRam::new(options).unwrap())).unwrap();
            Balloon::new(discarder, offer, Notifiers::new().unwrap()).describe().features
        };
        assert_eq!(features(OfferedFeatures::default()), 0b11_0111);
        assert_eq!(
            features(OfferedFeatures { reporting: false, statistics: true, deflate_on_oom: false }),
            0b01_0011
        );
    }
}
