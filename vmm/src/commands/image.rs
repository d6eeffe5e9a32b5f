//! `ebb image`: the cache of converted images.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use ebb_image::{Cache, Entry, Progress, SHORT_ID};
use ebb_units::Size;
use serde_json::json;

use crate::cli::ImageCommand;
use crate::display::{age, printable};
use crate::exit_status;
use crate::image_progress::with_progress;
use crate::signals::{Interrupted, Termination};

pub async fn run(command: ImageCommand) -> anyhow::Result<ExitCode> {
    let mut output = io::stdout();
    match command {
        ImageCommand::Add { source, pull, limit } => {
            let image = with_progress(&mut Termination::new()?, move |progress| {
                ebb_jobs::fetch_image(&source, limit.image_limit, pull, progress)
            })
            .await?;
            writeln!(output, "{}", image.path.display())?;
        }
        ImageCommand::Ls { json: true } => {
            let entries = Cache::open()?.list()?;
            let images = entries.iter().filter(|entry| entry.image.is_none());
            let images: Vec<_> = images.map(|image| describe_image(image, &entries)).collect();
            writeln!(output, "{:#}", json!(images))?;
        }
        ImageCommand::Ls { json: false } => {
            let cache = Cache::open()?;
            writeln!(output, "{:SHORT_ID$}  {:>9}  {:9}  SOURCE", "ID", "SIZE", "LAST USED")?;
            for entry in cache.list()? {
                let Entry { id, bytes, last_used, is_in_use, .. } = &entry;
                let ago = format!("{} ago", age(last_used.elapsed().unwrap_or_default().as_secs()));
                let size = Size(*bytes).to_string();
                let used = if *is_in_use { "in use" } else { &ago };
                writeln!(output, "{id:.SHORT_ID$}  {size:>9}  {used:9}  {}", source_of(&entry))?;
            }
        }
        ImageCommand::Rm { ids } => {
            let mut termination = Termination::new()?;
            let mut status = ExitCode::SUCCESS;
            for id in ids {
                let remove = move |progress: &dyn Progress| Cache::open()?.remove(&id, progress);
                match with_progress(&mut termination, remove).await {
                    Ok(entry) => writeln!(output, "{}", removal(&entry))?,
                    Err(error) if error.is::<Interrupted>() => return Err(error),
                    Err(error) => status = exit_status::report(&error, false).into(),
                }
            }
            return Ok(status);
        }
        ImageCommand::Prune { keep } => {
            let removed = with_progress(&mut Termination::new()?, move |progress| {
                Cache::open()?.prune(keep, progress)
            })
            .await?;
            for entry in &removed {
                writeln!(output, "{}", removal(entry))?;
            }
            writeln!(output, "{} in all", Size(removed.iter().map(|entry| entry.bytes).sum()))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn source_of(entry: &Entry) -> String {
    let source = printable(&entry.source);
    match &entry.image {
        Some(image) => format!("a template of {:.SHORT_ID$}, with {source}", printable(image)),
        None => source,
    }
}

fn removal(entry: &Entry) -> String {
    let from = if entry.image.is_none() { "from " } else { "" };
    format!("removed {:.SHORT_ID$}, {from}{}", entry.id, source_of(entry))
}

/// An image, with those of `entries` that are its templates.
fn describe_image(image: &Entry, entries: &[Entry]) -> serde_json::Value {
    let templates = entries.iter().filter(|entry| entry.image.as_ref() == Some(&image.id));
    let mut description = describe(image, "source");
    description["templates"] = templates.map(|template| describe(template, "machine")).collect();
    description
}

fn describe(entry: &Entry, source_key: &str) -> serde_json::Value {
    json!({
        "id": entry.id,
        source_key: entry.source,
        "bytes": entry.bytes,
        "last_used_unix_seconds": entry.last_used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "in_use": entry.is_in_use,
    })
}
