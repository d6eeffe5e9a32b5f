//! Checking a file against its checksum, without reading one that cannot have changed since it was last checked.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Checksum, table};

const TABLE: &str = "verified.table";
/// Two changes to a file that are closer together than this can leave it with the same times. The first is for file
/// systems that store nanoseconds, and the second for those that do not.
const FINE_CLOCK_GRAIN: Duration = Duration::from_millis(20);
const COARSE_CLOCK_GRAIN: Duration = Duration::from_secs(2);

/// Which file this is, and when its data was last written. Times are seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoBytes, Immutable)]
#[repr(C)]
struct Version {
    inode: u64,
    /// Zero if the file system does not record it.
    created: [u64; 2],
    bytes: u64,
    modified: [i64; 2],
}

/// The inode's last change. A program can write to a file and then put its time of modification back, as `cp -p`
/// does, but it cannot put this time back.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
struct Change {
    time: [i64; 2],
    links: u64,
}

impl Change {
    /// Making or removing a hard link also moves the time. Firecracker's orchestrators link a snapshot into each
    /// jail, and its clones must not all read the whole of it.
    fn rules_out_a_write_since(self, earlier: Self) -> bool {
        self.time == earlier.time || self.links != earlier.links
    }

    /// Waits until a further change would get another time.
    fn wait_for_the_clock(self) {
        let [seconds, nanoseconds] = self.time.map(|part| part.try_into().unwrap_or(0));
        let grain = if nanoseconds == 0 { COARSE_CLOCK_GRAIN } else { FINE_CLOCK_GRAIN };
        let time = Duration::from_secs(seconds) + Duration::from_nanos(nanoseconds);
        let age = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(time);
        std::thread::sleep(grain.saturating_sub(age));
    }
}

/// What a file's metadata says of its state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    version: Version,
    change: Change,
}

impl Stamp {
    /// `None` for a block device, whose times do not follow its contents.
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
        let change =
            Change { time: [metadata.ctime(), metadata.ctime_nsec()], links: metadata.nlink() };
        Ok(metadata.is_file().then_some(Self { version, change }))
    }
}

/// A file's checksum, and the metadata that the file had with those contents. Snapshots and the image cache store it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    checksum: Checksum,
    stamp: Option<Stamp>,
}

impl Contents {
    /// Those of a file that the caller has written with this checksum. Give it its name first, since that changes its
    /// metadata.
    pub fn of_written(file: &File, checksum: Checksum) -> io::Result<Self> {
        Ok(Self { checksum, stamp: Stamp::of(file)? })
    }

    /// Their checksum.
    pub fn checksum(&self) -> Checksum {
        self.checksum
    }
}

/// What the table has for each [`Version`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Verified {
    change: Change,
    checksum: [u8; 16],
}

/// Finds the checksums of files, and remembers them in a table. Without the table, files are read more often.
#[derive(Clone, Copy)]
pub enum Verifier<'a> {
    /// The table is in the user's [cache folder](crate::cache_folder), which is made when it is first needed.
    User,
    /// The same for a process under a seccomp filter. It neither makes the folder nor asks the user database.
    ConfinedUser,
    /// The table is in this folder.
    InFolder(&'a Path),
}

impl Verifier<'_> {
    /// The present contents of a file.
    pub fn contents(&self, file: &File) -> io::Result<Contents> {
        self.find(file, None, &mut |_| Ok(()))
    }

    /// Whether a file has the `expected` contents. If it has to be read, `progress` is told the size of each read,
    /// and its error ends the work.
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
        let as_recorded = || {
            let Contents { checksum, stamp: earlier } = recorded?;
            let earlier = earlier.filter(|earlier| earlier.version == stamp.version)?;
            Some(Verified { change: earlier.change, checksum: checksum.0 })
        };
        let last = self.recall(stamp.version).or_else(as_recorded);
        let checksum = match last {
            Some(last) if stamp.change.rules_out_a_write_since(last.change) => {
                Checksum(last.checksum)
            }
            _ => {
                stamp.change.wait_for_the_clock();
                Checksum::of_file(file, progress)?
            }
        };
        // If the file was written while it was read, its stamp is no longer this one, and the entry is never used.
        if last.is_none_or(|last| last.change != stamp.change) {
            let verified = Verified { change: stamp.change, checksum: checksum.0 };
            let _ = self.remember(stamp.version, &verified);
        }
        Ok(Contents { checksum, stamp: Some(stamp) })
    }

    fn folder(&self) -> Option<PathBuf> {
        match self {
            Self::User => crate::cache_folder(),
            Self::ConfinedUser => crate::cache_folder_from_environment(),
            Self::InFolder(folder) => Some(folder.into()),
        }
    }

    fn recall(&self, version: Version) -> Option<Verified> {
        table::get(&self.folder()?.join(TABLE), version.as_bytes())
    }

    fn remember(&self, version: Version, verified: &Verified) -> io::Result<()> {
        let Some(folder) = self.folder() else { return Ok(()) };
        if !matches!(self, Self::ConfinedUser) {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        }
        table::put(&folder.join(TABLE), version.as_bytes(), verified)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_file_is_read_once_after_it_was_copied_or_changed_and_not_for_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let cache = path("cache");
        let verifier = Verifier::InFolder(&cache);
        fs::write(path("original"), "data").unwrap();
        let original = File::options().read(true).write(true).open(path("original")).unwrap();
        let contents = Contents::of_written(&original, Checksum::of_bytes(b"data")).unwrap();
        // Whether the file has those contents, and whether it was read to find out.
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
        fs::hard_link(path("original"), path("link")).unwrap();
        assert_eq!(verify("link"), (true, false));

        std::thread::sleep(FINE_CLOCK_GRAIN);
        let modified = original.metadata().unwrap().modified().unwrap();
        original.write_all_at(b"D", 0).unwrap();
        original.set_modified(modified).unwrap();
        assert_eq!([verify("original"), verify("original")], [(false, true), (false, false)]);

        fs::write(cache.join(TABLE), vec![0xff; 2 << 20]).unwrap();
        assert_eq!(verify("copy"), (true, true));
    }
}
