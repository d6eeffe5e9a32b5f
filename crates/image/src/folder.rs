//! Adding a folder of the host to a tree.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{major, minor};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::attributes::{Attributes, Time, Xattrs};
use crate::progress::{Progress, ProgressReader};
use crate::store::Store;
use crate::tree::{Kind, Node, Tree};

/// Lists `root` and everything in it but sockets, sorted by name. Mount points are listed without
/// their contents. The folder whose metadata is `skipped`, which is the cache, is left out.
pub fn list(root: &Path, skipped: &Metadata) -> anyhow::Result<Vec<(PathBuf, Metadata)>> {
    let mut entries = WalkDir::new(root).same_file_system(true).sort_by_file_name().into_iter();
    let mut found = Vec::new();
    while let Some(entry) = entries.next() {
        let unreadable = |error: walkdir::Error| {
            let path = error.path().unwrap_or(root).to_owned();
            anyhow::anyhow!(
                "cannot read {path:?}: {}; pack the folder with tar, as a user who can",
                std::io::Error::from(error).kind()
            )
        };
        let entry = entry.map_err(unreadable)?;
        let metadata = entry.metadata().map_err(unreadable)?;
        if (metadata.dev(), metadata.ino()) == (skipped.dev(), skipped.ino()) {
            entries.skip_current_dir();
        } else if metadata.mode() & libc::S_IFMT != libc::S_IFSOCK {
            found.push((entry.into_path(), metadata));
        }
    }
    Ok(found)
}

/// Hashes `version`, and the paths, inodes, sizes and timestamps of some files.
pub fn stamp(version: &str, entries: &[(PathBuf, Metadata)]) -> [u8; 32] {
    let mut hash = Sha256::new_with_prefix(version);
    for (path, found) in entries {
        hash.update(path.as_os_str().as_bytes());
        let times = (found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec());
        hash.update(format!("\0{:?}", (found.dev(), found.ino(), found.len(), times)));
    }
    hash.finalize().into()
}

/// Opens a listed file. The flags keep this from following a link, or blocking on a FIFO, that has
/// replaced the file since it was listed.
pub fn open(path: &Path) -> anyhow::Result<impl Read> {
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    file.with_context(|| format!("cannot read {path:?}"))
}

/// Reads a file's extended attributes. An attribute that cannot be read is an error, because it may
/// be an ACL that denies access.
pub fn extended_attributes(path: &Path) -> anyhow::Result<Xattrs> {
    let read = || {
        let names = match xattr::list(path) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                return Ok(Xattrs::new());
            }
            names => names?,
        };
        let mut xattrs = Xattrs::new();
        for name in names {
            xattrs.extend(xattr::get(path, &name)?.map(|value| (name.into_vec(), value)));
        }
        std::io::Result::Ok(xattrs)
    };
    read().with_context(|| format!("cannot read the extended attributes of {path:?}"))
}

/// Adds `entries`, which are from [`list`], to the tree, and their data to the store.
pub fn add(
    tree: &mut Tree,
    store: &mut Store,
    entries: &[(PathBuf, Metadata)],
    progress: &dyn Progress,
) -> anyhow::Result<()> {
    let (root, _) = entries.first().context("it is the cache itself")?;
    let mut first_names = HashMap::new();
    for (path, metadata) in entries {
        let name = path.strip_prefix(root)?.as_os_str().as_bytes();
        let mut add = || {
            if !metadata.is_dir() && metadata.nlink() > 1 {
                let first = *first_names.entry((metadata.dev(), metadata.ino())).or_insert(name);
                if first != name {
                    return tree.link(name, first);
                }
            }
            let kind = match metadata.mode() & libc::S_IFMT {
                libc::S_IFDIR => Kind::Folder(BTreeMap::new()),
                libc::S_IFREG => {
                    Kind::File(store.add(ProgressReader(open(path)?, progress), metadata.len())?)
                }
                libc::S_IFLNK => Kind::Symlink(path.read_link()?.into_os_string().into_vec()),
                format => Kind::Special {
                    format,
                    major: major(metadata.rdev()),
                    minor: minor(metadata.rdev()),
                },
            };
            let attributes = Attributes {
                mode: metadata.mode() & 0o7777,
                uid: metadata.uid(),
                gid: metadata.gid(),
                modified: Time {
                    seconds: metadata.mtime(),
                    nanoseconds: metadata.mtime_nsec().try_into()?,
                },
                ..Attributes::default()
            };
            tree.add(
                name,
                Node { kind, attributes: attributes.with_xattrs(extended_attributes(path)?)? },
            )
        };
        add().with_context(|| format!("at {:?}", String::from_utf8_lossy(name)))?;
    }
    Ok(())
}
