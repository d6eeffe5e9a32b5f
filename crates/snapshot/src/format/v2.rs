//! Format 2. Each device has an ID and its own state, and each image is recorded with its device.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;

use ebb_files::Contents;
use serde::{Deserialize, Serialize};

use super::common::*;
use super::device::{DeviceId, DeviceState};
use crate::Fingerprint;

/// The contents of a state file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// A random number that the memory file repeats, so that files of two snapshots cannot be mixed.
    pub id: [u8; 16],
    /// The operator's target for the balloon.
    pub balloon_target_bytes: u64,
    /// The time between requests for the guest's statistics.
    pub statistics_interval_s: Option<u16>,
    /// The least host memory that the policy leaves the guest.
    pub min_memory_bytes: u64,
    /// The guest's share of a tight budget.
    pub weight: u32,
    /// Whether `ebb snapshot` wrote it. The paths of the writable disks and of the root image are
    /// then relative to the snapshot's folder.
    pub is_in_folder: bool,
    /// The protocol version of ebb's init, if the guest runs that.
    pub init_version: Option<u32>,
    /// The checksum of the memory file. See [`Image::contents`] for when it is absent.
    pub memory_contents: Option<Contents>,
    /// The virtual hardware.
    pub machine: Machine,
}

/// All of a machine but the contents of its RAM and of its images.
#[derive(Clone, Serialize, Deserialize)]
pub struct Machine {
    /// What the machine is built from.
    pub config: Config,
    /// The interrupt controllers, the clocks and the legacy devices.
    pub platform: Platform,
    /// Each vCPU's registers.
    pub vcpus: Vec<Vcpu>,
    /// The virtio devices, in the order of their addresses.
    pub devices: Vec<Device>,
    /// The 2 MiB blocks of guest physical memory that have data in the memory file.
    pub live_blocks: Vec<Range<u32>>,
    /// The guest physical addresses of the kernel's text, if they are known.
    pub kernel_text: Option<Range<u64>>,
}

/// A virtio device.
#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    /// Which of the machine's devices it is.
    pub id: DeviceId,
    /// Its registers and its queue positions.
    pub transport: Transport,
    /// Any further state.
    pub state: Option<DeviceState>,
}

/// A machine's configuration.
#[derive(Clone, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each field is documented on the VMM's `MachineConfig`")]
pub struct Config {
    pub boot: Boot,
    pub memory: Memory,
    pub cpus: u8,
    pub has_smt: bool,
    pub cpu_features: Vec<CpuFeature>,
    #[serde(default)]
    pub cpu_template: CpuTemplate,
    pub balloon: BalloonFeatures,
    pub locks_code: bool,
    pub disks: Vec<Disk>,
    pub pmem: Vec<Pmem>,
    pub root: Option<Root>,
    pub interfaces: Vec<Interface>,
    pub mmds: Option<Mmds>,
    pub vsock: Option<Vsock>,
    pub entropy_limit: RateLimit,
}

/// The metadata service's configuration. Its data is not saved.
#[derive(Clone, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each field is documented on the VMM's `Mmds`")]
pub struct Mmds {
    pub address: Ipv4Addr,
    pub requires_token: bool,
    pub is_always_text: bool,
    pub interfaces: Vec<String>,
}

/// The changes that a CPU template has made.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CpuTemplate {
    /// The name of a static template.
    pub name: Option<String>,
    /// Each leaf's number, subleaf and flags, and the mask and the value for EAX to EDX.
    pub leaves: Vec<([u32; 3], [[u64; 2]; 4])>,
    /// Each MSR's index, with its mask and its value.
    pub msrs: Vec<(u32, [u64; 2])>,
    /// The capabilities that KVM must have.
    pub capabilities: Vec<u32>,
}

/// A virtio-blk device's configuration.
#[derive(Clone, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each field is documented on the VMM's `Disk`")]
pub struct Disk {
    pub id: String,
    pub image: Image,
    pub is_read_only: bool,
    pub is_direct: bool,
    pub offers_flush: bool,
    pub offers_discard: bool,
    pub block_size: Option<u32>,
    pub topology: Option<Topology>,
    pub rate_limit: RateLimit,
}

/// A virtio-pmem device's configuration.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pmem {
    /// The `id` in the API.
    pub id: String,
    /// The file that the guest has mapped.
    pub image: Image,
}

/// The file behind a disk or a pmem device.
#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    /// Where the file is.
    pub path: PathBuf,
    /// Which file it was.
    pub fingerprint: Fingerprint,
    /// Its checksum. The process that writes the state file adds this, so it is absent in what a
    /// VMM streams. A snapshot of format 1 may have none either.
    pub contents: Option<Contents>,
}
