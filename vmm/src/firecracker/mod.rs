//! `ebb firecracker`: Firecracker's command line, for its orchestrators.

mod log;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::bail;
use clap::Args;
use ebb_api::firecracker::{Logger, Metrics, VERSION};
use ebb_control::firecracker::{Lack, Launcher, Setup};
use ebb_control::snapshot::{FORMAT_VERSION, Snapshot};

pub use self::log::start_logging;
use crate::commands::run::{attach_console, supervise};
use crate::signals::Termination;
use crate::terminal;

/// Firecracker's exit status for a bad command line.
pub const USAGE_STATUS: u8 = 153;
const MAX_ID_BYTES: usize = 64;

#[derive(Args)]
pub struct FirecrackerArgs {
    /// Where the API socket goes
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    api_sock: PathBuf,

    /// The instance's ID, which its name in `ebb ls` is made from
    #[arg(long, default_value = Launcher::DEFAULT_ID, value_parser = parse_id)]
    pub id: String,

    /// Configure the guest from this JSON file, and start it
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,

    /// Make no socket at --api-sock
    #[arg(long, requires = "config_file")]
    no_api: bool,

    /// Run without the seccomp filter; Landlock stays on
    #[arg(long)]
    no_seccomp: bool,

    /// A file or FIFO for the log [default: standard error]
    #[arg(long, value_name = "PATH")]
    log_path: Option<PathBuf>,

    /// Off, Error, Warning, Info, Debug or Trace [default: Info]
    #[arg(long)]
    level: Option<String>,

    /// Log only from the Rust modules whose path starts with this
    #[arg(long, value_name = "PREFIX")]
    module: Option<String>,

    /// Put the level in each line of the log
    #[arg(long)]
    show_level: bool,

    /// Put the source file and line in each line of the log
    #[arg(long)]
    show_log_origin: bool,

    /// A file or FIFO for metrics in Firecracker's format
    #[arg(long, value_name = "PATH")]
    metrics_path: Option<PathBuf>,

    /// The limit on a request's body [default: 51200]
    #[arg(long, value_name = "BYTES")]
    http_api_max_payload_size: Option<usize>,

    /// Print the version of Firecracker whose API this follows
    #[arg(long)]
    version: bool,

    /// Print the format version of the snapshots that this writes
    #[arg(long)]
    snapshot_version: bool,

    /// Check a state file, and print its format version
    #[arg(long, value_name = "FILE")]
    describe_snapshot: Option<PathBuf>,

    // These have no effect. The jailer adds the first three.
    #[arg(long, hide = true)]
    start_time_us: Option<u64>,
    #[arg(long, hide = true)]
    start_time_cpu_us: Option<u64>,
    #[arg(long, hide = true)]
    parent_cpu_time_us: Option<u64>,
    #[arg(long, hide = true)]
    mmds_size_limit: Option<u64>,
    #[arg(long, hide = true)]
    boot_timer: bool,

    // These are refused by name.
    #[arg(long, hide = true)]
    metadata: Option<PathBuf>,
    #[arg(long, hide = true)]
    seccomp_filter: Option<PathBuf>,
    #[arg(long, hide = true)]
    enable_pci: bool,

    /// Firecracker ignores what follows a `--`.
    #[arg(last = true, hide = true)]
    ignored: Vec<OsString>,
}

fn parse_id(id: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_alphanumeric() || c == '-';
    if (1..=MAX_ID_BYTES).contains(&id.len()) && id.chars().all(is_allowed) {
        Ok(id.into())
    } else {
        Err(format!("an ID has 1 to {MAX_ID_BYTES} letters, digits and hyphens"))
    }
}

/// The process's arguments. Under a name that contains "firecracker", they are for that subcommand.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|path| Path::new(path).file_name()).unwrap_or_default();
    if name.to_string_lossy().contains("firecracker") {
        arguments.splice(..1, ["ebb".into(), "firecracker".into()]);
    }
    arguments
}

pub async fn run(args: &FirecrackerArgs) -> anyhow::Result<ExitCode> {
    if args.version {
        let own = env!("CARGO_PKG_VERSION");
        write!(
            std::io::stdout(),
            "Firecracker v{VERSION}\n\nThis is ebb {own}, which follows that release's API.\n"
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    if args.snapshot_version || args.describe_snapshot.is_some() {
        args.describe_snapshot.as_deref().map(Snapshot::read).transpose()?;
        writeln!(std::io::stdout(), "v{FORMAT_VERSION}.0.0")?;
        return Ok(ExitCode::SUCCESS);
    }
    let setup = setup(args)?;
    let mut termination = Termination::new()?;
    let socket = (!args.no_api).then_some(args.api_sock.as_path());
    let launcher = Launcher::new(setup, socket, termination.flag()?)?;
    let start = launcher.start(
        args.config_file.is_some(),
        !args.no_seccomp,
        terminal::restore_and_die,
        |vm, uses_stdio| if uses_stdio { attach_console(vm) } else { Ok(None) },
    );
    let (instance, raw_mode) = tokio::select! {
        started = start => started?,
        status = termination.received() => return Ok(status),
    };
    // Orchestrators end a job by letting its init exit, which is a panic. Firecracker's status for that is 0.
    supervise(&instance, raw_mode, termination, 0).await
}

fn setup(args: &FirecrackerArgs) -> anyhow::Result<Setup> {
    let refused = [
        (args.metadata.is_some(), Lack::Mmds),
        (args.seccomp_filter.is_some(), Lack::SeccompFilter),
        (args.enable_pci, Lack::DeviceHotplug),
    ];
    if let Some((_, lack)) = refused.into_iter().find(|&(is_given, _)| is_given) {
        bail!(lack);
    }
    if let Some(bytes) = args.http_api_max_payload_size {
        ebb_control::http::MAX_BODY_BYTES.store(bytes, Relaxed);
    }
    let mut setup = Setup::new(args.id.clone(), log::configure);
    setup.set_logger(Logger {
        log_path: args.log_path.clone(),
        level: args.level.clone(),
        show_level: Some(args.show_level),
        show_log_origin: Some(args.show_log_origin),
        module: args.module.clone(),
    })?;
    if args.boot_timer {
        tracing::warn!("--boot-timer is ignored; ebb has no boot timer device");
    }
    if let Some(metrics_path) = args.metrics_path.clone() {
        setup.set_metrics(Metrics { metrics_path, ..Metrics::default() })?;
    }
    args.config_file.iter().try_for_each(|path| setup.load_file(path))?;
    Ok(setup)
}
