//! Choosing the modules that a guest needs. This needs no `modules.dep`, which a package lacks
//! until it is installed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, bail, ensure};
use ebb_files::decompressed;

use super::files::Files;

pub const BUILT_IN_LIST: &str = "modules.builtin";
/// Some kernels have this driver as a module. It is not among the dependencies of the file systems,
/// which ask for it only when they are mounted.
const CHECKSUM_DRIVER: &str = "crc32c_generic";
const ENTROPY_DRIVER: &str = "virtio_rng";
const NETWORK_DRIVER: &str = "virtio_net";
/// The drivers that a guest needs, in the order in which they are loaded. The checksum and entropy
/// drivers are optional.
pub const DRIVERS: [&str; 12] = [
    CHECKSUM_DRIVER,
    "virtio_mmio",
    "virtio_balloon",
    "nd_pmem",
    "virtio_pmem",
    "virtio_blk",
    "ext4",
    "erofs",
    "overlay",
    "vmw_vsock_virtio_transport",
    NETWORK_DRIVER,
    ENTROPY_DRIVER,
];
const MAX_MODULE_BYTES: u64 = 256 << 20;

/// A module, uncompressed.
pub struct Module {
    pub name: String,
    pub bytes: Vec<u8>,
}

struct Selection<'a> {
    files: &'a Files,
    release: Option<&'a str>,
    /// The file of each module.
    file_names: BTreeMap<String, &'a str>,
    /// The drivers that are built in, or have been looked for.
    seen: BTreeSet<String>,
    missing: Vec<String>,
    /// Each module comes after those that it depends on.
    ordered: Vec<Module>,
}

/// The name of the module in a file such as `kernel/fs/erofs/erofs.ko.xz`.
fn module_name(path: &str) -> Option<String> {
    Some(path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"))
}

/// A field of a module's `.modinfo` section.
fn field<'a>(module: &'a [u8], name: &str) -> Option<&'a str> {
    let key = format!("\0{name}=");
    let value = &module[memchr::memmem::find(module, key.as_bytes())? + key.len()..];
    std::ffi::CStr::from_bytes_until_nul(value).ok()?.to_str().ok()
}

/// Returns the modules to load, each after its dependencies. `release` is the kernel's release, if
/// that is known.
pub fn select(
    files: &Files,
    release: Option<&str>,
    has_network: bool,
) -> anyhow::Result<Vec<Module>> {
    let built_in = files.read(BUILT_IN_LIST).unwrap_or_default();
    let mut selection = Selection {
        files,
        release,
        file_names: files.names().filter_map(|name| Some((module_name(name)?, name))).collect(),
        seen: String::from_utf8_lossy(&built_in).lines().filter_map(module_name).collect(),
        missing: Vec::new(),
        ordered: Vec::new(),
    };
    for name in DRIVERS {
        let is_wanted = match name {
            CHECKSUM_DRIVER | ENTROPY_DRIVER => selection.file_names.contains_key(name),
            NETWORK_DRIVER => has_network,
            _ => true,
        };
        if is_wanted {
            selection.add(name)?;
        }
    }
    let plural = if selection.missing.len() == 1 { "" } else { "s" };
    ensure!(
        selection.missing.is_empty(),
        "it lacks the driver{plural} {}; {}",
        selection.missing.join(", ").escape_debug(),
        super::GET_A_PACKAGE
    );
    Ok(selection.ordered)
}

impl Selection<'_> {
    fn add(&mut self, name: &str) -> anyhow::Result<()> {
        if !self.seen.insert(name.into()) {
            return Ok(());
        }
        let Some(file_name) = self.file_names.remove(name) else {
            self.missing.push(name.into());
            return Ok(());
        };
        let mut bytes = Vec::new();
        decompressed(&self.files.read(file_name)?[..])
            .and_then(|module| module.take(MAX_MODULE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot unpack {file_name:?}"))?;
        anyhow::ensure!(
            bytes.len() as u64 <= MAX_MODULE_BYTES,
            "{file_name:?} unpacks to over 256 MiB"
        );
        let built_for = field(&bytes, "vermagic").and_then(|magic| magic.split(' ').next());
        if let Some(built_for) = built_for
            && let Some(release) = self.release
            && built_for != release
        {
            bail!(
                "they are for Linux {built_for:?}, and the kernel is {release:?}; give --modules the kernel's own"
            );
        }
        for dependency in field(&bytes, "depends").unwrap_or_default().split_terminator(',') {
            self.add(&dependency.replace('-', "_"))?;
        }
        self.ordered.push(Module { name: name.into(), bytes });
        Ok(())
    }
}
