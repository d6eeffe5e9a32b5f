//! `ebb firecracker`: Firecracker's command line, for its orchestrators.

mod log;

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::bail;
use ebb_api::firecracker::{Logger, Metrics, VERSION};
use ebb_control::Config;
use ebb_control::firecracker::{Launcher, Setup, Unsupported};
use ebb_control::http::MAX_BODY_BYTES;

pub use self::log::start_logging;
use crate::cli::FirecrackerArgs;
use crate::foreground::{attach_console, supervise};
use crate::signals::Termination;
use crate::terminal;

/// Firecracker's exit status for a bad command line.
pub const USAGE_STATUS: u8 = 153;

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
        let version = match &args.describe_snapshot {
            Some(path) => ebb_snapshot::format_version_of(path, Config::check_snapshot)?,
            None => ebb_snapshot::format::VERSION,
        };
        writeln!(std::io::stdout(), "v{version}.0.0")?;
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
    // Orchestrators end a job by letting the guest's init exit, which panics its kernel.
    // Firecracker exits with 0 after that, so ebb does too.
    Ok(supervise(&instance, raw_mode, termination, None, 0).await?.status.into())
}

/// Applies the flags and the config file, as if each had been a request to the API.
fn setup(args: &FirecrackerArgs) -> anyhow::Result<Setup> {
    let refused = [
        (args.seccomp_filter.is_some(), Unsupported::SeccompFilter),
        (args.enable_pci, Unsupported::DeviceHotplug),
    ];
    if let Some((_, lack)) = refused.into_iter().find(|&(is_given, _)| is_given) {
        bail!(lack);
    }
    if let Some(bytes) = args.http_api_max_payload_size {
        MAX_BODY_BYTES.store(bytes, Relaxed);
    }
    let mut setup = Setup::new(args.id.clone(), log::configure);
    setup.set_logger(Logger {
        log_path: args.log_path.clone(),
        level: args.level.clone(),
        show_level: Some(args.show_level),
        show_log_origin: Some(args.show_log_origin),
        module: args.module.clone(),
    })?;
    let mmds_limit = args.mmds_size_limit.unwrap_or(MAX_BODY_BYTES.load(Relaxed));
    setup.set_metadata(mmds_limit, args.metadata.as_deref())?;
    if args.boot_timer {
        tracing::warn!("--boot-timer is ignored; ebb has no boot timer device");
    }
    if let Some(metrics_path) = args.metrics_path.clone() {
        setup.set_metrics(Metrics { metrics_path, ..Metrics::default() })?;
    }
    if let Some(path) = &args.config_file {
        setup.load_file(path)?;
    }
    Ok(setup)
}
