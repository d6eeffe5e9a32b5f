//! Where an image comes from, and how it is recognised in the cache.
//!
//! An image's key is a hash of its source's contents. A stamp is a hash of what is cheap to learn
//! of a source, such as its files' inodes and times. The cache remembers the key for each stamp, so
//! a source is not read twice.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{bail, ensure};
use ebb_units::Size;
use sha2::{Digest, Sha256};

use crate::cache::{Cache, Hash, Image, Purpose, SHORT_ID};
use crate::convert::Converter;
use crate::errors::{CacheWriteError, too_large};
use crate::folder;
use crate::index::OCI_MARKER;
use crate::manifest::Settings;
use crate::progress::{Progress, ProgressReader};
use crate::registry::Reference;
use crate::unpacked::Unpacked;

/// The version of the conversion, which is part of every key. Change it when a source would convert
/// to different bytes or settings.
pub(crate) const CONVERSION_VERSION: &str = "3";
/// The older versions whose pulled images may still be in a cache. Those images are used, because
/// the registry may be out of reach.
const EARLIER_VERSIONS: [&str; 2] = ["2", "1"];
/// The version in the stamp of a registry reference. It never changes, so that the stamp finds the
/// image whichever version converted it.
const REFERENCE_STAMP_VERSION: &str = "1";
/// A file that changed more recently than this could change again without getting new timestamps.
const CLOCK_GRAIN_SECONDS: u64 = 2;

/// A folder, an archive, a reference to a registry, or the ID of an image in the cache.
pub struct Source {
    /// What the user gave, for messages and for the cache's listing.
    name: String,
    location: Location,
}

/// When a registry is asked for an image. Other sources are not affected.
#[derive(Clone, Copy, PartialEq)]
pub enum Pull {
    /// Pull only if the cache has no image for the reference.
    Missing,
    /// Ask the registry each time, and fail if that fails.
    Always,
    /// Never ask the registry, and fail if the cache has no image for the reference.
    Never,
}

enum Location {
    Path(PathBuf),
    Registry(Reference),
    /// In the cache, under an ID that starts with the source's name.
    Cache,
}

impl Source {
    /// Parses the argument of `--image`. Text that names no file is taken for a registry reference
    /// only if it looks like one, so that a mistyped path pulls nothing.
    pub fn parse(text: &OsStr) -> anyhow::Result<Self> {
        let text = if text == "-" { OsStr::new("/dev/stdin") } else { text };
        let name = text.to_string_lossy().into_owned();
        let path = Path::new(text);
        if let Some((folder, _)) = name.rsplit_once(':').filter(|_| !path.exists()) {
            ensure!(
                !Path::new(folder).join(OCI_MARKER).exists(),
                "the image {name:?} has a tag, which ebb takes only for a registry; give the folder alone, or have skopeo copy it to oci-archive:FILE"
            );
        }
        let is_archive =
            [".tar", ".tgz", ".gz", ".xz", ".zst"].iter().any(|end| name.ends_with(end));
        let has_host = name.split_once('/').is_some_and(|(host, _)| {
            (host.contains('.') || host == "localhost") && !Path::new(host).exists()
        });
        let is_reference = name.starts_with(char::is_alphanumeric)
            && !is_archive
            && (has_host || name.contains([':', '@']));
        let is_id = name.len() >= SHORT_ID && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let location = match (name.strip_prefix("docker://"), path.metadata()) {
            (Some(reference), _) => Location::Registry(Reference(reference.into())),
            (None, Ok(_)) => Location::Path(path.into()),
            (None, Err(_)) if is_id => Location::Cache,
            (None, Err(_)) if is_reference => Location::Registry(Reference(name.clone())),
            (None, Err(error)) => bail!(
                "cannot open the image {path:?}: {error}; give a folder, an archive, or a registry's NAME:TAG"
            ),
        };
        Ok(Self { name, location })
    }

    /// Returns the image if the cache has it, and if it takes no reading of the source to know that.
    pub fn cached(&self, cache: &Cache, pull: Pull, progress: &dyn Progress) -> Option<Image> {
        let _no_pruning = cache.block_pruning(progress).ok()?;
        let entries = match &self.location {
            Location::Path(path) if path.is_dir() => {
                folder::list(&path.canonicalize().ok()?, &cache.path().metadata().ok()?).ok()?
            }
            Location::Path(path) => vec![(PathBuf::new(), path.metadata().ok()?)],
            Location::Cache => return cache.by_id(&self.name).ok(),
            Location::Registry(_) if pull == Pull::Always => return None,
            Location::Registry(reference) => return Self::pulled(cache, reference),
        };
        cache.by_stamp(&folder::stamp(CONVERSION_VERSION, &entries))
    }

    /// Finds the image in the cache, or else converts it. `limit` is the most that it may unpack
    /// to.
    pub fn image(
        &self,
        cache: &Cache,
        limit: Size,
        pull: Pull,
        progress: &dyn Progress,
    ) -> anyhow::Result<Image> {
        match self.cached(cache, pull, progress) {
            Some(image) => Ok(image),
            None => self.read(cache, limit, pull, progress),
        }
    }

    /// Like [`Self::image`], for a source that [`Self::cached`] has not found.
    pub fn read(
        &self,
        cache: &Cache,
        limit: Size,
        pull: Pull,
        progress: &dyn Progress,
    ) -> anyhow::Result<Image> {
        let converter = Converter { cache, limit, progress };
        let outcome = cache.block_pruning(progress).and_then(|_no_pruning| match &self.location {
            Location::Path(path) if path.is_dir() => {
                self.of_folder(&converter, &path.canonicalize()?)
            }
            Location::Path(path) => self.of_archive(&converter, File::open(path)?),
            Location::Cache => cache.by_id(&self.name),
            Location::Registry(reference) => self.of_registry(&converter, reference, pull),
        });
        outcome.map_err(|error| match error.downcast_ref() {
            Some(CacheWriteError(cause)) => cache.write_error(cause),
            None => error.context(format!("cannot use the image {:?}", self.name)),
        })
    }

    fn of_archive(&self, converter: &Converter<'_>, file: File) -> anyhow::Result<Image> {
        let Converter { cache, progress, limit } = *converter;
        let file = &if file.metadata()?.is_file() { file } else { spool(converter, file)? };
        let list = || anyhow::Ok(vec![(PathBuf::new(), file.metadata()?)]);
        let key = |_: &_, hash: &mut Sha256| {
            let bytes = file.metadata()?.len();
            ensure!(bytes <= limit.0, too_large(limit));
            progress.begin("reading", bytes);
            hash_contents(ProgressReader(file, progress), hash)?;
            Ok((&*file).rewind()?)
        };
        self.of_files(cache, progress, list, key, |_| converter.archive(file))
    }

    fn of_folder(&self, converter: &Converter<'_>, root: &Path) -> anyhow::Result<Image> {
        let Converter { cache, progress, limit } = *converter;
        let list = || folder::list(root, &cache.path().metadata()?);
        let key = |entries: &[(PathBuf, Metadata)], hash: &mut Sha256| {
            let bytes = data_bytes(entries);
            ensure!(bytes <= limit.0, too_large(limit));
            progress.begin("reading", bytes);
            hash_folder(root, entries, progress, hash)
        };
        self.of_files(cache, progress, list, key, |entries| converter.folder(root, entries))
    }

    /// Finds a local source in the cache, by its key, or else converts it, and gives it a stamp.
    /// `list` lists the source's files, `key` hashes their contents, and `convert` unpacks them.
    fn of_files(
        &self,
        cache: &Cache,
        progress: &dyn Progress,
        list: impl Fn() -> anyhow::Result<Vec<(PathBuf, Metadata)>>,
        key: impl FnOnce(&[(PathBuf, Metadata)], &mut Sha256) -> anyhow::Result<()>,
        convert: impl FnOnce(&[(PathBuf, Metadata)]) -> anyhow::Result<(Unpacked, Settings)>,
    ) -> anyhow::Result<Image> {
        let started = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
        let entries = list()?;
        let stamp = folder::stamp(CONVERSION_VERSION, &entries);
        let mut hash = Sha256::new_with_prefix(CONVERSION_VERSION);
        key(&entries, &mut hash)?;
        let key = hash.finalize().into();
        let image = cache.get_or_add(&key, &self.name, Purpose::Root, progress, || {
            let converted = convert(&entries)?;
            ensure!(
                folder::stamp(CONVERSION_VERSION, &list()?) == stamp,
                "it changed while it was being converted; try again"
            );
            Ok(converted)
        })?;
        // A stamp is of no use for an unlinked file, such as the copy of a pipe. It is not safe for
        // a file that could change again within the same tick of the file system's clock.
        let has_reliable_stamp = |found: &Metadata| {
            found.nlink() > 0 && found.ctime().cast_unsigned() + CLOCK_GRAIN_SECONDS <= started
        };
        if entries.iter().all(|(_, found)| has_reliable_stamp(found)) {
            cache.set_stamp(&stamp, &key);
        }
        Ok(image)
    }

    fn of_registry(
        &self,
        converter: &Converter<'_>,
        reference: &Reference,
        pull: Pull,
    ) -> anyhow::Result<Image> {
        let Converter { cache, progress, limit } = *converter;
        ensure!(
            pull != Pull::Never,
            "it is not in the cache, and --pull is never; pull it first with `ebb image add`"
        );
        let digest = reference.resolve(progress)?;
        let key = registry_hash(CONVERSION_VERSION, &digest);
        let image = cache.get_or_add(&key, &self.name, Purpose::Root, progress, || {
            let folder = PullFolder(cache.pull_folder(&key));
            let _ = fs::remove_dir_all(&folder.0);
            fs::create_dir(&folder.0).map_err(CacheWriteError)?;
            reference.pull(&digest, &folder.0, limit, progress)?;
            converter.folder(&folder.0, &[])
        })?;
        cache.set_stamp(&registry_hash(REFERENCE_STAMP_VERSION, &reference.spellings()[0]), &key);
        Ok(image)
    }

    /// The image that was last pulled by this reference, or by any reference if this one has a
    /// digest.
    fn pulled(cache: &Cache, reference: &Reference) -> Option<Image> {
        if let Some(digest) = reference.digest() {
            let mut versions = [CONVERSION_VERSION].iter().chain(&EARLIER_VERSIONS);
            return versions.find_map(|version| cache.by_key(&registry_hash(version, digest)));
        }
        let by_name = |name: &String| cache.by_stamp(&registry_hash(REFERENCE_STAMP_VERSION, name));
        reference.spellings().iter().find_map(by_name)
    }
}

/// The key for a manifest's digest, or the stamp for a reference.
fn registry_hash(version: &str, text: &str) -> Hash {
    Sha256::digest([version, "registry", text].join(" ")).into()
}

/// The folder that skopeo downloads into, which is removed on drop. If ebb is killed, the next pull
/// of the image or a prune removes it.
struct PullFolder(PathBuf);

impl Drop for PullFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The total size of the regular files, counting hard links once.
fn data_bytes(entries: &[(PathBuf, Metadata)]) -> u64 {
    let files = entries.iter().filter(|(_, metadata)| metadata.is_file());
    let sizes: HashMap<_, _> =
        files.map(|(_, metadata)| (metadata.ino(), metadata.len())).collect();
    sizes.into_values().fold(0, u64::saturating_add)
}

/// Hashes everything in a folder that its image depends on: names, metadata and file contents.
fn hash_folder(
    root: &Path,
    entries: &[(PathBuf, Metadata)],
    progress: &dyn Progress,
    hash: &mut Sha256,
) -> anyhow::Result<()> {
    let mut first_names = HashMap::new();
    for (path, found) in entries {
        let name = path.strip_prefix(root)?;
        let first_name = *first_names.entry((found.dev(), found.ino())).or_insert(name);
        let target = path.read_link().ok();
        let attributes = folder::extended_attributes(path)?;
        let numbers = (
            found.mode(),
            found.uid(),
            found.gid(),
            found.rdev(),
            found.mtime(),
            found.mtime_nsec(),
        );
        let size = found.is_file().then_some(found.len());
        // The keys in existing caches depend on the `Debug` text of this tuple.
        hash.update(format!("{:?}", (name, first_name, target, attributes, numbers, size)));
        if found.is_file() && first_name == name {
            hash_contents(ProgressReader(folder::open(path)?, progress), hash)?;
        }
    }
    Ok(())
}

/// A reader that hashes what passes through it.
struct HashingReader<'a, R>(R, &'a mut Sha256);

impl<R: Read> Read for HashingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.update(&buffer[..count]))
    }
}

fn hash_contents(input: impl Read, hash: &mut Sha256) -> io::Result<()> {
    io::copy(
        &mut io::BufReader::with_capacity(128 << 10, HashingReader(input, hash)),
        &mut io::sink(),
    )
    .map(drop)
}

/// Copies a pipe to an unnamed file, because an archive is read twice: to hash it, and to unpack
/// it.
fn spool(converter: &Converter<'_>, pipe: File) -> anyhow::Result<File> {
    converter.progress.begin("reading", 0);
    let mut pipe = ProgressReader(pipe, converter.progress);
    let mut copy = converter.cache.unnamed_file()?;
    let mut buffer = vec![0; 64 << 10];
    let mut total = 0;
    while let count @ 1.. = pipe.read(&mut buffer)? {
        total += count as u64;
        ensure!(total <= converter.limit.0, too_large(converter.limit));
        copy.write_all(&buffer[..count]).map_err(CacheWriteError)?;
    }
    copy.rewind()?;
    Ok(copy)
}
