//! Showing the progress of work on the image cache, and cancelling that work on a signal.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ebb_image::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::display::bar;
use crate::signals::{Interrupted, Termination};

/// How long a conversion gets to clean up after a signal. It may be stuck in a read.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// Shows a conversion on standard error: as a bar on a terminal, and otherwise as one line.
struct Reporter {
    bar: ProgressBar,
    /// Whether the one line has been printed.
    is_announced: Cell<bool>,
    is_cancelled: Arc<AtomicBool>,
}

impl Progress for Reporter {
    fn begin(&self, step: &str, bytes: u64) {
        let style = match bytes {
            0 => ProgressStyle::with_template("{msg} {spinner} {bytes}").expect("a valid template"),
            _ => bar("", 0).style(),
        };
        self.bar.reset();
        self.bar.set_style(style);
        self.bar.set_length(bytes);
        self.bar.set_message(step.to_owned());
        // "reading" is not announced, because an image that needs no other step is in the cache.
        if !io::stderr().is_terminal() && step != "reading" && !self.is_announced.replace(true) {
            let is_conversion = !step.starts_with("waiting") && !step.ends_with("kernel");
            let line = if is_conversion { "converting the image" } else { step };
            let _ = writeln!(io::stderr(), "ebb: {line}");
        }
    }

    fn advance(&self, bytes: u64) -> io::Result<()> {
        if !self.bar.message().is_empty() {
            self.bar.inc(bytes);
        }
        if self.is_cancelled.load(Relaxed) { Err(io::Error::other("interrupted")) } else { Ok(()) }
    }
}

/// Runs `work` on a thread and shows its progress. A termination signal cancels the work. If this
/// function succeeds, the thread has exited.
pub async fn with_progress<T: Send + 'static>(
    termination: &mut Termination,
    work: impl FnOnce(&dyn Progress) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let is_cancelled = Arc::<AtomicBool>::default();
    let bar = ProgressBar::new(0);
    let reporter = Reporter {
        bar: bar.clone(),
        is_announced: Cell::new(false),
        is_cancelled: Arc::clone(&is_cancelled),
    };
    let (sender, mut outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work(&reporter))))?;
    let outcome = tokio::select! {
        biased;
        signal = termination.next() => {
            is_cancelled.store(true, Relaxed);
            let _ = tokio::time::timeout(CANCEL_TIMEOUT, outcome).await;
            Err(Interrupted { signal, message: "interrupted; the image cache is as it was" }.into())
        }
        outcome = &mut outcome => {
            let _ = thread.join();
            outcome?
        }
    };
    bar.finish_and_clear();
    outcome
}
