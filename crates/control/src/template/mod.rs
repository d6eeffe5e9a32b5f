//! Templates. A template is a guest of ebb's init that has booted, and is saved before it learns
//! anything of a job.
//!
//! Its file has the guest's RAM, as a snapshot's memory file does, and then the machine's state as
//! JSON. Only the build of ebb that has written it reads it, so the format has no version.

mod make;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::Context;
use ebb_machine::arch::{CpuFeature, ram_ranges};
use ebb_machine::{Boot, SnapshotSource};
use ebb_memory::{Backing, GuestRam};
use serde::{Deserialize, Serialize};

pub use self::make::make;
use crate::Config;

/// The settings that a guest's kernel reads as it boots. A clone can differ from its template in
/// all the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shape {
    /// The size of the RAM.
    pub memory_bytes: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    cpu_features: Vec<String>,
    has_reporting: bool,
    command_line: String,
}

/// What a template is made from.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    /// The machine.
    pub shape: Shape,
    /// The kernel to boot.
    pub kernel: PathBuf,
    /// The initramfs with ebb's init.
    pub initramfs: PathBuf,
    /// The root image.
    pub image: PathBuf,
    /// The disk with the kernel's modules.
    pub modules: Option<PathBuf>,
}

impl Shape {
    /// Returns `None` for a machine that cannot be saved, or whose kind of RAM a clone cannot have.
    pub fn of(config: &Config) -> Option<Self> {
        let machine = &config.machine;
        let Boot::Kernel { command_line, .. } = &machine.boot else { return None };
        let is_clonable = matches!(machine.memory.backing, Backing::Thp | Backing::Small)
            && machine.memory.fault_around == 0
            && [CpuFeature::Nested, CpuFeature::Amx]
                .iter()
                .all(|one| !machine.cpu_features.contains(one));
        is_clonable.then(|| Self {
            memory_bytes: machine.memory.size,
            cpus: machine.cpus,
            cpu_features: machine.cpu_features.iter().map(ToString::to_string).collect(),
            has_reporting: machine.balloon.reporting,
            command_line: command_line.clone(),
        })
    }
}

/// Checks that a new template can be mapped. On tmpfs, that also takes the room for its holes, which
/// a clone could be refused when it is too late to boot instead.
pub fn check(file: &File, config: &Config) -> anyhow::Result<()> {
    let SnapshotSource { state, .. } = open(file.try_clone()?, config)?;
    let memory = config.machine.memory;
    Ok(GuestRam::with_layout(memory, ram_ranges(memory.size))?
        .map_snapshot(file, &state.live_blocks)?)
}

/// Reads the state from a template's file.
pub(crate) fn open(mut file: File, config: &Config) -> anyhow::Result<SnapshotSource> {
    let mut json = Vec::new();
    file.seek(SeekFrom::Start(config.machine.memory.size))?;
    file.read_to_end(&mut json)?;
    let state = serde_json::from_slice(&json).context("the template's state is not valid")?;
    Ok(SnapshotSource { state, memory: file, advances_clock: false, is_template: true })
}
