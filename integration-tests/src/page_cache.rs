//! Measures and changes how much of a file is in the host's page cache.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// How many of a file's bytes are cached, according to `mincore`.
pub fn cached(path: &Path) -> u64 {
    let file = File::open(path).unwrap();
    let len = usize::try_from(file.metadata().unwrap().len()).unwrap();
    let mut pages = vec![0u8; len.div_ceil(4096)];
    // SAFETY: the kernel picks the address, nothing reads the mapping, and `mincore` writes a byte
    // for each page.
    unsafe {
        let start =
            mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0).unwrap();
        assert_eq!(libc::mincore(start, len, pages.as_mut_ptr()), 0);
        munmap(start, len).unwrap();
    }
    pages.iter().filter(|&flags| flags & 1 != 0).count() as u64 * 4096
}

/// Writes a file back, and drops it from the cache.
pub fn evict(path: &Path) {
    let file = File::open(path).unwrap();
    file.sync_data().unwrap();
    fadvise(&file, 0, None, Advice::DontNeed).unwrap();
}

/// Reads a file into the cache, so that its pages are charged to this process's cgroup.
pub fn load(path: &Path) {
    io::copy(&mut File::open(path).unwrap(), &mut io::sink()).unwrap();
}

/// Like [`load`] for a program, which is looked for on `PATH`. This also runs the program, to load
/// as much of its libraries as it takes to start.
pub fn load_program(program: &Path) {
    let on_path = || crate::lab::program(program.to_str().unwrap());
    load(&if program.is_absolute() { program.into() } else { on_path() });
    crate::process::output_of(Command::new(program).arg("--version"));
}
