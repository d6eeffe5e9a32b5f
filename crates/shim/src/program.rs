//! The three ways in which the shim is run. containerd calls `start` and `delete` in a container's
//! bundle, and `start` leaves a server behind, unless the container's pod has one.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use containerd_shim_protos::api::DeleteResponse;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::shim_async::create_task;
use containerd_shim_protos::ttrpc::asynchronous::Server;
use containerd_shim_protos::types::introspection::RuntimeInfo;
use ebb_api::socket::is_bound;
use ebb_jobs::pod::Leftovers;
use rustix::mount::{UnmountFlags, unmount};
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use crate::container::KILLED;
use crate::events::Publisher;
use crate::oci::Annotations;
use crate::pod::Identity;
use crate::service::Service;
use crate::tasks::{LEFTOVERS_FILE, Tasks};
use crate::{PROGRAM_NAME, RUNTIME_TYPE};

/// Where every shim has its socket.
const SOCKETS: &str = "/run/containerd/s";
/// The file of a bundle by which containerd finds the shim again after a restart.
const ADDRESS_FILE: &str = "address";
/// The FIFO of a bundle that containerd copies to its own log.
const LOG_FIFO: &str = "log";

/// What the shim is run for.
#[derive(Clone, Copy)]
pub enum Action {
    /// Print the address of the container's shim, and start that if there is none.
    Start,
    /// Clean up after a container, whose shim may have been killed.
    Delete,
    /// Answer requests on the socket that is standard input.
    Serve,
}

/// The shim's arguments.
pub struct Invocation {
    /// What it is run for.
    pub action: Action,
    /// containerd's namespace.
    pub namespace: String,
    /// The container's ID. For a server it is that of the pod's first.
    pub id: String,
    /// The address of containerd's socket.
    pub address: String,
    /// The container's bundle.
    pub bundle: PathBuf,
    /// The arguments with which this program runs a [`PodVmm`](ebb_jobs::pod::PodVmm).
    pub vmm_arguments: Vec<OsString>,
}

/// Runs the shim.
pub async fn run(invocation: Invocation) -> anyhow::Result<()> {
    match invocation.action {
        Action::Start => start(&invocation),
        Action::Delete => delete(&invocation.bundle),
        Action::Serve => serve(invocation).await,
    }
}

/// Tells containerd which of the optional features of an OCI runtime the shim has.
pub fn print_features() -> anyhow::Result<()> {
    let features = Any {
        type_url: "types.containerd.io/opencontainers/runtime-spec/1/features/Features".into(),
        value: br#"{"mountOptions": ["rro"]}"#.into(),
        ..Any::default()
    };
    let info = RuntimeInfo {
        name: RUNTIME_TYPE.into(),
        features: Some(features).into(),
        ..RuntimeInfo::default()
    };
    print(&info.write_to_bytes()?)
}

fn print(reply: &[u8]) -> anyhow::Result<()> {
    let mut output = io::stdout();
    Ok(output.write_all(reply).and_then(|()| output.flush())?)
}

impl Invocation {
    /// A hash of what tells one pod of this host from another.
    fn hash(&self, pod: &str) -> [u8; 32] {
        Sha256::digest(format!("{}/{}/{pod}", self.address, self.namespace)).into()
    }

    fn socket(&self, pod: &str) -> PathBuf {
        Path::new(SOCKETS).join(hex::encode(self.hash(pod)))
    }
}

fn start(invocation: &Invocation) -> anyhow::Result<()> {
    let Invocation { namespace, id, address, bundle, .. } = invocation;
    let annotations = Annotations::read(bundle)?;
    let pod = annotations.get("sandbox-id").unwrap_or(id);
    let socket = invocation.socket(pod);
    let uri = format!("unix://{}", socket.display());
    fs::write(bundle.join(ADDRESS_FILE), &uri).context("cannot write to the container's bundle")?;
    if !is_bound(&socket)? {
        DirBuilder::new().recursive(true).mode(0o700).create(SOCKETS)?;
        let _ = fs::remove_file(&socket);
        let listener =
            UnixListener::bind(&socket).with_context(|| format!("cannot listen on {socket:?}"))?;
        // While containerd is down, the log is kept until the FIFO is full, and then dropped.
        let log = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(bundle.join(LOG_FIFO));
        let mut server = Command::new("/proc/self/exe");
        server.arg0(PROGRAM_NAME).args(["-namespace", namespace, "-id", pod, "-address", address]);
        server
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(log.map_or(Stdio::null(), Stdio::from));
        server.current_dir("/").process_group(0).spawn().context("cannot start the shim")?;
    }
    print(uri.as_bytes())
}

async fn serve(invocation: Invocation) -> anyhow::Result<()> {
    let events_socket = std::env::var("TTRPC_ADDRESS");
    let events_socket =
        events_socket.with_context(|| format!("{PROGRAM_NAME} is for containerd to run"))?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let socket = invocation.socket(&invocation.id);
    let [a, b, c, d, ..] = invocation.hash(&invocation.id);
    let Invocation { namespace, vmm_arguments, .. } = invocation;
    let events = Publisher::start(&events_socket, namespace.clone());
    let identity = Identity { namespace, unique: u32::from_be_bytes([a, b, c, d]), vmm_arguments };
    let exit = Arc::new(Notify::new());
    let service =
        Service { tasks: Tasks::new(identity, events.clone()).into(), exit: Arc::clone(&exit) };

    let mut server = Server::new()
        .add_listener(listener.try_into()?)
        .register_service(create_task(Arc::new(service)));
    server.start().await?;
    exit.notified().await;
    let _ = fs::remove_file(socket);
    events.flush().await;
    Ok(server.shutdown().await?)
}

/// containerd also calls this for each container that has ended normally, while its pod may go on.
fn delete(bundle: &Path) -> anyhow::Result<()> {
    let _ = unmount(bundle.join("rootfs"), UnmountFlags::DETACH);
    let address = fs::read_to_string(bundle.join(ADDRESS_FILE)).unwrap_or_default();
    let socket = address.strip_prefix("unix://").map(Path::new);
    if let Some(socket) = socket.filter(|socket| is_bound(socket) == Ok(false)) {
        let _ = fs::remove_file(socket);
        if let Ok(json) = fs::read(bundle.join(LEFTOVERS_FILE)) {
            serde_json::from_slice::<Leftovers>(&json)?.remove()?;
        }
    }
    let exited_at = Some(SystemTime::now().into()).into();
    let response = DeleteResponse { exit_status: KILLED, exited_at, ..Default::default() };
    print(&response.write_to_bytes()?)
}
