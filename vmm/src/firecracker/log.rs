//! The log in Firecracker's format, which a client can redirect and filter until the boot.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write;
use std::sync::{PoisonError, RwLock};

use anyhow::anyhow;
use ebb_api::firecracker::Logger;
use ebb_control::firecracker::open_output;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

struct Settings {
    /// `None` for standard error.
    file: Option<File>,
    level: LevelFilter,
    module: String,
    shows_level: bool,
    shows_origin: bool,
}

static SETTINGS: RwLock<Settings> = RwLock::new(Settings {
    file: None,
    level: LevelFilter::INFO,
    module: String::new(),
    shows_level: false,
    shows_origin: false,
});

/// Applies the settings that `request` contains, and keeps the others. On an error nothing changes.
pub fn configure(request: Logger) -> anyhow::Result<()> {
    let level = request.level.as_deref().map(parse_level).transpose()?;
    let file = request.log_path.map(|path| open_output("log", &path)).transpose()?;
    {
        let settings = &mut *SETTINGS.write().unwrap_or_else(PoisonError::into_inner);
        settings.file = file.or(settings.file.take());
        settings.level = level.unwrap_or(settings.level);
        if let Some(module) = request.module {
            settings.module = module;
        }
        settings.shows_level = request.show_level.unwrap_or(settings.shows_level);
        settings.shows_origin = request.show_log_origin.unwrap_or(settings.shows_origin);
    }
    tracing::info!("this is ebb {}, standing in for Firecracker", env!("CARGO_PKG_VERSION"));
    Ok(())
}

fn parse_level(text: &str) -> anyhow::Result<LevelFilter> {
    let name = text.to_ascii_lowercase().replace("warning", "warn");
    // `LevelFilter` also parses numbers and the empty string, which are not names of levels.
    name.parse().ok().filter(|_| name.starts_with(char::is_alphabetic)).ok_or_else(|| {
        anyhow!("{text:?} is not a log level; use Off, Error, Warning, Info, Debug or Trace")
    })
}

/// Installs the logger. `id` is the instance's ID, which appears in each line.
pub fn start_logging(id: &str) {
    tracing_subscriber::registry().with(FirecrackerLayer { id: id.into() }).init();
}

struct FirecrackerLayer {
    id: String,
}

impl FirecrackerLayer {
    fn format(&self, event: &Event<'_>, settings: &Settings) -> Result<String, std::fmt::Error> {
        let mut line = String::new();
        let origin = event.metadata();
        SystemTime.format_time(&mut Writer::new(&mut line))?;
        // Firecracker's timestamps have nanoseconds and no time zone, where `tracing` writes
        // microseconds and a `Z`.
        line = line.replace('Z', "000");
        write!(line, " [{}:{}", self.id, std::thread::current().name().unwrap_or("-"))?;
        if settings.shows_level {
            write!(line, ":{}", origin.level())?;
        }
        if settings.shows_origin {
            write!(line, ":{}:{}", origin.file().unwrap_or("?"), origin.line().unwrap_or(0))?;
        }
        line += "] ";
        DefaultFields::new().format_fields(Writer::new(&mut line), event)?;
        Ok(line + "\n")
    }
}

impl<S: Subscriber> Layer<S> for FirecrackerLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let settings = SETTINGS.read().unwrap_or_else(PoisonError::into_inner);
        let origin = event.metadata();
        if settings.level >= *origin.level()
            && origin.target().starts_with(&settings.module)
            && let Ok(line) = self.format(event, &settings)
        {
            // There is nowhere to report that the log is full or closed.
            let _ = match settings.file.as_ref() {
                Some(mut file) => file.write_all(line.as_bytes()),
                None => std::io::stderr().write_all(line.as_bytes()),
            };
        }
    }
}
