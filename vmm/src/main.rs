//! The `ebb` command: its arguments, its subcommands, and what they show on a terminal.

mod cli;
mod commands;
mod demo;
mod display;
mod firecracker;
mod signals;
mod storage_flags;
mod survey;
mod terminal;
mod top;

use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use ebb_control::config::InvalidConfig;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{Cli, Command, UsageError};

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
        Err(error) => error.exit(),
    };
    match &cli.command {
        Command::Firecracker(args) => firecracker::start_logging(&args.id),
        _ => start_logging(),
    }
    execute(cli.command).unwrap_or_else(|error| {
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        {
            // The reader has closed the pipe, as `head` does. This is the status of a death by SIGPIPE.
            return ExitCode::from(141);
        }
        // Standard error may be closed, and there is nowhere else to say so.
        let _ = writeln!(std::io::stderr(), "ebb: {error:#}");
        ExitCode::from(if error.is::<UsageError>() || error.is::<InvalidConfig>() { 2 } else { 1 })
    })
}

fn execute(command: Command) -> anyhow::Result<ExitCode> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // The service makes at most one blocking call per guest at a time, and none may wait for a free thread.
    let threads = if matches!(command, Command::Host(_)) { 4096 } else { 4 };
    let runtime =
        runtime.enable_all().max_blocking_threads(threads).thread_keep_alive(FOR_EVER).build()?;
    let outcome = runtime.block_on(commands::execute(command));
    runtime.shutdown_background();
    outcome
}

fn start_logging() {
    let wanted = std::env::var("RUST_LOG").ok().filter(|filter| !filter.is_empty());
    let filter = wanted.and_then(|filter| filter.parse().ok());
    let filter: Targets = filter.unwrap_or_default();
    // An invalid level such as "warning" parses as a target name, and must not turn off all other logging.
    let level = filter.default_level().unwrap_or(LevelFilter::INFO);
    let filter = filter.with_default(level);
    let output = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(output).with(filter).init();
}
