//! The initramfs, which holds ebb's init, `/dev/console` and the kernel modules. The modules are
//! named by number, in the order in which the init loads them.

use std::fs::File;
use std::io::{Cursor, Seek};

use cpio::NewcBuilder;
use rustix::fs::{MemfdFlags, memfd_create};

/// The program of `ebb-init`, which `build.rs` makes.
const INIT: &[u8] = include_bytes!(env!("EBB_EMBEDDED"));

/// Writes the initramfs to a memfd.
pub fn build(modules: &[Vec<u8>]) -> anyhow::Result<File> {
    let entry = |name: &str, format| NewcBuilder::new(name).mode(format | 0o700);
    let fixed = [
        (entry("init", libc::S_IFREG), INIT),
        (entry("dev", libc::S_IFDIR), &[]),
        (entry("dev/console", libc::S_IFCHR).rdev_major(5).rdev_minor(1), &[]),
        (entry("modules", libc::S_IFDIR), &[]),
    ];
    let modules = (0..)
        .zip(modules)
        .map(|(number, module)| (entry(&format!("modules/{number}"), libc::S_IFREG), &module[..]));
    let entries =
        fixed.into_iter().chain(modules).map(|(entry, bytes)| (entry, Cursor::new(bytes)));
    let mut file =
        cpio::write_cpio(entries, File::from(memfd_create("ebb-initramfs", MemfdFlags::CLOEXEC)?))?;
    file.rewind()?;
    Ok(file)
}
