//! Opening the file behind a disk or a pmem device.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use linux_raw_sys::general::{__NR_cachestat, cachestat, cachestat_range};
use parking_lot::Mutex;

/// Counting an image's cached pages takes time in proportion to their number. So a count is reused
/// for this many times as long as it took, up to [`MAX_COUNT_AGE`].
const COUNT_AGE_FACTOR: u32 = 200;
const MAX_COUNT_AGE: Duration = Duration::from_secs(60);

/// An open and locked raw image.
pub struct ImageFile {
    pub(crate) file: File,
    pub(crate) bytes: u64,
    pub(crate) is_block_device: bool,
    /// The device and inode numbers.
    pub(crate) id: (u64, u64),
    last_count: Mutex<Option<CacheCount>>,
}

/// A count of an image's bytes in the host's page cache.
#[derive(Clone, Copy)]
struct CacheCount {
    /// `None` if the kernel does not report the count.
    bytes: Option<u64>,
    expires: Instant,
}

/// Checks that an image can be opened and locked now. `noun` names its kind in error messages.
pub fn check_image(noun: &str, path: &Path, is_read_only: bool) -> anyhow::Result<()> {
    ImageFile::open(noun, path, is_read_only).map(drop)
}

impl ImageFile {
    /// Opens and locks a regular file or a block device. `noun` names its kind in error messages.
    pub fn open(noun: &str, path: &Path, is_read_only: bool) -> anyhow::Result<Self> {
        let open_error = |error: io::Error| {
            let is_denied = matches!(
                error.kind(),
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
            );
            let remedy = if is_denied && !is_read_only {
                "allow writing to it, or add ,ro"
            } else {
                "check the path"
            };
            anyhow!("cannot open the {noun} {path:?}: {error}; {remedy}")
        };
        // The type is checked before opening, because a named pipe would wait for a writer, and
        // Landlock refuses a folder.
        let kind = path.metadata().map_err(open_error)?.file_type();
        ensure!(
            kind.is_file() || kind.is_block_device(),
            "the {noun} {path:?} is not a file or a block device; give a raw image"
        );
        let file =
            File::options().read(true).write(!is_read_only).open(path).map_err(open_error)?;
        match ebb_files::lock_image(&file, is_read_only) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!(
                    "the {noun} {path:?} is in use by a guest, or is given twice; stop that guest, or give it to both with ,ro"
                )
            }
            Err(error) => bail!(
                "cannot lock the {noun} {path:?}: {error}; keep it on a file system that has locks"
            ),
        }
        // Only warn, since a guest may have written the qcow2 magic to a raw disk itself.
        let mut magic = [0; 4];
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"QFI\xfb" {
            tracing::warn!(
                "{path:?} looks like qcow2, but is given to the guest as raw; `qemu-img convert -O raw` converts it"
            );
        }
        Ok(Self::new(file)?)
    }

    /// Wraps a file that is open already, without locking it.
    pub fn new(mut file: File) -> io::Result<Self> {
        let bytes = file.seek(SeekFrom::End(0))?;
        let metadata = file.metadata()?;
        let id = (metadata.dev(), metadata.ino());
        Ok(Self {
            file,
            bytes,
            is_block_device: metadata.file_type().is_block_device(),
            id,
            last_count: Mutex::default(),
        })
    }

    /// The number of the image's bytes that are in the host's page cache. This needs `cachestat`,
    /// which Linux has from 6.5, and from 6.14 allows only to a user who owns the file or may write
    /// to it.
    pub fn cached_bytes(&self) -> Option<u64> {
        let mut last_count = self.last_count.lock();
        let started = Instant::now();
        if let Some(count) = *last_count
            && started < count.expires
        {
            return count.bytes;
        }
        let bytes = self.count_cached_bytes();
        let expires = started + MAX_COUNT_AGE.min(started.elapsed() * COUNT_AGE_FACTOR);
        *last_count = Some(CacheCount { bytes, expires });
        bytes
    }

    /// Asks the kernel to drop the image from its page cache. Dirty pages are not dropped: this
    /// only starts their writeback.
    pub(super) fn evict_cache(&self) {
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
        *self.last_count.lock() = None;
    }

    fn count_cached_bytes(&self) -> Option<u64> {
        let whole_file = cachestat_range { off: 0, len: 0 };
        let mut counts = cachestat {
            nr_cache: 0,
            nr_dirty: 0,
            nr_writeback: 0,
            nr_evicted: 0,
            nr_recently_evicted: 0,
        };
        let call = __NR_cachestat.into();
        let fd = self.file.as_raw_fd();
        // SAFETY: the call reads the first structure and fills in the second.
        let outcome = unsafe { libc::syscall(call, fd, &raw const whole_file, &raw mut counts, 0) };
        (outcome == 0).then(|| counts.nr_cache * ebb_memory::PAGE_SIZE)
    }
}
