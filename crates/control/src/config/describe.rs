//! A configuration in the form of Firecracker's replies.

use std::path::Path;

use ebb_api::firecracker::*;
use ebb_machine::{Boot, Mmds, Root};
use ebb_memory::Backing;
use serde_json::{Value, json};

use super::{Config, rate_limit};

/// The reply to `GET /`.
pub fn instance(config: &Config, state: impl serde::Serialize) -> Value {
    let (id, version) = match &config.firecracker_id {
        Some(id) => (id.clone(), VERSION),
        None => (config.name.to_string(), env!("CARGO_PKG_VERSION")),
    };
    json!({ "app_name": "ebb", "id": id, "state": state, "vmm_version": version })
}

/// Converts bytes to whole MiB, or returns `None` if those do not fit Firecracker's 32-bit fields.
pub(crate) fn mib(bytes: u64) -> Option<u32> {
    (bytes >> 20).try_into().ok()
}

/// The reply to `GET /machine-config`.
pub fn machine_config(config: &Config) -> MachineConfig {
    MachineConfig {
        vcpu_count: Some(config.machine.cpus),
        mem_size_mib: mib(config.machine.memory.size),
        huge_pages: Some(match config.machine.memory.backing {
            Backing::Thp => HugePages::Transparent,
            Backing::Small | Backing::Memfd => HugePages::None,
            Backing::Hugetlb => HugePages::Hugetlb,
        }),
        smt: Some(config.machine.has_smt),
        track_dirty_pages: Some(config.tracks_dirty_pages),
        cpu_template: config.machine.cpu_template.name.map(|name| name.to_string()),
        ..MachineConfig::default()
    }
}

/// The reply to `GET /balloon`.
pub fn balloon(config: &Config) -> Balloon {
    let offer = config.machine.balloon;
    Balloon {
        amount_mib: mib(config.balloon_target.0),
        deflate_on_oom: Some(offer.deflate_on_oom),
        // Clients read 0 as "statistics are off", so on-demand statistics are reported as an
        // interval of 1.
        stats_polling_interval_s: Some(
            config.statistics_interval.unwrap_or(offer.statistics.into()),
        ),
        free_page_hinting: Some(false),
        free_page_reporting: Some(offer.reporting),
        ..Balloon::default()
    }
}

/// The reply to `GET /vm/config`.
pub fn vm_config(config: &Config) -> VmConfig {
    let machine_config = machine_config(config);
    let balloon = balloon(config);
    let config = &config.machine;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let drives = config.disks.iter().enumerate().map(|(index, disk)| {
        let root = match &config.root {
            Some(Root::Disk { partuuid }) if index == 0 => Some(partuuid),
            _ => None,
        };
        Drive {
            drive_id: Some(disk.id.clone()),
            path_on_host: Some(text(&disk.path)),
            is_root_device: Some(root.is_some()),
            is_read_only: Some(disk.is_read_only),
            partuuid: root.cloned().flatten(),
            cache_type: Some(if disk.offers_flush {
                CacheType::Writeback
            } else {
                CacheType::Unsafe
            }),
            io_engine: Some(IoEngine::Sync),
            discard: (!disk.offers_discard).then_some(false),
            rate_limiter: rate_limit::describe(disk.rate_limit),
            blk_size: disk.block_size,
            topology: disk.topology.map(|topology| Topology {
                physical_block_exp: Some(topology.physical_block_exp),
                alignment_offset: Some(topology.alignment_offset),
                min_io_size: Some(topology.min_io_size),
                opt_io_size: Some(topology.opt_io_size),
                ..Topology::default()
            }),
            ..Drive::default()
        }
    });
    let pmem = config.pmem.iter().enumerate().map(|(index, image)| Pmem {
        id: Some(image.id.clone()),
        path_on_host: Some(text(&image.path)),
        root_device: Some(index == 0 && config.root == Some(Root::Pmem)),
        read_only: Some(true),
        ..Pmem::default()
    });
    let interfaces = config.interfaces.iter().map(|interface| NetworkInterface {
        iface_id: Some(interface.id.clone()),
        host_dev_name: Some(interface.tap.clone()),
        guest_mac: Some(interface.mac.to_string()),
        mtu: interface.mtu,
        rx_rate_limiter: rate_limit::describe(interface.rx_limit),
        tx_rate_limiter: rate_limit::describe(interface.tx_limit),
        ..NetworkInterface::default()
    });
    let boot_source = match &config.boot {
        Boot::BuiltIn(_) => None,
        Boot::Kernel { kernel, initrd, command_line } => Some(BootSource {
            kernel_image_path: Some(text(kernel)),
            initrd_path: initrd.as_deref().map(text),
            boot_args: Some(command_line.clone()),
            ..BootSource::default()
        }),
    };
    VmConfig {
        entropy: boot_source.is_some().then(|| Entropy {
            rate_limiter: rate_limit::describe(config.entropy_limit),
            ..Entropy::default()
        }),
        vsock: config.vsock.as_ref().map(|vsock| Vsock {
            vsock_id: None,
            guest_cid: vsock.cid,
            uds_path: text(&vsock.path),
        }),
        mmds_config: config.mmds.as_ref().map(|Mmds { settings, interfaces }| MmdsConfig {
            version: Some(if settings.requires_token { MmdsVersion::V2 } else { MmdsVersion::V1 }),
            network_interfaces: interfaces.clone(),
            ipv4_address: Some(settings.address),
            imds_compat: Some(settings.is_always_text),
        }),
        boot_source,
        machine_config: Some(machine_config),
        balloon: Some(balloon),
        drives: Some(drives.collect()),
        pmem: Some(pmem.collect()),
        network_interfaces: Some(interfaces.collect()),
        ..VmConfig::default()
    }
}
