//! The command line.

use std::fmt;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use ebb_memory::{Advice, Backing};
use ebb_units::Size;

use crate::config::{Name, Workload};

/// Runs virtual machines that give their free memory back to the host.
#[derive(Parser)]
#[command(name = "ebb", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch the host's memory under two guests, one of which reports its free pages
    Demo,
    /// Run a guest, with its console on standard input and output
    Run(Box<RunArgs>),
    /// Write the built-in guest's ELF image to standard output, to run it under another monitor
    GuestImage,
}

#[derive(Args)]
pub struct RunArgs {
    /// An ELF or bzImage kernel [default: the built-in guest]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// An initial RAM disk for the kernel
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,

    /// The kernel's command line [default: "console=ttyS0 reboot=k panic=1"]
    #[arg(long, value_name = "TEXT")]
    pub cmdline: Option<String>,

    /// What the built-in guest does: burst, churn, fragment, hotcold, zipf or stream [default: burst]
    #[arg(long, value_name = "NAME[,KEY=VALUE...]", conflicts_with_all = ["kernel", "initrd", "cmdline"])]
    pub workload: Option<Workload>,

    /// The guest's name, and its `vm` label in metrics [default: a generated one]
    #[arg(long)]
    pub name: Option<Name>,

    /// The guest's RAM, such as 512M or 1.5G [default: 512M]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,

    /// The number of vCPUs, up to 32 [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    pub cpus: Option<u8>,

    /// How reported memory goes back: at once (dontneed), when the host needs it (free), or at once
    /// unless the guest keeps taking it back (auto)
    #[arg(long, default_value = "auto", value_parser = one_of(Advice::ALL, Advice::name))]
    pub advice: Advice,

    /// What guest RAM is made of [default: thp]
    #[arg(long, value_parser = one_of(Backing::ALL, Backing::name))]
    pub backing: Option<Backing>,

    /// With a 4 KiB backing, the most pages that one fault brings in, up to 512
    #[arg(long, value_name = "PAGES", default_value_t = 0)]
    pub fault_around: u32,

    /// Do not offer free page reporting to the guest
    #[arg(long)]
    pub no_reporting: bool,

    /// Serve Prometheus metrics at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics_addr: Option<String>,
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(name)).try_map(move |text| {
        choices.into_iter().find(|&choice| name(choice) == text).ok_or(fmt::Error)
    })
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
