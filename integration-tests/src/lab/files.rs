//! The unpacked Debian packages, and the small root file systems that are made from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cpio::NewcBuilder;

use crate::process::output_of;
use crate::product;

/// Not its path outside, which a mount in the lab host may hide.
const KERNEL_INSIDE: &str = "/guest/vmlinuz";
const DIRECTORY: u32 = 0o040_755;
const EXECUTABLE: u32 = 0o100_755;

/// The file whose name starts with `prefix`, in a package that `integration-tests/setup` unpacked.
#[track_caller]
pub fn packaged(package: &str, prefix: &str) -> PathBuf {
    fn find(directory: &Path, prefix: &str) -> Option<PathBuf> {
        let entries = fs::read_dir(directory).ok()?.map(Result::unwrap);
        let mut entries: Vec<_> =
            entries.map(|entry| (entry.path(), entry.file_type().unwrap())).collect();
        entries.sort_by(|one, other| one.0.cmp(&other.0));
        entries.into_iter().find_map(|(path, kind)| match kind.is_dir() {
            true => find(&path, prefix),
            false => path.file_name()?.to_str()?.starts_with(prefix).then_some(path),
        })
    }
    let found = find(&product::root().join("target/lab").join(package), prefix);
    found.unwrap_or_else(|| panic!("{package} has no {prefix}; run integration-tests/setup"))
}

/// Debian's kernel, as it ships it.
pub fn kernel() -> PathBuf {
    if super::is_inside() { KERNEL_INSIDE.into() } else { packaged("kernel", "vmlinuz-") }
}

/// The files of a root file system, by their absolute paths.
pub struct Root(BTreeMap<PathBuf, Vec<u8>>);

impl Root {
    /// Busybox, and an init that loads `at_boot` and then serves a [`Shell`](super::Shell). Those
    /// modules and `spare` are in `/modules`.
    pub fn new(at_boot: &[&str], spare: &[&str]) -> Self {
        let mut root = Self(BTreeMap::new());
        let busybox = fs::read(packaged("busybox", "busybox")).unwrap();
        root.add("/bin/busybox", busybox);
        root.add("/init", include_str!("init.sh").replacen("/bin/sh", "/bin/busybox sh", 1));
        root.add(
            "/modules/at-boot",
            at_boot.iter().map(|name| format!("{name}\n")).collect::<String>(),
        );
        root.add_modules(&[at_boot, spare].concat());
        root
    }

    /// Adds modules of Debian's kernel, in `/modules`.
    pub fn add_modules(&mut self, names: &[&str]) {
        for name in names {
            let packed = packaged("kernel", &format!("{name}.ko"));
            let unpacked = Command::new("xz").arg("-dcf").arg(packed).output().unwrap();
            self.add(format!("/modules/{name}.ko"), unpacked.stdout);
        }
    }

    /// Adds a file.
    pub fn add(&mut self, path: impl Into<PathBuf>, contents: impl Into<Vec<u8>>) {
        self.0.insert(path.into(), contents.into());
    }

    /// Adds Debian's kernel, for [`kernel`] to find.
    pub fn add_kernel(&mut self) {
        self.add(KERNEL_INSIDE, fs::read(kernel()).unwrap());
    }

    /// Adds a program of this machine as `path`, with the libraries that it needs.
    pub fn add_program(&mut self, path: &str, program: &Path) {
        self.add(path, fs::read(program).unwrap());
        let listing =
            String::from_utf8(Command::new("ldd").arg(program).output().unwrap().stdout).unwrap();
        listing
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .for_each(|library| self.add(library, fs::read(library).unwrap()));
    }

    /// As an ext4 image of `mib`.
    pub fn ext4(&self, mib: u64) -> Vec<u8> {
        let (tree, image) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        for (path, contents) in &self.0 {
            let path = tree.path().join(path.strip_prefix("/").unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, contents).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let mut mke2fs = Command::new(super::program("mke2fs"));
        output_of(
            mke2fs
                .args(["-qt", "ext4", "-b", "4096", "-d"])
                .arg(tree.path())
                .arg(image.path())
                .arg(format!("{mib}M")),
        );
        fs::read(image).unwrap()
    }

    /// Adds installed programs as `/bin/NAME`.
    pub fn add_programs(&mut self, names: &[&str]) {
        names
            .iter()
            .for_each(|name| self.add_program(&format!("/bin/{name}"), &super::program(name)));
    }

    /// As an initramfs.
    pub fn archive(&self) -> Vec<u8> {
        let directories: BTreeSet<_> =
            self.0.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        let directories = directories.into_iter().map(|path| (path, DIRECTORY, &[][..]));
        let files =
            self.0.iter().map(|(path, contents)| (path.as_path(), EXECUTABLE, &contents[..]));
        let entries = directories.chain(files).map(|(path, mode, contents)| {
            (NewcBuilder::new(&format!(".{}", path.display())).mode(mode), Cursor::new(contents))
        });
        cpio::write_cpio(entries, Vec::new()).unwrap()
    }

    /// As an initramfs, in a file.
    pub fn to_file(&self) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, self.archive()).unwrap();
        file
    }
}
