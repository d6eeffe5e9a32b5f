//! Flags, over the config file, over the defaults.

use ebb_api::Name;
use ebb_api::firecracker::{
    BootSource, CacheType, Drive, HugePages, NetworkInterface, Topology, VmConfig,
};
use ebb_balloon::Offer;
use ebb_memory::{Backing, Options};
use ebb_units::Size;

use super::devices::Mac;
use super::{Boot, Config, Disk, Interface, Root};
use crate::cli::{RunArgs, UsageError};

const DEFAULT_MEMORY: Size = Size::mib(512);
/// Left to itself, Linux from 6.7 parks up to an eighth of its memory on per-CPU lists once it is
/// freed, where it is not reported.
const DEFAULT_COMMAND_LINE: &str =
    "console=ttyS0 reboot=k panic=1 sysctl.vm.percpu_pagelist_high_fraction=256";
/// What every Linux on x86-64 takes as a logical block size.
const BLOCK_SIZES: [u32; 4] = [512, 1024, 2048, 4096];
/// The least that IPv4 allows.
const MIN_MTU: u16 = 68;

impl Config {
    pub fn new(args: &RunArgs) -> anyhow::Result<Self> {
        let file =
            args.config_file.as_deref().map(|path| super::file::read(path, args)).transpose()?;
        let config = merge(args, file.unwrap_or_default())
            .and_then(|config| config.check().map(|()| config));
        Ok(config.map_err(UsageError)?)
    }
}

fn merge(args: &RunArgs, file: VmConfig) -> Result<Config, String> {
    let (machine, balloon) =
        (file.machine_config.unwrap_or_default(), file.balloon.unwrap_or_default());
    let size = args
        .memory
        .or(machine.mem_size_mib.map(|mib| Size::mib(mib.into())))
        .unwrap_or(DEFAULT_MEMORY)
        .0;
    let backing = machine.huge_pages.map(|pages| match pages {
        HugePages::None => Backing::Small,
        HugePages::Transparent => Backing::Thp,
        HugePages::Hugetlb => Backing::Hugetlb,
    });

    let (disks, root) = if args.disk.is_empty() {
        disks_of(file.drives.unwrap_or_default())?
    } else {
        let disks = args
            .disk
            .iter()
            .enumerate()
            .map(|(index, disk)| Disk { id: format!("disk{index}"), ..disk.clone() });
        (disks.collect(), Some(Root { partuuid: None }))
    };
    let interfaces = if args.net.is_empty() {
        file.network_interfaces
            .into_iter()
            .flatten()
            .enumerate()
            .map(interface_of)
            .collect::<Result<_, _>>()?
    } else {
        args.net.clone()
    };

    Ok(Config {
        name: args.name.clone().unwrap_or_else(Name::generate),
        boot: boot_of(args, file.boot_source)?,
        memory: Options {
            size: size.checked_next_multiple_of(Size::mib(1).0).unwrap_or(size),
            backing: args.backing.or(backing).unwrap_or_default(),
            advice: args.advice,
            fault_around: args.fault_around,
        },
        cpus: args.cpus.or(machine.vcpu_count).unwrap_or(1),
        cpu_features: args.cpu_features.clone(),
        balloon: Offer {
            reporting: !args.no_reporting && balloon.free_page_reporting.unwrap_or(true),
            statistics: balloon.stats_polling_interval_s != Some(0),
            deflate_on_oom: balloon.deflate_on_oom.unwrap_or(true),
        },
        balloon_target: Size::mib(balloon.amount_mib.unwrap_or(0).into()),
        statistics_interval: balloon.stats_polling_interval_s.filter(|&seconds| seconds > 0),
        min_memory: args.min_memory,
        weight: args.weight,
        locks_code: !args.no_code_lock,
        disks,
        root,
        interfaces,
    })
}

fn boot_of(args: &RunArgs, source: Option<BootSource>) -> Result<Boot, String> {
    if let Some(workload) = &args.workload {
        return Ok(Boot::BuiltIn(workload.clone()));
    }
    let source = source.unwrap_or_default();
    // Firecracker's SDKs write an empty string for a path that is not set.
    let path = |path: Option<String>| path.filter(|path| !path.is_empty()).map(Into::into);
    let initrd = args.initrd.clone().or(path(source.initrd_path));
    let command_line = args.cmdline.clone().or(source.boot_args);
    match args.kernel.clone().or(path(source.kernel_image_path)) {
        Some(kernel) => Ok(Boot::Kernel {
            kernel,
            initrd,
            command_line: command_line.unwrap_or_else(|| DEFAULT_COMMAND_LINE.into()),
        }),
        None if initrd.is_some() || command_line.is_some() => {
            Err("an initrd and a command line are for a kernel; add --kernel".into())
        }
        None => Ok(Boot::BuiltIn("burst".parse()?)),
    }
}

/// The root drive goes first, wherever the file has it.
fn disks_of(drives: Vec<Drive>) -> Result<(Vec<Disk>, Option<Root>), String> {
    let (mut disks, mut root) = (Vec::<Disk>::new(), None);
    for (index, drive) in drives.into_iter().enumerate() {
        let disk = Disk {
            id: drive.drive_id.unwrap_or_else(|| format!("disk{index}")),
            path: drive
                .path_on_host
                .ok_or(format!("drives[{index}] has no path_on_host; add one"))?
                .into(),
            is_read_only: drive.is_read_only.unwrap_or(false),
            offers_flush: drive.cache_type != Some(CacheType::Unsafe),
            offers_discard: drive.discard.unwrap_or(true),
            block_size: drive.blk_size.filter(|&bytes| bytes > 0),
            topology: drive
                .topology
                .map(|topology| Topology { unknown: Default::default(), ..topology }),
        };
        if let Some(bytes) = disk.block_size.filter(|bytes| !BLOCK_SIZES.contains(bytes)) {
            return Err(format!("drives[{index}].blk_size is {bytes}; use one of {BLOCK_SIZES:?}"));
        }
        if disks.iter().any(|other| other.id == disk.id) {
            return Err(format!("two drives have the drive_id {:?}; change one", disk.id));
        }
        if drive.is_root_device != Some(true) {
            disks.push(disk);
        } else if root
            .replace(Root { partuuid: drive.partuuid.filter(|uuid| !uuid.is_empty()) })
            .is_none()
        {
            disks.insert(0, disk);
        } else {
            return Err(format!(
                "drives[{index}] is a second root device; leave is_root_device on one"
            ));
        }
    }
    Ok((disks, root))
}

fn interface_of((index, interface): (usize, NetworkInterface)) -> Result<Interface, String> {
    let place = format!("network-interfaces[{index}]");
    let tap = interface.host_dev_name.ok_or(format!("{place} has no host_dev_name; add one"))?;
    let mac = interface.guest_mac.map_or(Ok(Mac::for_tap(&tap)), |mac| mac.parse());
    if interface.mtu.is_some_and(|mtu| mtu < MIN_MTU) {
        return Err(format!("{place}.mtu is too small; make it at least {MIN_MTU}"));
    }
    Ok(Interface {
        id: interface.iface_id.unwrap_or_else(|| tap.clone()),
        mac: mac.map_err(|error| format!("{place}.guest_mac: {error}"))?,
        mtu: interface.mtu,
        tap,
    })
}
