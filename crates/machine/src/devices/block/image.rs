//! A raw disk image on the host.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use ebb_virtio::Buffers;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::config::Disk;
use crate::devices::vectored::{Direction, fault_in, transfer};

pub const SECTOR_SIZE: u64 = 512;

pub struct Image {
    file: File,
    path: PathBuf,
    is_block_device: bool,
    pub sectors: u64,
    /// After a failed sync the kernel forgets the pages that it could not write, and the next sync
    /// succeeds without them. So every later sync must be reported as failed too.
    has_lost_writes: bool,
}

impl Image {
    pub fn open(disk: &Disk) -> anyhow::Result<Self> {
        let path = &disk.path;
        let unopened = |error: io::Error| {
            let is_denied = matches!(
                error.kind(),
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
            );
            let remedy = if is_denied && !disk.is_read_only {
                "allow writing to it, or add ,ro"
            } else {
                "check the path"
            };
            anyhow!("cannot open the disk {path:?}: {error}; {remedy}")
        };
        // The type is checked before opening, because a named pipe would wait for a writer, and Landlock refuses a folder.
        let kind = path.metadata().map_err(unopened)?.file_type();
        ensure!(
            kind.is_file() || kind.is_block_device(),
            "the disk {path:?} is not a file or a block device; give a raw image"
        );
        let mut file =
            File::options().read(true).write(!disk.is_read_only).open(path).map_err(unopened)?;
        match lock(&file, disk.is_read_only) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!(
                    "the disk {path:?} is in use by a guest; stop that one, or give it to both with ,ro"
                )
            }
            Err(error) => bail!(
                "cannot lock the disk {path:?}: {error}; keep it on a file system that has locks"
            ),
        }

        let bytes = file.seek(SeekFrom::End(0))?;
        if !bytes.is_multiple_of(SECTOR_SIZE) {
            tracing::warn!(
                "the guest will not see the last {} bytes of {path:?}, which are not a whole sector",
                bytes % SECTOR_SIZE
            );
        }
        // Only warn, since a guest may have written the qcow2 magic to a raw disk itself.
        let mut magic = [0; 4];
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"QFI\xfb" {
            tracing::warn!(
                "{path:?} looks like qcow2, but is given to the guest as raw; `qemu-img convert -O raw` converts it"
            );
        }
        Ok(Self {
            file,
            path: path.clone(),
            is_block_device: kind.is_block_device(),
            sectors: bytes / SECTOR_SIZE,
            has_lost_writes: false,
        })
    }

    /// The byte offset of `sector`, or `None` unless `bytes` is a whole number of sectors within the image.
    pub fn locate(&self, sector: u64, bytes: u64) -> Option<u64> {
        let is_inside =
            sector.checked_add(bytes / SECTOR_SIZE).is_some_and(|end| end <= self.sectors);
        (is_inside && bytes.is_multiple_of(SECTOR_SIZE)).then(|| sector * SECTOR_SIZE)
    }

    pub fn transfer(
        &self,
        direction: Direction,
        mut buffers: Buffers<'_>,
        mut offset: u64,
    ) -> io::Result<()> {
        let mut has_faulted_in = false;
        while !buffers.is_empty() {
            match transfer(&self.file, direction, &buffers, Some(offset)) {
                Ok(0) => return Err(io::Error::other("the image has been cut short")),
                Ok(moved) => {
                    buffers.split_off_front(moved);
                    offset += moved as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) && !has_faulted_in => {
                    fault_in(&buffers);
                    has_faulted_in = true;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Deallocates a byte range. Discard is only a hint, so it is not an error if the host does not
    /// support it.
    pub fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        if !self.is_block_device {
            return self.try_fallocate(FallocateFlags::PUNCH_HOLE, &bytes).map(drop);
        }
        let (request, range) =
            (linux_raw_sys::ioctl::BLKDISCARD.into(), [bytes.start, bytes.end - bytes.start]);
        // SAFETY: the request takes a pointer to an offset and a length.
        let outcome = match unsafe { libc::ioctl(self.file.as_raw_fd(), request, range.as_ptr()) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        };
        was_supported(outcome).map(drop)
    }

    /// Zeroes a byte range, with the cheapest method that the host supports.
    pub fn write_zeroes(&self, bytes: Range<u64>, may_unmap: bool) -> io::Result<()> {
        if may_unmap && self.try_fallocate(FallocateFlags::PUNCH_HOLE, &bytes)?
            || self.try_fallocate(FallocateFlags::ZERO_RANGE, &bytes)?
        {
            return Ok(());
        }
        let zeros = vec![0; 64 << 10];
        bytes.clone().step_by(zeros.len()).try_for_each(|offset| {
            let left = usize::try_from(bytes.end - offset).unwrap_or(usize::MAX);
            self.file.write_all_at(&zeros[..left.min(zeros.len())], offset)
        })
    }

    fn try_fallocate(&self, mode: FallocateFlags, bytes: &Range<u64>) -> io::Result<bool> {
        let (mode, length) = (mode | FallocateFlags::KEEP_SIZE, bytes.end - bytes.start);
        was_supported(rustix::io::retry_on_intr(|| {
            fallocate(&self.file, mode, bytes.start, length)
        }))
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if let Err(error) = self.file.sync_data()
            && !std::mem::replace(&mut self.has_lost_writes, true)
        {
            tracing::error!(
                "cannot sync {:?}: {error}; writes may be lost, so every flush fails until the guest is started again",
                self.path
            );
        }
        if self.has_lost_writes { Err(io::Error::other("a sync has failed")) } else { Ok(()) }
    }
}

/// `EINVAL` is for a range that is empty, or not aligned to a block device's own sectors.
fn was_supported(outcome: rustix::io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

/// An open file description lock, which is the kind that QEMU uses, so the two exclude each other.
fn lock(file: &File, is_shared: bool) -> io::Result<()> {
    let kind = if is_shared { libc::F_RDLCK } else { libc::F_WRLCK };
    let whole_file = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: the command takes a pointer to this type.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const whole_file) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
