//! Format 1, which is only read. It identifies devices and images by their places in lists.

use std::ops::Range;
use std::path::PathBuf;

use ebb_files::Contents;
use serde::{Deserialize, Serialize};

use super::common::*;
use crate::Fingerprint;

#[derive(Deserialize)]
pub struct Snapshot {
    pub id: [u8; 16],
    pub config: Config,
    pub balloon_target_bytes: u64,
    pub statistics_interval_s: Option<u16>,
    pub min_memory_bytes: u64,
    pub weight: u32,
    #[serde(default)]
    pub is_in_folder: bool,
    #[serde(default)]
    pub has_init: bool,
    pub checksums: Option<Checksums>,
    pub machine: Machine,
}

#[derive(Deserialize)]
pub struct Checksums {
    pub memory: Contents,
    /// For each disk, and then for each pmem device.
    pub images: Vec<Contents>,
}

#[derive(Deserialize)]
pub struct Config {
    pub boot: Boot,
    pub memory: Memory,
    pub cpus: u8,
    pub has_smt: bool,
    pub cpu_features: Vec<CpuFeature>,
    pub balloon: BalloonFeatures,
    pub locks_code: bool,
    pub disks: Vec<Disk>,
    pub pmem: Vec<Pmem>,
    pub root: Option<Root>,
    pub interfaces: Vec<Interface>,
    pub vsock: Option<Vsock>,
    pub entropy_limit: RateLimit,
}

#[derive(Deserialize)]
pub struct Disk {
    pub id: String,
    pub path: PathBuf,
    pub is_read_only: bool,
    pub is_direct: bool,
    pub offers_flush: bool,
    pub offers_discard: bool,
    pub block_size: Option<u32>,
    pub topology: Option<Topology>,
    pub rate_limit: RateLimit,
}

#[derive(Deserialize)]
pub struct Pmem {
    pub id: String,
    pub path: PathBuf,
}

#[derive(Deserialize)]
pub struct Machine {
    pub platform: Platform,
    pub vcpus: Vec<Vcpu>,
    /// The balloon, the disks, the pmem devices, the interfaces, the entropy device of a guest that
    /// has booted a kernel file, and the vsock device, in that order.
    pub devices: Vec<Transport>,
    pub balloon: Balloon,
    /// For each disk, and then for each pmem device.
    pub images: Vec<Fingerprint>,
    pub live_blocks: Vec<Range<u32>>,
    pub kernel_text: Option<Range<u64>>,
}

/// The file also has `must_tell_host`, which is not read: the transport's features say the same.
#[derive(Serialize, Deserialize)]
pub struct Balloon {
    config_space: [u8; 16],
    held_statistics_buffer: Option<u16>,
    ledger: Vec<(u32, [u64; 8])>,
}
