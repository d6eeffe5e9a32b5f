//! A Debian package of a kernel. The few files of it that a guest needs to boot are kept in the cache, as a
//! tar file.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_files::{Verifier, decompressed};
use sha2::{Digest, Sha256};

use super::files::Files;
use super::modules::{self, BUILT_IN_LIST, DRIVERS, Needs};
use crate::cache::{Cache, Hash};
use crate::errors::CacheWriteError;
use crate::progress::{Progress, ProgressReader};

/// The name of the kernel among the files that [`Package::boot_files`] gives.
pub const KERNEL: &str = "vmlinuz";
const MAGIC: &[u8] = b"!<arch>\ndebian-binary";
const MAX_UNPACKED_BYTES: u64 = 4 << 30;
const MAX_CONTROL_BYTES: u64 = 16 << 20;

/// Whether the file starts as a Debian package does.
pub fn is_kernel_package(path: &Path) -> bool {
    let mut head = [0; MAGIC.len()];
    // Only a regular file is opened, because reading a pipe here would take its data from the
    // loader.
    path.is_file()
        && File::open(path).is_ok_and(|file| file.read_exact_at(&mut head, 0).is_ok())
        && head == MAGIC
}

/// A package that is open.
pub struct Package {
    file: File,
    /// A hash of the package's contents.
    pub key: Hash,
    /// All of the package's files, if this process has unpacked them.
    all_files: Option<Files>,
}

impl Package {
    /// Opens a package. One that the cache has not seen is unpacked at once, so that any fault in
    /// it is reported before slower work.
    pub fn open(path: &Path, cache: &Cache, progress: &dyn Progress) -> anyhow::Result<Self> {
        let file = File::open(path)?;
        let contents = Verifier::InFolder(cache.path()).contents(&file)?;
        let key = Sha256::digest(serde_json::to_vec(&(contents.checksum(), DRIVERS))?).into();
        let mut package = Self { file, key, all_files: None };
        if !cache.touch_kernel(&key) {
            package.boot_files(cache, progress)?;
        }
        Ok(package)
    }

    /// The kernel, and the modules that a guest may need to boot.
    pub fn boot_files(&mut self, cache: &Cache, progress: &dyn Progress) -> anyhow::Result<Files> {
        Files::of_tar(cache.get_or_add_kernel(&self.key, progress, || {
            let (files, control) = extract(&self.file, cache, progress)?;
            select(self.all_files.insert(files), &control)
        })?)
    }

    /// All of the package's files.
    pub fn take_files(&mut self, cache: &Cache, progress: &dyn Progress) -> anyhow::Result<Files> {
        self.all_files.take().map_or_else(|| Ok(extract(&self.file, cache, progress)?.0), Ok)
    }
}

/// Unpacks the package, and returns its files and its control archive.
fn extract(
    mut package: &File,
    cache: &Cache,
    progress: &dyn Progress,
) -> anyhow::Result<(Files, Vec<u8>)> {
    progress.begin("unpacking the kernel", package.metadata()?.len());
    let damaged = |error: io::Error| anyhow!("it is damaged: {error}; download it again");
    package.rewind()?;
    let mut members = ar::Archive::new(ProgressReader(package, progress));
    let mut control = Vec::new();
    while let Some(member) = members.next_entry() {
        let member = member.map_err(damaged)?;
        let name = member.header().identifier();
        if name.starts_with(b"control.tar") {
            let read = decompressed(member)
                .and_then(|tar| tar.take(MAX_CONTROL_BYTES).read_to_end(&mut control));
            read.map_err(damaged)?;
        } else if name.starts_with(b"data.tar") {
            let mut data = decompressed(member).map_err(damaged)?.take(MAX_UNPACKED_BYTES);
            let mut tar = cache.unnamed_file()?;
            let mut buffer = vec![0; 256 << 10];
            while let count @ 1.. = data.read(&mut buffer).map_err(damaged)? {
                tar.write_all(&buffer[..count]).map_err(CacheWriteError)?;
            }
            ensure!(data.limit() > 0, "it unpacks to more than 4 GiB");
            tar.rewind()?;
            return Ok((Files::of_tar(tar)?, control));
        }
    }
    bail!("it is cut short; download it again")
}

/// Packs the kernel, its configuration and the needed modules into a tar file.
fn select(files: &Files, control: &[u8]) -> anyhow::Result<Vec<u8>> {
    let name = files.names().find(|name| name.starts_with(KERNEL));
    let name = name.with_context(|| match kernel_dependency(control) {
        Some(package) => {
            format!("it holds no kernel; get the package {package:?}, which it depends on")
        }
        None => format!("it holds no kernel; {}", super::GET_A_PACKAGE),
    })?;
    let kernel = files.read(name)?;
    let release = super::release_in(&kernel)
        .context("its kernel is not for x86-64; get the package for amd64")?;
    let mut tar = tar::Builder::new(Vec::new());
    let mut add = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, bytes)
    };
    let needs = Needs { network: true, volumes: false, spare_drivers: true };
    for module in modules::select(files, Some(&release), needs)? {
        add(&format!("{}.ko", module.name), &module.bytes)?;
    }
    add(BUILT_IN_LIST, &files.read(BUILT_IN_LIST).unwrap_or_default())?;
    if let Ok(config) = files.read(&format!("config-{release}")) {
        add("config", &config)?;
    }
    add(KERNEL, &kernel)?;
    Ok(tar.into_inner()?)
}

/// The kernel package that this one depends on. A metapackage such as `linux-image-cloud-amd64` is
/// empty, and depends on the package of the latest kernel. `control` is a tar file, in which the
/// control file can be searched as plain text.
fn kernel_dependency(control: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(control);
    let dependencies = text.lines().find_map(|line| line.strip_prefix("Depends: "))?;
    dependencies.split([' ', ',']).find(|word| word.starts_with("linux-image-")).map(Into::into)
}
