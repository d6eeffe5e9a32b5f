//! Reading files of `/proc` and of cgroups that are already open.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;

use ebb_cgroup::parse;
use procfs::FromRead;

/// Reads the file from its start, and parses it.
pub(crate) fn read<T: FromRead>(mut file: &File) -> Option<T> {
    let mut bytes = Vec::with_capacity(4096);
    file.rewind().and_then(|()| file.take(u64::MAX).read_to_end(&mut bytes)).ok()?;
    // A process's name is in these files, and need not be UTF-8.
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// Reads the number at `index` among the first few in a file, with a single system call.
pub(super) fn read_number(file: &File, index: usize) -> Option<u64> {
    let mut text = [0; 64];
    let length = file.read_at(&mut text, 0).ok()?;
    parse::amount(str::from_utf8(&text[..length]).ok()?.split(' ').nth(index)?)
}
