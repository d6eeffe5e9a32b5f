//! Verifying a file against its checksum. A file is not read if its metadata shows that it has not
//! changed since it was last verified.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Checksum, table};

const TABLE: &str = "verified.table";
/// The granularity of timestamps on a file system that stores nanoseconds. Two changes to a file
/// that are closer together than this can leave it with the same timestamps.
const FINE_CLOCK_GRAIN: Duration = Duration::from_millis(20);
/// The granularity on a file system that stores only seconds.
const COARSE_CLOCK_GRAIN: Duration = Duration::from_secs(2);

/// Identifies a file, and the last write to its data. Times are seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoBytes, Immutable)]
#[repr(C)]
struct Version {
    inode: u64,
    /// The birth time, or zero if the file system does not record it.
    created: [u64; 2],
    bytes: u64,
    modified: [i64; 2],
}

/// The inode's ctime. A program can write to a file and then restore its mtime, as `cp -p` does,
/// but it cannot restore the ctime. A rename, or a change in the number of links, updates the ctime
/// too.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
struct ChangeTime([i64; 2]);

impl ChangeTime {
    /// Sleeps until any further change to the file would give it a different ctime.
    fn wait_for_the_clock(self) {
        let [seconds, nanoseconds] = self.0.map(|part| part.try_into().unwrap_or(0));
        let grain = if nanoseconds == 0 { COARSE_CLOCK_GRAIN } else { FINE_CLOCK_GRAIN };
        let time = Duration::from_secs(seconds) + Duration::from_nanos(nanoseconds);
        let age = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(time);
        std::thread::sleep(grain.saturating_sub(age));
    }
}

/// The metadata that changes whenever a file's contents do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    version: Version,
    changed: ChangeTime,
}

impl Stamp {
    /// Returns `None` for a block device, whose timestamps do not follow its contents.
    fn of(file: &File) -> io::Result<Option<Self>> {
        let metadata = file.metadata()?;
        let since_epoch = |time: SystemTime| time.duration_since(UNIX_EPOCH).ok();
        let created = metadata.created().ok().and_then(since_epoch).unwrap_or_default();
        let version = Version {
            inode: metadata.ino(),
            created: [created.as_secs(), created.subsec_nanos().into()],
            bytes: metadata.len(),
            modified: [metadata.mtime(), metadata.mtime_nsec()],
        };
        let changed = ChangeTime([metadata.ctime(), metadata.ctime_nsec()]);
        Ok(metadata.is_file().then_some(Self { version, changed }))
    }
}

/// A file's checksum, and the metadata that the file had with those contents. Snapshots and the
/// image cache store it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    checksum: Checksum,
    stamp: Option<Stamp>,
}

impl Contents {
    /// Describes a file that the caller has written, and whose checksum it knows. Call
    /// [`link_into_place`](crate::link_into_place) first, because linking the file changes its ctime.
    pub fn of_written(file: &File, checksum: Checksum) -> io::Result<Self> {
        Ok(Self { checksum, stamp: Stamp::of(file)? })
    }

    /// Whether `file` is the inode that these contents were recorded for, has more than one link,
    /// and still has the same mtime. This is weaker than [`Verifier::verify`], because it misses a
    /// write after which the mtime was restored.
    pub fn matches_hard_link(&self, file: &File) -> io::Result<bool> {
        let version = |stamp: Option<Stamp>| stamp.map(|stamp| stamp.version);
        let now = version(Stamp::of(file)?);
        Ok(file.metadata()?.nlink() > 1 && now.is_some() && now == version(self.stamp))
    }

    /// The checksum that the file had when this was recorded.
    pub fn checksum(&self) -> Checksum {
        self.checksum
    }
}

/// The table's value for a [`Version`]: the checksum that the file had at this ctime.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Verified {
    changed: ChangeTime,
    checksum: [u8; 16],
}

/// Computes the checksums of files, and caches them in a table on disk. If the table cannot be
/// used, the only effect is that files are read more often.
#[derive(Clone, Copy)]
pub enum Verifier<'a> {
    /// The table is in the user's [cache folder](crate::cache_folder), which is made when it is
    /// first needed.
    User,
    /// Like `User`, for a process under a seccomp filter. The folder is not created, and the user
    /// database is not consulted.
    ConfinedUser,
    /// The table is in this folder.
    InFolder(&'a Path),
}

impl Verifier<'_> {
    /// Returns the current [`Contents`] of a file, reading it unless its checksum is cached.
    pub fn contents(&self, file: &File) -> io::Result<Contents> {
        self.find(file, None, &mut |_| Ok(()))
    }

    /// Whether a file has the `expected` contents. If the file has to be read, `progress` is called
    /// with the size of each read, and can cancel the work by returning an error.
    pub fn verify(
        &self,
        file: &File,
        expected: &Contents,
        mut progress: impl FnMut(u64) -> io::Result<()>,
    ) -> io::Result<bool> {
        Ok(self.find(file, Some(expected), &mut progress)?.checksum == expected.checksum)
    }

    fn find(
        &self,
        file: &File,
        recorded: Option<&Contents>,
        progress: &mut dyn FnMut(u64) -> io::Result<()>,
    ) -> io::Result<Contents> {
        let Some(stamp) = Stamp::of(file)? else {
            return Ok(Contents { checksum: Checksum::of_file(file, progress)?, stamp: None });
        };
        if let Some(recorded) = recorded.filter(|recorded| recorded.stamp == Some(stamp)) {
            return Ok(recorded.clone());
        }
        let checksum = match self.recall(stamp) {
            Some(checksum) => checksum,
            None => {
                stamp.changed.wait_for_the_clock();
                let checksum = Checksum::of_file(file, progress)?;
                // If the file was written meanwhile, it no longer has this stamp, and the entry is
                // never used.
                let _ = self.remember(stamp, checksum);
                checksum
            }
        };
        Ok(Contents { checksum, stamp: Some(stamp) })
    }

    /// Runs `change`, which must only make or remove a link to the file. That updates the file's
    /// ctime, so a cached checksum is stored again under the new ctime.
    pub fn across_link_change<T>(&self, file: &File, change: impl FnOnce() -> T) -> T {
        let stamp = || Stamp::of(file).ok().flatten();
        let known = stamp().and_then(|before| Some((before.version, self.recall(before)?)));
        let outcome = change();
        if let Some(((version, checksum), after)) = known.zip(stamp())
            && after.version == version
        {
            let _ = self.remember(after, checksum);
        }
        outcome
    }

    fn folder(&self) -> Option<PathBuf> {
        match self {
            Self::User => crate::cache_folder(),
            Self::ConfinedUser => crate::cache_folder_from_environment(),
            Self::InFolder(folder) => Some(folder.into()),
        }
    }

    fn recall(&self, stamp: Stamp) -> Option<Checksum> {
        let last: Verified = table::get(&self.folder()?.join(TABLE), stamp.version.as_bytes())?;
        (last.changed == stamp.changed).then_some(Checksum(last.checksum))
    }

    fn remember(&self, stamp: Stamp, checksum: Checksum) -> io::Result<()> {
        let Some(folder) = self.folder() else { return Ok(()) };
        if !matches!(self, Self::ConfinedUser) {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        }
        let verified = Verified { changed: stamp.changed, checksum: checksum.0 };
        table::put(&folder.join(TABLE), stamp.version.as_bytes(), &verified)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_file_is_read_once_after_it_was_copied_or_changed_and_not_for_a_link_of_our_own() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let cache = path("cache");
        let verifier = Verifier::InFolder(&cache);
        fs::write(path("original"), "data").unwrap();
        let original = File::options().read(true).write(true).open(path("original")).unwrap();
        let contents = Contents::of_written(&original, Checksum::of_bytes(b"data")).unwrap();
        // Returns whether the file has those contents, and whether it was read to find out.
        let verify = |name| {
            let mut was_read = false;
            let file = File::open(path(name)).unwrap();
            let is_whole = verifier.verify(&file, &contents, |_| {
                was_read = true;
                Ok(())
            });
            (is_whole.unwrap(), was_read)
        };
        assert_eq!(verify("original"), (true, false));
        assert!(!cache.exists());

        fs::copy(path("original"), path("copy")).unwrap();
        assert_eq!([verify("copy"), verify("copy")], [(true, true), (true, false)]);
        let link = || fs::hard_link(path("copy"), path("link"));
        verifier.across_link_change(&File::open(path("copy")).unwrap(), link).unwrap();
        assert_eq!(verify("link"), (true, false));

        let modified = original.metadata().unwrap().modified().unwrap();
        original.write_all_at(b"D", 0).unwrap();
        original.set_modified(modified).unwrap();
        fs::hard_link(path("original"), path("another")).unwrap();
        assert_eq!([verify("original"), verify("original")], [(false, true), (false, false)]);

        fs::write(cache.join(TABLE), vec![0xff; 2 << 20]).unwrap();
        assert_eq!(verify("copy"), (true, true));
    }
}
