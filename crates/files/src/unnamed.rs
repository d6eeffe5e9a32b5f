//! Creating files atomically. A file has no name until it is complete, so a process that is killed
//! leaves no partial file behind.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, linkat};
use rustix::io::Errno;

/// The suffix of the temporary file that [`link_into_place`] makes when it has to copy. The name of that
/// file starts with the final name.
pub const TEMPORARY_SUFFIX: &str = ".partial";

/// Creates a file of mode 0600 on the file system of `folder`, with `O_TMPFILE` where that is
/// supported. The file is deleted when it is closed, unless [`link_into_place`] has linked it.
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    // This fails only on a file system that has no modes.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// A path by which this process can open `file` again, for as long as `file` is open.
pub fn path_of_open(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Links an open file to `path`, which must not exist, and returns the file that has that name.
/// Sync the file first if it must also survive a crash of the host.
///
/// The returned file is a copy if no link can be made. That happens when `path` is on another file
/// system, or when the file was created and unlinked for lack of `O_TMPFILE`.
pub fn link_into_place(file: File, path: &Path) -> io::Result<File> {
    match linkat(CWD, path_of_open(&file), CWD, path, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) => return Ok(file),
        Err(Errno::EXIST) => return Err(Errno::EXIST.into()),
        Err(_) => {}
    }
    let prefix = OsString::from_iter([path.file_name().unwrap_or_default(), ".".as_ref()]);
    let copy = tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(TEMPORARY_SUFFIX)
        .tempfile_in(path.with_file_name("."))?;
    crate::copy(&file, copy.as_file())?;
    copy.as_file().sync_all()?;
    Ok(copy.persist_noclobber(path)?)
}

/// Whether `path`, from which `file` was opened, still leads to it.
pub fn has_name(file: &File, path: &Path) -> io::Result<bool> {
    let inode = file.metadata()?.ino();
    Ok(path.metadata().is_ok_and(|found| found.ino() == inode))
}

/// Syncs the folder that holds `path`, so that the name survives a crash of the host.
pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_gets_a_free_name_whether_or_not_it_can_be_linked() {
        let folder = tempfile::tempdir().unwrap();
        let unlinked = tempfile::NamedTempFile::new_in(&folder).unwrap().into_file();
        for (name, mut file) in [("a", unnamed_file(folder.path()).unwrap()), ("b", unlinked)] {
            let path = folder.path().join(name);
            file.write_all(b"whole").unwrap();
            link_into_place(file.try_clone().unwrap(), &path).unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"whole");
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(
                link_into_place(file, &path).unwrap_err().kind(),
                io::ErrorKind::AlreadyExists
            );
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
