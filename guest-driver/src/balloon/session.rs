//! Device initialisation: the negotiated features and the virtqueues, which last until the next
//! reset.

use virtio_drivers::Hal;
use virtio_drivers::transport::{DeviceStatus, Transport};

use super::queue::MessageQueue;
use super::reporter::Reporter;
use super::resizer::Resizer;
use super::{Config, DeviceError};
use crate::PAGE_SIZE;

const POISON_OFFSET: usize = 12;
const STATISTICS_QUEUE: u16 = 2;
const SPECIFIED_REPORTING_QUEUE: u16 = 4;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Features: u64 {
        const MUST_TELL_HOST = 1 << 0;
        const STATISTICS = 1 << 1;
        const DEFLATE_ON_OOM = 1 << 2;
        const HINTING = 1 << 3;
        const POISON = 1 << 4;
        const REPORTING = 1 << 5;
        const VERSION_1 = 1 << 32;
    }
}

pub(super) struct Session<H: Hal> {
    pub resizer: Resizer<H>,
    pub reporter: Option<Reporter<H>>,
    pub statistics: Option<MessageQueue<H>>,
    pub deflates_on_oom: bool,
}

impl<H: Hal> Session<H> {
    /// Negotiates features and sets up the virtqueues. The device must just have been reset.
    pub fn open(transport: &mut impl Transport, config: &Config) -> Result<Self, DeviceError> {
        // virtio-drivers' `begin_init` is not used, because it sets two status bits in one write,
        // and Firecracker ignores such a write.
        let driver = DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER;
        transport.set_status(DeviceStatus::ACKNOWLEDGE);
        transport.set_status(driver);
        let offered = Features::from_bits_truncate(transport.read_device_features());

        let mut wanted = Features::all() - Features::HINTING;
        wanted.set(Features::POISON, config.poison.is_some());
        // A device without `PAGE_POISON` would lose the poison value in reported pages.
        let keeps_poison = config.poison.is_none() || offered.contains(Features::POISON);
        wanted.set(Features::REPORTING, config.reporting.is_some() && keeps_poison);
        let features = offered & wanted;
        transport.write_driver_features(features.bits());
        transport.set_status(driver | DeviceStatus::FEATURES_OK);
        transport.set_guest_page_size(const { 1 << PAGE_SIZE.ilog2() });
        let accepted = transport.get_status().contains(DeviceStatus::FEATURES_OK);
        if features.contains(Features::VERSION_1) && !accepted {
            return Err(DeviceError::FeaturesRefused);
        }
        if let Some(poison) = config.poison.filter(|_| features.contains(Features::POISON)) {
            transport.write_config_space(POISON_OFFSET, poison.to_le())?;
        }

        let resizer = Resizer::new(transport)?;
        let statistics = features.contains(Features::STATISTICS);
        let statistics =
            statistics.then(|| MessageQueue::new(transport, STATISTICS_QUEUE)).transpose()?;
        let pacing = config.reporting.filter(|_| features.contains(Features::REPORTING));
        let reporter = pacing.map(|pacing| {
            let queue = reporting_queue(transport, offered);
            Reporter::new(transport, queue, pacing)
        });
        let reporter = reporter.transpose()?;
        transport.finish_init();

        let deflates_on_oom = features.contains(Features::DEFLATE_ON_OOM);
        Ok(Self { resizer, reporter, statistics, deflates_on_oom })
    }
}

/// The specification gives each virtqueue a fixed index, but most devices number only the
/// virtqueues of the features that they offer.
fn reporting_queue(transport: &mut impl Transport, offered: Features) -> u16 {
    if transport.max_queue_size(SPECIFIED_REPORTING_QUEUE) > 0 {
        return SPECIFIED_REPORTING_QUEUE;
    }
    let offers = |feature| u16::from(offered.contains(feature));
    STATISTICS_QUEUE + offers(Features::STATISTICS) + offers(Features::HINTING)
}
