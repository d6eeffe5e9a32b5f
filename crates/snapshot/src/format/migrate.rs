//! The migration from format 1 to format 2.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::common::Transport;
use super::device::{DeviceId, DeviceState};
use super::{v1, v2};

/// The virtio specification's numbers for the kinds of device that format 1 can have.
const VIRTIO_NET: u32 = 1;
const VIRTIO_BLOCK: u32 = 2;
const VIRTIO_ENTROPY: u32 = 4;
const VIRTIO_BALLOON: u32 = 5;
const VIRTIO_VSOCK: u32 = 19;
const VIRTIO_PMEM: u32 = 27;

const DEVICES_DIFFER: &str = "its devices do not match its configuration";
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

/// Gives each transport its ID, and the balloon its state. Format 1 has the devices of each kind in
/// the order of the configuration's list of that kind.
fn devices(
    config: &v1::Config,
    transports: Vec<Transport>,
    balloon: &v1::Balloon,
) -> anyhow::Result<Vec<v2::Device>> {
    #[derive(serde::Serialize)]
    enum VersionedBalloon<'a> {
        V1(&'a v1::Balloon),
    }

    let mut disks = config.disks.iter().map(|disk| DeviceId::disk(&disk.id));
    let mut pmem = config.pmem.iter().map(|pmem| DeviceId::pmem(&pmem.id));
    let mut interfaces = config.interfaces.iter().map(|it| DeviceId::named("net", &it.id));
    let device = |transport: Transport| {
        let id = match transport.device_id {
            VIRTIO_NET => interfaces.next(),
            VIRTIO_BLOCK => disks.next(),
            VIRTIO_ENTROPY => Some(DeviceId::only("entropy")),
            VIRTIO_BALLOON => Some(DeviceId::only("balloon")),
            VIRTIO_VSOCK => Some(DeviceId::only("vsock")),
            VIRTIO_PMEM => pmem.next(),
            _ => None,
        };
        let id = id.context(DEVICES_DIFFER)?;
        let state = (transport.device_id == VIRTIO_BALLOON)
            .then(|| DeviceState::encode(&VersionedBalloon::V1(balloon)));
        Ok(v2::Device { id, transport, state: state.transpose()? })
    };
    // Each balloon gets a copy of the state, so a file with many could take up much memory.
    let balloons = transports.iter().filter(|it| it.device_id == VIRTIO_BALLOON).count();
    ensure!(balloons == 1, DEVICES_DIFFER);
    transports.into_iter().map(device).collect()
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
        cpu_template: v2::CpuTemplate::default(),
        balloon: old.balloon,
        locks_code: old.locks_code,
        disks,
        pmem,
        root: old.root,
        interfaces: old.interfaces,
        mmds: None,
        vsock: old.vsock,
        entropy_limit: old.entropy_limit,
    })
}
