//! Snapshots: a state file and a memory file. `docs/snapshots.md` describes both.
//!
//! Firecracker's routes name the two `files`, which the VMM writes itself. `ebb snapshot` takes a `stream` from
//! the VMM and writes a [`folder`], so that a guest of `ebb run` need not be allowed to create files.

mod disk_copy;
pub(crate) mod files;
pub mod folder;
mod format;
pub(crate) mod stream;

use std::io;

use anyhow::ensure;
use ebb_machine::{MachineConfig, MachineState};
use ebb_memory::Backing;
use ebb_units::Size;
use serde::{Deserialize, Serialize};

pub use self::format::FORMAT_VERSION;
use crate::{Config, Vm};

/// The contents of a state file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// A random number, which the memory file repeats.
    id: [u8; 16],
    /// The machine's configuration.
    pub config: MachineConfig,
    balloon_target_bytes: u64,
    statistics_interval_s: Option<u16>,
    min_memory_bytes: u64,
    weight: u32,
    /// The machine's state.
    pub machine: MachineState,
}

impl Snapshot {
    /// Saves a paused VM. `write` gets the parts of the memory file that are not holes.
    fn take(vm: &Vm, mut write: impl FnMut(u64, &[u8]) -> io::Result<()>) -> anyhow::Result<Self> {
        ensure!(!vm.machine.is_running(), "the guest is running; pause it first");
        let (config, mut id) = (vm.current_config(), [0; 16]);
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        let machine = vm.machine.save(&config.machine, &mut write)?;
        write(config.machine.memory.size, &format::trailer(id))?;
        Ok(Self {
            id,
            config: config.machine,
            balloon_target_bytes: config.balloon_target.0,
            statistics_interval_s: config.statistics_interval,
            min_memory_bytes: config.min_memory.0,
            weight: config.weight,
            machine,
        })
    }

    /// The configuration of a clone. Its memory is private, whatever the parent's was.
    pub fn clone_config(&self) -> Config {
        let mut machine = self.config.clone();
        machine.memory.fault_around = 0;
        if machine.memory.backing != Backing::Small {
            machine.memory.backing = Backing::Thp;
        }
        Config {
            name: ebb_api::Name::generate(),
            firecracker_id: None,
            tracks_dirty_pages: false,
            balloon_target: Size(self.balloon_target_bytes.min(machine.memory.size)),
            statistics_interval: self.statistics_interval_s.filter(|&seconds| seconds > 0),
            min_memory: Size(self.min_memory_bytes.min(machine.memory.size)),
            weight: self.weight.max(1),
            machine,
        }
    }
}
