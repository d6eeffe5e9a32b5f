//! The unpacked Debian packages, and the small root file systems that are made from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cpio::NewcBuilder;

use crate::environment::{checkout, is_in_lab};
use crate::process::{output_of, shell};

/// The kernel parameters of a machine that boots a [`Root`]. Only emergencies reach the console,
/// which carries the shell's replies.
pub const COMMAND_LINE: &str =
    "console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests";

/// The script that a [`Shell`](super::Shell) talks to.
pub const SERVE: &str = include_str!("serve.sh");

const DIRECTORY: u32 = 0o040_755;
const EXECUTABLE: u32 = 0o100_755;

/// The file whose name starts with `prefix`, in a package that `integration-tests/setup` unpacked.
#[track_caller]
pub fn packaged(package: &str, prefix: &str) -> PathBuf {
    find_packaged(package, prefix)
        .unwrap_or_else(|| panic!("{package} has no {prefix}; run integration-tests/setup"))
}

fn find_packaged(package: &str, prefix: &str) -> Option<PathBuf> {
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
    find(&checkout().join("target/lab").join(package), prefix)
}

/// One of Debian's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// The 6.12 cloud kernel.
    Cloud,
    /// Debian 12's generic 6.1 kernel. Unlike the cloud kernel, it has MP tables and zswap.
    Generic,
}

impl Kernel {
    pub(super) fn package(self) -> &'static str {
        match self {
            Self::Cloud => "kernel",
            Self::Generic => "generic-kernel",
        }
    }

    /// The path of the kernel's `vmlinuz`. A lab host has that file only after
    /// [`Root::add_kernel`].
    pub fn path(self) -> PathBuf {
        if is_in_lab() { self.path_inside() } else { packaged(self.package(), "vmlinuz-") }
    }

    /// The kernel's path in a lab host. This differs from its path outside, which a mount in the
    /// lab host may hide.
    fn path_inside(self) -> PathBuf {
        Path::new("/guest").join(self.package())
    }

    /// The kernel and the modules that a guest of `ebb run --image` may need: each one's relative
    /// path in the package, and its path on this machine.
    pub fn files_for_images(self) -> Vec<(PathBuf, PathBuf)> {
        let wanted = "vmlinuz- config- modules.builtin virtio nd_ libnvdimm vsock vmw_vsock erofs overlay.ko ext4.ko jbd2 mbcache crc16 libcrc32c crc32c_generic failover net_failover rng-core fuse.ko";
        let mut files = self.files();
        files.retain(|(path, _)| {
            let name = path.file_name().unwrap().to_str().unwrap();
            wanted.split(' ').any(|prefix| name.starts_with(prefix))
        });
        files
    }

    /// Like [`Self::files_for_images`], with all of the modules.
    fn files(self) -> Vec<(PathBuf, PathBuf)> {
        let tree = checkout().join("target/lab").join(self.package());
        let listing =
            output_of(Command::new("find").arg(&tree).args(["-mindepth", "2", "-type", "f"]));
        listing
            .lines()
            .map(|path| (Path::new(path).strip_prefix(&tree).unwrap().into(), path.into()))
            .collect()
    }

    fn has_built_in(self, module: &str) -> bool {
        let list = fs::read_to_string(packaged(self.package(), "modules.builtin")).unwrap();
        list.contains(&format!("/{module}.ko\n"))
    }
}

/// A small root file system that is put together in memory.
pub struct Root {
    /// The contents of each file, by its absolute path.
    files: BTreeMap<PathBuf, Vec<u8>>,
    kernel: Kernel,
    /// The unpacked packages that a disk image of the root has under those files.
    pub(super) base: Option<&'static str>,
}

impl Root {
    /// Creates a root with BusyBox, and an init that loads the modules `at_boot` and then serves a
    /// [`Shell`](super::Shell). A script can load the modules `spare` later, with the command
    /// `load`.
    pub fn new(kernel: Kernel, at_boot: &[&str], spare: &[&str]) -> Self {
        let mut root = Self { files: BTreeMap::new(), kernel, base: None };
        let busybox = fs::read(packaged("busybox", "busybox")).unwrap();
        root.add("/bin/busybox", busybox);
        root.add("/bin/load", include_str!("load.sh"));
        root.add(
            "/init",
            include_str!("init.sh").replacen("/bin/sh", "/bin/busybox sh", 1) + SERVE,
        );
        root.add("/modules/at-boot", at_boot.join("\n"));
        root.add_modules(&[at_boot, spare].concat());
        root
    }

    /// The kernel that the root's modules are for.
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    /// Adds modules and those that they depend on, unless the kernel has them built in.
    pub fn add_modules(&mut self, names: &[&str]) {
        for name in names {
            let packed = find_packaged(self.kernel.package(), &format!("{name}.ko"));
            let Some(packed) = packed else {
                assert!(self.kernel.has_built_in(name), "{:?} has no module {name}", self.kernel);
                self.add(format!("/modules/{name}.needs"), "");
                continue;
            };
            let module = Command::new("xz").arg("-dcf").arg(packed).output().unwrap().stdout;
            let field =
                module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
            let needs = String::from_utf8(field.unwrap().to_vec()).unwrap();
            let needs: Vec<_> = needs.split_terminator(',').collect();
            self.add_modules(&needs);
            self.add(format!("/modules/{name}.needs"), needs.join("\n"));
            self.add(format!("/modules/{name}.ko"), module);
        }
    }

    /// Adds a file.
    pub fn add(&mut self, path: impl Into<PathBuf>, contents: impl Into<Vec<u8>>) {
        self.files.insert(path.into(), contents.into());
    }

    /// Adds a kernel, for [`Kernel::path`] to find.
    pub fn add_kernel(&mut self, kernel: Kernel) {
        self.add(kernel.path_inside(), fs::read(kernel.path()).unwrap());
    }

    /// Adds a kernel and the modules that a guest of `ebb run --image` may need, where its package
    /// installs them.
    pub fn install_kernel(&mut self, kernel: Kernel) {
        self.install(kernel.files_for_images());
    }

    /// Like [`Self::install_kernel`], with all of the modules.
    pub fn install_whole_kernel(&mut self, kernel: Kernel) {
        self.install(kernel.files());
    }

    fn install(&mut self, files: Vec<(PathBuf, PathBuf)>) {
        for (inside, outside) in files {
            self.add(Path::new("/").join(inside), fs::read(outside).unwrap());
        }
    }

    /// Adds a program of this machine as `path`, with the libraries that it needs.
    pub fn add_program(&mut self, path: &str, program: &Path) {
        self.add_linked(Path::new(path), program, Path::new("/"));
    }

    /// Adds a program or a library of an unpacked package at its path there, with the libraries
    /// that it needs.
    pub fn add_packaged(&mut self, package: &str, path: &str) {
        let tree = checkout().join("target/lab").join(package);
        self.add_linked(&Path::new("/").join(path), &tree.join(path), &tree);
    }

    fn add_linked(&mut self, path: &Path, program: &Path, tree: &Path) {
        let contents = fs::read(program);
        self.add(path, contents.unwrap_or_else(|error| panic!("cannot read {program:?}: {error}")));
        let folders =
            ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| tree.join(folder));
        let mut ldd = Command::new("ldd");
        ldd.arg(program).env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap());
        let listing = String::from_utf8(ldd.output().unwrap().stdout).unwrap();
        for library in
            listing.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new)
        {
            self.add(
                Path::new("/").join(library.strip_prefix(tree).unwrap_or(library)),
                fs::read(library).unwrap(),
            );
        }
    }

    /// Returns the root as an ext4 image of `mib` MiB.
    pub fn ext4(&self, mib: u64) -> Vec<u8> {
        fs::read(self.ext4_file(mib)).unwrap()
    }

    /// Writes the root to a sparse file, as an ext4 image of `mib` MiB.
    pub fn ext4_file(&self, mib: u64) -> tempfile::NamedTempFile {
        let tree = tempfile::tempdir().unwrap();
        let image = tempfile::NamedTempFile::new().unwrap();
        if let Some(base) = self.base {
            // Debian's installer merges these folders into `/usr`, and its packages count on that.
            shell(&format!(
                "cd '{}'; for folder in bin sbin lib lib64; do mkdir -p usr/$folder; ln -s usr/$folder .; done
                 tar -cC '{}' --exclude=./usr/share/locale --exclude=./usr/share/doc . | tar -x --keep-directory-symlink; chmod 755 .",
                tree.path().display(),
                checkout().join("target/lab").join(base).display()
            ));
        }
        for (path, contents) in &self.files {
            let path = tree.path().join(path.strip_prefix("/").unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            // The base may have a link here, whose target would be a file of this machine.
            drop(fs::remove_file(&path));
            fs::write(&path, contents).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        // The files of a whole Debian must belong to root, whoever runs the tests.
        let mut mke2fs =
            Command::new(program(if self.base.is_some() { "fakeroot" } else { "env" }));
        output_of(
            mke2fs
                .arg(program("mke2fs"))
                .args(["-qt", "ext4", "-b", "4096", "-d"])
                .arg(tree.path())
                .arg(image.path())
                .arg(format!("{mib}M")),
        );
        image
    }

    /// Adds installed programs as `/bin/NAME`.
    pub fn add_programs(&mut self, names: &[&str]) {
        names.iter().for_each(|name| self.add_program(&format!("/bin/{name}"), &program(name)));
    }

    /// Returns the root as an initramfs.
    pub fn archive(&self) -> Vec<u8> {
        let directories: BTreeSet<_> =
            self.files.keys().flat_map(|path| path.ancestors().skip(1)).collect();
        let directories = directories.into_iter().map(|path| (path, DIRECTORY, &[][..]));
        let files =
            self.files.iter().map(|(path, contents)| (path.as_path(), EXECUTABLE, &contents[..]));
        let entries = directories.chain(files).map(|(path, mode, contents)| {
            (NewcBuilder::new(&format!(".{}", path.display())).mode(mode), Cursor::new(contents))
        });
        cpio::write_cpio(entries, Vec::new()).unwrap()
    }

    /// Writes the root to a file, as an initramfs.
    pub fn to_file(&self) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, self.archive()).unwrap();
        file
    }
}

/// Where a program is, on this machine or in the lab host.
#[track_caller]
pub fn program(name: &str) -> PathBuf {
    if ["promtool", "prometheus"].contains(&name) && !is_in_lab() {
        // Debian 12 has promtool in the package `prometheus`, and not in a package of its own.
        let path = |package| checkout().join(format!("target/lab/{package}/usr/bin/{name}"));
        let found = [name, "prometheus"].map(path).into_iter().find(|path| path.is_file());
        return found.unwrap_or_else(|| panic!("{name} is missing; run integration-tests/setup"));
    }
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let found = std::env::split_paths(&path)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is missing; run integration-tests/setup"))
}
