//! Listing the metadata and contents of each file in a folder or in an EROFS image, for comparing
//! the two.
//!
//! The image is read here because erofs-utils 1.5 unpacks no extended attributes, and no owners
//! without root.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{SeekFrom, lgetxattr, llistxattr, seek};

const BLOCK: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FileInfo {
    /// The mode, including the file's type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
    pub device: u64,
    /// The length and the checksum of a file's data or a link's target.
    pub contents: (usize, u32),
    /// The first path that leads to the same inode, which shows hard links.
    pub first_name: String,
    /// The values are in hexadecimal. ACLs are among these.
    pub xattrs: BTreeMap<String, String>,
    /// How much of a file is not holes.
    pub stored_bytes: u64,
}

/// Files by path, where the root is `.`.
pub type Listing = BTreeMap<String, FileInfo>;

/// An image may have holes where the folder has zeros, and must be the same in all else.
#[track_caller]
pub fn assert_same(image: &Listing, folder: &Listing, what: &str) {
    assert_eq!(Vec::from_iter(image.keys()), Vec::from_iter(folder.keys()), "{what}");
    for (path, expected) in folder {
        let stored_bytes = image[path].stored_bytes.max(expected.stored_bytes);
        assert_eq!(&FileInfo { stored_bytes, ..image[path].clone() }, expected, "{path} in {what}");
    }
}

/// Replaces this process's user and group with root.
pub fn as_root(mut listing: Listing) -> Listing {
    for info in listing.values_mut() {
        if info.uid == rustix::process::geteuid().as_raw() {
            info.uid = 0;
        }
        if info.gid == rustix::process::getegid().as_raw() {
            info.gid = 0;
        }
    }
    listing
}

fn summary(contents: &[u8]) -> (usize, u32) {
    (contents.len(), crc32fast::hash(contents))
}

fn stored_bytes(file: &File, range: Range<usize>) -> u64 {
    let end = range.end as u64;
    let mut position = range.start as u64;
    let mut total = 0;
    while let Some(data) = seek(file, SeekFrom::Data(position)).ok().filter(|&data| data < end) {
        position = seek(file, SeekFrom::Hole(data)).unwrap().min(end);
        total += position - data;
    }
    total
}

/// One file that [`walk`] has read.
struct Visited<T> {
    inode: u64,
    info: FileInfo,
    /// The files in a folder, by name.
    children: BTreeMap<Vec<u8>, T>,
}

/// Lists the tree under `root`. `T` is whatever `read` needs to find a file.
fn walk<T>(root: T, read: impl Fn(&T) -> Visited<T>) -> Listing {
    let mut listing = Listing::new();
    let mut first_names = HashMap::new();
    let mut pending = vec![(".".to_owned(), root)];
    while let Some((path, file)) = pending.pop() {
        let Visited { inode, info, children } = read(&file);
        let first_name = first_names.entry(inode).or_insert(path.clone()).clone();
        let children = children.into_iter().rev();
        pending.extend(
            children.map(|(name, child)| (format!("{path}/{}", name.escape_ascii()), child)),
        );
        listing.insert(path, FileInfo { first_name, ..info });
    }
    listing
}

pub fn of_folder(root: &Path) -> Listing {
    walk(root.to_owned(), |path| {
        let found = path.symlink_metadata().unwrap();
        let mut info = FileInfo {
            mode: found.mode(),
            uid: found.uid(),
            gid: found.gid(),
            modified: (found.mtime(), found.mtime_nsec()),
            device: found.rdev(),
            xattrs: folder_xattrs(path),
            ..FileInfo::default()
        };
        let mut children = BTreeMap::new();
        if found.is_dir() {
            let entries = path.read_dir().unwrap().map(Result::unwrap);
            children
                .extend(entries.map(|entry| (entry.file_name().as_bytes().into(), entry.path())));
        } else if found.is_file() {
            info.contents = summary(&fs::read(path).unwrap());
            info.stored_bytes = stored_bytes(&File::open(path).unwrap(), 0..info.contents.0);
        } else if found.is_symlink() {
            info.contents = summary(path.read_link().unwrap().as_os_str().as_bytes());
        }
        Visited { inode: found.ino(), info, children }
    })
}

/// A host may put a security label on every file, which is no part of what was unpacked.
fn folder_xattrs(path: &Path) -> BTreeMap<String, String> {
    let mut names = vec![0_u8; BLOCK];
    let length = llistxattr(path, &mut names[..]).unwrap();
    let names = str::from_utf8(&names[..length]).unwrap().split_terminator('\0');
    let with_value = |name: &str| {
        let mut value = vec![0_u8; BLOCK];
        let length = lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_owned(), hex::encode(&value[..length]))
    };
    names.filter(|&name| name != "security.selinux").map(with_value).collect()
}

/// A little-endian integer.
fn field<T: TryFrom<u64, Error: std::fmt::Debug>>(bytes: &[u8], offset: usize, length: usize) -> T {
    let bytes = bytes[offset..][..length].iter().rev();
    bytes.fold(0, |value, &byte| value << 8 | u64::from(byte)).try_into().unwrap()
}

/// Lists an EROFS image. This supports only extended inodes, with uncompressed data and unshared
/// attributes.
pub fn of_image(path: &Path) -> Listing {
    let image = fs::read(path).unwrap();
    let file = File::open(path).unwrap();
    let superblock = &image[1024..];
    let inodes = &image[field::<usize>(superblock, 40, 4) * BLOCK..];
    walk(field::<usize>(superblock, 14, 2), |&number| {
        let inode = &inodes[number * 32..];
        let xattr_bytes =
            field::<usize>(inode, 2, 2).checked_sub(1).map_or(0, |words| 12 + 4 * words);
        let (xattrs, tail) = inode[64..].split_at(xattr_bytes);
        let size = field(inode, 8, 8);
        let start = field::<usize>(inode, 16, 4) * BLOCK;
        let data = || match field(inode, 0, 2) {
            0b001 => &image[start..][..size],
            0b101 => &tail[..size],
            other => panic!("an inode has the format {other}"),
        };
        let mut info = FileInfo {
            mode: field(inode, 4, 2),
            uid: field(inode, 24, 4),
            gid: field(inode, 28, 4),
            modified: (field::<u64>(inode, 32, 8).cast_signed(), field(inode, 40, 4)),
            xattrs: image_xattrs(xattrs.get(12..).unwrap_or_default()),
            ..FileInfo::default()
        };
        let mut children = BTreeMap::new();
        match info.mode & libc::S_IFMT {
            libc::S_IFDIR => children.extend(data().chunks(BLOCK).flat_map(dirents)),
            libc::S_IFREG => {
                info.contents = summary(data());
                info.stored_bytes = stored_bytes(&file, start..start + size);
            }
            libc::S_IFLNK => info.contents = summary(data()),
            _ => info.device = field(inode, 16, 4),
        }
        Visited { inode: number as u64, info, children }
    })
}

fn dirents(block: &[u8]) -> impl Iterator<Item = (Vec<u8>, usize)> {
    let name_offset = |index: usize| field::<usize>(block, index * 12 + 8, 2);
    let count = name_offset(0) / 12;
    let entries = (0..count).map(move |index| {
        let end = if index + 1 < count { name_offset(index + 1) } else { block.len() };
        let name = block[name_offset(index)..end].iter().copied().take_while(|&byte| byte != 0);
        (name.collect::<Vec<_>>(), field(block, index * 12, 8))
    });
    entries.filter(|(name, _)| name != b"." && name != b"..")
}

fn image_xattrs(mut bytes: &[u8]) -> BTreeMap<String, String> {
    let mut xattrs = BTreeMap::new();
    while let [name_length, index, ..] = *bytes {
        let prefix = match index {
            1 => "user.",
            2 => "system.posix_acl_access",
            3 => "system.posix_acl_default",
            6 => "security.",
            other => panic!("an attribute has the index {other}"),
        };
        let length = 4 + usize::from(name_length) + field::<usize>(bytes, 2, 2);
        let (name, value) = bytes[4..length].split_at(name_length.into());
        let name = format!("{prefix}{}", str::from_utf8(name).unwrap());
        assert_eq!(xattrs.insert(name, hex::encode(value)), None, "an attribute is there twice");
        bytes = &bytes[length.next_multiple_of(4)..];
    }
    xattrs
}
