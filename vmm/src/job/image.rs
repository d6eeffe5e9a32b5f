//! From `--image` to a VM that can be booted.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use ebb_control::{ConfigBuilder, NotStarted};
use ebb_image::{Cache, Image, Progress, Pull, Settings, Source};
use ebb_init::Context;
use indicatif::{ProgressBar, ProgressStyle};

use super::{Job, kernel};
use crate::cli::{RunArgs, UsageError};
use crate::commands::progress::bar;
use crate::signals::{Interrupted, Termination};

/// How long a conversion gets to clean up after a signal. It may be stuck in a read.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// Shows a conversion on standard error: as a bar on a terminal, and otherwise as one line.
struct Display {
    bar: ProgressBar,
    is_announced: Cell<bool>,
    is_cancelled: Arc<AtomicBool>,
}

impl Progress for Display {
    fn begin(&self, step: &str, bytes: u64) {
        let unbounded =
            ProgressStyle::with_template("{msg} {spinner} {bytes}").expect("a valid template");
        self.bar.reset();
        self.bar.set_style(if bytes == 0 { unbounded } else { bar("", 0).style() });
        self.bar.set_length(bytes);
        self.bar.set_message(step.to_owned());
        // An image that only has to be read again is in the cache.
        if !io::stderr().is_terminal() && step != "reading" && !self.is_announced.replace(true) {
            let is_plain = step.starts_with("waiting") || step.ends_with("kernel");
            let line = if is_plain { step } else { "converting the image" };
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

/// Runs `work` on a thread, with its progress shown. That thread has ended when this succeeds.
pub async fn with_progress<T: Send + 'static>(
    termination: &mut Termination,
    work: impl FnOnce(&dyn Progress) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let is_cancelled = Arc::<AtomicBool>::default();
    let bar = ProgressBar::new(0);
    let display = Display {
        bar: bar.clone(),
        is_announced: Cell::new(false),
        is_cancelled: Arc::clone(&is_cancelled),
    };
    let (sender, mut outcome) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work(&display))))?;
    let outcome = tokio::select! {
        biased;
        signal = termination.next() => {
            is_cancelled.store(true, Relaxed);
            let _ = tokio::time::timeout(CANCEL_TIMEOUT, outcome).await;
            Err(Interrupted { signal, message: "interrupted; the image cache is as it was" }.into())
        }
        outcome = &mut outcome => (thread.join(), outcome?).1,
    };
    bar.finish_and_clear();
    outcome
}

pub async fn fetch(
    source: &OsStr,
    limit: ebb_units::Size,
    pull: Pull,
    termination: &mut Termination,
) -> anyhow::Result<Image> {
    ebb_control::survive_file_size_limit();
    let source = Source::parse(source)?;
    with_progress(termination, move |progress| source.image(&Cache::open()?, limit, pull, progress))
        .await
}

/// The image must be kept for as long as the guest runs.
pub async fn prepare(
    args: &RunArgs,
    source: &OsStr,
    mut config: ConfigBuilder,
    termination: &mut Termination,
) -> anyhow::Result<(NotStarted, Job, Image)> {
    // What is quick to check comes before a conversion.
    Source::parse(source)?;
    let chosen = kernel::chosen(args.kernel.as_deref());
    let kernel = kernel::find(chosen.clone(), args.image.modules.clone(), termination).await?;
    let initramfs = kernel.initramfs(!args.net.is_empty())?;
    let image = fetch(source, args.image.limit.image_limit, args.image.pull, termination).await?;
    let job = job(args, &image.settings)?;
    // The descriptor stays open, as the disk's only name.
    let scratch = Cache::open()?.scratch_disk(args.image.scratch)?.into_raw_fd();
    let [initramfs, scratch] =
        [initramfs.as_raw_fd(), scratch].map(|fd| format!("/proc/self/fd/{fd}").into());
    config.kernel = Some(kernel.path());
    config.set_image(initramfs, image.path.clone(), scratch);
    let vm = NotStarted::new(config.build()?)?;
    // Another kernel may be made for such a host.
    ensure!(
        chosen.is_some() || ebb_machine::arch::has_hardware_support(),
        "this host has no VMX or SVM, which Linux needs as a guest; turn on virtualization in its firmware, or nested virtualization if it is a VM"
    );
    // SAFETY: this only returns free memory, of which a conversion leaves a lot.
    unsafe { libc::malloc_trim(0) };
    Ok((vm, job, image))
}

/// Joins the flags with the image's settings, as `docker run` does.
fn job(args: &RunArgs, settings: &Settings) -> anyhow::Result<Job> {
    let words = |list: &Option<Vec<String>>| {
        list.iter().flatten().map(|word| word.as_bytes().to_vec()).collect::<Vec<_>>()
    };
    let (entry_point, default) = match &args.image.entrypoint {
        Some(program) => (vec![program.as_bytes().to_vec()], Vec::new()),
        None => (words(&settings.entrypoint), words(&settings.cmd)),
    };
    let is_default = args.command.command.is_empty();
    let mut arguments = if entry_point == [b""] { Vec::new() } else { entry_point };
    arguments.extend(if is_default { default } else { args.command.arguments() });
    ensure!(
        args.detach || !arguments.is_empty(),
        UsageError("the image names no command; add `-- COMMAND`, or --detach for a guest that waits for `ebb exec`".into())
    );
    let given = args.command.context();
    let folder = settings.working_dir.as_deref().unwrap_or_default();
    let defaults = Context {
        environment: [words(&settings.env), given.environment].concat(),
        user: Some(given.user)
            .filter(|user| !user.is_empty())
            .or(settings.user.clone())
            .unwrap_or_default(),
        directory: std::path::Path::new("/")
            .join(folder)
            .join(OsStr::from_bytes(&given.directory))
            .as_os_str()
            .as_bytes()
            .into(),
    };
    // An image's default command is often a shell, which would end the guest at the end of its input.
    Ok(Job {
        defaults: Some(defaults),
        arguments,
        context: Context::default(),
        awaits_input: is_default,
    })
}
