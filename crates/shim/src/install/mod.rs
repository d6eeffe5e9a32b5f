//! Putting the shim on a node, and telling containerd of it.

mod config;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use ebb_jobs::pod::on_own_thread;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::settings::INSTALLED_KERNEL;
use crate::{PROGRAM_NAME, RUNTIME_TYPE};

/// A folder on the `PATH` that systemd gives containerd.
const PROGRAMS: &str = "/usr/local/bin";
/// This file exists from before containerd's configuration is changed until it has restarted, so an
/// installation that was cut off is finished by the next.
const RESTART_DUE: &str = "/run/ebb-containerd-restart-due";

/// What to install, and where containerd is.
pub struct Installation {
    /// A kernel's Debian package, for the guests to run instead of the node's own kernel.
    pub kernel: Option<PathBuf>,
    /// containerd's configuration file, as the node sees it.
    pub config: PathBuf,
    /// containerd's systemd unit.
    pub unit: String,
}

/// Installs this program as the shim, in the mount namespace of process 1. So it also works from a
/// container that has the node's processes. Returns whether containerd has been restarted.
pub fn install(installation: &Installation) -> anyhow::Result<bool> {
    let program = fs::read("/proc/self/exe")?;
    let read =
        |path: &PathBuf| fs::read(path).with_context(|| format!("cannot read the kernel {path:?}"));
    let kernel = installation.kernel.as_ref().map(read).transpose()?;
    let on_node = || {
        let enter = || {
            io::Result::Ok(move_into_link_name_space(
                File::open("/proc/1/ns/mnt")?.as_fd(),
                Some(LinkNameSpaceType::Mount),
            )?)
        };
        enter().context(
            "cannot reach the node's files; run this as root, or in a privileged pod with hostPID",
        )?;
        ensure!(
            Path::new("/dev/kvm").exists(),
            "this node has no /dev/kvm; turn on virtualization, or keep ebb off the node with a nodeSelector"
        );
        let (old, new) = installation.new_config()?;
        put(&Path::new(PROGRAMS).join(PROGRAM_NAME), &program, 0o755)?;
        kernel.map(|kernel| put(INSTALLED_KERNEL.as_ref(), &kernel, 0o644)).transpose()?;
        if let Some(new) = new {
            installation.replace_config(old.as_deref(), &new)?;
        }
        let is_due = Path::new(RESTART_DUE).exists();
        if is_due {
            output_of(Command::new("systemctl").args(["restart", "--", &installation.unit]))?;
            fs::remove_file(RESTART_DUE)?;
        }
        Ok(is_due)
    };
    on_own_thread(|| Ok(on_node()))?
}

impl Installation {
    /// The file's text if it exists, and what it must become unless it has the runtime already.
    fn new_config(&self) -> anyhow::Result<(Option<String>, Option<String>)> {
        let edit = || {
            let old =
                self.config.try_exists()?.then(|| fs::read_to_string(&self.config)).transpose()?;
            let new = config::with_runtime(old.as_deref())?;
            anyhow::Ok((old, new))
        };
        edit().with_context(|| format!("cannot add ebb to {:?}", self.config))
    }

    /// A configuration that containerd cannot use would stop the node, so that is asked first.
    fn replace_config(&self, old: Option<&str>, new: &str) -> anyhow::Result<()> {
        let path = self.config.canonicalize().unwrap_or(self.config.clone());
        // The file may hold the passwords of registries.
        let mode = path.metadata().map_or(0o644, |found| found.permissions().mode());
        let trial = written_beside(&path, new.as_bytes(), mode)?;
        let dump = output_of(
            Command::new("containerd").arg("--config").arg(trial.path()).args(["config", "dump"]),
        )?;
        ensure!(
            dump.contains(RUNTIME_TYPE),
            "a file that {path:?} imports replaces its runtimes; name that file with --config"
        );
        if let Some(old) = old {
            put(&path.with_added_extension("before-ebb"), old.as_bytes(), mode)?;
        }
        fs::write(RESTART_DUE, "")?;
        trial.persist(&path).map(drop).with_context(|| format!("cannot replace {path:?}"))
    }
}

fn written_beside(
    path: &Path,
    contents: &[u8],
    mode: u32,
) -> anyhow::Result<tempfile::NamedTempFile> {
    let write = || {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all().map(|()| file)
    };
    write().with_context(|| format!("cannot write {path:?}"))
}

/// Replaces a file in one step. One that is the same already stays, and with it the templates that
/// were made from it.
fn put(path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    written_beside(path, contents, mode)?
        .persist(path)
        .map(drop)
        .with_context(|| format!("cannot replace {path:?}"))
}

fn output_of(command: &mut Command) -> anyhow::Result<String> {
    let name = command.get_program().display().to_string();
    command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    let output = command.output().with_context(|| format!("cannot run {name} on the node"))?;
    if !output.status.success() {
        bail!("{name} has failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
