//! A raw disk image on the host.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use ebb_virtio::Buffers;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::eviction::Eviction;
use super::overlay::Overlay;
use crate::config::Disk;
use crate::devices::ImageFile;
use crate::devices::vectored::{Direction, fault_in, transfer};

pub const SECTOR_SIZE: u64 = 512;
/// A write of at least this size uses direct I/O, because filling the host's page cache and then
/// dropping it would cost six times the CPU time. A smaller write goes through the cache, so that
/// it need not wait for the disk.
const LARGE_WRITE_BYTES: usize = 128 << 10;

pub struct Image {
    pub opened: Arc<ImageFile>,
    /// Where the blocks are that the file lacks.
    overlay: Option<Overlay>,
    /// The same file, opened with `O_DIRECT`.
    direct: Option<File>,
    /// Whether every request uses `direct`. Otherwise only large writes do.
    is_always_direct: bool,
    /// When to drop the host's page cache of the image. This is `None` for a read-only image, whose
    /// cache is worth keeping because other guests may read it too.
    eviction: Option<Eviction>,
    /// The image's name in messages.
    pub name: String,
    pub sectors: u64,
    /// After a failed sync the kernel forgets the pages that it could not write, and the next sync
    /// succeeds without them. So every later sync must be reported as failed too.
    has_lost_writes: bool,
}

impl Image {
    pub fn open(disk: &Disk) -> anyhow::Result<Self> {
        let path = &disk.path;
        let opened = ImageFile::open("disk", path, disk.is_read_only)?;
        if !opened.bytes.is_multiple_of(SECTOR_SIZE) {
            tracing::warn!(
                "the guest will not see the last {} bytes of {path:?}, which are not a whole sector",
                opened.bytes % SECTOR_SIZE
            );
        }
        let direct = if disk.is_direct {
            Some(open_direct(disk, &opened)?)
        } else if !disk.is_read_only && tolerates_unstable_pages(&opened) {
            open_direct(disk, &opened).ok()
        } else {
            None
        };
        let base = disk.base.as_ref().map(File::open).transpose();
        let base = base.with_context(|| format!("cannot open the base of {}", name_of(disk)))?;
        Ok(Self {
            overlay: base.map(|base| Overlay::new(base, opened.bytes)),
            direct,
            is_always_direct: disk.is_direct,
            eviction: (!disk.is_read_only).then(Eviction::for_new_image),
            name: name_of(disk),
            sectors: opened.bytes / SECTOR_SIZE,
            opened: Arc::new(opened),
            has_lost_writes: false,
        })
    }

    /// Switches to the image of `disk`. If that is the same file, only its size is read again.
    pub fn replace(&mut self, disk: &Disk) -> anyhow::Result<()> {
        if disk.path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == self.opened.id) {
            // An overlay has a fixed size.
            self.flatten()?;
            self.sectors = (&self.opened.file).seek(SeekFrom::End(0))? / SECTOR_SIZE;
            return Ok(());
        }
        let mut old = std::mem::replace(self, Self::open(disk)?);
        if !disk.is_read_only && disk.offers_flush {
            // The guest's next flush also covers what it wrote to the old image, so that flush must
            // fail if syncing the old image does.
            self.has_lost_writes = !old.has_lost_writes && old.sync().is_err();
        }
        Ok(())
    }

    /// Drops the host's cache of the image if that is due, and returns when to call this again.
    pub fn evict_cache(&mut self, now: Instant) -> Option<Instant> {
        let eviction = self.eviction.as_mut()?;
        if eviction.take_due(now) {
            self.opened.evict_cache();
        }
        eviction.next_due()
    }

    fn count_cached(&mut self, bytes: u64) {
        if let Some(eviction) = &mut self.eviction {
            eviction.add(bytes);
        }
    }

    /// Makes one read or write, which may be short. Returns the number of bytes transferred.
    ///
    /// Direct I/O fails with `EINVAL` unless the buffers and the offset are aligned to the host's
    /// sectors, and a guest need not align them. Such a request goes through the page cache
    /// instead, and the kernel keeps the two paths coherent.
    fn transfer_once(
        &mut self,
        direction: Direction,
        buffers: &Buffers<'_>,
        offset: u64,
    ) -> io::Result<usize> {
        if let (Direction::ToGuest, Some(overlay)) = (direction, &self.overlay)
            && !overlay.is_owned(offset)
        {
            return transfer(&overlay.base, direction, buffers, Some(offset));
        }
        let is_large_write =
            matches!(direction, Direction::FromGuest) && buffers.len() >= LARGE_WRITE_BYTES;
        if let Some(direct) = &self.direct
            && (self.is_always_direct || is_large_write)
        {
            match transfer(direct, direction, buffers, Some(offset)) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                outcome => return outcome,
            }
        }
        let moved = transfer(&self.opened.file, direction, buffers, Some(offset))?;
        self.count_cached(moved as u64);
        Ok(moved)
    }

    /// The byte offset of `sector`, or `None` unless `bytes` is a whole number of sectors within
    /// the image.
    pub fn locate(&self, sector: u64, bytes: u64) -> Option<u64> {
        let is_inside =
            sector.checked_add(bytes / SECTOR_SIZE).is_some_and(|end| end <= self.sectors);
        (is_inside && bytes.is_multiple_of(SECTOR_SIZE)).then(|| sector * SECTOR_SIZE)
    }

    /// Reads all of `buffers` from the byte `offset`.
    pub fn read(&mut self, mut buffers: Buffers<'_>, mut offset: u64) -> io::Result<()> {
        while !buffers.is_empty() {
            let all = buffers.len();
            let length =
                self.overlay.as_ref().map_or(all, |overlay| overlay.run_length(offset, all));
            self.transfer(Direction::ToGuest, buffers.split_off_front(length), offset)?;
            offset += length as u64;
        }
        Ok(())
    }

    /// Writes all of `buffers` at the byte `offset`.
    pub fn write(&mut self, buffers: Buffers<'_>, offset: u64) -> io::Result<()> {
        let bytes = offset..offset + buffers.len() as u64;
        self.overwrite(&bytes, |image| image.transfer(Direction::FromGuest, buffers, offset))
    }

    /// Runs `change`, which gives `bytes` new contents in the file, and keeps the overlay in step.
    fn overwrite(
        &mut self,
        bytes: &Range<u64>,
        change: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(overlay) = &mut self.overlay {
            overlay.copy_edges(&self.opened.file, bytes)?;
        }
        change(self)?;
        self.overlay.iter_mut().for_each(|overlay| overlay.take_over(bytes));
        Ok(())
    }

    /// Makes the file the whole disk, so that it can be copied.
    pub fn flatten(&mut self) -> io::Result<()> {
        if let Some(overlay) = &self.overlay {
            overlay.flatten(&self.opened.file)?;
            self.overlay = None;
            self.count_cached(0);
        }
        Ok(())
    }

    /// Reads or writes all of `buffers` at the byte `offset`, continuing after short transfers.
    fn transfer(
        &mut self,
        direction: Direction,
        mut buffers: Buffers<'_>,
        mut offset: u64,
    ) -> io::Result<()> {
        let mut has_faulted_in = false;
        while !buffers.is_empty() {
            match self.transfer_once(direction, &buffers, offset) {
                Ok(0) => return Err(io::Error::other("the image has been cut short")),
                Ok(moved) => {
                    buffers.split_off_front(moved);
                    offset += moved as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) && !has_faulted_in => {
                    fault_in(buffers.slices().copied());
                    has_faulted_in = true;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Deallocates a byte range. Discard is only a hint, so it is not an error if the host does not
    /// support it.
    pub fn discard(&mut self, bytes: Range<u64>) -> io::Result<()> {
        if !self.opened.is_block_device {
            let punch = |image: &mut Self| {
                image.try_fallocate(FallocateFlags::PUNCH_HOLE, &bytes).map(drop)
            };
            return self.overwrite(&bytes, punch);
        }
        let request = linux_raw_sys::ioctl::BLKDISCARD.into();
        let range = [bytes.start, bytes.end - bytes.start];
        // SAFETY: the request takes a pointer to an offset and a length.
        let status = unsafe { libc::ioctl(self.opened.file.as_raw_fd(), request, range.as_ptr()) };
        let outcome = match status {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        };
        was_supported(outcome).map(drop)
    }

    /// Zeroes a byte range.
    pub fn write_zeroes(&mut self, bytes: Range<u64>, may_unmap: bool) -> io::Result<()> {
        self.overwrite(&bytes, |image| image.zero_file(bytes.clone(), may_unmap))
    }

    /// Zeroes a byte range of the file, with the cheapest method that the host supports.
    fn zero_file(&mut self, bytes: Range<u64>, may_unmap: bool) -> io::Result<()> {
        if may_unmap && self.try_fallocate(FallocateFlags::PUNCH_HOLE, &bytes)?
            || self.try_fallocate(FallocateFlags::ZERO_RANGE, &bytes)?
        {
            return Ok(());
        }
        self.count_cached(bytes.end - bytes.start);
        let zeros = vec![0; 64 << 10];
        bytes.clone().step_by(zeros.len()).try_for_each(|offset| {
            let left = usize::try_from(bytes.end - offset).unwrap_or(usize::MAX);
            self.opened.file.write_all_at(&zeros[..left.min(zeros.len())], offset)
        })
    }

    /// Calls `fallocate`, and returns whether the host supports that mode for that range.
    fn try_fallocate(&self, mode: FallocateFlags, bytes: &Range<u64>) -> io::Result<bool> {
        let mode = mode | FallocateFlags::KEEP_SIZE;
        let length = bytes.end - bytes.start;
        was_supported(rustix::io::retry_on_intr(|| {
            fallocate(&self.opened.file, mode, bytes.start, length)
        }))
    }

    pub fn sync(&mut self) -> io::Result<()> {
        let outcome = self.opened.file.sync_data();
        self.record_writeback(outcome)
    }

    /// Fails if the host has dropped data that it could not write back, as NFS and thin volumes do
    /// when they are full. A read may then have returned stale data, and a guest that cannot flush
    /// has no other way to learn that.
    pub fn check_writeback(&mut self) -> io::Result<()> {
        let descriptor = self.opened.file.as_raw_fd();
        // This reports the errors of the whole file, and waits only for a write to its first page.
        // SAFETY: the call takes no pointer.
        let result =
            unsafe { libc::sync_file_range(descriptor, 0, 1, libc::SYNC_FILE_RANGE_WAIT_BEFORE) };
        self.record_writeback(if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) })
    }

    /// Records the outcome of a sync or of a writeback check. The error that this returns never has
    /// the kind `StorageFull`, because waiting for room and retrying would not bring the lost data
    /// back.
    fn record_writeback(&mut self, outcome: io::Result<()>) -> io::Result<()> {
        match outcome {
            Err(error) => {
                self.has_lost_writes = true;
                Err(io::Error::other(format!("the host has lost writes to it: {error}")))
            }
            Ok(()) if self.has_lost_writes => Err(io::Error::other("a sync has failed")),
            Ok(()) => Ok(()),
        }
    }
}

/// The name of a disk in messages. An unlinked file is opened as `/proc/self/fd/N`, which would
/// tell the user nothing. So such a disk is named by its ID and its folder, which shows the file
/// system that it is on.
fn name_of(disk: &Disk) -> String {
    let target = disk.path.read_link().ok().filter(|_| disk.path.starts_with("/proc/self/fd"));
    match target.as_deref().and_then(std::path::Path::parent) {
        Some(folder) => format!("the disk {:?} in {folder:?}", disk.id),
        None => format!("the disk {:?}", disk.path),
    }
}

/// Whether the image's file system tolerates a page that changes while it is being written, which a
/// guest's pages may. ext4 and XFS do. With direct I/O, a file system that keeps checksums of data,
/// such as btrfs, would record a wrong checksum.
fn tolerates_unstable_pages(opened: &ImageFile) -> bool {
    let kind = rustix::fs::fstatfs(&opened.file).map(|found| found.f_type);
    !opened.is_block_device && matches!(kind, Ok(libc::EXT4_SUPER_MAGIC | libc::XFS_SUPER_MAGIC))
}

fn open_direct(disk: &Disk, opened: &ImageFile) -> anyhow::Result<File> {
    let path = &disk.path;
    let mut options = File::options();
    options.read(true).write(!disk.is_read_only).custom_flags(libc::O_DIRECT);
    let file = options.open(path).map_err(|error| {
        anyhow!(
            "cannot open the disk {path:?} for direct I/O: {error}; keep it on a file system that has O_DIRECT, or leave out ,direct"
        )
    })?;
    let metadata = file.metadata()?;
    ensure!(
        (metadata.dev(), metadata.ino()) == opened.id,
        "the disk {path:?} was replaced while it was being opened; try again"
    );
    Ok(file)
}

/// Turns the errors that mean "not supported" into `Ok(false)`. Those include `EINVAL`, which the
/// kernel returns for a range that is empty or is not aligned to a block device's own sectors.
fn was_supported(outcome: rustix::io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use vm_memory::VolatileSlice;

    use super::*;

    const SECTOR: usize = 512;
    /// The last block is not whole.
    const SECTORS: usize = 1003;

    #[test]
    fn random_requests_over_a_base_give_what_a_copy_would_and_leave_the_base_as_it_is() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let folder = tempfile::tempdir().unwrap();
            let [base, own] = ["base", "own"].map(|name| folder.path().join(name));
            let mut model = vec![0; SECTORS * SECTOR];
            random.fill(&mut model[100_000..]);
            let original = model.clone();
            fs::write(&base, &original).unwrap();
            File::create(&own).unwrap().set_len(model.len() as u64).unwrap();
            let disk = Disk { base: Some(base.clone()), ..Disk::new(&own) };
            let mut image = Image::open(&disk).unwrap();

            for _ in 0..100 {
                let start = random.usize(..SECTORS) * SECTOR;
                let end = (start + random.usize(..40) * SECTOR).min(model.len());
                let bytes = start as u64..end as u64;
                let expected = &mut model[start..end];
                let mut found = vec![0; expected.len()];
                let kind = random.u8(..4);
                match kind {
                    0 => {
                        random.fill(expected);
                        image
                            .write(VolatileSlice::from(&mut *expected).into(), bytes.start)
                            .unwrap();
                    }
                    1 => {
                        expected.fill(0);
                        image.write_zeroes(bytes.clone(), random.bool()).unwrap();
                    }
                    2 => image.discard(bytes.clone()).unwrap(),
                    _ => {}
                }
                image.read(VolatileSlice::from(&mut found[..]).into(), bytes.start).unwrap();
                // A discarded range may read as anything, but must then stay so.
                if kind == 2 {
                    expected.copy_from_slice(&found);
                }
                assert!(found == expected, "seed {seed}, bytes {bytes:?}");
            }
            image.flatten().unwrap();
            assert!(fs::read(&own).unwrap() == model, "seed {seed}");
            assert!(fs::read(&base).unwrap() == original, "seed {seed}");
        }
    }
}
