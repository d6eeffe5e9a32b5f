//! Reaching the init of a guest through its VMM's socket, to run a further command or to copy files.

use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use ebb_api::firecracker::State;
use ebb_api::{Client, EndingWatch};
use ebb_control::init::Channel;
use ebb_init::{Feature, Request, Run, Version};
use tokio::time::timeout;

use crate::{Command, copy};

/// How long to wait for the cause of a lost connection. A guest that is ending kills its commands
/// first, and its VMM knows how it has ended only once its disks are written out.
const ENDING_TIMEOUT: Duration = Duration::from_secs(5);

/// A guest that can take a command.
pub struct Exec<'a> {
    client: &'a Client,
    version: Version,
    ending: Option<EndingWatch>,
}

impl<'a> Exec<'a> {
    /// Refuses a guest that does not run ebb's init, or is paused.
    pub async fn connect(client: &'a Client) -> anyhow::Result<Self> {
        let name = client.name();
        let status = client.status().await?;
        ensure!(
            status.has_init,
            "{name} does not run ebb's init, which only a guest of `ebb run --image` has; use its console or its network"
        );
        ensure!(
            status.state == State::Running || status.saving,
            "{name} is paused; resume it first, with `ebb resume {name}`"
        );
        let version =
            Version::from_number(status.init_version.unwrap_or(1)).map_err(anyhow::Error::msg)?;
        Ok(Self { client, version, ending: client.watch_ending().await.ok() })
    }

    /// Starts a command. This waits for as long as the guest is booting or being saved.
    pub async fn start(&self, run: Run) -> anyhow::Result<Command> {
        let features: &[_] = if run.is_detached { &[Feature::Detach] } else { &[] };
        self.call(features, &Request::Run(run)).await.map(Command)
    }

    /// Copies a file or a folder of the host into the guest, by the rules of `cp -r`. Returns how
    /// many devices, sockets and FIFOs were left out.
    pub async fn copy_in(&self, source: &Path, destination: &[u8]) -> anyhow::Result<u64> {
        copy::to_guest(
            async |request| self.call(&[Feature::Copy], &request).await,
            source,
            destination,
        )
        .await
    }

    /// Like [`Self::copy_in`], but from the guest to the host.
    pub async fn copy_out(&self, source: &[u8], destination: &Path) -> anyhow::Result<u64> {
        copy::from_guest(
            async |request| self.call(&[Feature::Copy], &request).await,
            source,
            destination,
        )
        .await
    }

    async fn call(&self, needed: &[Feature], request: &Request) -> anyhow::Result<Channel> {
        self.version.require(needed).map_err(anyhow::Error::msg)?;
        ebb_control::init::call(async || Ok(self.client.vsock().await?), request).await
    }

    /// The error for a command whose connection has closed without an exit status.
    pub async fn explain_disconnect(self) -> anyhow::Error {
        let Self { client, ending, .. } = self;
        match timeout(ENDING_TIMEOUT, async { ending?.ending().await }).await {
            Ok(Some(ending)) => {
                let cause = ending.message.replace(char::is_control, " ");
                anyhow!("{} has ended before the command: {cause}", client.name())
            }
            _ => anyhow!("the connection to the guest was lost"),
        }
    }
}
