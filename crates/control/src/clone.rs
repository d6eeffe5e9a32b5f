//! The configuration of a clone: that of its snapshot, with the user's overrides.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ebb_api::Name;
use ebb_init::Feature;
use ebb_machine::{Mac, MachineConfig, SnapshotSource};
use ebb_memory::Backing;
use ebb_snapshot::folder::{DiskCopies, Folder};
use ebb_snapshot::{ImageRole, Opened, Snapshot};
use ebb_units::Size;

use crate::config::{Config, InvalidConfig, Origin};

/// The settings in which a clone differs from its snapshot. `None`, or an empty list, keeps the
/// snapshot's setting.
#[derive(Default)]
#[expect(missing_docs, reason = "see the fields of `Config` and `MachineConfig`")]
pub struct Overrides {
    pub name: Option<Name>,
    /// The paths at which to create the clone's copies of the writable disks. The scratch disk may
    /// be left out.
    pub disks: Vec<PathBuf>,
    /// Whether what the clone writes to its disks may be thrown away when it ends.
    pub is_ephemeral: bool,
    /// The tap and the MAC address for each network interface, in order. Only ebb's init can tell a
    /// guest of its new address.
    pub taps: Vec<(String, Mac)>,
    /// A snapshot stores no such settings, so without these the clone reaches nothing.
    pub user_network: Option<ebb_network::Settings>,
    pub vsock: Option<PathBuf>,
    pub min_memory: Option<Size>,
    pub weight: Option<u32>,
    pub locks_code: Option<bool>,
}

impl Config {
    /// Refuses a snapshot from which this release cannot make a clone.
    pub fn check_snapshot(snapshot: &Snapshot) -> anyhow::Result<()> {
        Self::of_clone(snapshot).map(drop)
    }

    /// Makes and validates the configuration of a clone. A clone's RAM is a private mapping,
    /// whatever the saved guest's backing was, so only the backings `small` and `thp` apply.
    pub fn of_clone(snapshot: &Snapshot) -> anyhow::Result<Self> {
        let machine = machine_of_clone(snapshot)
            .map_err(anyhow::Error::msg)
            .context("its machine is not valid")?;
        let init = snapshot.init_version.map(ebb_init::Version::from_number).transpose();
        Ok(Self {
            name: Name::generate(),
            firecracker_id: None,
            tracks_dirty_pages: false,
            cgroup_obstacle: None,
            pod: None,
            init: init.map_err(anyhow::Error::msg)?,
            origin: Origin::Snapshot,
            ephemeral_disks: Vec::new(),
            user_network: ebb_network::Settings::default(),
            balloon_target: Size(snapshot.balloon_target_bytes.min(machine.memory.size)),
            statistics_interval: snapshot.statistics_interval_s.filter(|&seconds| seconds > 0),
            min_memory: Size(snapshot.min_memory_bytes.min(machine.memory.size)),
            weight: snapshot.weight.max(1),
            machine,
        })
    }
}

fn machine_of_clone(snapshot: &Snapshot) -> Result<MachineConfig, String> {
    let mut machine = MachineConfig::from_saved(&snapshot.machine.config)?;
    machine.memory.fault_around = 0;
    if machine.memory.backing != Backing::Small {
        machine.memory.backing = Backing::Thp;
    }
    machine.check()?;
    Ok(machine)
}

/// A snapshot folder that is ready to be restored.
pub struct PreparedClone {
    pub config: Config,
    pub saved: SnapshotSource,
    pub disk_copies: DiskCopies,
}

/// Opens a folder of `ebb snapshot`, verifies it, and copies its writable disks.
pub fn open_folder(path: &Path, overrides: &Overrides) -> anyhow::Result<PreparedClone> {
    let folder = Folder::open(path, Config::check_snapshot)?;
    let copy_paths = overrides.copy_paths(folder.snapshot())?;
    // Verifying and copying can take minutes, so the overrides are validated first, to report a
    // mistake in the flags at once. The configuration is made again afterwards, when the snapshot
    // has the paths of the copies.
    overrides.config(folder.snapshot())?;
    let (Opened { snapshot, memory }, disk_copies) =
        folder.prepare_clone(|disk| copy_paths.get(&disk).cloned())?;

    let mut config = overrides.config(&snapshot)?;
    for (disk, base) in &disk_copies.bases {
        config.machine.disks[*disk].base = Some(base.clone());
    }
    config.ephemeral_disks =
        writable_disks(&snapshot).filter(|disk| !copy_paths.contains_key(disk)).collect();
    let saved = SnapshotSource {
        state: snapshot.machine,
        memory,
        advances_clock: false,
        is_template: false,
    };
    Ok(PreparedClone { config, saved, disk_copies })
}

/// The index of each writable disk among all the disks.
fn writable_disks(snapshot: &Snapshot) -> impl Iterator<Item = usize> {
    snapshot.images().filter_map(|(role, _)| match role {
        ImageRole::WritableDisk(index) => Some(index),
        ImageRole::Cached(_) | ImageRole::ReadOnly => None,
    })
}

impl Overrides {
    /// Returns the snapshot's configuration with these overrides applied.
    fn config(&self, snapshot: &Snapshot) -> anyhow::Result<Config> {
        let mut config = Config::of_clone(snapshot)?;
        let machine = &mut config.machine;
        let taps = self.taps.len();
        let interfaces = machine.interfaces.len();
        ensure!(
            taps == 0 || !machine.has_user_network(),
            "the snapshot's guest is on the user-mode network, and so are its clones; leave out --net"
        );
        if let Some(settings) = &self.user_network {
            ensure!(
                machine.has_user_network(),
                "the snapshot's guest has no user-mode network, so its clones have none; save one that was started with --network user"
            );
            config.user_network = settings.clone();
        }
        ensure!(
            taps == 0 || taps == interfaces,
            "the snapshot has {interfaces} interfaces, and --net names {taps} taps"
        );
        let changes_mac = config.init.is_some_and(|init| init.has(Feature::ChangeMac));
        for (interface, (tap, mac)) in machine.interfaces.iter_mut().zip(&self.taps) {
            ensure!(
                changes_mac || *mac == Mac::for_tap(tap),
                "this snapshot's guest cannot be given another MAC address; leave out mac="
            );
            interface.tap.clone_from(tap);
            interface.mac = if changes_mac { *mac } else { interface.mac };
        }
        if let Some(path) = &self.vsock {
            let vsock = machine.vsock.as_mut();
            let vsock = vsock.context("the snapshot has no vsock device; leave out --vsock")?;
            vsock.path.clone_from(path);
        }
        machine.locks_code = self.locks_code.unwrap_or(machine.locks_code);
        config.name = self.name.clone().unwrap_or(config.name);
        config.weight = self.weight.unwrap_or(config.weight);
        config.min_memory = self.min_memory.unwrap_or(config.min_memory);
        let size = Size(machine.memory.size);
        ensure!(
            config.min_memory <= size,
            "--min-memory is more than the guest's {size}; lower it"
        );
        Ok(config)
    }

    /// The path of the clone's copy of each writable disk, by the disk's index. The copy of a disk
    /// that has no path here is thrown away when the clone ends.
    fn copy_paths(&self, snapshot: &Snapshot) -> anyhow::Result<BTreeMap<usize, PathBuf>> {
        let has_scratch = snapshot.init_version.is_some();
        let writable = writable_disks(snapshot).count();
        let data_disks = writable.saturating_sub(has_scratch.into());
        let plural = if data_disks == 1 { "" } else { "s" };
        let scratch = if has_scratch { " beside its scratch disk" } else { "" };
        let summary = format!("the snapshot has {data_disks} writable disk{plural}{scratch}");
        match self.disks.len() {
            0 if data_disks > 0 && !self.is_ephemeral => bail!(InvalidConfig(format!(
                "{summary}, and what the clone writes there would be lost; give --disk a new file for each, or --ephemeral to throw the writes away"
            ))),
            named if ![0, data_disks, writable].contains(&named) => {
                bail!("{summary}, and --disk names {named}; give one new file for each")
            }
            _ => {}
        }
        for path in &self.disks {
            ensure!(
                path.symlink_metadata().is_err(),
                "cannot create the disk {path:?}, which exists; with --restore, --disk names a new file"
            );
        }
        // A scratch disk comes first, so it gets a path only if every disk has one.
        let named = writable_disks(snapshot).skip(writable - self.disks.len());
        Ok(named.zip(self.disks.iter().cloned()).collect())
    }
}
