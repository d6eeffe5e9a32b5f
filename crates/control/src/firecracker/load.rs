//! `PUT /snapshot/load`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use ebb_api::firecracker::{BackendType, ClonePages, LoadSnapshot};
use ebb_machine::SnapshotSource;
use ebb_memory::Backing;
use ebb_snapshot::{Opened, pair};

use super::Unsupported;
use crate::Config;

/// The files that a request names.
pub fn files(request: &LoadSnapshot) -> Vec<&Path> {
    let backend = request.mem_backend.as_ref().map(|backend| &backend.backend_path);
    [&request.snapshot_path]
        .into_iter()
        .chain(backend)
        .chain(&request.mem_file_path)
        .map(AsRef::as_ref)
        .collect()
}

/// Opens the state file and the memory file, and returns the clone's configuration and its saved
/// state.
pub fn open(request: &LoadSnapshot) -> anyhow::Result<(Config, SnapshotSource)> {
    let memory = match (&request.mem_file_path, &request.mem_backend) {
        (None, Some(backend)) if backend.backend_type == BackendType::Uffd => {
            bail!(Unsupported::Uffd)
        }
        (None, Some(backend)) => &backend.backend_path,
        (Some(path), None) => path,
        _ => bail!("give one of mem_backend and mem_file_path"),
    };
    ensure!(request.huge_pages != Some(ClonePages::Hugetlb), Unsupported::HugetlbClones);
    let Opened { snapshot, memory } =
        pair::open(&request.snapshot_path, memory, Config::check_snapshot)?;
    let mut config = Config::of_clone(&snapshot)?;
    config.tracks_dirty_pages =
        request.track_dirty_pages.or(request.enable_diff_snapshots) == Some(true);
    let machine = &mut config.machine;
    match request.huge_pages {
        Some(ClonePages::None) => machine.memory.backing = Backing::Small,
        Some(ClonePages::Transparent) => machine.memory.backing = Backing::Thp,
        _ => {}
    }
    for change in request.network_overrides.iter().flatten() {
        let interface =
            machine.interfaces.iter_mut().find(|interface| interface.id == change.iface_id);
        let interface = interface
            .with_context(|| format!("the snapshot has no interface {:?}", change.iface_id))?;
        interface.tap.clone_from(&change.host_dev_name);
    }
    if let Some(change) = &request.vsock_override {
        let vsock = machine
            .vsock
            .as_mut()
            .context("the snapshot has no vsock device; leave out vsock_override")?;
        vsock.path.clone_from(&change.uds_path);
    }
    let advances_clock = request.clock_realtime == Some(true);
    Ok((
        config,
        SnapshotSource { state: snapshot.machine, memory, advances_clock, is_template: false },
    ))
}
