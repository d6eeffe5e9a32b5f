//! virtio-rng, from the host's own random numbers.

use std::sync::Arc;
use std::time::Instant;

use ebb_memory::GuestRam;
use ebb_virtio::{Description, Device, Fault, Request, Ring};
use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vm_memory::GuestMemoryMmap;

use super::{DeviceId, MachineDevice, RateLimiter};
use crate::config::RateLimit;

const QUEUE_SIZE: u16 = 16;
/// The most bytes returned for one request. A driver that needs more sends another.
const BYTES_PER_REQUEST: usize = 256;

/// A virtio-rng device.
pub struct Entropy {
    ram: Arc<GuestRam>,
    limiter: RateLimiter,
}

impl Entropy {
    /// Creates the device, with a limit on the rate of its requests and bytes.
    pub fn new(limit: RateLimit, ram: Arc<GuestRam>) -> Self {
        Self { ram, limiter: RateLimiter::new(limit) }
    }
}

impl MachineDevice for Entropy {
    fn id(&self) -> DeviceId {
        DeviceId::only("entropy")
    }
}

impl Device for Entropy {
    fn describe(&self) -> Description {
        Description {
            name: "entropy".into(),
            id: VIRTIO_ID_RNG,
            features: 0,
            queue_sizes: vec![QUEUE_SIZE],
            config: Arc::new(Vec::new()),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        let [ring] = rings else { return Ok(None) };
        let memory = self.ram.memory();
        let limiter = &mut self.limiter;
        let mut blocked_until = None;
        let more = ring.drain_while(memory, QUEUE_SIZE.into(), |chain| {
            blocked_until = limiter.blocked_until(now);
            if blocked_until.is_some() {
                return None;
            }
            let mut bytes = [0; BYTES_PER_REQUEST];
            let count = getrandom(&mut bytes, GetRandomFlags::empty()).unwrap_or(0);
            let written = Request::new(memory, chain)
                .map_or(0, |mut request| request.writable.write(&bytes[..count]));
            limiter.charge(written);
            Some(super::used_length(written))
        })?;
        Ok(more.then_some(now).or(blocked_until))
    }
}
