//! Text that more than one command shows.

use ebb_api::Status;
use ebb_api::firecracker::State;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Formats an age in at most three characters, for up to 99 days.
pub fn age(seconds: u64) -> String {
    match seconds {
        ..100 => format!("{seconds}s"),
        100..6000 => format!("{}m", seconds / 60),
        6000..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// Replaces the control characters in untrusted text, so that it cannot act on a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The guest's state, as `ebb ls` and `ebb top` show it.
pub fn state(status: &Status) -> &'static str {
    match &status.managed {
        Some(managed) if managed.migrating => "migrating",
        _ if status.saving => "saving",
        _ if status.state == State::Paused => "paused",
        _ if status.disk_full == Some(true) => "disk-full",
        _ => "running",
    }
}

/// A progress bar on standard error, which shows only on a terminal.
pub fn bar(message: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {bytes} of {total_bytes}")
        .expect("a valid template");
    ProgressBar::new(bytes)
        .with_style(style.progress_chars("=> "))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear)
}
