//! Choosing the modules that a guest needs. This needs no `modules.dep`, which a package lacks
//! until it is installed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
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
const VOLUME_DRIVER: &str = "virtiofs";
/// The drivers that a guest needs, in the order in which they are loaded. The checksum and entropy
/// drivers are optional.
pub const DRIVERS: [&str; 13] = [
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
    VOLUME_DRIVER,
    ENTROPY_DRIVER,
];
const MAX_MODULE_BYTES: u64 = 256 << 20;

/// The optional devices that a guest needs drivers for.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// A network interface.
    pub network: bool,
    /// virtio-fs.
    pub volumes: bool,
    /// Whether the guest also loads the drivers for those two that it does not need, if its kernel
    /// has them. A template does, for its clones.
    pub spare_drivers: bool,
}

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
pub fn module_name(path: &str) -> Option<String> {
    Some(path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"))
}

/// The values of a field of a module's `.modinfo` section.
pub fn fields<'a>(module: &'a [u8], name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let key = format!("\0{name}=");
    let starts: Vec<_> = memchr::memmem::find_iter(module, &key).map(|at| at + key.len()).collect();
    starts
        .into_iter()
        .filter_map(|at| CStr::from_bytes_until_nul(&module[at..]).ok()?.to_str().ok())
}

/// The names of the modules that a module depends on directly.
pub fn dependencies(module: &[u8]) -> impl Iterator<Item = String> {
    let names = fields(module, "depends").next().unwrap_or_default();
    names.split_terminator(',').map(|name| name.replace('-', "_"))
}

/// Decompresses the file of a module, if it is compressed.
pub fn unpack(file_name: &str, packed: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decompressed(packed)
        .and_then(|module| module.take(MAX_MODULE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot unpack {file_name:?}"))?;
    ensure!(bytes.len() as u64 <= MAX_MODULE_BYTES, "{file_name:?} unpacks to over 256 MiB");
    Ok(bytes)
}

/// Returns the modules to load, each after its dependencies. `release` is the kernel's release, if
/// that is known.
pub fn select(files: &Files, release: Option<&str>, needs: Needs) -> anyhow::Result<Vec<Module>> {
    let built_in = files.read(BUILT_IN_LIST).unwrap_or_default();
    let mut selection = Selection {
        files,
        release,
        file_names: files.names().filter_map(|name| Some((module_name(name)?, name))).collect(),
        seen: String::from_utf8_lossy(&built_in).lines().filter_map(module_name).collect(),
        missing: Vec::new(),
        ordered: Vec::new(),
    };
    let loads_spare = needs.spare_drivers;
    for name in DRIVERS {
        let is_wanted = match name {
            CHECKSUM_DRIVER | ENTROPY_DRIVER => selection.file_names.contains_key(name),
            NETWORK_DRIVER => {
                needs.network || loads_spare && selection.file_names.contains_key(name)
            }
            VOLUME_DRIVER => {
                needs.volumes || loads_spare && selection.file_names.contains_key(name)
            }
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
        let bytes = unpack(file_name, &self.files.read(file_name)?)?;
        let built_for = fields(&bytes, "vermagic").next().and_then(|magic| magic.split(' ').next());
        if let Some(built_for) = built_for
            && let Some(release) = self.release
            && built_for != release
        {
            bail!(
                "they are for Linux {built_for:?}, and the kernel is {release:?}; give --modules the kernel's own"
            );
        }
        dependencies(&bytes).try_for_each(|dependency| self.add(&dependency))?;
        self.ordered.push(Module { name: name.into(), bytes });
        Ok(())
    }
}
