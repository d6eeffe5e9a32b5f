//! Everything that describes a guest, checked and with its defaults filled in.

mod devices;
mod file;
mod merge;

use std::path::PathBuf;
use std::str::FromStr;

use ebb_api::Name;
use ebb_balloon::Offer;
use ebb_guest::Spec;
use ebb_memory::Options;
use ebb_units::Size;

pub use self::devices::{Disk, Interface};

pub const MAX_CPUS: u8 = 32;
/// Disks and interfaces together. Each takes one of the I/O APIC's lines.
const MAX_DEVICES: usize = 16;

pub struct Config {
    pub name: Name,
    pub boot: Boot,
    pub memory: Options,
    pub cpus: u8,
    pub cpu_features: Vec<CpuFeature>,
    pub balloon: Offer,
    /// What the balloon holds from the start.
    pub balloon_target: Size,
    /// Seconds between requests for statistics, or `None` to ask only when they are wanted.
    pub statistics_interval: Option<u16>,
    /// What the policy leaves the guest at least.
    pub min_memory: Size,
    pub weight: u32,
    /// Whether the guest's kernel text and the monitor's are kept in memory.
    pub locks_code: bool,
    pub disks: Vec<Disk>,
    pub root: Option<Root>,
    pub interfaces: Vec<Interface>,
}

pub enum Boot {
    BuiltIn(Workload),
    Kernel { kernel: PathBuf, initrd: Option<PathBuf>, command_line: String },
}

/// A CPU feature that a guest gets only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuFeature {
    /// VMX or SVM, for a hypervisor in the guest.
    Nested,
    /// Performance counters.
    Pmu,
    /// UMWAIT and TPAUSE, with which a guest can put a host CPU to sleep.
    Waitpkg,
    /// Intel's matrix extensions.
    Amx,
}

impl CpuFeature {
    pub const ALL: [Self; 4] = [Self::Nested, Self::Pmu, Self::Waitpkg, Self::Amx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nested => "nested",
            Self::Pmu => "pmu",
            Self::Waitpkg => "waitpkg",
            Self::Amx => "amx",
        }
    }
}

/// The first disk holds the root file system.
pub struct Root {
    pub partuuid: Option<String>,
}

/// A workload of the built-in guest.
#[derive(Clone)]
pub struct Workload {
    /// As the guest will read it: one word.
    pub text: String,
    pub spec: Spec,
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spec = Spec::parse(text).map_err(|error| error.to_string())?;
        Ok(Self { text: text.split_whitespace().collect(), spec })
    }
}

impl Config {
    /// A guest with one vCPU, and no device but the balloon.
    pub fn plain(boot: Boot, memory: Options) -> Self {
        Self {
            name: Name::generate(),
            boot,
            memory,
            cpus: 1,
            cpu_features: Vec::new(),
            balloon: Offer::default(),
            balloon_target: Size(0),
            statistics_interval: None,
            min_memory: Size(0),
            weight: 1,
            locks_code: false,
            disks: Vec::new(),
            root: None,
            interfaces: Vec::new(),
        }
    }

    /// The words that tell Linux where its root is, each followed by a space.
    pub fn root_arguments(&self) -> String {
        let Some((root, disk)) = self.root.as_ref().zip(self.disks.first()) else {
            return String::new();
        };
        let device =
            root.partuuid.as_ref().map_or("/dev/vda".into(), |uuid| format!("PARTUUID={uuid}"));
        format!("root={device} {} ", if disk.is_read_only { "ro" } else { "rw" })
    }

    fn check(&self) -> Result<(), String> {
        self.memory.check().map_err(|error| error.to_string())?;
        let (size, devices) = (Size(self.memory.size), self.disks.len() + self.interfaces.len());
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            return Err(format!(
                "a guest cannot have {} vCPUs; give it from 1 to {MAX_CPUS}",
                self.cpus
            ));
        }
        if devices > MAX_DEVICES {
            return Err(format!(
                "{devices} disks and interfaces are too many; give at most {MAX_DEVICES} in all"
            ));
        }
        if self.balloon_target > size {
            return Err(format!(
                "a balloon of {} does not fit in {size}; lower balloon.amount_mib",
                self.balloon_target
            ));
        }
        if self.min_memory > size {
            return Err(format!(
                "a minimum of {} is more than the guest's {size}; lower --min-memory",
                self.min_memory
            ));
        }
        match &self.boot {
            Boot::BuiltIn(workload) if size < workload.spec.memory_needed() => Err(format!(
                "{size} of memory is too little for the workload; use --memory {}M or more, or a smaller size",
                workload.spec.memory_needed().0.div_ceil(Size::mib(1).0),
            )),
            _ => Ok(()),
        }
    }
}
