//! Collecting settings from flags and JSON into a checked configuration.

use std::path::PathBuf;

use ebb_api::firecracker::{self, CacheType, HugePages, MmdsVersion};
use ebb_api::{Name, Pod};
use ebb_balloon::OfferedFeatures;
use ebb_machine::arch::{CpuFeature, CpuTemplate, StaticTemplate};
use ebb_machine::{
    Boot, Disk, Interface, MAX_DEVICES, Mac, MachineConfig, Mmds, PmemImage, RateLimit, Root,
    Topology, Vsock, Workload,
};
use ebb_memory::{Advice, Backing, Options};
use ebb_network::mmds;
use ebb_share::Volume;
use ebb_snapshot::MODULES_DISK;
use ebb_units::Size;

use super::{Config, InvalidConfig, Origin, rate_limit};

const DEFAULT_MEMORY: Size = Size::mib(512);
/// The kernel command line of a guest that is given none.
///
/// Without the sysctl, Linux 6.7 and later keep up to an eighth of their memory on per-CPU free
/// lists, which free page reporting does not cover. `pci_arch_init` is skipped because the machine
/// has no PCI bus, and Linux logs its failure to find one as "Fatal", even with `pci=off`.
const DEFAULT_COMMAND_LINE: &str = "console=ttyS0 reboot=k panic=1 sysctl.vm.percpu_pagelist_high_fraction=256 initcall_blacklist=pci_arch_init";
/// A guest that runs an image gets more memory by default, because the needs of its job are
/// unknown, and memory that it leaves unused costs the host little.
const DEFAULT_MEMORY_WITH_INIT: Size = Size::mib(1024);
/// Kernel parameters that are added for a guest that runs ebb's init. `quiet` shortens the boot,
/// since each byte on the console is an exit to the VMM, and so does skipping the crypto
/// self-tests. `panic=-1` makes a panic reset the machine at once. No device needs the 64 MiB of
/// bounce buffers that Linux would set aside in a large guest. The sysctl holds each per-CPU free
/// list to the least that Linux allows, which is 1 MiB, whatever the size of the guest.
const PARAMETERS_WITH_INIT: &str = "quiet panic=-1 cryptomgr.notests swiotlb=noforce sysctl.vm.percpu_pagelist_high_fraction=1000000";
/// The memory that Linux gives to a job's pages before any other, in a guest of at least four times
/// this size.
///
/// Linux reuses a reported block last, so jobs would otherwise work their way through all of the
/// guest's memory, and write to the kernel's record of each page. Those records are a 64th of the
/// RAM, and a clone shares them only until it writes to them.
const FIRST_USED_MEMORY: Size = Size::mib(256);
/// The logical block sizes that every x86-64 Linux accepts.
const BLOCK_SIZES: [u32; 4] = [512, 1024, 2048, 4096];
/// The minimum MTU of IPv4.
const MIN_MTU: u16 = 68;

/// The settings given so far. `None`, or an empty list, selects the default.
///
/// Flags set the fields. Firecracker's JSON objects, which are both the sections of a config file
/// and the bodies of its API requests, go through the methods. A method that fails changes nothing.
#[derive(Clone, Default)]
#[expect(missing_docs, reason = "each field is that of `Config` or `MachineConfig`")]
pub struct ConfigBuilder {
    pub name: Option<Name>,
    pub firecracker_id: Option<String>,
    pub tracks_dirty_pages: bool,
    pub has_init: bool,
    /// A workload of the built-in guest, which is booted instead of a kernel.
    pub workload: Option<Workload>,
    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub command_line: Option<String>,
    pub memory: Option<Size>,
    pub backing: Option<Backing>,
    pub advice: Option<Advice>,
    pub fault_around: Option<u32>,
    pub cpus: Option<u8>,
    pub has_smt: bool,
    pub cpu_features: Vec<CpuFeature>,
    pub cpu_template: CpuTemplate,
    pub reporting: Option<bool>,
    pub deflate_on_oom: Option<bool>,
    /// Seconds between requests for the guest's statistics. 0 turns statistics off.
    pub statistics_interval: Option<u16>,
    pub balloon_target: Option<Size>,
    pub min_memory: Option<Size>,
    pub weight: Option<u32>,
    pub locks_code: Option<bool>,
    pub disks: Vec<Disk>,
    pub modules_disk: Option<PathBuf>,
    pub pmem: Vec<PmemImage>,
    pub root: Option<Root>,
    pub interfaces: Vec<Interface>,
    /// If this is set, the guest gets an interface on the user-mode network.
    pub user_network: Option<ebb_network::Settings>,
    pub mmds: Option<Mmds>,
    pub vsock: Option<Vsock>,
    pub volumes: Vec<Volume>,
    pub entropy_limit: RateLimit,
    pub pod: Option<Pod>,
}

impl ConfigBuilder {
    /// Configures a guest that runs a container image under ebb's init. A command line that is
    /// already set is appended to the default one. `modules` is the disk with the kernel's modules,
    /// which is left out if the machine has no room for it.
    pub fn set_image(&mut self, image: PathBuf, scratch: PathBuf, modules: Option<PathBuf>) {
        let added = self.command_line.take().unwrap_or_default();
        let zone = movable_zone(*self.memory.get_or_insert(DEFAULT_MEMORY_WITH_INIT));
        self.command_line =
            Some(format!("{DEFAULT_COMMAND_LINE} {PARAMETERS_WITH_INIT}{zone} {added}"));
        self.has_init = true;
        self.modules_disk = modules;
        self.root = None;
        self.vsock.get_or_insert(Vsock { cid: Vsock::FIRST_CID, path: PathBuf::new() });
        self.pmem.insert(0, PmemImage { id: "image".into(), path: image });
        // The scratch disk is thrown away with the guest, so its writes need no flush.
        self.disks
            .insert(0, Disk { id: "scratch".into(), offers_flush: false, ..Disk::new(scratch) });
    }

    /// Applies Firecracker's `boot-source`.
    pub fn set_boot_source(&mut self, source: firecracker::BootSource) {
        // Firecracker's SDKs write an empty string for a path that is not set.
        let path = |path: Option<String>| path.filter(|path| !path.is_empty()).map(Into::into);
        self.kernel = path(source.kernel_image_path);
        self.initrd = path(source.initrd_path);
        self.command_line = source.boot_args;
    }

    /// Applies Firecracker's `machine-config`. A field that is omitted keeps its value.
    pub fn update_machine_config(
        &mut self,
        machine: &firecracker::MachineConfig,
    ) -> Result<(), InvalidConfig> {
        match machine.cpu_template.as_deref() {
            None => {}
            Some("None") => self.cpu_template = CpuTemplate::default(),
            Some(name) => {
                self.cpu_template = StaticTemplate::named(name).map_err(InvalidConfig)?.into()
            }
        }
        let backing = machine.huge_pages.map(|pages| match pages {
            HugePages::None => Backing::Small,
            HugePages::Transparent => Backing::Thp,
            HugePages::Hugetlb => Backing::Hugetlb,
        });
        self.backing = backing.or(self.backing);
        self.cpus = machine.vcpu_count.or(self.cpus);
        self.memory = machine.mem_size_mib.map(|mib| Size::mib(mib.into())).or(self.memory);
        self.has_smt = machine.smt.unwrap_or(self.has_smt);
        self.tracks_dirty_pages = machine.track_dirty_pages.unwrap_or(self.tracks_dirty_pages);
        Ok(())
    }

    /// Applies Firecracker's `mmds-config`.
    pub fn set_mmds(&mut self, config: firecracker::MmdsConfig) {
        let settings = mmds::Settings {
            address: config.ipv4_address.unwrap_or(mmds::DEFAULT_ADDRESS),
            requires_token: config.version == Some(MmdsVersion::V2),
            is_always_text: config.imds_compat == Some(true),
        };
        self.mmds = Some(Mmds { settings, interfaces: config.network_interfaces });
    }

    /// Applies Firecracker's `vsock`.
    pub fn set_vsock(&mut self, vsock: firecracker::Vsock) {
        self.vsock = Some(Vsock { cid: vsock.guest_cid, path: vsock.uds_path.into() });
    }

    /// Applies Firecracker's `balloon`.
    pub fn set_balloon(&mut self, balloon: &firecracker::Balloon) {
        self.balloon_target = balloon.amount_mib.map(|mib| Size::mib(mib.into()));
        self.reporting = balloon.free_page_reporting;
        self.deflate_on_oom = balloon.deflate_on_oom;
        self.statistics_interval = balloon.stats_polling_interval_s;
    }

    /// Adds one of Firecracker's `drives`. The root drive is put first, whenever it is added.
    pub fn add_drive(&mut self, drive: firecracker::Drive) -> Result<(), InvalidConfig> {
        let index = self.disks.len();
        let invalid = |problem: &str| InvalidConfig(format!("drives[{index}]{problem}"));
        let disk = Disk {
            id: drive.drive_id.unwrap_or_else(|| format!("disk{index}")),
            path: drive.path_on_host.ok_or(invalid(" has no path_on_host; add one"))?.into(),
            base: None,
            is_read_only: drive.is_read_only.unwrap_or(false),
            is_direct: false,
            offers_flush: drive.cache_type != Some(CacheType::Unsafe),
            offers_discard: drive.discard.unwrap_or(true),
            rate_limit: rate_limit::new(drive.rate_limiter),
            block_size: drive.blk_size.filter(|&bytes| bytes > 0),
            topology: drive.topology.map(|topology| Topology {
                physical_block_exp: topology.physical_block_exp.unwrap_or(0),
                alignment_offset: topology.alignment_offset.unwrap_or(0),
                min_io_size: topology.min_io_size.unwrap_or(0),
                opt_io_size: topology.opt_io_size.unwrap_or(0),
            }),
        };
        if let Some(bytes) = disk.block_size.filter(|bytes| !BLOCK_SIZES.contains(bytes)) {
            return Err(invalid(&format!(".blk_size is {bytes}; use one of {BLOCK_SIZES:?}")));
        }
        if self.disks.iter().any(|other| other.id == disk.id) {
            return Err(InvalidConfig(format!(
                "two drives have the drive_id {:?}; change one",
                disk.id
            )));
        }
        if drive.is_root_device != Some(true) {
            self.disks.push(disk);
        } else if self.root.is_some() {
            return Err(invalid(" is a second root device; leave is_root_device on one"));
        } else {
            self.root =
                Some(Root::Disk { partuuid: drive.partuuid.filter(|uuid| !uuid.is_empty()) });
            self.disks.insert(0, disk);
        }
        Ok(())
    }

    /// Adds one of Firecracker's `pmem` devices. The root device is put first, whenever it is
    /// added.
    pub fn add_pmem(&mut self, pmem: firecracker::Pmem) -> Result<(), InvalidConfig> {
        let index = self.pmem.len();
        let invalid = |problem: &str| InvalidConfig(format!("pmem[{index}]{problem}"));
        let image = PmemImage {
            id: pmem.id.unwrap_or_else(|| format!("pmem{index}")),
            path: pmem.path_on_host.ok_or(invalid(" has no path_on_host; add one"))?.into(),
        };
        if pmem.read_only != Some(true) {
            return Err(invalid(
                " is writable, and ebb's pmem is read-only; set read_only to true, or make it a drive",
            ));
        }
        if self.pmem.iter().any(|other| other.id == image.id) {
            return Err(InvalidConfig(format!(
                "two pmem devices have the id {:?}; change one",
                image.id
            )));
        }
        if pmem.root_device != Some(true) {
            self.pmem.push(image);
        } else if self.root.is_some() {
            return Err(invalid(" is a second root device; leave only one device as the root"));
        } else {
            self.root = Some(Root::Pmem);
            self.pmem.insert(0, image);
        }
        Ok(())
    }

    /// Adds one of Firecracker's `network-interfaces`.
    pub fn add_interface(
        &mut self,
        interface: firecracker::NetworkInterface,
    ) -> Result<(), InvalidConfig> {
        let index = self.interfaces.len();
        let invalid =
            |problem: &str| InvalidConfig(format!("network-interfaces[{index}]{problem}"));
        let tap = interface.host_dev_name.ok_or(invalid(" has no host_dev_name; add one"))?;
        let mac = interface.guest_mac.map_or(Ok(Mac::for_tap(&tap)), |mac| mac.parse());
        if interface.mtu.is_some_and(|mtu| mtu < MIN_MTU) {
            return Err(invalid(&format!(".mtu is too small; make it at least {MIN_MTU}")));
        }
        self.interfaces.push(Interface {
            id: interface.iface_id.unwrap_or_else(|| tap.clone()),
            mac: mac.map_err(|error| invalid(&format!(".guest_mac: {error}")))?,
            mtu: interface.mtu,
            receive_buffers: None,
            rx_limit: rate_limit::new(interface.rx_rate_limiter),
            tx_limit: rate_limit::new(interface.tx_rate_limiter),
            tap,
        });
        Ok(())
    }

    /// Fills in the defaults, and validates the configuration.
    pub fn build(self) -> Result<Config, InvalidConfig> {
        let size = self.memory.unwrap_or(DEFAULT_MEMORY).0;
        let user_interface = self.user_network.is_some().then(Interface::user);
        let mut config = Config {
            machine: MachineConfig {
                boot: self.boot().map_err(InvalidConfig)?,
                memory: Options {
                    size: size.checked_next_multiple_of(Size::mib(1).0).unwrap_or(size),
                    backing: self.backing.unwrap_or_default(),
                    advice: self.advice.unwrap_or_default(),
                    fault_around: self.fault_around.unwrap_or(0),
                },
                cpus: self.cpus.unwrap_or(1),
                has_smt: self.has_smt,
                cpu_features: self.cpu_features,
                cpu_template: self.cpu_template,
                balloon: OfferedFeatures {
                    reporting: self.reporting.unwrap_or(true),
                    statistics: self.statistics_interval != Some(0),
                    deflate_on_oom: self.deflate_on_oom.unwrap_or(true),
                },
                locks_code: self.locks_code.unwrap_or(true),
                disks: self.disks,
                pmem: self.pmem,
                root: self.root,
                interfaces: self.interfaces.into_iter().chain(user_interface).collect(),
                mmds: self.mmds,
                vsock: self.vsock,
                volumes: self.volumes,
                entropy_limit: self.entropy_limit,
                lists_empty_slots: self.pod.is_some(),
            },
            name: self.name.unwrap_or_else(Name::generate),
            firecracker_id: self.firecracker_id,
            tracks_dirty_pages: self.tracks_dirty_pages,
            init: self.has_init.then_some(ebb_init::Version::CURRENT),
            origin: Origin::Boot,
            ephemeral_disks: if self.has_init { vec![Config::SCRATCH_DISK] } else { Vec::new() },
            user_network: self.user_network.unwrap_or_default(),
            balloon_target: self.balloon_target.unwrap_or_default(),
            statistics_interval: self.statistics_interval.filter(|&seconds| seconds > 0),
            min_memory: self.min_memory.unwrap_or_default(),
            weight: self.weight.unwrap_or(1),
            cgroup_obstacle: None,
            pod: self.pod,
        };
        // This disk comes last, so that the user's own keep their names.
        if let Some(path) =
            self.modules_disk.filter(|_| config.machine.device_count() < MAX_DEVICES)
        {
            let disk = Disk { id: MODULES_DISK.into(), is_read_only: true, ..Disk::new(path) };
            config.machine.disks.push(disk);
        }
        config.machine.check().map_err(InvalidConfig)?;
        let size = Size(config.machine.memory.size);
        let Config { balloon_target, min_memory, .. } = &config;
        if *balloon_target > size {
            Err(InvalidConfig(format!(
                "a balloon of {balloon_target} does not fit in {size}; lower balloon.amount_mib"
            )))
        } else if *min_memory > size {
            Err(InvalidConfig(format!(
                "a minimum of {min_memory} is more than the guest's {size}; lower --min-memory"
            )))
        } else {
            Ok(config)
        }
    }

    /// Chooses what to boot: a workload of the built-in guest, else the kernel, else the built-in
    /// guest's default workload.
    fn boot(&self) -> Result<Boot, String> {
        match (&self.workload, &self.kernel) {
            (Some(workload), _) => Ok(Boot::BuiltIn(workload.clone())),
            (None, Some(kernel)) => Ok(Boot::Kernel {
                kernel: kernel.clone(),
                initrd: self.initrd.clone(),
                command_line: self.command_line.as_deref().unwrap_or(DEFAULT_COMMAND_LINE).into(),
            }),
            (None, None) if self.initrd.is_some() || self.command_line.is_some() => {
                Err("an initrd and a command line are for a kernel; add --kernel".into())
            }
            (None, None) => Ok(Boot::BuiltIn("burst".parse()?)),
        }
    }
}

/// The kernel parameter that makes a zone of [`FIRST_USED_MEMORY`], after a space.
fn movable_zone(memory: Size) -> String {
    // The zone is at the end of the RAM, where Linux also puts its page records.
    let mib = (FIRST_USED_MEMORY.0 + memory.0 / 64) >> 20;
    if memory.0 >= 4 * FIRST_USED_MEMORY.0 { format!(" movablecore={mib}M") } else { String::new() }
}
