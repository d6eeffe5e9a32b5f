//! The folder of converted images. Its files are named by a hash, and by what they are:
//!
//! - `KEY.erofs` is an image, and `KEY.json` its settings and checksums. That one's time is when the image was
//!   last used.
//! - `KEY.kernel` is what guests need of a kernel package, and then its checksum. Its time is when it was last used.
//! - `STAMP.stamp` is a symbolic link whose text is a key.
//! - `KEY.lock` is held during a conversion, and `KEY.pull` is skopeo's folder.
//!
//! A file gets its name only when it is whole, so a conversion that ends early leaves nothing. An entry that fails
//! its checksums counts as missing, and so is made again.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use ebb_files::{Checksum, Contents, Lock, TEMPORARY_SUFFIX, Verifier};
use ebb_units::Size;
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};

use crate::errors::Unwritten;
use crate::manifest::Settings;
use crate::progress::Progress;
use crate::scratch;
use crate::stall::Stalled;
use crate::unpacked::Unpacked;

const LOCK_POLL_PERIOD: Duration = Duration::from_millis(50);

pub type Hash = [u8; 32];

/// The cache of one user.
pub struct Cache(PathBuf);

#[derive(Serialize, Deserialize)]
struct Record {
    source: String,
    /// [`Settings`], as they were written, since the checksum is of that.
    settings: serde_json::Value,
    /// The first release that had a cache recorded none.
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

/// A converted image. It is not pruned while this exists.
pub struct Image {
    /// Its key, in hexadecimal.
    pub id: String,
    /// Its EROFS file.
    pub path: PathBuf,
    /// What it says of the command to run.
    pub settings: Settings,
    _in_use: File,
}

/// An image in the cache's listing.
pub struct Entry {
    /// Its key, in hexadecimal.
    pub id: String,
    /// What it was first converted from, as the user gave that.
    pub source: String,
    /// The storage that it takes.
    pub bytes: u64,
    /// When a guest was last started from it.
    pub last_used: SystemTime,
    /// Whether a guest that was booted from it is running.
    pub is_in_use: bool,
}

impl Cache {
    /// `$EBB_CACHE_DIR`, else `ebb` in `$XDG_CACHE_HOME` or in `~/.cache`. It is made if it is missing.
    pub fn open() -> anyhow::Result<Self> {
        let folder = ebb_files::cache_folder();
        Self::at(&folder.context("this user has no home for the image cache; set EBB_CACHE_DIR")?)
    }

    /// The cache in this folder.
    pub fn at(path: &Path) -> anyhow::Result<Self> {
        let cache = Self(std::path::absolute(path)?);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(|error| cache.unwritable(&error))?;
        Ok(cache)
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn unwritable(&self, error: &io::Error) -> anyhow::Error {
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

    pub(crate) fn unnamed_file(&self) -> Result<File, Unwritten> {
        ebb_files::unnamed_file(&self.0).map_err(Unwritten)
    }

    /// An empty file system in a file that has no name, and so is gone when it is closed.
    pub fn scratch_disk(&self, size: Size) -> anyhow::Result<File> {
        let file = self.unnamed_file().map_err(|error| self.unwritable(&error.0))?;
        scratch::format(&file, size).map_err(|error| match error.downcast_ref() {
            Some(cause) => {
                self.unwritable(cause).context(format!("cannot make a scratch disk of {size}"))
            }
            None => error,
        })?;
        Ok(file)
    }

    /// Keeps a prune from starting.
    pub(crate) fn hold(&self, progress: &dyn Progress) -> anyhow::Result<File> {
        let folder = File::open(&self.0).map_err(Unwritten)?;
        wait_for(|| folder.try_lock_shared(), "waiting for a prune", progress).map(|()| folder)
    }

    fn record(&self, id: &str) -> Option<(Record, File)> {
        let file = File::open(self.file(id, "json")).ok()?;
        Some((serde_json::from_reader(io::BufReader::new(&file)).ok()?, file))
    }

    fn get(&self, id: &str) -> Option<Image> {
        let (record, record_file) = self.record(id)?;
        let path = self.file(id, "erofs");
        let file = File::open(&path).ok()?;
        file.lock_shared().ok()?;
        if let Some(checksums) = &record.checksums {
            let is_whole = checksums.settings == checksum_of(&record.settings)
                && Verifier::InFolder(&self.0).verify(&file, &checksums.image, |_| Ok(())).ok()?;
            is_whole.then_some(())?;
        }
        let settings = serde_json::from_value(record.settings).ok()?;
        let _ = record_file.set_modified(SystemTime::now());
        Some(Image { id: id.into(), path, settings, _in_use: file })
    }

    pub(crate) fn by_key(&self, key: &Hash) -> Option<Image> {
        self.get(&hex::encode(key))
    }

    pub(crate) fn by_stamp(&self, stamp: &Hash) -> Option<Image> {
        self.get(self.file(&hex::encode(stamp), "stamp").read_link().ok()?.to_str()?)
    }

    /// If this fails, the source is only read again next time.
    pub(crate) fn set_stamp(&self, stamp: &Hash, key: &Hash) {
        let path = self.file(&hex::encode(stamp), "stamp");
        let _ = (fs::remove_file(&path), symlink(hex::encode(key), &path));
    }

    /// Of several processes that want one new image, one converts it and the others wait.
    pub(crate) fn get_or_add(
        &self,
        key: &Hash,
        source: &str,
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
            let _ = lock.file().set_len(error.is::<Stalled>().into());
        })?;
        let image = files.into_image(key)?;
        let checksum = Checksum::of_file(&image, |_| progress.advance(0))?;
        let settings = serde_json::to_value(settings)?;
        if let Err(error) = self.add(&id, source, image, checksum, settings) {
            let _ = fs::remove_file(self.file(&id, "erofs"));
            return Err(error.into());
        }
        drop(lock);
        self.get(&id).context("it was removed from the cache as soon as it was added")
    }

    /// A holder whose registry has stalled leaves its lock file with a length. Those that were waiting for it then fail
    /// too, since each would otherwise wait out a stall of its own in turn.
    fn lock_conversion(&self, id: &str, progress: &dyn Progress) -> anyhow::Result<Lock> {
        let path = self.file(id, "lock");
        let mut awaited: Option<File> = None;
        let try_lock = || {
            let outcome = Lock::try_take(&path);
            if awaited.as_ref().and_then(|file| file.metadata().ok()).is_some_and(|it| it.len() > 0)
            {
                return Ok(Err(Stalled));
            }
            awaited = File::open(&path).ok().or(awaited.take());
            outcome.map(Ok)
        };
        let lock = wait_for(try_lock, "waiting for another conversion of it", progress)??;
        // A process that was killed may have left a file that has a length.
        lock.file().set_len(0).map_err(Unwritten)?;
        Ok(lock)
    }

    /// The record is named last, so an entry that has one is whole.
    fn add(
        &self,
        id: &str,
        source: &str,
        image: File,
        checksum: Checksum,
        settings: serde_json::Value,
    ) -> Result<(), Unwritten> {
        let mut record_file = self.unnamed_file()?;
        let add = || {
            image.sync_all()?;
            // Guests that are running from a damaged entry keep their file.
            for extension in ["json", "erofs"] {
                let _ = fs::remove_file(self.file(id, extension));
            }
            let image = ebb_files::give_name(image, &self.file(id, "erofs"))?;
            // Guests read back the part that they use, and the rest would only take up the host's memory.
            let _ = fadvise(&image, 0, None, Advice::DontNeed);
            let checksums = Checksums {
                image: Contents::of_written(&image, checksum)?,
                settings: checksum_of(&settings),
            };
            let record = Record { source: source.into(), settings, checksums: Some(checksums) };
            record_file.write_all(&serde_json::to_vec(&record)?)?;
            record_file.sync_all()?;
            ebb_files::give_name(record_file, &self.file(id, "json")).map(drop)
        };
        add().map_err(Unwritten)
    }

    /// The file with what `unpack` returns for a kernel package. Of several processes, one unpacks it.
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
        let _hold = self.hold(progress)?;
        let _lock = self.lock_conversion(&id, progress)?;
        if let Some(file) = open() {
            return Ok(file);
        }
        let contents = unpack()?;
        let mut file = self.unnamed_file()?;
        let _ = fs::remove_file(&path);
        file.write_all(&contents)
            .and_then(|()| file.write_all(&Checksum::of_bytes(&contents).to_bytes()))
            .and_then(|()| ebb_files::give_name(file, &path))
            .map_err(Unwritten)?;
        open().context("it was damaged as soon as it was added to the cache")
    }

    /// The hash and the extension of each file that is the cache's own.
    fn files(&self) -> anyhow::Result<Vec<(String, String)>> {
        let entries = fs::read_dir(&self.0)
            .with_context(|| format!("cannot list the image cache {:?}", self.0))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let parts = names.filter_map(|name| {
            name.split_once('.').map(|(id, extension)| (id.to_owned(), extension.to_owned()))
        });
        Ok(parts.filter(|(id, _)| hex::decode_to_slice(id, &mut Hash::default()).is_ok()).collect())
    }

    /// Its images, the most recently used first.
    pub fn list(&self) -> anyhow::Result<Vec<Entry>> {
        let entry = |id: String| {
            let (record, record_file) = self.record(&id)?;
            let image = File::open(self.file(&id, "erofs")).ok()?;
            let bytes = image.metadata().ok()?.blocks() * 512;
            let last_used = record_file.metadata().ok()?.modified().ok()?;
            Some(Entry {
                id,
                source: record.source,
                bytes,
                last_used,
                is_in_use: image.try_lock().is_err(),
            })
        };
        let ids = self.files()?.into_iter().filter(|(_, extension)| extension == "erofs");
        let mut entries: Vec<_> = ids.filter_map(|(id, _)| entry(id)).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        Ok(entries)
    }

    /// Removes the images and kernels that no guest uses or has used in `age`, and what killed processes have left.
    /// Returns those images.
    pub fn prune(&self, age: Duration, progress: &dyn Progress) -> anyhow::Result<Vec<Entry>> {
        let folder = File::open(&self.0)?;
        wait_for(|| folder.try_lock(), "waiting for a conversion", progress)?;
        let is_recent = |used: SystemTime| used.elapsed().unwrap_or_default() < age;
        let is_wanted = |entry: &Entry| entry.is_in_use || is_recent(entry.last_used);
        let (kept, removed): (Vec<_>, _) = self.list()?.into_iter().partition(is_wanted);
        let is_kept = |id: &Path| kept.iter().any(|entry| *id == *entry.id);
        for (id, extension) in self.files()? {
            let path = self.file(&id, &extension);
            match &*extension {
                "erofs" | "json" if is_kept(id.as_ref()) => Ok(()),
                "stamp" if path.read_link().is_ok_and(|key| is_kept(&key)) => Ok(()),
                "kernel" if path.metadata().and_then(|it| it.modified()).is_ok_and(is_recent) => {
                    Ok(())
                }
                "erofs" | "json" | "kernel" | "stamp" | "lock" => fs::remove_file(&path),
                "pull" => fs::remove_dir_all(&path),
                _ if extension.ends_with(TEMPORARY_SUFFIX) => fs::remove_file(&path),
                _ => Ok(()),
            }
            .with_context(|| format!("cannot remove {path:?}"))?;
        }
        Ok(removed)
    }
}

/// This polls, so that `progress` can end the wait.
fn wait_for<T>(
    mut lock: impl FnMut() -> Result<T, TryLockError>,
    step: &str,
    progress: &dyn Progress,
) -> anyhow::Result<T> {
    let mut step = Some(step);
    loop {
        match lock() {
            Ok(held) => return Ok(held),
            Err(TryLockError::Error(error)) => return Err(Unwritten(error).into()),
            Err(TryLockError::WouldBlock) => {
                step.take().into_iter().for_each(|step| progress.begin(step, 0))
            }
        }
        progress.advance(0)?;
        std::thread::sleep(LOCK_POLL_PERIOD);
    }
}
