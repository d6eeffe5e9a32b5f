//! The `ebb` command: its arguments, its subcommands, and what they show on a terminal.

mod cli;
mod commands;
mod demo;
mod detach;
mod display;
mod ending;
mod exit_status;
mod firecracker;
mod foreground;
mod image_progress;
mod job;
mod signals;
mod survey;
mod terminal;
mod top;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use ebb_init::OWN_FAILURE;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{Cli, Command};
use crate::detach::Forked;

/// An effectively infinite timeout. Blocking threads are kept this long, since a task limit may
/// prevent starting new ones.
const FOR_EVER: std::time::Duration = std::time::Duration::from_secs(1 << 32);

/// The service makes at most one blocking call per guest at a time, and no call may have to wait
/// for a free thread.
const SERVICE_BLOCKING_THREADS: usize = 4096;
const BLOCKING_THREADS: usize = 4;

fn main() -> ExitCode {
    let arguments = cli::accept_docker_order(cli::arguments());
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => return report_parse_error(&error, &arguments),
    };
    let is_job = match &cli.command {
        Command::Run(args) => args.is_job(),
        Command::Exec(_) | Command::Wait { .. } => true,
        _ => false,
    };
    let detaches = matches!(&cli.command, Command::Run(args) if args.detach);
    match &cli.command {
        Command::Firecracker(args) => firecracker::start_logging(&args.id),
        // containerd's log has every pod's, so it gets only what has gone wrong.
        Command::Shim(_) | Command::PodVmm { .. } => start_logging(true),
        _ => start_logging(is_job || detaches),
    }
    execute(cli.command, detaches)
        .unwrap_or_else(|error| exit_status::report(&error, is_job).into())
}

/// Prints clap's message. `ebb firecracker` and jobs have their own exit statuses for bad usage.
/// In every other case, including `--help` and `--version`, clap exits the process.
fn report_parse_error(error: &clap::Error, arguments: &[OsString]) -> ExitCode {
    let is_bad_usage = error.use_stderr();
    if is_bad_usage && arguments.get(1).is_some_and(|command| command == "firecracker") {
        let _ = error.print();
        return ExitCode::from(firecracker::USAGE_STATUS);
    }
    if is_bad_usage && asks_for_a_job(arguments) {
        let _ = error.print();
        return ExitCode::from(OWN_FAILURE);
    }
    error.exit()
}

/// Whether arguments that cannot be parsed were meant to run a command in a guest.
fn asks_for_a_job(arguments: &[OsString]) -> bool {
    let is_job_flag =
        |word: &OsString| word == "--" || word.as_encoded_bytes().starts_with(b"--image");
    arguments.get(1).is_some_and(|command| {
        command == "exec" || (command == "run" && arguments.iter().any(is_job_flag))
    })
}

/// Forks if the command `detaches`, and then runs the command on a single-threaded runtime.
fn execute(command: Command, detaches: bool) -> anyhow::Result<ExitCode> {
    let parent = match detaches.then(detach::fork).transpose()? {
        Some(Forked::Parent(status)) => return Ok(status),
        Some(Forked::Child(parent)) => Some(parent),
        None => None,
    };
    let is_service = matches!(command, Command::Host(_));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(if is_service { SERVICE_BLOCKING_THREADS } else { BLOCKING_THREADS })
        .thread_keep_alive(FOR_EVER)
        .build()?;
    let outcome = runtime.block_on(commands::execute(command, parent));
    runtime.shutdown_background();
    outcome
}

/// Sets up the log. With `is_quiet`, standard error belongs to a job or a script, and gets only
/// warnings and errors unless `RUST_LOG` is set. A detached guest's log file is never quiet.
fn start_logging(is_quiet: bool) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = wanted.and_then(|filter| filter.parse().ok());
    let is_quiet = is_quiet && filter.is_none();
    let filter: Targets = filter.unwrap_or_default();
    // An invalid level such as "warning" parses as a target name, and must not turn off all other
    // logging.
    let level = filter.default_level().unwrap_or(LevelFilter::INFO);
    let filter = filter.with_default(level);
    let output = tracing_subscriber::fmt::layer()
        .with_writer(detach::stderr.with_filter(move |event| {
            !is_quiet || detach::has_detached() || *event.level() <= tracing::Level::WARN
        }))
        .with_ansi(!is_quiet && std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(output).with(filter).init();
}
