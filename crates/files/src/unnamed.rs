//! Files that have no name until they are whole, so that a process that is killed leaves nothing of them.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, linkat};
use rustix::io::Errno;

/// The end of the temporary name that [`give_name`] uses for a copy. That name starts with the final one.
pub const TEMPORARY_SUFFIX: &str = ".partial";

/// A private file on the file system of `folder`. It is gone when it is closed, unless it has been given a name.
pub fn unnamed_file(folder: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    // This fails only on a file system that has no modes.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// Gives an open file the name `path`, which must be free. Returns the file that has the name. Sync the file first
/// if it must be whole after a crash of the host too.
///
/// That is a copy if no link can be made: to another file system, or to a file that was unlinked because its file
/// system has no `O_TMPFILE`.
pub fn give_name(file: File, path: &Path) -> io::Result<File> {
    let source = format!("/proc/self/fd/{}", file.as_raw_fd());
    match linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW) {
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

/// Makes the name `path` survive a crash of the host.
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
            give_name(file.try_clone().unwrap(), &path).unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"whole");
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(give_name(file, &path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
