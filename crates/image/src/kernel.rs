//! The kernel that a guest boots, and the modules that it needs from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use walkdir::WalkDir;

use crate::compression::decompressed;
use crate::initramfs;

/// Some kernels have this as a module, and their file systems look for it only once they are mounted.
const CHECKSUM_DRIVER: &str = "crc32c_generic";
const DRIVERS: [&str; 9] = [
    "virtio_mmio",
    "virtio_balloon",
    "nd_pmem",
    "virtio_pmem",
    "virtio_blk",
    "ext4",
    "erofs",
    "overlay",
    "vmw_vsock_virtio_transport",
];
const NETWORK_DRIVER: &str = "virtio_net";
const ENTROPY_DRIVER: &str = "virtio_rng";
const MAX_MODULE_BYTES: u64 = 256 << 20;
const PACKAGES: &str =
    "linux-image-cloud-amd64 on Debian, linux-modules-extra on Ubuntu, or kernel-modules on Fedora";

/// A kernel, and the folder of its modules.
pub struct Kernel {
    /// Its file.
    pub path: PathBuf,
    /// What `uname -r` would print under it, if its file says.
    release: Option<String>,
    /// `None` for a kernel that is taken to have every driver built in.
    modules: Option<PathBuf>,
}

impl Kernel {
    /// The given kernel, or else the one that the host runs.
    pub fn find(path: Option<&Path>, modules: Option<&Path>) -> anyhow::Result<Self> {
        let is_hosts = path.is_none();
        let (path, release) = match path {
            Some(path) => (path.to_owned(), release_of(path)),
            None => {
                let release = rustix::system::uname().release().to_string_lossy().into_owned();
                (hosts_kernel(&release)?, Some(release))
            }
        };
        let with_release =
            |folder: &Path| Some(folder.join(release.as_ref()?)).filter(|folder| folder.is_dir());
        let modules = match modules {
            Some(folder) => {
                ensure!(
                    folder.is_dir(),
                    "{folder:?} is not a folder; give --modules the one that has modules.builtin"
                );
                with_release(folder).or(Some(folder.into()))
            }
            // An unpacked package has them beside its `boot`.
            None => ["../lib/modules", "../usr/lib/modules", "/lib/modules", "/usr/lib/modules"]
                .iter()
                .find_map(|folder| with_release(&path.with_file_name("").join(folder))),
        };
        ensure!(
            modules.is_some() || !is_hosts,
            "the host's kernel {path:?} has no modules in /lib/modules; install them, or give --modules"
        );
        Ok(Self { path, release, modules })
    }

    /// An initramfs with ebb's init and the drivers that it needs, in a file in memory.
    pub fn initramfs(&self, has_network: bool) -> anyhow::Result<File> {
        let Some(folder) = &self.modules else { return initramfs::build(&[]) };
        let mut modules = Modules::list(folder, self.release.as_deref());
        let is_module = |name: &&str| modules.files.contains_key(*name);
        let (first, last) =
            (Some(CHECKSUM_DRIVER).filter(is_module), Some(ENTROPY_DRIVER).filter(is_module));
        for name in first
            .into_iter()
            .chain(DRIVERS)
            .chain(has_network.then_some(NETWORK_DRIVER))
            .chain(last)
        {
            modules.add(name).with_context(|| {
                format!("cannot boot {:?} with the modules in {folder:?}", self.path)
            })?;
        }
        initramfs::build(&modules.ordered)
    }
}

fn hosts_kernel(release: &str) -> anyhow::Result<PathBuf> {
    let usual = format!("/boot/vmlinuz-{release}");
    for path in [usual.clone(), format!("/lib/modules/{release}/vmlinuz")] {
        match File::open(&path) {
            Ok(_) => return Ok(path.into()),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => bail!(
                "cannot read the host's kernel {path:?}: {error}; run `sudo chmod a+r {path}`, or give --kernel a copy"
            ),
        }
    }
    bail!(
        "the host's kernel is not at {usual:?}; give --kernel another, such as the vmlinuz of Debian's linux-image-cloud-amd64"
    )
}

/// A bzImage's setup header points to its version.
fn release_of(path: &Path) -> Option<String> {
    // Opening a pipe here would take it from the loader.
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let (mut header, mut text) = ([0; 14], [0; 128]);
    file.read_exact_at(&mut header, 0x202).ok().filter(|()| header.starts_with(b"HdrS"))?;
    file.read_exact_at(&mut text, 0x200 + u64::from(u16::from_le_bytes([header[12], header[13]])))
        .ok()?;
    Some(str::from_utf8(text.split(|byte| b" \0".contains(byte)).next()?).ok()?.into())
}

/// The modules of a kernel. This needs no `modules.dep`, which a package lacks until it is installed.
struct Modules<'a> {
    release: Option<&'a str>,
    files: BTreeMap<String, PathBuf>,
    /// The drivers that are built in, or have been added.
    present: BTreeSet<String>,
    /// Each module comes after those that it depends on.
    ordered: Vec<Vec<u8>>,
}

fn module_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

/// A field of a module's `.modinfo` section.
fn field<'a>(module: &'a [u8], name: &str) -> Option<&'a str> {
    let key = format!("\0{name}=");
    let value = &module[memchr::memmem::find(module, key.as_bytes())? + key.len()..];
    std::ffi::CStr::from_bytes_until_nul(value).ok()?.to_str().ok()
}

impl<'a> Modules<'a> {
    fn list(folder: &Path, release: Option<&'a str>) -> Self {
        let paths = WalkDir::new(folder).into_iter().flatten().map(walkdir::DirEntry::into_path);
        let built_in = fs::read_to_string(folder.join("modules.builtin")).unwrap_or_default();
        Self {
            release,
            files: paths.filter_map(|path| Some((module_name(&path)?, path))).collect(),
            present: built_in.lines().filter_map(|line| module_name(line.as_ref())).collect(),
            ordered: Vec::new(),
        }
    }

    fn add(&mut self, name: &str) -> anyhow::Result<()> {
        if !self.present.insert(name.into()) {
            return Ok(());
        }
        let path = self.files.get(name).with_context(|| {
            format!(
                "they lack the driver {name:?}; install {PACKAGES}, or give --kernel and --modules"
            )
        })?;
        let mut module = Vec::new();
        let read = File::open(path)
            .and_then(decompressed)
            .and_then(|file| file.take(MAX_MODULE_BYTES).read_to_end(&mut module));
        read.with_context(|| format!("cannot read {path:?}"))?;
        let built_for = field(&module, "vermagic").and_then(|magic| magic.split(' ').next());
        if let Some((built_for, release)) =
            built_for.zip(self.release).filter(|(one, other)| one != other)
        {
            bail!(
                "they are for Linux {built_for:?}, and the kernel is {release:?}; give --modules the kernel's own"
            );
        }
        for dependency in field(&module, "depends").unwrap_or_default().split_terminator(',') {
            self.add(&dependency.replace('-', "_"))?;
        }
        self.ordered.push(module);
        Ok(())
    }
}
