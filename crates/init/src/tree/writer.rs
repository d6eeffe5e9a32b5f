//! Creating a tree from items that may be hostile.
//!
//! Every file is created by a single name in a folder that is already open, and no symbolic link
//! below the destination is followed. So nothing can land outside the destination.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, Uid, chownat, fchmod,
    fchown, fstat, ftruncate, futimens, mkdirat, open, openat, renameat, statat, symlinkat,
    unlinkat, utimensat,
};
use rustix::io::{Errno, pwrite};

use super::item::{Cause, Error, Header, Item};
use super::{MAX_DEPTH, is_plain_name};

const OUT_OF_ORDER: Cause = Cause::Refused("what was sent is not a tree of files");

/// Which attributes a copy keeps, beyond its permissions and its modification time.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// None. This is for files from a guest, which must not become setuid on the host.
    Nothing,
    /// The setuid and setgid bits.
    SpecialBits,
    /// Those bits, and the owner and the group.
    Owners,
}

/// A folder that is being filled.
struct Folder {
    fd: OwnedFd,
    /// The attributes to give the folder once it is full. The destination itself keeps its own.
    header: Option<Header>,
    path_length: usize,
}

/// A file that is being written under the temporary name.
struct File {
    fd: OwnedFd,
    header: Header,
    length: u64,
}

/// Writes one file or folder to a destination, by the rules of `cp -r`.
pub struct Writer {
    /// The path of what is being written.
    path: Vec<u8>,
    /// The existing folder that the top item goes into.
    base: OwnedFd,
    /// The name of the top item, or `None` if that is a folder whose contents go into `base`.
    top_name: Option<Vec<u8>>,
    /// Whether the destination ends with a slash, and does not exist yet.
    needs_folder: bool,
    folders: Vec<Folder>,
    file: Option<File>,
    /// A file gets its own name only once it is whole, so a failed copy leaves the old file intact.
    temporary_name: String,
    keep: Keep,
    skipped: u64,
}

impl Writer {
    /// Opens the destination. If that is a folder, the copy goes into it as `source_name`, which is
    /// from [`name_of`](super::name_of).
    pub fn new(destination: &[u8], source_name: Option<&[u8]>, keep: Keep) -> Result<Self, Error> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open_folder = |path: &[u8]| open(path, flags, Mode::empty());
        let fail = |error: Errno| Error::new("write to", destination, error.into());
        let mut path = destination.to_vec();
        let mut needs_folder = false;
        let (base, top_name) = match (open_folder(destination), super::name_of(destination)) {
            (Ok(folder), _) => {
                path.extend(source_name.iter().flat_map(|name| [b"/", *name].concat()));
                (folder, source_name)
            }
            (Err(Errno::NOENT | Errno::NOTDIR), Some(name)) => {
                let slashes = destination.iter().rev().take_while(|&&byte| byte == b'/').count();
                let parent = &destination[..destination.len() - slashes - name.len()];
                needs_folder = slashes > 0;
                (open_folder(&[parent, b"."].concat()).map_err(fail)?, Some(name))
            }
            (Err(error), _) => return Err(fail(error)),
        };
        Ok(Self {
            path,
            base,
            top_name: top_name.map(Into::into),
            needs_folder,
            folders: Vec::new(),
            file: None,
            temporary_name: format!(".ebb-cp-{}", rustix::process::getpid().as_raw_pid()),
            keep,
            skipped: 0,
        })
    }

    /// Writes the next item, and returns whether the tree is complete.
    pub fn write(&mut self, item: Item) -> Result<bool, Error> {
        self.apply(item).map_err(|cause| Error::new("write", &self.path, cause))?;
        Ok(self.folders.is_empty() && self.file.is_none())
    }

    /// The number of devices, sockets and FIFOs that were left out.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    fn parent(&self) -> BorrowedFd<'_> {
        self.folders.last().map_or(&self.base, |folder| &folder.fd).as_fd()
    }

    fn apply(&mut self, item: Item) -> Result<(), Cause> {
        match (item, &mut self.file) {
            (Item::Data(data), Some(file)) => {
                let mut rest = &data[..];
                while !rest.is_empty() {
                    let count = pwrite(&file.fd, rest, file.length)?;
                    rest = &rest[count..];
                    file.length += count as u64;
                }
            }
            (Item::Hole(bytes), Some(file)) => {
                file.length = file.length.saturating_add(bytes);
            }
            (Item::End, Some(_)) => self.close_file()?,
            (Item::End, None) => {
                let Folder { fd, header, path_length } = self.folders.pop().ok_or(OUT_OF_ORDER)?;
                self.path.truncate(path_length);
                header.map_or(Ok(()), |header| self.set_attributes(&fd, &header))?;
            }
            (Item::Folder(header), None) => self.open_folder(header)?,
            (Item::File(header), None) => {
                let header = self.claim_for_file(header)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let fd = openat(self.parent(), &self.temporary_name, flags, Mode::from(0o600))?;
                self.file = Some(File { fd, header, length: 0 });
            }
            (Item::Symlink(header, target), None) => self.add_symlink(header, &target)?,
            (Item::Skipped, None) if !self.folders.is_empty() => self.skipped += 1,
            _ => return Err(OUT_OF_ORDER),
        }
        Ok(())
    }

    /// Settles the name of a new entry. Returns its header with that name, and the type of what has
    /// the name now.
    fn claim(&mut self, mut header: Header) -> Result<(Header, Option<FileType>), Cause> {
        match self.folders.last() {
            None => header.name = self.top_name.clone().ok_or(OUT_OF_ORDER)?,
            Some(folder) => {
                self.path.truncate(folder.path_length);
                self.path.push(b'/');
                self.path.extend(&header.name);
            }
        }
        if !is_plain_name(&header.name) {
            return Err(Cause::Refused("that is not the name of a file"));
        }
        match statat(self.parent(), &header.name[..], AtFlags::SYMLINK_NOFOLLOW) {
            Ok(found) => Ok((header, Some(FileType::from_raw_mode(found.st_mode)))),
            Err(Errno::NOENT) => Ok((header, None)),
            Err(error) => Err(error.into()),
        }
    }

    /// Like [`Self::claim`], for anything but a folder.
    fn claim_for_file(&mut self, header: Header) -> Result<Header, Cause> {
        if self.needs_folder && self.folders.is_empty() {
            return Err(Cause::Refused("there is no such folder; create it first"));
        }
        match self.claim(header)? {
            (header, None | Some(FileType::RegularFile | FileType::Symlink)) => Ok(header),
            (_, Some(FileType::Directory)) => Err(Cause::Refused("a folder has that name")),
            _ => Err(Cause::Refused("it is a device, a socket or a FIFO")),
        }
    }

    fn open_folder(&mut self, header: Header) -> Result<(), Cause> {
        if self.folders.len() == MAX_DEPTH {
            return Err(Cause::Refused("its folders are nested too deeply"));
        }
        let folder = if self.folders.is_empty() && self.top_name.is_none() {
            let fd = rustix::io::fcntl_dupfd_cloexec(&self.base, 0)?;
            Folder { fd, header: None, path_length: self.path.len() }
        } else {
            let (header, existing) = self.claim(header)?;
            let parent = self.parent();
            let name = &header.name[..];
            match existing {
                Some(FileType::Directory) => {}
                Some(FileType::Symlink) => {
                    unlinkat(parent, name, AtFlags::empty())?;
                    mkdirat(parent, name, Mode::RWXU)?;
                }
                Some(_) => return Err(Cause::Refused("a file has the name of this folder")),
                None => mkdirat(parent, name, Mode::RWXU)?,
            }
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let fd = openat(parent, name, flags, Mode::empty())?;
            // An earlier copy may have left the folder read-only.
            fchmod(&fd, Mode::from_raw_mode(fstat(&fd)?.st_mode) | Mode::RWXU)?;
            Folder { fd, header: Some(header), path_length: self.path.len() }
        };
        self.folders.push(folder);
        Ok(())
    }

    fn close_file(&mut self) -> Result<(), Cause> {
        let File { fd, header, length } = self.file.as_ref().ok_or(OUT_OF_ORDER)?;
        // The file may end with a hole.
        ftruncate(fd, *length)?;
        self.set_attributes(fd, header)?;
        renameat(self.parent(), &self.temporary_name, self.parent(), &header.name[..])?;
        self.file = None;
        Ok(())
    }

    fn add_symlink(&mut self, header: Header, target: &[u8]) -> Result<(), Cause> {
        let header = self.claim_for_file(header)?;
        let parent = self.parent();
        let name = &header.name[..];
        symlinkat(target, parent, &self.temporary_name)?;
        renameat(parent, &self.temporary_name, parent, name).inspect_err(|_| {
            let _ = unlinkat(parent, &self.temporary_name, AtFlags::empty());
        })?;
        if let Some((uid, gid)) = self.owner(&header) {
            chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(utimensat(parent, name, &times(&header), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn owner(&self, header: &Header) -> Option<(Uid, Gid)> {
        (self.keep == Keep::Owners).then(|| (Uid::from_raw(header.uid), Gid::from_raw(header.gid)))
    }

    fn set_attributes(&self, fd: &OwnedFd, header: &Header) -> Result<(), Errno> {
        // A change of owner clears the setuid bit, so it comes before the mode.
        if let Some((uid, gid)) = self.owner(header) {
            fchown(fd, Some(uid), Some(gid))?;
        }
        let mask = if self.keep == Keep::Nothing { 0o1777 } else { 0o7777 };
        fchmod(fd, Mode::from_raw_mode(header.mode & mask))?;
        futimens(fd, &times(header))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.file.is_some() {
            let _ = unlinkat(self.parent(), &self.temporary_name, AtFlags::empty());
        }
    }
}

fn times(header: &Header) -> Timestamps {
    let (tv_sec, nanoseconds) = header.modified;
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec, tv_nsec: nanoseconds.into() },
    }
}
