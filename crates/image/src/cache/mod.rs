//! The folder of converted images. Each file is named by a hash, with an extension for its kind.
//! The `source` module explains keys and stamps.
//!
//! - `KEY.erofs` is an image, or the disk with a kernel's modules.
//! - `KEY.template` is a template. Its mtime is when it was made.
//! - `KEY.json` is the record of either, with its settings and checksums. Its mtime is when the
//!   entry was last used.
//! - `KEY.kernel` is the part of a kernel package that guests need, followed by its checksum. Its
//!   mtime is when it was last used.
//! - `STAMP.stamp` is a symbolic link whose target is a key.
//! - `KEY.lock` is locked during a conversion.
//! - `KEY.pull` is the folder that skopeo downloads into.
//!
//! A file gets its name only when it is complete, so a conversion that ends early leaves nothing.
//! An entry that fails its checksums counts as missing, and so is made again.

mod eviction;
mod listing;
mod templates;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use ebb_files::{Checksum, Contents, Lock, Verifier};
use ebb_units::Size;
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};

pub use self::listing::Entry;
pub use self::templates::{TEMPLATE_LIFETIME, TemplateKey};
use crate::errors::CacheWriteError;
use crate::manifest::Settings;
use crate::progress::Progress;
use crate::scratch;
use crate::stall::Stalled;
use crate::unpacked::Unpacked;

const LOCK_POLL_PERIOD: Duration = Duration::from_millis(50);

/// The digits of an ID that are shown, and that a source must give.
pub const SHORT_ID: usize = 12;

/// A key or a stamp, which are both SHA-256 hashes.
pub type Hash = [u8; 32];

/// The cache of one user.
pub struct Cache(PathBuf);

/// What an entry of the cache is for.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// A guest's root file system.
    #[default]
    Root,
    /// A kernel's modules.
    Modules,
    /// A guest that has booted, from which jobs are cloned.
    Template,
}

impl Purpose {
    /// The extension of the file with the entry's data.
    fn extension(self) -> &'static str {
        if self == Self::Template { "template" } else { "erofs" }
    }
}

/// The contents of `KEY.json`.
#[derive(Serialize, Deserialize)]
struct Record {
    source: String,
    #[serde(default)]
    purpose: Purpose,
    /// The ID of a template's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    /// The [`Settings`]. They are kept as JSON because the checksum covers the JSON that was
    /// stored.
    settings: serde_json::Value,
    /// Records in the oldest cache format have no checksums. Their images are used unverified.
    checksums: Option<Checksums>,
}

#[derive(Serialize, Deserialize)]
struct Checksums {
    image: Contents,
    settings: Checksum,
}

fn checksum_of(settings: &serde_json::Value) -> Checksum {
    Checksum::of_bytes(settings.to_string().as_bytes())
}

/// A converted image. It holds a shared lock on its file, which keeps a prune from removing it.
pub struct Image {
    /// The image's key, in hexadecimal.
    pub id: String,
    /// The path of the EROFS file.
    pub path: PathBuf,
    /// The image's default command, environment, user and working directory.
    pub settings: Settings,
    /// The checksum of the EROFS file, unless the entry is of the oldest format.
    checksum: Option<Checksum>,
    _in_use: File,
}

impl Cache {
    /// Opens the user's cache: `$EBB_CACHE_DIR`, or else `ebb` in `$XDG_CACHE_HOME` or in
    /// `~/.cache`. The folder is created if it is missing.
    pub fn open() -> anyhow::Result<Self> {
        eviction::chosen_limit()?;
        let folder = ebb_files::cache_folder();
        Self::at(&folder.context("this user has no home for the image cache; set EBB_CACHE_DIR")?)
    }

    /// Opens the cache in `path`, which is created if it is missing.
    pub fn at(path: &Path) -> anyhow::Result<Self> {
        let cache = Self(std::path::absolute(path)?);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(|error| cache.write_error(&error))?;
        Ok(cache)
    }

    /// The absolute path of the cache's folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Describes a failed write to the cache, with a remedy.
    pub(crate) fn write_error(&self, error: &io::Error) -> anyhow::Error {
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "free some space, as `ebb image prune` does, or set EBB_CACHE_DIR to another disk"
            }
            _ => "set EBB_CACHE_DIR to a folder on a local disk that this user can write",
        };
        anyhow!("cannot write to the image cache {:?}: {error}; {remedy}", self.0)
    }

    fn file(&self, id: &str, extension: &str) -> PathBuf {
        self.0.join(format!("{id}.{extension}"))
    }

    pub(crate) fn pull_folder(&self, key: &Hash) -> PathBuf {
        self.file(&hex::encode(key), "pull")
    }

    pub(crate) fn unnamed_file(&self) -> Result<File, CacheWriteError> {
        ebb_files::unnamed_file(&self.0).map_err(CacheWriteError)
    }

    /// Creates an empty ext4 file system in an unnamed file, which is deleted when it is closed.
    pub fn scratch_disk(&self, size: Size) -> anyhow::Result<File> {
        let file = self.unnamed_file().map_err(|error| self.write_error(&error.0))?;
        scratch::format(&file, size).map_err(|error| match error.downcast_ref() {
            Some(cause) => {
                self.write_error(cause).context(format!("cannot make a scratch disk of {size}"))
            }
            None => error,
        })?;
        Ok(file)
    }

    /// Takes a shared lock on the cache's folder. No prune can start until the returned file is
    /// closed.
    pub(crate) fn block_pruning(&self, progress: &dyn Progress) -> anyhow::Result<File> {
        let folder = File::open(&self.0).map_err(CacheWriteError)?;
        wait_for(|| folder.try_lock_shared(), "waiting for a prune", progress).map(|()| folder)
    }

    fn record(&self, id: &str) -> Option<(Record, File)> {
        let file = File::open(self.file(id, "json")).ok()?;
        Some((serde_json::from_reader(io::BufReader::new(&file)).ok()?, file))
    }

    /// Opens an entry's data, and marks it as used and as in use. Returns `None` if it is missing or
    /// damaged.
    fn open_entry(&self, id: &str) -> Option<(Record, File)> {
        let (record, record_file) = self.record(id)?;
        let path = self.file(id, record.purpose.extension());
        let file = File::open(&path).ok()?;
        file.lock_shared().ok()?;
        // It may have been evicted just before it was locked.
        ebb_files::has_name(&file, &path).ok().filter(|&has_name| has_name)?;
        if let Some(checksums) = &record.checksums {
            let is_intact = checksums.settings == checksum_of(&record.settings)
                && Verifier::InFolder(&self.0).verify(&file, &checksums.image, |_| Ok(())).ok()?;
            if !is_intact {
                return None;
            }
        }
        let _ = record_file.set_modified(SystemTime::now());
        Some((record, file))
    }

    fn get(&self, id: &str) -> Option<Image> {
        let (record, file) = self.open_entry(id)?;
        Some(Image {
            id: id.into(),
            path: self.file(id, "erofs"),
            settings: serde_json::from_value(record.settings).ok()?,
            checksum: record.checksums.map(|checksums| checksums.image.checksum()),
            _in_use: file,
        })
    }

    pub(crate) fn by_key(&self, key: &Hash) -> Option<Image> {
        self.get(&hex::encode(key))
    }

    pub(crate) fn by_stamp(&self, stamp: &Hash) -> Option<Image> {
        self.get(self.file(&hex::encode(stamp), "stamp").read_link().ok()?.to_str()?)
    }

    /// Records that a source with this stamp has this key. Errors are ignored, because they only
    /// cause the source to be read again next time.
    pub(crate) fn set_stamp(&self, stamp: &Hash, key: &Hash) {
        let path = self.file(&hex::encode(stamp), "stamp");
        let _ = fs::remove_file(&path);
        let _ = symlink(hex::encode(key), &path);
    }

    /// Returns the image for `key`, and calls `convert` if the cache lacks it. If several processes
    /// want the same new image, one converts it and the others wait.
    pub(crate) fn get_or_add(
        &self,
        key: &Hash,
        source: &str,
        purpose: Purpose,
        progress: &dyn Progress,
        convert: impl FnOnce() -> anyhow::Result<(Unpacked, Settings)>,
    ) -> anyhow::Result<Image> {
        let id = hex::encode(key);
        if let Some(image) = self.get(&id) {
            return Ok(image);
        }
        let lock = self.lock_conversion(&id, progress)?;
        if let Some(image) = self.get(&id) {
            return Ok(image);
        }
        if self.file(&id, "json").exists() {
            tracing::warn!("the cache's copy of {source:?} is damaged, and is being made again");
        }
        let (files, settings) = convert().inspect_err(|error| {
            // See `lock_conversion` for the meaning of the lock file's length.
            let _ = lock.file().set_len(u64::from(error.is::<Stalled>()));
        })?;
        let image = files.into_image(key)?;
        let checksum = Checksum::of_file(&image, |_| progress.advance(0))?;
        let settings = serde_json::to_value(settings)?;
        let record =
            Record { source: source.into(), purpose, image: None, settings, checksums: None };
        image.sync_all().map_err(CacheWriteError)?;
        // Drop the image from the page cache. Guests read back the part that they use, and the rest
        // would only take up the host's memory.
        let _ = fadvise(&image, 0, None, Advice::DontNeed);
        self.add(&id, record, image, checksum)?;
        let image =
            self.get(&id).context("it was removed from the cache as soon as it was added")?;
        self.evict();
        Ok(image)
    }

    /// Takes the lock for converting the entry `id`, and waits if another process has it.
    ///
    /// A holder whose registry has stalled says so by giving the lock file a non-zero length. The
    /// processes that were waiting for it then fail too. Otherwise each would in turn wait for a
    /// stall timeout of its own.
    fn lock_conversion(&self, id: &str, progress: &dyn Progress) -> anyhow::Result<Lock> {
        let path = self.file(id, "lock");
        // The holder unlinks the lock file when it ends, so a waiter keeps the file open.
        let mut awaited: Option<File> = None;
        let try_lock = || {
            let outcome = Lock::try_take(&path);
            let awaited_metadata = awaited.as_ref().and_then(|file| file.metadata().ok());
            if awaited_metadata.is_some_and(|metadata| metadata.len() > 0) {
                return Ok(Err(Stalled));
            }
            awaited = File::open(&path).ok().or(awaited.take());
            outcome.map(Ok)
        };
        let lock = wait_for(try_lock, "waiting for another conversion of it", progress)??;
        // A killed process may have left the lock file with a non-zero length.
        lock.file().set_len(0).map_err(CacheWriteError)?;
        Ok(lock)
    }

    /// Links a new entry into the cache. The record is linked last, so an entry that has a record
    /// is complete.
    fn add(
        &self,
        id: &str,
        mut record: Record,
        data: File,
        checksum: Checksum,
    ) -> Result<(), CacheWriteError> {
        let mut record_file = self.unnamed_file()?;
        let record_path = self.file(id, "json");
        let path = self.file(id, record.purpose.extension());
        // A damaged entry is unlinked, not overwritten, because guests may be running from it.
        let remove = || [&record_path, &path].map(fs::remove_file);
        let _ = remove();
        let add = || {
            let data = ebb_files::link_into_place(data, &path)?;
            record.checksums = Some(Checksums {
                image: Contents::of_written(&data, checksum)?,
                settings: checksum_of(&record.settings),
            });
            record_file.write_all(&serde_json::to_vec(&record)?)?;
            record_file.sync_all()?;
            ebb_files::link_into_place(record_file, &record_path).map(drop)
        };
        add().inspect_err(|_| drop(remove())).map_err(CacheWriteError)
    }

    /// Marks the cache's file for a kernel package as used. Returns `false` if there is none.
    pub(crate) fn touch_kernel(&self, key: &Hash) -> bool {
        let file = File::open(self.file(&hex::encode(key), "kernel"));
        file.is_ok_and(|file| file.set_modified(SystemTime::now()).is_ok())
    }

    /// Returns the cache's file for a kernel package, and calls `unpack` for its contents if it is
    /// missing or damaged. If several processes want the same package, only one unpacks it.
    pub(crate) fn get_or_add_kernel(
        &self,
        key: &Hash,
        progress: &dyn Progress,
        unpack: impl FnOnce() -> anyhow::Result<Vec<u8>>,
    ) -> anyhow::Result<File> {
        let id = hex::encode(key);
        let path = self.file(&id, "kernel");
        let open = || {
            let mut file = File::open(&path).ok()?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).and_then(|_| file.rewind()).ok()?;
            let (contents, &checksum) = bytes.split_last_chunk()?;
            let _ = file.set_modified(SystemTime::now());
            (Checksum::of_bytes(contents).to_bytes() == checksum).then_some(file)
        };
        if let Some(file) = open() {
            return Ok(file);
        }
        let _no_pruning = self.block_pruning(progress)?;
        let _lock = self.lock_conversion(&id, progress)?;
        if let Some(file) = open() {
            return Ok(file);
        }
        let contents = unpack()?;
        let mut file = self.unnamed_file()?;
        let _ = fs::remove_file(&path);
        file.write_all(&contents)
            .and_then(|()| file.write_all(&Checksum::of_bytes(&contents).to_bytes()))
            .and_then(|()| ebb_files::link_into_place(file, &path))
            .map_err(CacheWriteError)?;
        open().context("it was damaged as soon as it was added to the cache")
    }
}

/// Waits for a lock, and reports `step` if it is not free at once. This polls, so that `progress`
/// can cancel the wait.
fn wait_for<T>(
    mut lock: impl FnMut() -> Result<T, TryLockError>,
    step: &str,
    progress: &dyn Progress,
) -> anyhow::Result<T> {
    let mut has_begun = false;
    loop {
        match lock() {
            Ok(held) => return Ok(held),
            Err(TryLockError::Error(error)) => return Err(CacheWriteError(error).into()),
            Err(TryLockError::WouldBlock) if has_begun => {}
            Err(TryLockError::WouldBlock) => {
                progress.begin(step, 0);
                has_begun = true;
            }
        }
        progress.advance(0)?;
        std::thread::sleep(LOCK_POLL_PERIOD);
    }
}
