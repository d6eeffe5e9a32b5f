//! The flags of `ebb run`, and their translation into a guest's configuration.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ebb_api::Name;
use ebb_control::{ConfigBuilder, Overrides};
use ebb_image::Needs;
use ebb_jobs::{ImageSpec, TemplateMaker, VolumeSpec, shared_volumes};
use ebb_machine::arch::CpuFeature;
use ebb_machine::{Disk, Interface, MAX_CPUS, Vsock, Workload};
use ebb_memory::{Advice, Backing};
use ebb_units::Size;
use strum::VariantArray;

use super::job::{CommandFlags, ImageFlags, parse_timeout};
use super::network::NetworkFlags;
use super::storage::Storage;
use super::usage::UsageError;

/// The hidden subcommand with which `ebb run` has a template made.
pub const MAKE_TEMPLATE: &str = "make-template";

#[derive(Args)]
pub struct RunArgs {
    /// The kernel to boot: a bzImage, a Debian kernel package, or an ELF kernel that may be
    /// compressed with gzip, xz or zstd [default: with --image, $EBB_KERNEL or the host's;
    /// otherwise the built-in guest]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// An initial RAM disk for the kernel
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,

    /// The kernel's command line; with --image, text to add to it [default: "console=ttyS0 reboot=k
    /// panic=1 sysctl.vm.percpu_pagelist_high_fraction=256 initcall_blacklist=pci_arch_init"]
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,

    /// What the built-in guest does: burst, churn, fragment, hotcold, zipf or stream [default:
    /// burst]
    #[arg(long, value_name = "NAME[,KEY=VALUE...]", conflicts_with_all = ["kernel", "initrd", "cmdline"])]
    pub workload: Option<Workload>,

    /// A configuration file in Firecracker's JSON format; flags override it
    #[arg(long, value_name = "FILE")]
    pub config_file: Option<PathBuf>,

    /// Start a clone from a folder that `ebb snapshot` wrote. --net and --vsock replace the saved
    /// taps and vsock socket, and each --disk names a new file for one of the saved writable disks
    #[arg(long, value_name = "FOLDER", conflicts_with_all = [
        "kernel", "initrd", "cmdline", "workload", "config_file", "memory", "cpus", "cpu_features", "pmem", "advice",
        "backing", "fault_around", "no_reporting",
    ])]
    pub restore: Option<PathBuf>,

    /// Discard what a clone writes to the snapshot's writable disks, instead of giving a --disk for
    /// each
    #[arg(long, requires = "restore", conflicts_with = "disk")]
    pub ephemeral: bool,

    /// The guest's name, and its `vm` label in metrics [default: a generated one]
    #[arg(long)]
    pub name: Option<Name>,

    /// The guest's RAM, such as 512M or 1.5G [default: 512M, or 1G with --image]
    #[arg(long, short, value_name = "SIZE")]
    pub memory: Option<Size>,

    /// The number of vCPUs, up to 32 [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    pub cpus: Option<u8>,

    /// Optional CPU features to give the guest
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = one_of::<CpuFeature>())]
    pub cpu_features: Vec<CpuFeature>,

    #[command(flatten)]
    pub storage: Storage,

    /// Add a network interface on an existing tap device; may be repeated
    #[arg(long, value_name = "TAP[,mac=MAC]")]
    pub net: Vec<Interface>,

    /// Add a vsock device. Host programs connect to the Unix socket at PATH, and the guest's
    /// connections go to PATH_PORT
    #[arg(long, value_name = "PATH")]
    pub vsock: Option<PathBuf>,

    /// When the guest's reported free pages return to the host: at once (dontneed), when the host
    /// needs them (free), or at once unless the guest keeps reusing them (auto)
    #[arg(long, default_value = "auto", value_parser = one_of::<Advice>())]
    pub advice: Advice,

    /// The kind of host memory that backs the guest's RAM [default: thp]
    #[arg(long, value_parser = one_of::<Backing>())]
    pub backing: Option<Backing>,

    /// With a backing of 4 KiB pages, the most pages that one fault maps, up to 512
    #[arg(long, value_name = "PAGES", default_value_t = 0)]
    pub fault_around: u32,

    /// Do not offer free page reporting to the guest
    #[arg(long)]
    pub no_reporting: bool,

    /// The least host memory that `ebb host` leaves this guest [default: 0]
    #[arg(long, value_name = "SIZE")]
    pub min_memory: Option<Size>,

    /// This guest's share of a tight budget, relative to other guests, from 1 to 10000 [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub weight: Option<u32>,

    /// Create a cgroup for the guest under PARENT; "." is the cgroup that ebb starts in
    #[arg(long, value_name = "PARENT")]
    pub cgroup: Option<PathBuf>,

    /// Do not lock the code of the guest's kernel and of the VMM in host memory
    #[arg(long)]
    pub no_code_lock: bool,

    /// Run without the seccomp filter and Landlock, to debug the VMM
    #[arg(long)]
    pub no_confinement: bool,

    /// The path of the control socket [default: NAME.sock in the runtime folder]
    #[arg(long, value_name = "PATH")]
    pub api_sock: Option<PathBuf>,

    /// Serve Prometheus metrics at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_addr: Option<String>,

    /// Run in the background, and print the guest's name once it is ready; `ebb logs` has its
    /// output
    #[arg(long, short)]
    pub detach: bool,

    /// Stop the guest after this time, as `ebb stop` would, and exit with status 124
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,

    /// Leave no record for `ebb ls --all`, and no log, once the guest has ended
    #[arg(long)]
    pub rm: bool,

    #[command(flatten)]
    pub image: ImageFlags,

    #[command(flatten)]
    pub command: CommandFlags,

    #[command(flatten)]
    pub network: NetworkFlags,
}

impl RunArgs {
    /// Whether this runs a job, so that ebb's output and exit status are those of a command in the
    /// guest.
    pub fn is_job(&self) -> bool {
        self.image.image.is_some() || !self.command.command.is_empty()
    }

    /// The image and the kernel to make the guest from, or `None` without `--image`.
    pub fn image_spec(&self) -> Result<Option<ImageSpec>, UsageError> {
        let Some(source) = self.image.image.clone() else { return Ok(None) };
        Ok(Some(ImageSpec {
            source,
            pull: self.image.pull,
            size_limit: self.image.limit.image_limit,
            kernel: self.kernel.clone(),
            modules: self.image.modules.clone(),
            needs: Needs {
                network: !self.net.is_empty() || self.network.is_user(),
                volumes: self.image.volume.iter().any(VolumeSpec::is_shared),
                spare_drivers: false,
            },
            scratch_size: self.image.scratch,
            templates: (!self.image.is_cold()?)
                .then(|| TemplateMaker { arguments: vec![MAKE_TEMPLATE.into()] }),
        }))
    }

    /// The settings in which a clone of `--restore` differs from its snapshot.
    pub fn overrides(&self) -> Result<Overrides, UsageError> {
        let disk_has_options =
            |disk: &Disk| *disk != Disk { id: disk.id.clone(), ..Disk::new(&disk.path) };
        if self.storage.disks.iter().any(disk_has_options) {
            return Err(UsageError(
                "a clone's disks are as they were saved; give --disk no options".into(),
            ));
        }
        Ok(Overrides {
            name: self.name.clone(),
            disks: self.storage.disks.iter().map(|disk| disk.path.clone()).collect(),
            is_ephemeral: self.ephemeral,
            taps: self.net.iter().map(|interface| (interface.tap.clone(), interface.mac)).collect(),
            user_network: self.network.user_network()?,
            vsock: self.vsock.clone(),
            min_memory: self.min_memory,
            weight: self.weight,
            locks_code: self.no_code_lock.then_some(false),
        })
    }

    /// Gathers the settings. Flags override the config file, which overrides the defaults.
    pub fn config(&self) -> anyhow::Result<ConfigBuilder> {
        let flags = ConfigBuilder {
            name: self.name.clone(),
            workload: self.workload.clone(),
            kernel: self.kernel.clone(),
            initrd: self.initrd.clone(),
            command_line: self.cmdline.clone(),
            memory: self.memory,
            backing: self.backing,
            advice: Some(self.advice),
            fault_around: Some(self.fault_around),
            cpus: self.cpus,
            cpu_features: self.cpu_features.clone(),
            reporting: self.no_reporting.then_some(false),
            min_memory: self.min_memory,
            weight: self.weight,
            locks_code: Some(!self.no_code_lock),
            disks: self.storage.disks.clone(),
            pmem: self.storage.pmem.clone(),
            root: self.storage.root.clone(),
            interfaces: self.net.clone(),
            user_network: self.network.user_network()?,
            volumes: shared_volumes(&self.image.volume)?,
            vsock: self.vsock.clone().map(|path| Vsock { cid: Vsock::FIRST_CID, path }),
            ..ConfigBuilder::default()
        };
        match &self.config_file {
            Some(path) => flags.fill_from_file(path),
            None => Ok(flags),
        }
    }
}

/// Parses the name of one of an enum's variants, and lists them all in the help.
fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantArray + Into<&'static str> + Copy + Send + Sync,
{
    let variants = || T::VARIANTS.iter().copied();
    PossibleValuesParser::new(variants().map(T::into))
        .try_map(move |text| variants().find(|&variant| variant.into() == text).ok_or(fmt::Error))
}
