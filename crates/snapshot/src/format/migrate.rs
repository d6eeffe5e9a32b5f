//! The migration from format 1 to format 2.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::common::Boot;
use super::device::{DeviceId, DeviceState};
use super::{v1, v2};

const IMAGES_DIFFER: &str = "its images do not match its configuration";

/// Format 1 does not record the version of the init, and its release had only this one.
const INIT_VERSION: u32 = 1;

pub fn from_v1(old: v1::Snapshot) -> anyhow::Result<v2::Snapshot> {
    let v1::Snapshot { config, machine, .. } = old;
    let devices = devices(&config, machine.devices, &machine.balloon)?;

    let image_count = config.disks.len() + config.pmem.len();
    let (memory_contents, image_contents) = match old.checksums {
        Some(checksums) => {
            (Some(checksums.memory), checksums.images.into_iter().map(Some).collect())
        }
        None => (None, vec![None; image_count]),
    };
    ensure!(
        machine.images.len() == image_count && image_contents.len() == image_count,
        IMAGES_DIFFER
    );
    let mut records = machine.images.into_iter().zip(image_contents);
    let next_image = |path| {
        let (fingerprint, contents) = records.next().context(IMAGES_DIFFER)?;
        Ok(v2::Image { path, fingerprint, contents })
    };

    Ok(v2::Snapshot {
        id: old.id,
        balloon_target_bytes: old.balloon_target_bytes,
        statistics_interval_s: old.statistics_interval_s,
        min_memory_bytes: old.min_memory_bytes,
        weight: old.weight,
        is_in_folder: old.is_in_folder,
        init_version: old.has_init.then_some(INIT_VERSION),
        memory_contents,
        machine: v2::Machine {
            config: migrate_config(config, next_image)?,
            platform: machine.platform,
            vcpus: machine.vcpus,
            devices,
            live_blocks: machine.live_blocks,
            kernel_text: machine.kernel_text,
        },
    })
}

/// Gives each transport the ID of the device that format 1 has at its place, and gives the balloon
/// its state.
fn devices(
    config: &v1::Config,
    transports: Vec<super::common::Transport>,
    balloon: &v1::Balloon,
) -> anyhow::Result<Vec<v2::Device>> {
    #[derive(serde::Serialize)]
    enum VersionedBalloon<'a> {
        V1(&'a v1::Balloon),
    }

    let mut ids = vec![DeviceId::only("balloon")];
    ids.extend(config.disks.iter().map(|disk| DeviceId::disk(&disk.id)));
    ids.extend(config.pmem.iter().map(|pmem| DeviceId::pmem(&pmem.id)));
    ids.extend(config.interfaces.iter().map(|interface| DeviceId::named("net", &interface.id)));
    if let Boot::Kernel { .. } = config.boot {
        ids.push(DeviceId::only("entropy"));
    }
    if config.vsock.is_some() {
        ids.push(DeviceId::only("vsock"));
    }
    ensure!(ids.len() == transports.len(), "its devices do not match its configuration");

    let device = |(id, transport)| v2::Device { id, transport, state: None };
    let mut devices: Vec<_> = ids.into_iter().zip(transports).map(device).collect();
    devices[0].state = Some(DeviceState::encode(&VersionedBalloon::V1(balloon))?);
    Ok(devices)
}

/// `next_image` is called for each disk, and then for each pmem device.
fn migrate_config(
    old: v1::Config,
    mut next_image: impl FnMut(PathBuf) -> anyhow::Result<v2::Image>,
) -> anyhow::Result<v2::Config> {
    let mut disks = Vec::new();
    for disk in old.disks {
        disks.push(v2::Disk {
            id: disk.id,
            image: next_image(disk.path)?,
            is_read_only: disk.is_read_only,
            is_direct: disk.is_direct,
            offers_flush: disk.offers_flush,
            offers_discard: disk.offers_discard,
            block_size: disk.block_size,
            topology: disk.topology,
            rate_limit: disk.rate_limit,
        });
    }
    let mut pmem = Vec::new();
    for device in old.pmem {
        pmem.push(v2::Pmem { id: device.id, image: next_image(device.path)? });
    }
    Ok(v2::Config {
        boot: old.boot,
        memory: old.memory,
        cpus: old.cpus,
        has_smt: old.has_smt,
        cpu_features: old.cpu_features,
        balloon: old.balloon,
        locks_code: old.locks_code,
        disks,
        pmem,
        root: old.root,
        interfaces: old.interfaces,
        vsock: old.vsock,
        entropy_limit: old.entropy_limit,
    })
}
