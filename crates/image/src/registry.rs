//! Pulling an image from a registry with skopeo, which has the user's credentials, mirrors and
//! trust policy.

use std::io::{ErrorKind, Read, Seek};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use ebb_units::Size;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::errors::too_large;
use crate::progress::Progress;
use crate::stall::{Counts, StallTimer};

const POLL_PERIOD: Duration = Duration::from_millis(20);
/// Only the end of skopeo's standard error is quoted.
const MAX_QUOTED_BYTES: usize = 1000;

/// A reference to an image in a registry: `[HOST/]NAME[:TAG][@DIGEST]`.
pub struct Reference(pub String);

impl Reference {
    /// As with Docker, a registry on loopback needs no TLS.
    fn is_on_loopback(&self) -> bool {
        let Some((host, _)) = self.0.split_once('/') else { return false };
        let host =
            host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(host, _)| host);
        host == "localhost"
            || host
                .trim_matches(['[', ']'])
                .parse()
                .is_ok_and(|address: IpAddr| address.is_loopback())
    }

    /// The reference without its tag and its digest.
    fn repository(&self) -> &str {
        let name = self.0.split('@').next().unwrap_or_default();
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name)
    }

    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    /// The equivalent ways to write the reference, the fullest first. The tag `latest` may be left
    /// out.
    pub fn spellings(&self) -> Vec<String> {
        let repository = self.repository();
        let latest = format!("{repository}:latest");
        if self.0 == latest || self.0 == repository {
            vec![latest, repository.into()]
        } else {
            vec![self.0.clone()]
        }
    }

    /// Returns the digest of the manifest. For a tag, this asks the registry.
    pub fn resolve(&self, progress: &dyn Progress) -> anyhow::Result<String> {
        if let Some(digest) = self.digest() {
            return Ok(digest.into());
        }
        let mut inspect = Command::new("skopeo");
        inspect
            .args(["inspect", "--raw"])
            .args(self.is_on_loopback().then_some("--tls-verify=false"));
        inspect.arg(format!("docker://{}", self.0));
        let manifest = run(&mut inspect, || {
            progress.advance(0)?;
            Ok(0)
        })?;
        Ok(format!("sha256:{}", hex::encode(Sha256::digest(manifest))))
    }

    /// Downloads the image with this `digest` into `folder`, as an OCI image layout.
    pub fn pull(
        &self,
        digest: &str,
        folder: &Path,
        limit: Size,
        progress: &dyn Progress,
    ) -> anyhow::Result<()> {
        let mut copy = Command::new("skopeo");
        copy.args([
            "--override-os=linux",
            "--override-arch=amd64",
            "copy",
            "--quiet",
            "--remove-signatures",
            // Compressing a layer would cost time, and would hold back the bytes that show
            // progress.
            "--dest-oci-accept-uncompressed-layers",
        ]);
        copy.args(self.is_on_loopback().then_some("--src-tls-verify=false"));
        // skopeo would take a colon in the folder's path for the start of a tag, so it runs in the
        // folder and is given `.`.
        copy.arg(format!("docker://{}@{digest}", self.repository()))
            .arg("oci:.:image")
            .current_dir(folder);
        progress.begin("pulling", 0);
        let mut shown = 0;
        let watch = || {
            let files =
                WalkDir::new(folder).into_iter().filter_map(|entry| entry.ok()?.metadata().ok());
            let bytes = files.map(|metadata| metadata.len()).sum::<u64>().max(shown);
            ensure!(bytes <= limit.0, too_large(limit));
            progress.advance(bytes - shown)?;
            shown = bytes;
            Ok(bytes)
        };
        run(&mut copy, watch).map(drop)
    }
}

/// Runs skopeo, and returns its standard output. `watch` is polled, and returns how many bytes
/// skopeo has saved so far. skopeo is killed if `watch` fails, if the pull stalls, or if ebb dies.
fn run(
    command: &mut Command,
    mut watch: impl FnMut() -> anyhow::Result<u64>,
) -> anyhow::Result<Vec<u8>> {
    let capture = || anyhow::Ok(std::fs::File::from(memfd_create("skopeo", MemfdFlags::CLOEXEC)?));
    let output = capture()?;
    let error = capture()?;
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(error.try_clone()?);
    // SAFETY: the closure only calls `prctl`, and does not allocate or lock, so it is safe between
    // fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let mut child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("pulling from a registry needs skopeo; install that package, or give an archive from `docker save`"),
        _ => anyhow!("cannot run skopeo: {error}"),
    })?;
    let mut timer = StallTimer::new(Instant::now());
    let status = loop {
        let read = bytes_read(child.id());
        if let Err(error) =
            watch().and_then(|saved| timer.check(Instant::now(), Counts { saved, read }))
        {
            let _ = child.kill();
            let _ = child.wait();
            return Err(error);
        }
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(POLL_PERIOD),
        }
    };
    let mut wanted = if status.success() { output } else { error };
    let mut bytes = Vec::new();
    wanted.rewind().and_then(|()| wanted.read_to_end(&mut bytes))?;
    let end = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(MAX_QUOTED_BYTES)..]);
    ensure!(status.success(), "skopeo has failed: {}", end.trim().replace(char::is_control, " "));
    Ok(bytes)
}

/// How many bytes a process has read, including from sockets. This is 0 on a kernel without I/O
/// accounting.
fn bytes_read(pid: u32) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::Reference;

    #[test]
    fn only_a_loopback_host_goes_without_tls_and_a_port_is_no_tag() {
        for (text, repository, is_on_loopback) in [
            ("debian:12", "debian", false),
            ("localhost:5000", "localhost", false),
            ("localhost:5000/job", "localhost:5000/job", true),
            ("[::1]:5000/a/job:1@sha256:00", "[::1]:5000/a/job", true),
            ("127.0.0.1.example/job:1", "127.0.0.1.example/job", false),
        ] {
            let reference = Reference(text.into());
            assert_eq!(
                (reference.repository(), reference.is_on_loopback()),
                (repository, is_on_loopback)
            );
        }
    }
}
