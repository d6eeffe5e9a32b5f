//! virtio-blk. Requests are carried out one at a time and in order, so a flush covers every write
//! that was completed before it.

mod eviction;
mod host_errors;
mod image;
mod overlay;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Context;
use ebb_memory::GuestRam;
use ebb_snapshot::format::DeviceState;
use ebb_virtio::{Buffers, Description, Device, Fault, MAX_BUFFERS, Notifiers, Request, Ring};
use parking_lot::Mutex;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vm_memory::GuestMemoryMmap;

use self::host_errors::HostErrors;
use self::image::{Image, SECTOR_SIZE};
use super::activity::DiskRate;
use super::vectored::Direction;
use super::{
    Activity, Backend, DeviceId, DiskTotals, ImageFile, IoStatus, MachineDevice, RateLimiter,
};
use crate::config::Disk;

/// The `size_max` and `seg_max` limits in the configuration space.
const MAX_SEGMENT_BYTES: u32 = 1 << 20;
const MAX_SEGMENTS: u32 = MAX_BUFFERS as u32 - 2;
/// A batch is one request, so that each completion is signalled before the next request starts.
/// That next request may be a long flush.
const REQUESTS_PER_BATCH: usize = 1;
/// The limits of a discard or write-zeroes request, which are also in the configuration space.
const MAX_DISCARD_RANGES: u32 = 32;
const MAX_DISCARD_SECTORS: u32 = 1 << 21;
/// The host may have to write the zeros out, so this limit is about the size of the largest write.
const MAX_ZEROES_SECTORS: u32 = 1 << 19;
/// A hole smaller than a block of the host's file system frees nothing.
const DISCARD_ALIGNMENT_BYTES: u32 = 4096;
/// The size of `virtio_blk_discard_write_zeroes`, which describes one range.
const RANGE_BYTES: usize = 16;
const FLUSH: u64 = 1 << VIRTIO_BLK_F_FLUSH;

/// A virtio-blk device.
pub struct Block {
    ram: Arc<GuestRam>,
    disk: Disk,
    image: Image,
    totals: Arc<DiskTotals>,
    activity: Arc<Activity>,
    rate: DiskRate,
    config: Arc<Mutex<Vec<u8>>>,
    limiter: RateLimiter,
    /// If the driver does not negotiate `VIRTIO_BLK_F_FLUSH`, each write must be durable when it
    /// completes.
    syncs_every_write: bool,
    host_errors: HostErrors,
}

/// Why a request has failed.
enum Failure {
    BadRequest,
    Unsupported,
    /// The disk has stopped waiting for room on the host, and fails every request.
    GaveUp,
    Host(io::Error),
}

impl Block {
    /// Opens and locks the disk's image.
    pub fn open(disk: &Disk, ram: Arc<GuestRam>, io: &IoStatus) -> anyhow::Result<Self> {
        let image = Image::open(disk)?;
        let block = Self {
            ram,
            totals: Arc::clone(&io.disk_totals),
            activity: Arc::clone(&io.activity),
            rate: DiskRate::default(),
            host_errors: HostErrors::new(Arc::clone(&io.disk_health), &disk.id, image.name.clone()),
            image,
            disk: disk.clone(),
            config: Arc::default(),
            limiter: RateLimiter::new(disk.rate_limit),
            syncs_every_write: false,
        };
        *block.config.lock() = block.config_space();
        Ok(block)
    }

    /// Serves another image from the next request on, or the same one at its new size.
    fn replace_image(&mut self, path: &Path) -> anyhow::Result<()> {
        let disk = Disk { path: path.into(), base: None, ..self.disk.clone() };
        self.image.replace(&disk)?;
        self.disk = disk;
        self.host_errors.reset(self.image.name.clone());
        *self.config.lock() = self.config_space();
        Ok(())
    }

    /// Executes a request, and writes its status to its last writable byte. Returns the number of
    /// bytes written to the guest's buffers, or `None` if the request must be retried later.
    fn handle(&mut self, request: Request<'_>, now: Instant) -> Option<usize> {
        let Request { readable, mut writable } = request;
        let data_bytes = writable.len().saturating_sub(1);
        if self.rate.add(readable.len() + data_bytes, now) {
            self.activity.record();
        }
        let outcome = self.execute(readable, writable.split_off_front(data_bytes));
        if let Err(Failure::Host(error)) = &outcome
            && self.host_errors.must_wait_after(error, now)
        {
            return None;
        }
        let status = match &outcome {
            Ok(_) => VIRTIO_BLK_S_OK,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(_) => VIRTIO_BLK_S_IOERR,
        };
        Some(outcome.unwrap_or(0) + writable.write(&status.to_le_bytes()[..1]))
    }

    /// Parses a request's header and carries the request out. Returns the number of bytes written
    /// to `output`.
    fn execute(
        &mut self,
        mut input: Buffers<'_>,
        mut output: Buffers<'_>,
    ) -> Result<usize, Failure> {
        if self.host_errors.fails_all_requests() {
            return Err(Failure::GaveUp);
        }
        let kind = u32::from_le_bytes(input.read().ok_or(Failure::BadRequest)?);
        let _reserved = input.read::<4>().ok_or(Failure::BadRequest)?;
        let sector = u64::from_le_bytes(input.read().ok_or(Failure::BadRequest)?);
        self.limiter.charge(match kind {
            VIRTIO_BLK_T_IN => output.len(),
            VIRTIO_BLK_T_OUT => input.len(),
            _ => 0,
        });
        match kind {
            VIRTIO_BLK_T_IN => {
                let bytes = output.len();
                self.transfer(Direction::ToGuest, output, sector)?;
                if !self.disk.is_read_only && !self.disk.offers_flush {
                    self.image.check_writeback().map_err(Failure::Host)?;
                }
                self.totals.read.fetch_add(bytes as u64, Relaxed);
                Ok(bytes)
            }
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
                if self.disk.is_read_only =>
            {
                Err(Failure::BadRequest)
            }
            VIRTIO_BLK_T_OUT => {
                let bytes = input.len();
                self.transfer(Direction::FromGuest, input, sector)?;
                self.totals.add_written(bytes as u64);
                self.finish_write()
            }
            VIRTIO_BLK_T_DISCARD if self.disk.offers_discard => self.discard(input),
            VIRTIO_BLK_T_WRITE_ZEROES => self.write_zeroes(input),
            // The seccomp filter allows a sync only if a disk is writable.
            VIRTIO_BLK_T_FLUSH if self.disk.is_read_only => Ok(0),
            VIRTIO_BLK_T_FLUSH => self.sync(),
            VIRTIO_BLK_T_GET_ID => {
                let mut id = self.disk.id.clone().into_bytes();
                id.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
                Ok(output.write(&id))
            }
            _ => Err(Failure::Unsupported),
        }
    }

    fn transfer(
        &mut self,
        direction: Direction,
        buffers: Buffers<'_>,
        sector: u64,
    ) -> Result<(), Failure> {
        let bytes = buffers.len();
        if bytes > (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as usize {
            return Err(Failure::BadRequest);
        }
        let offset = self.image.locate(sector, bytes as u64).ok_or(Failure::BadRequest)?;
        let outcome = match direction {
            Direction::ToGuest => self.image.read(buffers, offset),
            Direction::FromGuest => self.image.write(buffers, offset),
        };
        outcome.map_err(Failure::Host)
    }

    fn discard(&mut self, input: Buffers<'_>) -> Result<usize, Failure> {
        for (bytes, _) in self.ranges(input, MAX_DISCARD_RANGES, MAX_DISCARD_SECTORS, 0)? {
            self.image.discard(bytes).map_err(Failure::Host)?;
        }
        self.finish_write()
    }

    fn write_zeroes(&mut self, input: Buffers<'_>) -> Result<usize, Failure> {
        for (bytes, flags) in
            self.ranges(input, 1, MAX_ZEROES_SECTORS, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP)?
        {
            self.limiter.charge_bytes(bytes.end - bytes.start);
            let may_unmap = flags != 0 && self.disk.offers_discard;
            self.image.write_zeroes(bytes, may_unmap).map_err(Failure::Host)?;
        }
        self.finish_write()
    }

    /// The byte ranges of a discard or write-zeroes request, with their flags. All are checked
    /// before any is acted on.
    fn ranges(
        &self,
        mut input: Buffers<'_>,
        max_ranges: u32,
        max_sectors: u32,
        known_flags: u32,
    ) -> Result<Vec<(Range<u64>, u32)>, Failure> {
        let count = input.len() / RANGE_BYTES;
        if !input.len().is_multiple_of(RANGE_BYTES) || !(1..=max_ranges as usize).contains(&count) {
            return Err(Failure::BadRequest);
        }
        let range = |_| {
            let sector = u64::from_le_bytes(input.read().ok_or(Failure::BadRequest)?);
            let sectors = u32::from_le_bytes(input.read().ok_or(Failure::BadRequest)?);
            let flags = u32::from_le_bytes(input.read().ok_or(Failure::BadRequest)?);
            if flags & !known_flags != 0 {
                return Err(Failure::Unsupported);
            }
            if sectors > max_sectors {
                return Err(Failure::BadRequest);
            }
            let bytes = u64::from(sectors) * SECTOR_SIZE;
            let start = self.image.locate(sector, bytes).ok_or(Failure::BadRequest)?;
            Ok((start..start + bytes, flags))
        };
        (0..count).map(range).collect()
    }

    /// Completes a request that has changed the image, with a sync if the driver cannot flush.
    fn finish_write(&mut self) -> Result<usize, Failure> {
        if self.syncs_every_write { self.sync() } else { Ok(0) }
    }

    fn features(&self) -> u64 {
        let disk = &self.disk;
        let is_writable = !disk.is_read_only;
        let features = [
            (VIRTIO_BLK_F_SIZE_MAX, true),
            (VIRTIO_BLK_F_SEG_MAX, true),
            (VIRTIO_BLK_F_RO, disk.is_read_only),
            (VIRTIO_BLK_F_FLUSH, is_writable && disk.offers_flush),
            (VIRTIO_BLK_F_DISCARD, is_writable && disk.offers_discard),
            (VIRTIO_BLK_F_WRITE_ZEROES, is_writable),
            (VIRTIO_BLK_F_BLK_SIZE, disk.block_size.is_some()),
            (VIRTIO_BLK_F_TOPOLOGY, disk.topology.is_some()),
        ];
        let offered = features.into_iter().filter(|&(_, is_offered)| is_offered);
        offered.fold(super::INDIRECT_DESCRIPTORS, |features, (bit, _)| features | 1 << bit)
    }

    fn config_space(&self) -> Vec<u8> {
        let topology = self.disk.topology.unwrap_or_default();
        let fields: [&[u8]; 15] = [
            &self.image.sectors.to_le_bytes(),
            &MAX_SEGMENT_BYTES.to_le_bytes(),
            &MAX_SEGMENTS.to_le_bytes(),
            // The geometry.
            &[0; 4],
            &self.disk.block_size.unwrap_or(0).to_le_bytes(),
            &[topology.physical_block_exp, topology.alignment_offset],
            &topology.min_io_size.to_le_bytes(),
            &topology.opt_io_size.to_le_bytes(),
            // The cache mode and the number of queues.
            &[0; 4],
            &MAX_DISCARD_SECTORS.to_le_bytes(),
            &MAX_DISCARD_RANGES.to_le_bytes(),
            &(DISCARD_ALIGNMENT_BYTES / 512).to_le_bytes(),
            &MAX_ZEROES_SECTORS.to_le_bytes(),
            // One range in each write-zeroes request, and whether that may leave a hole.
            &1u32.to_le_bytes(),
            &[self.disk.offers_discard.into()],
        ];
        fields.concat()
    }

    fn sync(&mut self) -> Result<usize, Failure> {
        self.image.sync().map(|()| 0).map_err(Failure::Host)
    }
}

impl MachineDevice for Block {
    fn id(&self) -> DeviceId {
        DeviceId::disk(&self.disk.id)
    }

    fn save(&mut self) -> anyhow::Result<Option<DeviceState>> {
        self.image.flatten().with_context(|| format!("cannot complete {}", self.image.name))?;
        Ok(None)
    }

    fn set_backend(&mut self, backend: Backend, notifiers: &Notifiers) -> anyhow::Result<()> {
        match backend {
            Backend::DiskImage(path) => {
                self.replace_image(&path)?;
                // The driver then reads the new capacity.
                notifiers.config_changed();
            }
            Backend::DiskLimit(limit) => self.limiter.set(limit),
            other => other.refuse(&self.id())?,
        }
        Ok(())
    }

    fn image(&self) -> Option<Arc<ImageFile>> {
        Some(Arc::clone(&self.image.opened))
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        Description {
            name: format!("disk {}", self.disk.id.escape_debug()),
            id: VIRTIO_ID_BLOCK,
            features: self.features(),
            queue_sizes: vec![MAX_BUFFERS],
            config: self.config.clone(),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn activate(&mut self, features: u64, _: &[Ring]) {
        self.syncs_every_write = self.disk.offers_flush && features & FLUSH == 0;
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        let [ring] = rings else {
            self.host_errors.end_wait();
            return Ok(None);
        };
        if let Some(retry) = self.host_errors.blocked_until(now) {
            return Ok(Some(retry));
        }
        let ram = Arc::clone(&self.ram);
        // A malformed request has no status byte to report an error in, so completing it could look
        // like success. The device is stopped instead.
        let mut is_malformed = false;
        let mut blocked_until = None;
        let more = ring.drain_while(ram.memory(), REQUESTS_PER_BATCH, |chain| {
            blocked_until = self.limiter.blocked_until(now);
            if blocked_until.is_some() {
                return None;
            }
            let request = Request::with_readable(ram.memory(), ram.readable(), chain)
                .filter(|request| !request.writable.is_empty());
            is_malformed = request.is_none();
            let written = self.handle(request?, now)?;
            Some(super::used_length(written))
        })?;
        if is_malformed {
            return Err(Fault::BadRequest);
        }
        let retry = self.host_errors.blocked_until(now);
        // The wait for room ends only if no request is held back. One that the rate limiter holds
        // has not been retried yet, so it may still lack room.
        if retry.or(blocked_until).is_none() {
            self.host_errors.end_wait();
        }
        let eviction = self.image.evict_cache(now);
        Ok([more.then_some(now), blocked_until, retry, eviction].into_iter().flatten().min())
    }
}
