//! Running a further command in a guest, through its VMM's socket.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use ebb_api::firecracker::State;
use ebb_api::{Client, EndingWatch};
use ebb_init::{Request, Run};
use tokio::time::timeout;

use crate::Command;

/// How long to wait for the cause of a lost connection. A guest that is ending kills its commands
/// first, and its VMM knows how it has ended only once its disks are written out.
const ENDING_TIMEOUT: Duration = Duration::from_secs(5);

/// A guest that can take a command.
pub struct Exec<'a> {
    client: &'a Client,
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
        Ok(Self { client, ending: client.watch_ending().await.ok() })
    }

    /// Starts a command. This waits for as long as the guest is booting or being saved.
    pub async fn start(&self, run: Run) -> anyhow::Result<Command> {
        let connect = async || Ok(self.client.vsock().await?);
        ebb_control::init::call(connect, &Request::Run(run)).await.map(Command)
    }

    /// The error for a command whose connection has closed without an exit status.
    pub async fn explain_disconnect(self) -> anyhow::Error {
        let Self { client, ending } = self;
        match timeout(ENDING_TIMEOUT, async { ending?.ending().await }).await {
            Ok(Some(ending)) => {
                let cause = ending.message.replace(char::is_control, " ");
                anyhow!("{} has ended before the command: {cause}", client.name())
            }
            _ => anyhow!("the connection to the guest was lost"),
        }
    }
}
