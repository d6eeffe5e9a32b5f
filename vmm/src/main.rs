//! The `ebb` command: its arguments, its subcommands, and what they show on a terminal.

mod cli;
mod commands;
mod demo;
mod detach;
mod display;
mod ending;
mod firecracker;
mod foreground;
mod image_progress;
mod job;
mod signals;
mod survey;
mod terminal;
mod top;

use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use ebb_control::config::InvalidConfig;
use ebb_control::init::Failed;
use ebb_init::OWN_FAILURE;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{Cli, Command, UsageError};
use crate::detach::Forked;
use crate::signals::Interrupted;

/// An effectively infinite timeout. Blocking threads are kept this long, since a task limit may
/// prevent starting new ones.
const FOR_EVER: std::time::Duration = std::time::Duration::from_secs(1 << 32);

fn main() -> ExitCode {
    let arguments = firecracker::arguments();
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr() && arguments.get(1).is_some_and(|it| it == "firecracker") =>
        {
            let _ = error.print();
            return ExitCode::from(firecracker::USAGE_STATUS);
        }
        Err(error) if error.use_stderr() && asks_for_a_job(&arguments) => {
            let _ = error.print();
            if error.kind() == clap::error::ErrorKind::UnknownArgument
                && !arguments.iter().any(|word| word == "--")
            {
                let _ = writeln!(std::io::stderr(), "A command for the guest goes after `--`.");
            }
            return ExitCode::from(OWN_FAILURE);
        }
        Err(error) => error.exit(),
    };
    let (is_job, detaches) = match &cli.command {
        Command::Run(args) => (args.is_job(), args.detach),
        command => (matches!(command, Command::Exec { .. }), false),
    };
    match &cli.command {
        Command::Firecracker(args) => firecracker::start_logging(&args.id),
        _ => start_logging(is_job || detaches),
    }
    execute(cli.command, detaches).unwrap_or_else(|error| {
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        {
            // The reader has closed the pipe, as `head` does. This is the status of a death by SIGPIPE.
            return ExitCode::from(141);
        }
        // Standard error may be closed, and there is nowhere else to say so.
        let _ = writeln!(detach::stderr(), "ebb: {error:#}");
        ExitCode::from(status_of(&error, is_job))
    })
}

/// Whether arguments that cannot be parsed were meant to run a command in a guest.
fn asks_for_a_job(arguments: &[OsString]) -> bool {
    let is_job_flag =
        |word: &OsString| word == "--" || word.as_encoded_bytes().starts_with(b"--image");
    arguments.get(1).is_some_and(|command| {
        command == "exec" || command == "run" && arguments.iter().any(is_job_flag)
    })
}

/// With a job, the low statuses are its command's.
fn status_of(error: &anyhow::Error, is_job: bool) -> u8 {
    if let Some(Interrupted { signal, .. }) = error.downcast_ref() {
        128 + signal
    } else if is_job {
        error.downcast_ref::<Failed>().map_or(OWN_FAILURE, |failed| failed.status)
    } else if error.is::<job::JobFailure>() {
        OWN_FAILURE
    } else if error.is::<UsageError>() || error.is::<InvalidConfig>() {
        2
    } else {
        1
    }
}

fn execute(command: Command, detaches: bool) -> anyhow::Result<ExitCode> {
    let parent = match detaches.then(detach::fork).transpose()? {
        Some(Forked::Parent(status)) => return Ok(status),
        Some(Forked::Child(parent)) => Some(parent),
        None => None,
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // The service makes at most one blocking call per guest at a time, and none may wait for a free thread.
    let threads = if matches!(command, Command::Host(_)) { 4096 } else { 4 };
    let runtime =
        runtime.enable_all().max_blocking_threads(threads).thread_keep_alive(FOR_EVER).build()?;
    let outcome = runtime.block_on(commands::execute(command, parent));
    runtime.shutdown_background();
    outcome
}

/// If it `is_quiet`, standard error gets only warnings by default, since it is a job's or a script's.
fn start_logging(is_quiet: bool) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = wanted.and_then(|filter| filter.parse().ok());
    let is_quiet = is_quiet && filter.is_none();
    let filter: Targets = filter.unwrap_or_default();
    // An invalid level such as "warning" parses as a target name, and must not turn off all other logging.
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
