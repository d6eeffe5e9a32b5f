//! `--manage`: where other VMMs' guests are found, and what they are called.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use ebb_api::VmmKind;
use glob::Pattern;

use super::client::{Endpoint, libvirt, with_timeout};

const FORMS: &str = "libvirt[=URI], qemu=GLOB, firecracker=GLOB or cloud-hypervisor=GLOB";
/// These are left out of a guest's name.
const SOCKET_EXTENSIONS: [&str; 3] = [".sock", ".socket", ".qmp"];

/// One value of `--manage`.
#[derive(Clone, Debug)]
pub struct Source {
    text: String,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Libvirt(libvirt::Daemon),
    /// How to make an endpoint of a socket, and the absolute glob that finds the sockets.
    Sockets(fn(PathBuf) -> Endpoint, String),
}

impl FromStr for Source {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (kind, value) =
            text.split_once('=').map_or((text, None), |(kind, value)| (kind, Some(value)));
        let sockets = |endpoint| {
            let glob = value.filter(|glob| !glob.is_empty());
            let glob = glob.with_context(|| {
                format!("name its sockets too, as in '{kind}=/run/guests/*.sock'")
            })?;
            Pattern::new(glob)?;
            ensure!(
                !glob.contains("**"),
                "** would search a whole tree every few seconds; give a * for each level"
            );
            // The glob is made absolute, because the journal records the sockets' paths, and the
            // service that undoes the changes may have another working directory.
            let folder = if glob.starts_with('/') {
                String::new()
            } else {
                Pattern::escape(&std::env::current_dir()?.to_string_lossy()) + "/"
            };
            Ok(Place::Sockets(endpoint, folder + glob))
        };
        let place = match kind.parse() {
            Ok(VmmKind::Libvirt) => Place::Libvirt(value.unwrap_or("qemu:///system").parse()?),
            Ok(VmmKind::Qemu) => sockets(Endpoint::Qemu)?,
            Ok(VmmKind::Firecracker) => sockets(Endpoint::Firecracker)?,
            Ok(VmmKind::CloudHypervisor) => sockets(Endpoint::CloudHypervisor)?,
            Err(_) => bail!("use {FORMS}"),
        };
        Ok(Self { text: text.into(), place })
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "--manage {:?}", self.text)
    }
}

impl Source {
    /// Lists the endpoints that exist at present, each with the name of its guest. This connects to
    /// no guest's socket.
    pub(super) async fn list(&self) -> anyhow::Result<Vec<(Endpoint, String)>> {
        match self.place.clone() {
            Place::Libvirt(daemon) => {
                let domains = with_timeout(daemon.domains()).await?.into_iter();
                Ok(domains
                    .map(|domain| (Endpoint::Libvirt(daemon.clone(), domain.clone()), domain.name))
                    .collect())
            }
            Place::Sockets(endpoint, glob) => {
                let list = move || {
                    let is_socket = |path: &PathBuf| {
                        path.metadata().is_ok_and(|found| found.file_type().is_socket())
                    };
                    let sockets = glob::glob(&glob)?.flatten().filter(is_socket);
                    Ok(sockets
                        .map(|path| (endpoint(path.clone()), name_in(&glob, &path)))
                        .collect())
                };
                tokio::task::spawn_blocking(list).await?
            }
        }
    }
}

/// Names a guest after the parts of its socket's path that the glob has wildcards for, or else
/// after the socket's file name.
fn name_in(glob: &str, path: &Path) -> String {
    let parts = Path::new(glob).iter().rev().zip(path.iter().rev());
    let mut parts: Vec<_> = parts
        .filter(|(pattern, part)| pattern != part)
        .map(|(_, part)| part.to_string_lossy())
        .collect();
    parts.reverse();
    let name = if parts.is_empty() {
        path.file_name().unwrap_or_default().to_string_lossy().into()
    } else {
        parts.join("-")
    };
    SOCKET_EXTENSIONS
        .iter()
        .find_map(|extension| name.strip_suffix(extension))
        .unwrap_or(&name)
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_is_named_after_what_the_wildcards_match() {
        for (glob, path, name) in [
            ("/run/*.qmp", "/run/web.qmp", "web"),
            ("/run/db.1.sock", "/run/db.1.sock", "db.1"),
            (
                "/srv/jailer/firecracker/*/root/run/firecracker.socket",
                "/srv/jailer/firecracker/ci-7/root/run/firecracker.socket",
                "ci-7",
            ),
            ("/vms/*/vm?", "/vms/blue/vm2", "blue-vm2"),
        ] {
            assert_eq!(name_in(glob, Path::new(path)), name);
        }
    }
}
