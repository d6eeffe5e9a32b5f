//! The kernel that a guest boots, and the modules that it needs from it.

mod disk;
mod files;
mod modules;
mod package;
mod trie;

use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use sha2::{Digest, Sha256};

use self::files::Files;
pub use self::modules::Needs;
use self::package::Package;
pub use self::package::is_kernel_package;
use crate::cache::{Cache, Hash, Image, Purpose};
use crate::errors::CacheWriteError;
use crate::manifest::Settings;
use crate::progress::Progress;
use crate::unpacked::Unpacked;
use crate::{folder, initramfs};

/// The advice in every error about an unsuitable kernel.
const GET_A_PACKAGE: &str = "download the .deb that Debian's linux-image-cloud-amd64 depends on, from \
    https://packages.debian.org/stable/linux-image-cloud-amd64, and give that file as --kernel or in EBB_KERNEL";
/// A bzImage has its version string within this many bytes of its start.
const SETUP_BYTES: u64 = 68 << 10;

/// A kernel and its modules. Finding one is quick, since a clone needs only its [`Self::stamp`].
pub struct Kernel {
    /// The path of the kernel or the package, as the user knows it.
    pub source: PathBuf,
    package: Option<Package>,
    /// The release of a kernel that is not in a package, as `uname -r` would print it, if that is
    /// known.
    release: Option<String>,
    /// The folder with the modules, unless they are the package's. A kernel with neither is assumed
    /// to have every driver built in.
    modules: Option<PathBuf>,
}

/// What a guest boots from.
pub struct LoadedKernel {
    source: PathBuf,
    /// A memfd with the kernel, if that comes from a package.
    unpacked: Option<File>,
    release: Option<String>,
    /// The modules, and the folder that they are in.
    modules: Option<(Files, Option<PathBuf>)>,
}

impl Kernel {
    /// Finds the kernel or Debian package at `path`, or without a path the kernel that the host
    /// runs. `modules` overrides where the modules are looked for. A package is unpacked into the
    /// cache once.
    pub fn find(
        path: Option<&Path>,
        modules: Option<&Path>,
        progress: &dyn Progress,
    ) -> anyhow::Result<Self> {
        let mut kernel = match path {
            Some(path) if is_kernel_package(path) => {
                let package = in_package(path, |cache| Package::open(path, cache, progress))?;
                Self { source: path.into(), package: Some(package), release: None, modules: None }
            }
            Some(path) => {
                path.metadata().map_err(|error| {
                    anyhow!(
                        "cannot open the kernel {path:?}: {error}; check --kernel or EBB_KERNEL"
                    )
                })?;
                Self::of_file(path, release_of(path))
            }
            None => Self::of_host()?,
        };
        if let Some(folder) = modules {
            ensure!(
                folder.is_dir(),
                "{folder:?} is not a folder; give --modules the one that has modules.builtin"
            );
            let release = match kernel.package {
                Some(_) => kernel.load(progress)?.release,
                None => kernel.release.clone(),
            };
            kernel.modules = release_folder(folder, release.as_deref()).or(Some(folder.into()));
        }
        ensure!(
            kernel.modules.is_some() || path.is_some(),
            "the host's kernel {:?} has no modules in /lib/modules; install them, or {GET_A_PACKAGE}",
            kernel.source
        );
        Ok(kernel)
    }

    fn of_file(path: &Path, release: Option<String>) -> Self {
        // An unpacked package has the modules beside its `boot`.
        let places = ["../lib/modules", "../usr/lib/modules", "/lib/modules", "/usr/lib/modules"];
        let modules = places.iter().find_map(|place| {
            release_folder(&path.with_file_name("").join(place), release.as_deref())
        });
        Self { source: path.into(), package: None, release, modules }
    }

    fn of_host() -> anyhow::Result<Self> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let usual = format!("/boot/vmlinuz-{release}");
        let mut first_error = None;
        for path in [usual.clone(), format!("/lib/modules/{release}/vmlinuz")] {
            match File::open(&path) {
                Ok(_) => return Ok(Self::of_file(path.as_ref(), Some(release))),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    first_error.get_or_insert(anyhow!(
                        "cannot read the host's kernel {path:?}: {error}; run `sudo chmod a+r {path}`, or {GET_A_PACKAGE}"
                    ));
                }
            }
        }
        Err(first_error
            .unwrap_or(anyhow!("the host's kernel is not at {usual:?}; {GET_A_PACKAGE}")))
    }

    /// A hash that changes whenever the kernel does, but not its modules. It is `None` for a kernel
    /// that comes through a pipe.
    pub fn stamp(&self) -> Option<Hash> {
        self.package.as_ref().map(|package| package.key).or_else(|| {
            let metadata = self.source.metadata().ok().filter(Metadata::is_file)?;
            Some(folder::stamp("", &[(PathBuf::new(), metadata)]))
        })
    }

    /// Reads what is needed to boot the kernel.
    pub fn load(&mut self, progress: &dyn Progress) -> anyhow::Result<LoadedKernel> {
        let mut loaded = LoadedKernel {
            source: self.source.clone(),
            unpacked: None,
            release: self.release.clone(),
            modules: self.modules.clone().map(|folder| (Files::of_folder(&folder), Some(folder))),
        };
        if let Some(package) = &mut self.package {
            let files = in_package(&self.source, |cache| package.boot_files(cache, progress))?;
            let kernel = files.read(package::KERNEL)?;
            let unpacked = File::from(memfd_create("ebb-kernel", MemfdFlags::CLOEXEC)?);
            loaded.unpacked.insert(unpacked).write_all(&kernel)?;
            loaded.release = release_in(&kernel);
            loaded.modules.get_or_insert((files, None));
        }
        Ok(loaded)
    }

    /// Whether the kernel has modules.
    pub fn has_modules(&self) -> bool {
        self.modules.is_some() || self.package.is_some()
    }

    /// Returns the disk with all of the kernel's modules, and makes it if the cache lacks it. It is
    /// `None` for a kernel without modules.
    pub fn modules_disk(&mut self, progress: &dyn Progress) -> anyhow::Result<Option<Image>> {
        let cache = Cache::open()?;
        let _no_pruning = cache.block_pruning(progress)?;
        let source = self.source.to_string_lossy();
        let get_or_pack = |version: Hash, pack: &mut dyn FnMut() -> anyhow::Result<Unpacked>| {
            let key = Sha256::new_with_prefix("modules").chain_update(version).finalize().into();
            let convert = || Ok((pack()?, Settings::default()));
            cache.get_or_add(&key, &source, Purpose::Modules, progress, convert).map(Some)
        };
        match (&self.modules, &mut self.package) {
            (Some(root), _) => match root.join(disk::DEPENDENCY_INDEX).metadata() {
                Ok(index) => {
                    get_or_pack(folder::stamp("", &[(PathBuf::new(), index)]), &mut || {
                        disk::of_installed(root, &cache, progress)
                    })
                }
                Err(_) => {
                    let entries = folder::list(&root.canonicalize()?, &cache.path().metadata()?)?;
                    get_or_pack(folder::stamp("", &entries), &mut || {
                        disk::of_files(&Files::of_folder(root), &cache, progress)
                    })
                }
            },
            (None, Some(package)) => get_or_pack(package.key, &mut || {
                disk::of_files(&package.take_files(&cache, progress)?, &cache, progress)
            }),
            (None, None) => Ok(None),
        }
    }
}

/// Runs `work` on the package at `path`, and names the package or the cache in an error.
fn in_package<T>(path: &Path, work: impl FnOnce(&Cache) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let cache = Cache::open()?;
    work(&cache).map_err(|error| match error.downcast_ref() {
        Some(CacheWriteError(cause)) => cache.write_error(cause),
        None => error.context(format!("cannot use the package {path:?}")),
    })
}

impl LoadedKernel {
    /// The path of the file to boot. For a package, the path is valid only until this is dropped.
    pub fn path(&self) -> PathBuf {
        self.unpacked.as_ref().map_or_else(|| self.source.clone(), ebb_files::path_of_open)
    }

    /// Builds an initramfs with ebb's init and the drivers that it needs, in a memfd.
    pub fn initramfs(&self, needs: Needs) -> anyhow::Result<File> {
        let Some((files, folder)) = &self.modules else { return initramfs::build(&[]) };
        let select = || {
            let modules = modules::select(files, self.release.as_deref(), needs)?;
            self.check_dax(files)?;
            anyhow::Ok(modules.into_iter().map(|module| module.bytes).collect::<Vec<_>>())
        };
        initramfs::build(&select().with_context(|| match folder {
            Some(folder) => format!("cannot boot {:?} with the modules in {folder:?}", self.source),
            None => format!("cannot boot {:?}", self.source),
        })?)
    }

    /// Fails if the kernel is known to lack DAX. DAX is not a module, so only the kernel's
    /// configuration shows it. Distributions keep that file beside the kernel or its modules.
    fn check_dax(&self, files: &Files) -> anyhow::Result<()> {
        let name = format!("config-{}", self.release.as_deref().unwrap_or_default());
        let config =
            fs::read(self.source.with_file_name(name)).ok().filter(|_| self.unpacked.is_none());
        if let Some(config) = config.or_else(|| files.read("config").ok())
            && memchr::memmem::find(&config, b"\nCONFIG_FS_DAX=y").is_none()
        {
            bail!("it is built without CONFIG_FS_DAX; {GET_A_PACKAGE}");
        }
        Ok(())
    }
}

/// The folder in `parent` that is named for the release, if there is one.
fn release_folder(parent: &Path, release: Option<&str>) -> Option<PathBuf> {
    Some(parent.join(release?)).filter(|folder| folder.is_dir())
}

fn release_of(path: &Path) -> Option<String> {
    // Only a regular file is opened, because reading a pipe here would take its data from the
    // loader.
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let mut setup = Vec::new();
    file.take(SETUP_BYTES).read_to_end(&mut setup).ok()?;
    release_in(&setup)
}

/// Reads the release from the version string that a bzImage's setup header points to.
fn release_in(kernel: &[u8]) -> Option<String> {
    let header = kernel.get(0x202..0x210).filter(|header| header.starts_with(b"HdrS"))?;
    let text = kernel.get(0x200 + usize::from(u16::from_le_bytes([header[12], header[13]]))..)?;
    let release =
        text.split(|byte| b" \0".contains(byte)).next().filter(|word| word.len() <= 128)?;
    Some(str::from_utf8(release).ok()?.into())
}
