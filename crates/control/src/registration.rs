//! The VMM's side of [`ebb_api::registration`].

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, ensure};
use axum::Router;
use ebb_api::Name;
use ebb_api::registration::{DESCRIPTOR, SUFFIX};
use rustix::fs::{Mode, OFlags};

use crate::server;
use crate::socket::{Access, SocketClaim};

/// The socket by which root's service finds this VMM.
pub struct Registration {
    listener: UnixListener,
    _descriptor: OwnedFd,
}

impl Registration {
    /// Makes the socket in `folder`, where nothing is left afterwards. A guest runs without it too, so
    /// a failure is only logged.
    pub fn new(folder: &Path, name: &Name) -> Option<Self> {
        let path = folder.join(format!("{name}{SUFFIX}"));
        let register = || {
            // Dropping this unlinks the socket.
            let claim = SocketClaim::at(&path, "EBB_RUNTIME_DIR", Access::Private)?;
            let found = rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let descriptor = rustix::io::fcntl_dupfd_cloexec(found, DESCRIPTOR)
                .with_context(|| format!("it needs a limit on open files above {DESCRIPTOR}"))?;
            ensure!(
                descriptor.as_raw_fd() == DESCRIPTOR,
                "it has inherited descriptor {DESCRIPTOR}"
            );
            Ok(Self { listener: claim.listener()?, _descriptor: descriptor })
        };
        let outcome = register().context("root's `ebb host` will not find this guest");
        outcome.inspect_err(|error| tracing::warn!("{error:#}")).ok()
    }

    /// Serves the VM's API on the socket.
    pub fn serve(&self, router: Router) -> std::io::Result<()> {
        server::serve_unix(self.listener.try_clone()?, router)
    }
}
