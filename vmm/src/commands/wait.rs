//! `ebb wait`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::bail;
use ebb_api::{Client, EndingKind, EndingWatch, RuntimeDir};
use ebb_control::record::{KILLED_STATUS, RecordFile};

use crate::exit_status::PANICKED;

/// Where the end of a guest can be learnt.
enum Source {
    Record(RecordFile),
    /// A guest of `ebb firecracker` has no record.
    Vmm(EndingWatch),
}

impl Source {
    async fn find(runtime: &RuntimeDir, client: &Client) -> anyhow::Result<Self> {
        let name = client.name();
        let record = match RecordFile::open(runtime, name)? {
            Some(record) if !record.has_ended() => return Ok(Self::Record(record)),
            record => record,
        };
        match (client.watch_ending().await, record) {
            (Ok(watch), _) => Ok(Self::Vmm(watch)),
            (Err(error), _) if !error.is_gone() => Err(error.into()),
            (_, Some(record)) => Ok(Self::Record(record)),
            (_, None) => bail!(
                "no guest named {name} is running or has left a record; `ebb ls --all` lists those that have"
            ),
        }
    }

    async fn status(self) -> anyhow::Result<u8> {
        Ok(match self {
            Self::Record(record) => record.wait()?.exit_status,
            Self::Vmm(watch) => match watch.ending().await.map(|ending| ending.kind) {
                Some(EndingKind::ShutDown | EndingKind::SilentReset) => 0,
                Some(EndingKind::Forced | EndingKind::Failed) => 1,
                Some(EndingKind::Panicked) => PANICKED,
                None => KILLED_STATUS,
            },
        })
    }
}

pub async fn run(clients: &[Client]) -> anyhow::Result<ExitCode> {
    let runtime = RuntimeDir::open()?;
    // Every guest is found before any is waited for, since one of `--rm` leaves nothing to find.
    let mut sources = Vec::new();
    for client in clients {
        sources.push(Source::find(&runtime, client).await?);
    }
    let mut first_failure = None;
    for source in sources {
        let status = source.status().await?;
        writeln!(std::io::stdout(), "{status}")?;
        first_failure = first_failure.or((status != 0).then_some(status));
    }
    Ok(first_failure.unwrap_or(0).into())
}
