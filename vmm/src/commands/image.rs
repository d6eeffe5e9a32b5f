//! `ebb image`: the cache of converted images.

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use clap::Subcommand;
use ebb_image::{Cache, Entry, Pull};
use ebb_units::Size;
use serde_json::json;

use crate::display::{age, printable};
use crate::job::image::{fetch, with_progress};
use crate::job::{ImageLimit, pull_parser};
use crate::signals::Termination;

const SHORT_ID: usize = 12;

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Convert an image ahead of its first guest, and print the path of the result
    Add {
        /// What `ebb run --image` takes
        source: OsString,
        /// When to ask a registry for the image
        #[arg(long, value_name = "WHEN", default_value = "missing", value_parser = pull_parser())]
        pull: Pull,
        #[command(flatten)]
        limit: ImageLimit,
    },
    /// List the images in the cache
    Ls {
        /// Print JSON, with sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Remove the images that no guest is running from
    Prune {
        /// Keep those that were used within this time, such as 48h
        #[arg(long, value_name = "TIME", default_value = "0s", value_parser = ebb_units::parse_time)]
        keep: Duration,
    },
}

pub async fn run(command: ImageCommand) -> anyhow::Result<()> {
    let mut output = io::stdout();
    match command {
        ImageCommand::Add { source, pull, limit } => {
            let image = fetch(&source, limit.image_limit, pull, &mut Termination::new()?).await?;
            writeln!(output, "{}", image.path.display())?;
        }
        ImageCommand::Ls { json: true } => {
            let entries: Vec<_> = Cache::open()?.list()?.iter().map(describe).collect();
            writeln!(output, "{:#}", json!(entries))?;
        }
        ImageCommand::Ls { json: false } => {
            let entries = Cache::open()?.list()?;
            writeln!(output, "{:SHORT_ID$}  {:>9}  {:9}  SOURCE", "ID", "SIZE", "LAST USED")?;
            for Entry { id, source, bytes, last_used, is_in_use } in entries {
                let ago = format!("{} ago", age(last_used.elapsed().unwrap_or_default().as_secs()));
                let size = Size(bytes).to_string();
                let used = if is_in_use { "in use" } else { &ago };
                writeln!(output, "{id:.SHORT_ID$}  {size:>9}  {used:9}  {}", printable(&source))?;
            }
        }
        ImageCommand::Prune { keep } => {
            let removed = with_progress(&mut Termination::new()?, move |progress| {
                Cache::open()?.prune(keep, progress)
            })
            .await?;
            for Entry { id, source, .. } in &removed {
                writeln!(output, "removed {id:.SHORT_ID$}, from {}", printable(source))?;
            }
            writeln!(output, "{} in all", Size(removed.iter().map(|entry| entry.bytes).sum()))?;
        }
    }
    Ok(())
}

fn describe(entry: &Entry) -> serde_json::Value {
    json!({
        "id": entry.id,
        "source": entry.source,
        "bytes": entry.bytes,
        "last_used_unix_seconds": entry.last_used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "in_use": entry.is_in_use,
    })
}
