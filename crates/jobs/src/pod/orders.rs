//! The messages between a [`PodGuest`](super::PodGuest) and its VMM. Both are the same build of ebb.

use std::path::PathBuf;

use anyhow::anyhow;
use ebb_api::Pod;
use ebb_init::pod::Number;
use ebb_init::{MAX_REQUEST_BYTES, decode, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

/// What the guest of a pod is made from.
#[derive(Clone, Serialize, Deserialize)]
pub struct PodSpec {
    /// The pod, as the metrics name it.
    pub pod: Pod,
    /// The memory that its containers can use together, in bytes.
    pub usable_memory: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    /// A kernel or its Debian package, if not the host's own.
    pub kernel: Option<PathBuf>,
    /// The size of the sparse disk for what the containers write to their roots, in bytes.
    pub scratch_bytes: u64,
    /// The OCI `cgroupsPath` for the VMM.
    pub cgroup: Option<String>,
    /// The network namespace whose interfaces the guest takes over. Without one it gets a new one.
    pub network_namespace: Option<PathBuf>,
}

/// What the host service is to know of a guest's share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Priority {
    /// The least host memory that it leaves the guest, in bytes.
    pub min_memory: u64,
    /// The guest's share of a tight budget.
    pub weight: u32,
}

/// The first message, which is answered once the guest is ready for containers.
#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub name: String,
    pub spec: PodSpec,
    /// The paths by which the VMM opens the shared folder, and the mount namespace that has it.
    pub shared_folder: [PathBuf; 2],
}

/// An entry of the shared folder is named by its index.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Makes the entry a pmem device. The answer is a [`Answer::Slot`].
    AddImage(usize),
    AddVolume {
        index: usize,
        is_read_only: bool,
    },
    RemoveVolume(usize),
    SetPriority(Priority),
    /// Reads files of a container's cgroup. The VMM asks for them, since that does not count as
    /// activity of the guest. The answer is a [`Answer::Files`].
    Read(Number, Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Failed(String),
    /// `None` if the machine has no slot left.
    Slot(Option<u8>),
    Files(Vec<String>),
}

/// One end of the socket between the two processes.
pub struct Link {
    socket: UnixStream,
    received: Vec<u8>,
}

impl Link {
    pub fn new(socket: std::os::unix::net::UnixStream) -> std::io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixStream::from_std(socket)?, received: Vec::new() })
    }

    /// A failure is left to [`Self::receive`], which then finds the socket closed.
    pub async fn send(&mut self, message: &impl Serialize) {
        let _ = self.socket.write_all(&encode(message)).await;
    }

    /// Returns `None` once the other process has hung up.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> anyhow::Result<Option<T>> {
        loop {
            let message = decode(&mut self.received, MAX_REQUEST_BYTES);
            let message = message.map_err(|_| anyhow!("a message about the pod is garbled"))?;
            if message.is_some() || self.socket.read_buf(&mut self.received).await.unwrap_or(0) == 0
            {
                return Ok(message);
            }
        }
    }
}
