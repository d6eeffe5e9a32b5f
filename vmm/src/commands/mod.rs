//! What each subcommand does.

mod balloon;
mod cp;
mod doctor;
mod exec;
mod host;
mod image;
mod logs;
mod ls;
mod park;
mod pod;
mod progress;
mod run;
mod snapshot;
mod stop;
mod trim;
mod wait;
mod why;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use ebb_api::{Client, RuntimeDir};

use crate::cli::{Cli, Command, UsageError};
use crate::detach::Parent;

/// Runs a subcommand. `parent` is given in the child process of `ebb run --detach`.
pub async fn execute(command: Command, parent: Option<Parent>) -> anyhow::Result<ExitCode> {
    let client = async |name| anyhow::Ok(Client::find(&RuntimeDir::open()?, name).await);
    // Refuses a guest of another VMM. `action` is what to do with that VMM's own tools instead.
    let ebb_client = async |name, action: &str| {
        let client = client(name).await?;
        match client.managed() {
            Some(vmm) => anyhow::bail!(
                "{} runs under {vmm}, so {action} with that VMM's own tools",
                client.name()
            ),
            None => Ok(client),
        }
    };
    // Also refuses a guest whose files are another user's, or in another root folder.
    let local_client = async |name, action: &str| {
        let client = ebb_client(name, action).await?;
        let name = client.name();
        anyhow::ensure!(
            !client.is_outside_folder(),
            "{name} is not in this runtime folder, so {action} as its user, or through what has started it"
        );
        Ok(client)
    };
    match command {
        Command::Demo => return crate::demo::run().await,
        Command::Run(args) => return run::run(&args, parent).await,
        Command::MakeTemplate => ebb_jobs::make_template(crate::terminal::restore_and_die).await?,
        Command::PodVmm { .. } => return pod::run().await,
        Command::Exec(args) => {
            return exec::run(&ebb_client(args.name.clone(), "run a command in it").await?, &args)
                .await;
        }
        Command::Cp { source, destination } => {
            cp::run(async |name| ebb_client(name, "copy its files").await, &source, &destination)
                .await?
        }
        Command::Logs { name, follow, tail } => {
            logs::run(&local_client(name, "read its console").await?, follow, tail).await?
        }
        Command::Wait { names } => {
            let mut clients = Vec::new();
            for name in names {
                clients.push(ebb_client(name, "wait for it").await?);
            }
            return wait::run(&clients).await;
        }
        Command::Image(command) => return image::run(command).await,
        Command::Firecracker(args) => return crate::firecracker::run(&args).await,
        Command::Host(args) => return host::run(&args).await,
        Command::Shim(args) => ebb_shim::run(args.into()).await?,
        Command::ShimInfo => ebb_shim::print_features()?,
        Command::InstallShim(args) => {
            let has_restarted = ebb_shim::install(&args.into())?;
            let state =
                if has_restarted { "has been restarted with it" } else { "knows it already" };
            writeln!(std::io::stdout(), "the shim is installed, and containerd {state}")?;
        }
        Command::Top => return crate::top::run().await,
        Command::Doctor { managed, kernel } => {
            return doctor::run(&managed, kernel.as_deref()).await;
        }
        Command::Trim { name, balloon } => return trim::run(&client(name).await?, balloon).await,
        Command::Snapshot { name, folder, trim } => {
            return snapshot::run(&local_client(name, "save it").await?, &folder, trim).await;
        }
        Command::Ls { all, quiet, json } => ls::run(all, quiet, json).await?,
        Command::Balloon { name, size } => {
            balloon::run(&ebb_client(name, "set its balloon").await?, size).await?
        }
        Command::Park { name } => park::park(&client(name).await?).await?,
        Command::Wake { name } => park::wake(&client(name).await?).await?,
        Command::Why { name, json } => why::run(&client(name).await?, json).await?,
        Command::Stop { names, timeout } => {
            let mut clients = Vec::new();
            for name in names {
                clients.push(ebb_client(name, "stop it").await);
            }
            return Ok(stop::run(clients, timeout).await.into());
        }
        Command::Resume { name } => {
            let client = ebb_client(name, "resume it").await?;
            client.resume().await?;
            writeln!(std::io::stdout(), "{} is running", client.name())?;
        }
        Command::GuestImage => guest_image()?,
        Command::Completions { shell } => {
            // The generator would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ebb", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Command::ManPages { folder } => man_pages(&folder)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn guest_image() -> anyhow::Result<()> {
    let mut output = std::io::stdout();
    if output.is_terminal() {
        anyhow::bail!(UsageError("the image is binary; redirect it to a file".into()));
    }
    let written = output.write_all(ebb_machine::BUILT_IN_GUEST).and_then(|()| output.flush());
    written.context("cannot write the image")
}

fn man_pages(folder: &std::path::Path) -> anyhow::Result<()> {
    let mut ebb = Cli::command().disable_help_subcommand(true);
    ebb.build();
    let pages = ebb.get_subcommands().filter(|command| !command.is_hide_set()).chain([&ebb]);
    for command in pages {
        let page = clap_mangen::Man::new(command.clone())
            .source(concat!("ebb ", env!("CARGO_PKG_VERSION")));
        page.generate_to(folder).with_context(|| format!("cannot write to {folder:?}"))?;
    }
    Ok(())
}
