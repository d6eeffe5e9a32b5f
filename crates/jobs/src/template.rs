//! Finding a job's template in the cache, or having it made.
//!
//! A template is made by another process, since a VMM confines itself to one guest for good.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use ebb_control::template::{Recipe, Shape};
use ebb_control::{Config, FatalSignalHandler, NotStarted};
use ebb_image::{Cache, Needs, Progress, TemplateKey};
use ebb_snapshot::MODULES_DISK;
use ebb_units::Size;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::images::Images;

/// This program, even if its file has been replaced since it started.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// A guest whose template takes longer than this boots instead, and so shows what is wrong.
const TIMEOUT: Duration = Duration::from_secs(120);

/// How to make a template.
#[derive(Clone)]
pub struct TemplateMaker {
    /// The arguments with which this program calls [`make_template`].
    pub arguments: Vec<OsString>,
}

/// Makes the template whose recipe is on standard input, and writes it to standard output. The
/// process must exit afterwards.
pub async fn make_template(on_fatal_signal: FatalSignalHandler) -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let recipe = serde_json::from_reader(io::stdin()).context("its recipe is not valid")?;
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    ebb_control::template::make(recipe, &output, on_fatal_signal).await
}

/// Makes a clone for `config`, or returns `None` if such a guest cannot be one.
pub fn clone(
    maker: &TemplateMaker,
    config: &Config,
    images: &mut Images,
    needs: Needs,
    progress: &dyn Progress,
) -> anyhow::Result<Option<NotStarted>> {
    let Images { root, modules, kernel } = images;
    let Some((shape, kernel_stamp)) = Shape::of(config).zip(kernel.stamp()) else {
        return Ok(None);
    };
    // The modules' disk stands for the modules in the key.
    let modules = modules
        .as_ref()
        .filter(|_| config.machine.disks.iter().any(|disk| disk.id == MODULES_DISK));
    if kernel.has_modules() && modules.is_none() {
        return Ok(None);
    }
    let machine = [&kernel_stamp[..], &serde_json::to_vec(&shape)?, &host_stamp(config)?].concat();
    let plural = if shape.cpus == 1 { "" } else { "s" };
    let description = format!("{} and {} vCPU{plural}", Size(shape.memory_bytes), shape.cpus);
    let key = TemplateKey { image: root, modules, machine: &machine, description: &description };
    let template = Cache::open()?.get_or_add_template(&key, progress, |output| {
        let loaded = kernel.load(progress)?;
        let initramfs = loaded.initramfs(Needs { spare_drivers: true, ..needs })?;
        let recipe = Recipe {
            shape,
            kernel: for_child(&loaded.path()),
            initramfs: for_child(&ebb_files::path_of_open(&initramfs)),
            image: root.path.clone(),
            modules: modules.map(|modules| modules.path.clone()),
        };
        maker.run(&recipe, output, progress)?;
        ebb_control::template::check(output, config)
    })?;
    NotStarted::from_template(config.clone(), template).map(Some)
}

/// Bytes that change with the build of ebb, which has the init in it, with the CPU features that a
/// guest would get, and whenever the host restarts. So a template is restored only by the VMM and
/// the KVM that have saved it.
fn host_stamp(config: &Config) -> anyhow::Result<Vec<u8>> {
    let program = fs::metadata(OWN_PROGRAM)?;
    let build = (program.dev(), program.ino(), program.len(), program.modified()?);
    let boot = fs::read("/proc/sys/kernel/random/boot_id")?;
    Ok([format!("{build:?}").into(), boot, ebb_machine::cpu_identity(&config.machine)?].concat())
}

/// The path by which a child can open a file of this process.
fn for_child(path: &Path) -> PathBuf {
    let process = PathBuf::from(format!("/proc/{}", std::process::id()));
    path.strip_prefix("/proc/self").map_or_else(|_| path.into(), |rest| process.join(rest))
}

impl TemplateMaker {
    fn run(&self, recipe: &Recipe, output: &File, progress: &dyn Progress) -> anyhow::Result<()> {
        let recipe = serde_json::to_vec(recipe)?;
        let mut command = Command::new(OWN_PROGRAM);
        command.args(&self.arguments).env("RUST_LOG", "error");
        command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start a process")?;
        let outcome = Self::wait_for(&mut child, &recipe, progress);
        let _ = child.kill().and(child.wait());
        outcome
    }

    fn wait_for(child: &mut Child, recipe: &[u8], progress: &dyn Progress) -> anyhow::Result<()> {
        child.stdin.take().map(|mut input| input.write_all(recipe)).transpose()?;
        let started = Instant::now();
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            progress.advance(0)?;
            ensure!(
                started.elapsed() < TIMEOUT,
                "its guest has not booted in {} s",
                TIMEOUT.as_secs()
            );
            std::thread::sleep(POLL_PERIOD);
        };
        let mut message = String::new();
        child.stderr.take().map(|mut errors| errors.read_to_string(&mut message)).transpose()?;
        match message.lines().last() {
            _ if status.success() => Ok(()),
            Some(line) => bail!("{}", line.trim_start_matches("ebb: ")),
            None => bail!("its process has ended with {status}"),
        }
    }
}
