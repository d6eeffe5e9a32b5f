//! The command line.

mod firecracker;
mod job;
mod storage;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use ebb_api::Name;
use ebb_control::{ConfigBuilder, Overrides};
use ebb_host::{Budget, Rules, Source};
use ebb_jobs::ImageSpec;
use ebb_machine::arch::CpuFeature;
use ebb_machine::{Disk, Interface, MAX_CPUS, Mac, Vsock, Workload};
use ebb_memory::{Advice, Backing};
use ebb_units::Size;
use strum::VariantArray;

pub use self::firecracker::FirecrackerArgs;
pub use self::job::{CommandFlags, ImageCommand};
use self::job::{ImageFlags, NetworkFlags};
use self::storage::Storage;

const ENVIRONMENT: &str = "\
Each guest's socket is in $EBB_RUNTIME_DIR, or else in /run/ebb for root and in $XDG_RUNTIME_DIR/ebb for \
others. Images are cached in $EBB_CACHE_DIR, or else in ~/.cache/ebb. $EBB_KERNEL is the kernel for --image. RUST_LOG filters the log, which goes to standard error.

The package's units take their flags from /etc/default/ebb-host and /etc/ebb/NAME.conf. Its manual is in \
/usr/share/doc/ebb.";

const EXIT_STATUS: &str = "\
With --image, a command, or a clone of a job, the exit status is the command's, or 125 if ebb has failed, 126 if the command \
cannot be run, and 127 if it is not found.

Otherwise it is 0 when the guest powers off or reboots, 2 for bad usage, 3 when the guest panics, \
128 + N after signal N, and 1 for any other failure.";

/// Runs virtual machines that give their free memory back to the host.
#[derive(Parser)]
#[command(name = "ebb", version, after_long_help = ENVIRONMENT)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch the host's memory under two guests, one of which reports its free pages
    Demo,
    /// Run a command in a container image, or a guest with its console on standard input and output
    #[command(after_long_help = EXIT_STATUS)]
    Run(Box<RunArgs>),
    /// Run a command in a guest of `ebb run --image`, or in a clone of one
    Exec {
        /// The guest, as `ebb ls` shows it
        name: Name,
        #[command(flatten)]
        command: CommandFlags,
    },
    /// Print the end of a guest's console, and of its output if it is detached
    Logs {
        /// The guest, which may have ended if it was detached
        name: Name,
        /// Go on until the guest ends
        #[arg(long, short)]
        follow: bool,
    },
    /// List, fill or prune the cache of converted images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Stand in for Firecracker, with its flags and its API; ebb does the same under any name that contains "firecracker"
    Firecracker(Box<FirecrackerArgs>),
    /// Keep this host's guests within a budget, with room for their next jobs
    Host(HostArgs),
    /// List the running guests
    Ls {
        /// Print JSON, with amounts in bytes
        #[arg(long)]
        json: bool,
    },
    /// Watch the guests' memory, and what `ebb host` does about it
    Top,
    /// Check that this host and its managed guests have what ebb needs, and say how to get the rest
    Doctor {
        #[command(flatten)]
        managed: ManageArgs,
        /// The kernel or Debian package to check for --image [default: $EBB_KERNEL, or the host's]
        #[arg(long, value_name = "FILE")]
        kernel: Option<PathBuf>,
    },
    /// Set how much of a guest's memory its balloon holds
    Balloon {
        /// The guest, as `ebb ls` shows it
        name: Name,
        /// What the balloon holds, such as 512M; 0 gives the guest everything back
        size: Size,
    },
    /// Give a guest's page cache and free memory back to the host, and leave the guest its full size
    Trim {
        /// The guest, as `ebb ls` shows it
        name: Name,
        /// Use the balloon, even if the guest has ebb's init to do it
        #[arg(long)]
        balloon: bool,
    },
    /// Trim a guest whose job is done, and move the rest of its memory to swap; it keeps running
    Park {
        /// The guest, as `ebb ls` shows it
        name: Name,
    },
    /// Fetch a guest's memory from swap before its next job, and have `ebb host` leave it alone for a while
    Wake {
        /// The guest, as `ebb ls` shows it
        name: Name,
    },
    /// Pause a guest, save its live memory, its devices and its writable disks, and let it go on
    Snapshot {
        /// The guest, as `ebb ls` shows it
        name: Name,
        /// Where the snapshot goes; an earlier one there is replaced
        folder: PathBuf,
        /// Trim the guest first, which leaves out its page cache and the free memory that it has not reported
        #[arg(long)]
        trim: bool,
    },
    /// Show what `ebb host` has decided about a guest, with the figures that led to it
    Why {
        /// The guest, as `ebb ls` shows it
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Let a paused guest go on
    Resume {
        /// The guest, as `ebb ls` shows it
        name: Name,
    },
    /// Press a guest's power button and then Ctrl-Alt-Del, and force it off if it does not shut down
    Stop {
        /// The guest, as `ebb ls` shows it
        name: Name,
        /// How long to wait before forcing it; 0 forces it at once
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = ebb_units::parse_time)]
        timeout: Duration,
    },
    /// Write the built-in guest's ELF image to standard output, to run it under another VMM
    GuestImage,
    /// Write a shell's completions to standard output
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    ManPages {
        /// Where they go
        folder: PathBuf,
    },
}

#[derive(Args)]
pub struct RunArgs {
    /// A bzImage, a Debian kernel package, or an ELF kernel that may be compressed with gzip, xz or zstd [default:
    /// with --image, $EBB_KERNEL or the host's; otherwise the built-in guest]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// An initial RAM disk for the kernel
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,

    /// The kernel's command line, or with --image what is added to it [default: "console=ttyS0 reboot=k panic=1
    /// sysctl.vm.percpu_pagelist_high_fraction=256 initcall_blacklist=pci_arch_init"]
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,

    /// What the built-in guest does: burst, churn, fragment, hotcold, zipf or stream [default: burst]
    #[arg(long, value_name = "NAME[,KEY=VALUE...]", conflicts_with_all = ["kernel", "initrd", "cmdline"])]
    pub workload: Option<Workload>,

    /// Firecracker's JSON configuration, which flags override
    #[arg(long, value_name = "FILE")]
    pub config_file: Option<PathBuf>,

    /// Start a clone from the folder that `ebb snapshot` wrote. --net and --vsock replace its taps and its socket, and
    /// each --disk is a new file for one of its writable disks
    #[arg(long, value_name = "FOLDER", conflicts_with_all = [
        "kernel", "initrd", "cmdline", "workload", "config_file", "memory", "cpus", "cpu_features", "pmem", "advice",
        "backing", "fault_around", "no_reporting",
    ])]
    pub restore: Option<PathBuf>,

    /// Let a clone throw away what it writes to the snapshot's writable disks, in place of a --disk for each
    #[arg(long, requires = "restore", conflicts_with = "disk")]
    pub ephemeral: bool,

    /// The guest's name, and its `vm` label in metrics [default: a generated one]
    #[arg(long)]
    pub name: Option<Name>,

    /// The guest's RAM, such as 512M or 1.5G [default: 512M, or 1G with --image]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,

    /// The number of vCPUs, up to 32 [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    pub cpus: Option<u8>,

    /// CPU features that the guest gets only on request
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = one_of::<CpuFeature>())]
    pub cpu_features: Vec<CpuFeature>,

    #[command(flatten)]
    pub storage: Storage,

    /// A network interface, on a tap device that exists already
    #[arg(long, value_name = "TAP[,mac=MAC]")]
    pub net: Vec<Interface>,

    /// A vsock device: host programs connect to this Unix socket, and the guest's connections go to PATH_PORT
    #[arg(long, value_name = "PATH")]
    pub vsock: Option<PathBuf>,

    /// How reported memory goes back: at once (dontneed), when the host needs it (free), or at once
    /// unless the guest keeps taking it back (auto)
    #[arg(long, default_value = "auto", value_parser = one_of::<Advice>())]
    pub advice: Advice,

    /// What guest RAM is made of [default: thp]
    #[arg(long, value_parser = one_of::<Backing>())]
    pub backing: Option<Backing>,

    /// With a 4 KiB backing, the most pages that one fault brings in, up to 512
    #[arg(long, value_name = "PAGES", default_value_t = 0)]
    pub fault_around: u32,

    /// Do not offer free page reporting to the guest
    #[arg(long)]
    pub no_reporting: bool,

    /// The least host memory that `ebb host` leaves this guest [default: 0]
    #[arg(long, value_name = "SIZE")]
    pub min_memory: Option<Size>,

    /// This guest's share of a tight budget, beside other guests', from 1 to 10000 [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub weight: Option<u32>,

    /// Make the guest a cgroup of its own under this one; "." is the one that ebb starts in
    #[arg(long, value_name = "PARENT")]
    pub cgroup: Option<PathBuf>,

    /// Let the host evict the code of the guest's kernel and of the VMM, like other memory
    #[arg(long)]
    pub no_code_lock: bool,

    /// Run without the seccomp filter and Landlock, to debug the VMM
    #[arg(long)]
    pub no_confinement: bool,

    /// Where the control socket goes [default: NAME.sock in the runtime folder]
    #[arg(long, value_name = "PATH")]
    pub api_sock: Option<PathBuf>,

    /// Serve Prometheus metrics at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_addr: Option<String>,

    /// Print the guest's name once it is ready, and leave it running; `ebb logs` has its output
    #[arg(long, short)]
    pub detach: bool,

    #[command(flatten)]
    pub image: ImageFlags,

    #[command(flatten)]
    pub command: CommandFlags,

    #[command(flatten)]
    pub network: NetworkFlags,
}

impl RunArgs {
    /// Whether its output and its exit status are those of a command in the guest.
    pub fn is_job(&self) -> bool {
        self.image.image.is_some() || !self.command.command.is_empty()
    }

    /// What the guest is made from, if it runs an image.
    pub fn image_spec(&self) -> Option<ImageSpec> {
        Some(ImageSpec {
            source: self.image.image.clone()?,
            pull: self.image.pull,
            size_limit: self.image.limit.image_limit,
            kernel: self.kernel.clone(),
            modules: self.image.modules.clone(),
            has_network: !self.net.is_empty(),
            scratch_size: self.image.scratch,
        })
    }

    /// What a clone has of its own.
    pub fn overrides(&self) -> Result<Overrides, UsageError> {
        let is_plain = |disk: &Disk| *disk == Disk { id: disk.id.clone(), ..Disk::new(&disk.path) };
        if !self.storage.disks.iter().all(is_plain)
            || self.net.iter().any(|net| net.mac != Mac::for_tap(&net.tap))
        {
            return Err(UsageError(
                "a clone's devices are as they were saved; give --disk and --net no options".into(),
            ));
        }
        Ok(Overrides {
            name: self.name.clone(),
            disks: self.storage.disks.iter().map(|disk| disk.path.clone()).collect(),
            is_ephemeral: self.ephemeral,
            taps: self.net.iter().map(|interface| interface.tap.clone()).collect(),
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
            vsock: self.vsock.clone().map(|path| Vsock { cid: Vsock::FIRST_CID, path }),
            ..ConfigBuilder::default()
        };
        match &self.config_file {
            Some(path) => flags.fill_from_file(path),
            None => Ok(flags),
        }
    }
}

#[derive(Args)]
pub struct HostArgs {
    /// The RAM that the guests may cost together: a size, or a share of the host's memory
    #[arg(long, value_name = "SIZE|PERCENT", default_value = "90%")]
    pub budget: Budget,

    /// Take all that can be taken from a guest that has been idle for this long, even if the host has room
    #[arg(long, value_name = "TIME", value_parser = ebb_units::parse_time)]
    pub reclaim_idle: Option<Duration>,

    /// Serve the metrics of the host and all its guests at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_addr: Option<String>,

    /// Keep the memory.low of this cgroup, above the guests, at the sum of what they are protected with
    #[arg(long, value_name = "CGROUP")]
    pub parent_cgroup: Option<PathBuf>,

    #[command(flatten)]
    pub managed: ManageArgs,

    /// Log and count decisions and sum up what could be saved, but change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Undo what a service that was killed has changed in other VMMs' guests, and exit
    #[arg(long, exclusive = true)]
    pub undo: bool,
}

#[derive(Args)]
pub struct ManageArgs {
    /// Include the guests of another VMM: libvirt[=URI], or qemu=GLOB, firecracker=GLOB or cloud-hypervisor=GLOB with a glob of their sockets; may be repeated
    #[arg(long, value_name = "VMM[=WHERE]")]
    pub manage: Vec<Source>,

    /// A TOML file with weights, minimums and exclusions for those guests, by name
    #[arg(long, value_name = "FILE", requires = "manage")]
    pub config_file: Option<PathBuf>,
}

impl ManageArgs {
    pub fn rules(&self) -> Result<Rules, UsageError> {
        let Some(path) = &self.config_file else { return Ok(Rules::default()) };
        let rules = ebb_control::config::read_text(path).and_then(|text| text.parse());
        rules.map_err(|error| UsageError(format!("cannot use the config file {path:?}: {error:#}")))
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

/// Arguments that are each valid, but cannot work together. The exit status is 2.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}
