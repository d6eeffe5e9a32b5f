//! The description of a machine.

mod devices;
mod saved;

use std::path::PathBuf;
use std::str::FromStr;

use ebb_balloon::OfferedFeatures;
use ebb_guest::Spec;
use ebb_memory::Options;
use ebb_share::Volume;
use ebb_units::Size;

pub use self::devices::{
    Disk, Interface, Mac, Mmds, PmemImage, RateLimit, TokenBucket, Topology, Vsock,
};
use crate::arch::{CpuFeature, CpuTemplate};

/// The most vCPUs that a machine can have.
pub const MAX_CPUS: u8 = 32;
/// The most disks, pmem images, interfaces and vsock devices together. Each takes one of the I/O
/// APIC's IRQs, and all the volumes together take one.
pub const MAX_DEVICES: usize = 16;

/// Everything that a machine is built from.
#[derive(Clone)]
pub struct MachineConfig {
    /// The kernel or built-in workload to boot.
    pub boot: Boot,
    /// The size, backing and discard options of guest RAM.
    pub memory: Options,
    /// The number of vCPUs.
    pub cpus: u8,
    /// Whether the vCPUs appear as two threads on each core, rather than one.
    pub has_smt: bool,
    /// The optional CPU features that the guest gets.
    pub cpu_features: Vec<CpuFeature>,
    /// Changes to what the vCPUs say of themselves.
    pub cpu_template: CpuTemplate,
    /// The optional features that the balloon offers.
    pub balloon: OfferedFeatures,
    /// Whether the guest's kernel text and the VMM's own code are locked in memory.
    pub locks_code: bool,
    /// The disks, in the order `/dev/vda`, `/dev/vdb` and so on.
    pub disks: Vec<Disk>,
    /// The pmem images, in the order `/dev/pmem0`, `/dev/pmem1` and so on.
    pub pmem: Vec<PmemImage>,
    /// The device that holds the root file system, if any does.
    pub root: Option<Root>,
    /// The virtio-net devices.
    pub interfaces: Vec<Interface>,
    /// The metadata service, if the guest has one.
    pub mmds: Option<Mmds>,
    /// The vsock device, if the guest has one.
    pub vsock: Option<Vsock>,
    /// The host's folders and files that the guest shares. A machine that has any cannot be saved.
    pub volumes: Vec<Volume>,
    /// The rate limit of the entropy device. The built-in guest has no such device.
    pub entropy_limit: RateLimit,
    /// Whether the firmware also lists the device slots that are empty, so that the guest can find
    /// a device that a clone has there.
    pub lists_empty_slots: bool,
}

/// What a machine boots.
#[derive(Clone)]
pub enum Boot {
    /// The built-in guest.
    BuiltIn(Workload),
    /// A kernel from a file.
    Kernel {
        /// A bzImage or an ELF image.
        kernel: PathBuf,
        /// The kernel's initial RAM disk.
        initrd: Option<PathBuf>,
        /// The kernel's command line, as the user gave it.
        command_line: String,
    },
}

/// Where the root file system is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Root {
    /// On the first disk.
    Disk {
        /// The partition, or `None` for the whole disk.
        partuuid: Option<String>,
    },
    /// On the first pmem image.
    Pmem,
}

/// A workload of the built-in guest.
#[derive(Clone)]
pub struct Workload {
    /// The workload's description with its spaces removed, for the guest's command line.
    pub text: String,
    /// The parsed form of that text.
    pub spec: Spec,
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spec = Spec::parse(text).map_err(|error| error.to_string())?;
        Ok(Self { text: text.split_whitespace().collect(), spec })
    }
}

impl MachineConfig {
    /// A guest with one vCPU, and none of the optional devices.
    pub fn plain(boot: Boot, memory: Options) -> Self {
        Self {
            boot,
            memory,
            cpus: 1,
            has_smt: false,
            cpu_features: Vec::new(),
            cpu_template: CpuTemplate::default(),
            balloon: OfferedFeatures::default(),
            locks_code: false,
            disks: Vec::new(),
            pmem: Vec::new(),
            root: None,
            interfaces: Vec::new(),
            mmds: None,
            vsock: None,
            volumes: Vec::new(),
            entropy_limit: RateLimit::default(),
            lists_empty_slots: false,
        }
    }

    /// The kernel parameters that tell Linux where its root is, each followed by a space.
    pub(crate) fn root_arguments(&self) -> String {
        match (&self.root, self.disks.first()) {
            (Some(Root::Pmem), _) => "root=/dev/pmem0 ro rootflags=dax ".into(),
            (Some(Root::Disk { partuuid }), Some(disk)) => {
                let device =
                    partuuid.as_ref().map_or("/dev/vda".into(), |uuid| format!("PARTUUID={uuid}"));
                format!("root={device} {} ", if disk.is_read_only { "ro" } else { "rw" })
            }
            _ => String::new(),
        }
    }

    /// The number of devices that count against [`MAX_DEVICES`].
    pub fn device_count(&self) -> usize {
        let single = usize::from(self.vsock.is_some()) + usize::from(!self.volumes.is_empty());
        self.disks.len() + self.pmem.len() + self.interfaces.len() + single
    }

    /// Whether an interface is on the user-mode network.
    pub fn has_user_network(&self) -> bool {
        self.interfaces.iter().any(Interface::is_user)
    }

    /// The names of the interfaces' taps, in order.
    pub fn taps(&self) -> impl Iterator<Item = &str> {
        self.interfaces.iter().filter(|one| !one.is_user()).map(|one| one.tap.as_str())
    }

    /// Refuses a machine that cannot be built, with a message that names the remedy.
    pub fn check(&self) -> Result<(), String> {
        self.memory.check().map_err(|error| error.to_string())?;
        let size = Size(self.memory.size);
        let devices = self.device_count();
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            return Err(format!(
                "a guest cannot have {} vCPUs; give it from 1 to {MAX_CPUS}",
                self.cpus
            ));
        }
        if self.has_smt && self.cpus > 1 && !self.cpus.is_multiple_of(2) {
            return Err(format!("smt needs 1 vCPU or an even number, and not {}", self.cpus));
        }
        if let Some(Vsock { cid, .. }) = self.vsock
            && (cid < Vsock::FIRST_CID || cid == u32::MAX)
        {
            return Err(format!(
                "the guest_cid {cid} is reserved; use one from {}",
                Vsock::FIRST_CID
            ));
        }
        self.check_mmds()?;
        if devices > MAX_DEVICES {
            return Err(format!(
                "{devices} disks, pmem images, interfaces and vsock devices are too many; give at most {MAX_DEVICES} in all"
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

    fn check_mmds(&self) -> Result<(), String> {
        let Some(Mmds { settings, interfaces }) = &self.mmds else { return Ok(()) };
        settings.check()?;
        if interfaces.is_empty() {
            return Err("MMDS is on no interface; name one in its network_interfaces".into());
        }
        let is_tap =
            |id: &String| self.interfaces.iter().any(|one| one.id == *id && !one.is_user());
        match interfaces.iter().find(|&id| !is_tap(id)) {
            Some(id) => Err(format!("there is no interface {id:?} for MMDS; add it first")),
            None => Ok(()),
        }
    }
}
