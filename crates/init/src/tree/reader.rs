//! Walking a tree. No symbolic link in it is followed.

use alloc::vec::Vec;

use rustix::buffer::spare_capacity;
use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, SeekFrom, fstat, openat, readlinkat, seek, statat,
    tell,
};
use rustix::io::{Errno, read};

use super::item::{Cause, Error, Header, Item};
use super::{MAX_DEPTH, is_plain_name};
use crate::CHUNK_BYTES;

/// Gives the items of a file or a folder, one at a time.
pub struct Reader {
    /// The path of what is being read.
    path: Vec<u8>,
    has_started: bool,
    /// The open folders, outermost first, each with the length of its path.
    folders: Vec<(Dir, usize)>,
    file: Option<OwnedFd>,
}

impl Reader {
    /// Creates a reader of the file or folder at `path`.
    pub fn new(path: &[u8]) -> Self {
        Self { path: path.into(), has_started: false, folders: Vec::new(), file: None }
    }

    /// Returns the next item, or `None` after the last.
    pub fn next_item(&mut self) -> Result<Option<Item>, Error> {
        self.advance().map_err(|cause| Error::new("read", &self.path, cause))
    }

    fn advance(&mut self) -> Result<Option<Item>, Cause> {
        if !core::mem::replace(&mut self.has_started, true) {
            return match self.open(self.path.clone())? {
                Item::Skipped => Err(Cause::Refused("it is a device, a socket or a FIFO")),
                item => Ok(Some(item)),
            };
        }
        if let Some(file) = &self.file {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            let count = read(file, spare_capacity(&mut data))? as u64;
            if count == 0 {
                self.file = None;
                return Ok(Some(Item::End));
            }
            let is_hole = data.iter().all(|&byte| byte == 0);
            return Ok(Some(match is_hole {
                true => Item::Hole(count + skip_hole(file).unwrap_or(0)),
                false => Item::Data(data),
            }));
        }
        let Some((folder, path_length)) = self.folders.last_mut() else { return Ok(None) };
        self.path.truncate(*path_length);
        while let Some(entry) = folder.read() {
            let name = entry?.file_name().to_bytes().to_vec();
            if is_plain_name(&name) {
                self.path.push(b'/');
                self.path.extend(&name);
                return self.open(name).map(Some);
            }
        }
        self.folders.pop();
        Ok(Some(Item::End))
    }

    /// Opens an entry of the innermost folder.
    fn open(&mut self, name: Vec<u8>) -> Result<Item, Cause> {
        let parent: BorrowedFd<'_> =
            self.folders.last().map_or(Ok(CWD), |(folder, _)| folder.fd())?;
        let found = statat(parent, &name[..], AtFlags::SYMLINK_NOFOLLOW)?;
        // `NONBLOCK` keeps this from waiting on a FIFO that has just replaced the file.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = || openat(parent, &name[..], flags, Mode::empty());
        let header = Header {
            name: name.clone(),
            mode: found.st_mode & 0o7777,
            uid: found.st_uid,
            gid: found.st_gid,
            modified: (found.st_mtime, found.st_mtime_nsec.try_into().unwrap_or(0)),
        };
        Ok(match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory if self.folders.len() == MAX_DEPTH => {
                return Err(Cause::Refused("its folders are nested too deeply"));
            }
            FileType::Directory => {
                let folder = Dir::new(open()?)?;
                self.folders.push((folder, self.path.len()));
                Item::Folder(header)
            }
            FileType::RegularFile => {
                self.file = Some(open()?);
                Item::File(header)
            }
            FileType::Symlink => {
                Item::Symlink(header, readlinkat(parent, &name[..], Vec::new())?.into_bytes())
            }
            _ => Item::Skipped,
        })
    }
}

/// Moves on to the file's next data, and returns how far that is.
fn skip_hole(file: &OwnedFd) -> Result<u64, Errno> {
    let start = tell(file)?;
    let end = match seek(file, SeekFrom::Data(start)) {
        Err(Errno::NXIO) if fstat(file)?.st_size.cast_unsigned() > start => {
            seek(file, SeekFrom::End(0))
        }
        outcome => outcome,
    };
    Ok(end?.saturating_sub(start))
}
