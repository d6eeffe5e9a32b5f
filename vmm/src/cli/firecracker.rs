//! The flags of `ebb firecracker`, which are Firecracker's.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use ebb_control::firecracker::Launcher;

const MAX_ID_BYTES: usize = 64;

#[derive(Args)]
pub struct FirecrackerArgs {
    /// The path of the API socket
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    pub api_sock: PathBuf,

    /// The instance's ID, from which its name in `ebb ls` is made
    #[arg(long, default_value = Launcher::DEFAULT_ID, value_parser = parse_id)]
    pub id: String,

    /// Configure the guest from this JSON file, and start it
    #[arg(long, value_name = "FILE")]
    pub config_file: Option<PathBuf>,

    /// Do not create a socket at --api-sock
    #[arg(long, requires = "config_file")]
    pub no_api: bool,

    /// Run without the seccomp filter; Landlock stays on
    #[arg(long)]
    pub no_seccomp: bool,

    /// A file or FIFO for the log [default: standard error]
    #[arg(long, value_name = "PATH")]
    pub log_path: Option<PathBuf>,

    /// Off, Error, Warning, Info, Debug or Trace [default: Info]
    #[arg(long)]
    pub level: Option<String>,

    /// Log only from the Rust modules whose path starts with this
    #[arg(long, value_name = "PREFIX")]
    pub module: Option<String>,

    /// Put the level in each line of the log
    #[arg(long)]
    pub show_level: bool,

    /// Put the source file and line in each line of the log
    #[arg(long)]
    pub show_log_origin: bool,

    /// A file or FIFO for metrics in Firecracker's format
    #[arg(long, value_name = "PATH")]
    pub metrics_path: Option<PathBuf>,

    /// The largest request body that the API accepts [default: 51200]
    #[arg(long, value_name = "BYTES")]
    pub http_api_max_payload_size: Option<usize>,

    /// A JSON file with the data that MMDS starts with
    #[arg(long, value_name = "FILE")]
    pub metadata: Option<PathBuf>,

    /// The most data that MMDS holds [default: the same as --http-api-max-payload-size]
    #[arg(long, value_name = "BYTES")]
    pub mmds_size_limit: Option<usize>,

    /// Print the version of Firecracker whose API ebb implements
    #[arg(long)]
    pub version: bool,

    /// Print the format version of the snapshots that ebb writes
    #[arg(long)]
    pub snapshot_version: bool,

    /// Check a snapshot's state file, and print its format version
    #[arg(long, value_name = "FILE")]
    pub describe_snapshot: Option<PathBuf>,

    // These flags are accepted and have no effect. The jailer adds the first three.
    #[arg(long, hide = true)]
    pub start_time_us: Option<u64>,
    #[arg(long, hide = true)]
    pub start_time_cpu_us: Option<u64>,
    #[arg(long, hide = true)]
    pub parent_cpu_time_us: Option<u64>,
    #[arg(long, hide = true)]
    pub boot_timer: bool,

    // ebb lacks these features. The flags are parsed so that the error can say which is missing.
    #[arg(long, hide = true)]
    pub seccomp_filter: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub enable_pci: bool,

    /// Firecracker ignores what follows a `--`.
    #[arg(last = true, hide = true)]
    pub ignored: Vec<OsString>,
}

fn parse_id(id: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_alphanumeric() || c == '-';
    if (1..=MAX_ID_BYTES).contains(&id.len()) && id.chars().all(is_allowed) {
        Ok(id.into())
    } else {
        Err(format!("an ID has 1 to {MAX_ID_BYTES} letters, digits and hyphens"))
    }
}
