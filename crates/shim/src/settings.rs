//! The shim's config file, which a node need not have.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_image::{MAX_SCRATCH, MIN_SCRATCH};
use ebb_units::Size;
use serde::Deserialize;

const FILE: &str = "/etc/ebb/containerd.toml";
/// Where an installation puts the kernel that it has brought.
pub const INSTALLED_KERNEL: &str = "/var/lib/ebb-pods/kernel.deb";
const DEFAULT_CACHE: &str = "/var/lib/ebb-pods/cache";
const DEFAULT_MEMORY: Size = Size::mib(8 << 10);
const DEFAULT_CPUS: u8 = 4;
const DEFAULT_SCRATCH: Size = Size::mib(32 << 10);

pub struct Settings {
    /// A kernel or its Debian package. `None` stands for the host's own.
    pub kernel: Option<PathBuf>,
    pub cache: PathBuf,
    /// The most memory and CPUs for a pod that has no limit on them.
    pub memory: Size,
    pub cpus: u8,
    pub scratch: Size,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    kernel: Option<PathBuf>,
    cache: Option<PathBuf>,
    memory: Option<String>,
    cpus: Option<NonZeroU8>,
    scratch: Option<String>,
}

impl Settings {
    pub fn read() -> anyhow::Result<Self> {
        Self::read_from(FILE.as_ref())
    }

    fn read_from(path: &Path) -> anyhow::Result<Self> {
        let read = || match path.try_exists()? {
            true => Self::new(toml::from_str(&ebb_control::config::read_text(path)?)?),
            false => Self::new(Written::default()),
        };
        read().with_context(|| format!("cannot use the config file {path:?}"))
    }

    fn new(written: Written) -> anyhow::Result<Self> {
        let size = |key: &str, text: Option<String>, default| {
            text.map_or(Ok(default), |text| text.parse())
                .with_context(|| format!("{key} is not valid"))
        };
        for path in written.kernel.iter().chain(&written.cache) {
            ensure!(path.is_absolute(), "the path {path:?} is not absolute");
        }
        if let Some(path) = &written.kernel {
            path.metadata().with_context(|| format!("cannot find the kernel {path:?}"))?;
        }
        let installed = || Some(PathBuf::from(INSTALLED_KERNEL)).filter(|path| path.exists());
        let scratch = size("scratch", written.scratch, DEFAULT_SCRATCH)?;
        ensure!(
            (MIN_SCRATCH..=MAX_SCRATCH).contains(&scratch),
            "scratch is from {MIN_SCRATCH} to {MAX_SCRATCH}"
        );
        Ok(Self {
            kernel: written.kernel.or_else(installed),
            cache: written.cache.unwrap_or(DEFAULT_CACHE.into()),
            memory: size("memory", written.memory, DEFAULT_MEMORY)?,
            cpus: written.cpus.map_or(DEFAULT_CPUS, NonZeroU8::get),
            scratch,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_optional_and_a_mistake_in_it_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("containerd.toml");
        assert_eq!(Settings::read_from(&path).unwrap().memory, DEFAULT_MEMORY);
        let read = |text: &str| {
            std::fs::write(&path, text).unwrap();
            Settings::read_from(&path).map_err(|error| format!("{error:#}"))
        };
        let settings = read("\u{feff}memory = \"2Gi\"\r\ncpus = 2\r\n").unwrap();
        assert_eq!((settings.memory, settings.cpus), (Size::mib(2048), 2));
        for (text, cause) in [
            ("cpu = 2", "unknown field `cpu`"),
            ("scratch = '1M'", "scratch is from"),
            ("kernel = '/nowhere'", "cannot find the kernel"),
            ("cache = 'here'", "not absolute"),
        ] {
            assert!(read(text).err().unwrap().contains(cause), "{text}");
        }
    }
}
