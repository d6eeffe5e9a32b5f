//! The HTTP client for a guest's API socket.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use hyper::upgrade::Upgraded;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::firecracker::{Action, ActionType, BalloonUpdate, Fault, StateChange, VmUpdate};
use crate::http::exchange;
use crate::{
    DropBehind, Ended, Ending, Explanation, FetchLimit, Holder, Lease, Moved, Name, OomScore,
    Order, Overview, RuntimeDir, Status, Stop, USERS_SOCKET, VmmKind, registration, socket,
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on a reply's size, which is enough for the overview of 30,000 guests.
const MAX_REPLY_BYTES: usize = 64 << 20;
/// That limit for a VMM that may be any user's.
const MAX_UNTRUSTED_REPLY_BYTES: usize = 64 << 10;
/// The delay before connecting again when the listener's backlog is full.
const CONNECT_RETRY: Duration = Duration::from_millis(100);

/// The protocol to which `POST /ebb/v1/snapshot` upgrades its connection.
pub const SNAPSHOT_PROTOCOL: &str = "ebb-snapshot";

/// The protocol to which `POST /ebb/v1/vsock` upgrades its connection.
pub const VSOCK_PROTOCOL: &str = "ebb-vsock";

/// The protocol to which `POST /ebb/v1/ending` upgrades its connection.
pub const ENDING_PROTOCOL: &str = "ebb-ending";
const MAX_ENDING_BYTES: u64 = 64 << 10;

/// A connection on which a VMM says how its guest has ended.
pub struct EndingWatch(TokioIo<Upgraded>);

impl EndingWatch {
    /// Waits for the guest to end. Returns `None` if the VMM does not say how it ended, as when the
    /// VMM is killed.
    pub async fn ending(self) -> Option<Ending> {
        let mut reply = Vec::new();
        self.0.take(MAX_ENDING_BYTES).read_to_end(&mut reply).await.ok()?;
        serde_json::from_slice(&reply).ok()
    }
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum ClientError {
    #[error("no guest named {0} is running; `ebb ls` lists those that are")]
    NotRunning(Name),
    #[error("{0} stopped before it had answered")]
    Stopped(Name),
    #[error("{0} has not answered in {TIMEOUT:?}; see whether its process is stopped")]
    Silent(Name),
    #[error("{0} has too many connections open to its socket; close some, or try again")]
    Busy(Name),
    #[error(
        "this user may not use the socket of {0}; run this as the guest's user, or join the socket's group"
    )]
    Forbidden(Name),
    #[error("{0} refuses: {1}")]
    Refused(Name, String),
    #[error(
        "{0} does not answer as an ebb guest does; if an earlier ebb started it, stop it and start it again, or else check what is listening on its socket"
    )]
    Garbled(Name),
    #[error("cannot connect to {0}: {1}")]
    Unreachable(Name, io::Error),
}

impl ClientError {
    /// Whether the guest is not running, or stopped during the request.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::NotRunning(_) | Self::Stopped(_))
    }
}

/// The result of asking `ebb host` for its overview.
#[derive(Clone, Debug)]
pub enum ServiceState {
    /// Nothing listens on the service's socket.
    NotRunning,
    /// The service's socket exists, but the request failed or timed out.
    Silent,
    /// The service returned its overview.
    Running(Overview),
}

/// A client of one guest's VMM. Each request opens a new connection.
#[derive(Clone)]
pub struct Client {
    name: Name,
    socket: PathBuf,
    /// The kind of VMM, if it is not ebb. Requests for such a guest go to `ebb host`.
    managed: Option<VmmKind>,
    /// The VMM's process, if it is reached through its [`registration`].
    process: Option<u32>,
}

impl Client {
    /// Creates a client for the named guest, which need not be running.
    pub fn new(runtime: &RuntimeDir, name: Name) -> Self {
        Self { socket: runtime.socket(&name), name, managed: None, process: None }
    }

    /// Creates a client for the VMM with this process ID. It talks to no other process.
    pub fn of_process(name: Name, pid: u32) -> Self {
        Self { socket: registration::socket_of(pid), name, managed: None, process: Some(pid) }
    }

    /// Like [`Self::new`], but also finds the guests that only `ebb host` knows of: those of other
    /// VMMs, and those outside the runtime folder.
    pub async fn find(runtime: &RuntimeDir, name: Name) -> Self {
        let own = Self::new(runtime, name);
        if socket::is_bound(&own.socket) != Ok(false) {
            return own;
        }
        let service = Self::service(runtime);
        let path = guest_path(&own.name);
        match service.get(&format!("{path}/vmm")).await {
            Ok(vmm) => Self { socket: service.socket, managed: Some(vmm), ..own },
            Err(ClientError::Refused(..)) => match service.get(&format!("{path}/process")).await {
                Ok(pid) => Self::of_process(own.name, pid),
                Err(_) => own,
            },
            Err(_) => own,
        }
    }

    /// Whether this is a guest of ebb outside the runtime folder.
    pub fn is_outside_folder(&self) -> bool {
        self.process.is_some()
    }

    /// The guest's VMM, unless that is ebb.
    pub fn managed(&self) -> Option<VmmKind> {
        self.managed
    }

    /// The path to request for one of a VMM's routes. For a guest of another VMM, `ebb host` serves
    /// those routes under `/ebb/v1/guests/{name}`.
    fn route(&self, path: &str) -> String {
        match path.strip_prefix("/ebb/v1").filter(|_| self.managed.is_some()) {
            Some(rest) => guest_path(&self.name) + rest,
            None => path.into(),
        }
    }

    /// The service of the runtime folder, or else that of the whole host.
    fn service(runtime: &RuntimeDir) -> Self {
        let own = runtime.host_socket();
        let socket = if socket::is_bound(&own) == Ok(false) { USERS_SOCKET.into() } else { own };
        Self { name: "host".parse().expect("a valid name"), socket, managed: None, process: None }
    }

    /// Asks `ebb host` what it has decided about a guest.
    pub async fn explanation(
        runtime: &RuntimeDir,
        guest: &Name,
    ) -> Result<Explanation, ClientError> {
        Self::service(runtime).get(&format!("{}/decisions", guest_path(guest))).await
    }

    /// Asks `ebb host` for its overview.
    pub async fn overview(runtime: &RuntimeDir) -> ServiceState {
        match Self::service(runtime).get("/ebb/v1/host").await {
            Ok(overview) => ServiceState::Running(overview),
            Err(error) if error.is_gone() => ServiceState::NotRunning,
            Err(_) => ServiceState::Silent,
        }
    }

    /// The guest's name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// The guest's state, memory and statistics.
    pub async fn status(&self) -> Result<Status, ClientError> {
        self.get("/ebb/v1/guest").await
    }

    /// Sets the operator's balloon target.
    pub async fn set_balloon(&self, amount_mib: u32) -> Result<(), ClientError> {
        self.command(Method::PATCH, "/balloon", BalloonUpdate { amount_mib }).await
    }

    /// Takes or renews a lease.
    pub async fn lease(&self, holder: Holder, lease: Lease) -> Result<(), ClientError> {
        self.command(Method::PUT, &format!("/ebb/v1/leases/{holder}"), lease).await
    }

    /// Takes or renews the lease on the guest's `memory.low`. An amount of 0 releases it.
    pub async fn protect(&self, lease: Lease) -> Result<(), ClientError> {
        self.command(Method::PUT, "/ebb/v1/protection", lease).await
    }

    /// Takes or renews the lease on the guest's `memory.high`. An amount of 0 releases it.
    pub async fn limit(&self, lease: Lease) -> Result<(), ClientError> {
        self.command(Method::PUT, "/ebb/v1/limit", lease).await
    }

    /// Asks the VMM to reclaim the guest's lazily freed (`MADV_FREE`) memory now.
    pub async fn drop_lazy(&self) -> Result<(), ClientError> {
        self.send(Method::DELETE, "/ebb/v1/lazy-memory", String::new()).await.map(drop)
    }

    /// Has the VMM trim the guest, and returns when that is finished.
    pub async fn trim(&self) -> Result<Moved, ClientError> {
        self.move_memory("/ebb/v1/trim").await
    }

    /// Trims the guest and pages it out, and returns when that is finished.
    pub async fn park(&self) -> Result<Moved, ClientError> {
        self.move_memory("/ebb/v1/park").await
    }

    /// Fetches the guest's memory from swap, and returns when that is finished.
    pub async fn wake(&self) -> Result<Moved, ClientError> {
        self.move_memory("/ebb/v1/wake").await
    }

    /// Has the VMM carry out an order, and returns when that has ended. Dropping the future cancels
    /// the order.
    pub async fn reclaim(&self, order: Order) -> Result<Ended, ClientError> {
        self.parse(&self.send_long_request(Method::POST, "/ebb/v1/reclaim", to_json(order)).await?)
    }

    /// Takes or renews the lease on the VMM's `oom_score_adj`.
    pub async fn lease_oom_score(&self, lease: OomScore) -> Result<(), ClientError> {
        self.command(Method::PUT, "/ebb/v1/oom-score", lease).await
    }

    /// Takes or renews the lease on drop-behind.
    pub async fn lease_drop_behind(&self, lease: DropBehind) -> Result<(), ClientError> {
        self.command(Method::PUT, "/ebb/v1/drop-behind", lease).await
    }

    /// Sets or renews the limit on what is fetched from swap.
    pub async fn limit_fetching(&self, limit: FetchLimit) -> Result<(), ClientError> {
        self.command(Method::PUT, "/ebb/v1/fetch-limit", limit).await
    }

    /// Asks the guest to shut down, or forces it off.
    pub async fn stop(&self, stop: Stop) -> Result<(), ClientError> {
        self.command(Method::POST, "/ebb/v1/stop", stop).await
    }

    /// Resumes a paused guest. If the guest is being saved, this waits for the save.
    pub async fn resume(&self) -> Result<(), ClientError> {
        let body = to_json(VmUpdate { state: StateChange::Resumed });
        self.send_long_request(Method::PATCH, "/vm", body).await.map(drop)
    }

    /// Opens a connection on which the VMM will say how the guest has ended.
    pub async fn watch_ending(&self) -> Result<EndingWatch, ClientError> {
        Ok(EndingWatch(TokioIo::new(self.upgrade("/ebb/v1/ending", ENDING_PROTOCOL).await?)))
    }

    /// Presses Ctrl-Alt-Del.
    pub async fn send_ctrl_alt_del(&self) -> Result<(), ClientError> {
        self.command(Method::PUT, "/actions", Action { action_type: ActionType::SendCtrlAltDel })
            .await
    }

    /// The PID of the process that listens on the socket, or `None` if it is in another PID
    /// namespace. This never blocks, and works even if the process is stopped.
    pub fn pid(&self) -> Result<Option<i32>, ClientError> {
        match self.try_connect()? {
            Some(stream) => {
                Ok(stream.peer_cred().ok().and_then(|peer| peer.pid()).filter(|&pid| pid > 0))
            }
            None => {
                let pid =
                    self.process.map(u32::cast_signed).or_else(|| socket::owner(&self.socket));
                pid.map(Some).ok_or(ClientError::Busy(self.name.clone()))
            }
        }
    }

    /// Whether the guest's entry in the runtime folder has outlived its VMM.
    pub fn has_stale_socket(&self) -> bool {
        self.socket.symlink_metadata().is_ok() && socket::is_bound(&self.socket) == Ok(false)
    }

    /// Pauses the guest, and returns a connection on which the VMM sends its snapshot. The guest
    /// resumes when the connection is closed.
    pub async fn snapshot_stream(&self) -> Result<TokioIo<Upgraded>, ClientError> {
        self.upgrade("/ebb/v1/snapshot", SNAPSHOT_PROTOCOL).await.map(TokioIo::new)
    }

    /// Opens a connection to the guest's vsock device. The caller must first send the line
    /// `CONNECT PORT`.
    pub async fn vsock(&self) -> Result<UnixStream, ClientError> {
        let parts =
            self.upgrade("/ebb/v1/vsock", VSOCK_PROTOCOL).await?.downcast::<TokioIo<UnixStream>>();
        Ok(parts.map_err(|_| ClientError::Garbled(self.name.clone()))?.io.into_inner())
    }

    async fn upgrade(&self, path: &str, protocol: &str) -> Result<Upgraded, ClientError> {
        let name = || self.name.clone();
        let stream = self.try_connect()?.ok_or_else(|| ClientError::Busy(name()))?;
        let upgrade = async {
            let request = Request::post(path).header("host", "localhost");
            let request = request.header("connection", "upgrade").header("upgrade", protocol);
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
            tokio::spawn(connection.with_upgrades());
            hyper::upgrade::on(sender.send_request(request.body(String::new()).ok()?).await.ok()?)
                .await
                .ok()
        };
        let upgraded = tokio::time::timeout(TIMEOUT, upgrade)
            .await
            .map_err(|_| ClientError::Silent(name()))?;
        let cause = "its VMM has not accepted the request, and may have too many connections";
        upgraded.ok_or_else(|| ClientError::Refused(name(), cause.into()))
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ClientError> {
        self.parse(&self.send(Method::GET, path, String::new()).await?)
    }

    async fn move_memory(&self, path: &str) -> Result<Moved, ClientError> {
        self.parse(&self.send_long_request(Method::POST, path, String::new()).await?)
    }

    /// Sends a request whose duration grows with the guest's size, and so has no fixed timeout. It
    /// times out only if the VMM stops answering requests for its status.
    async fn send_long_request(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Vec<u8>, ClientError> {
        let silence = async {
            loop {
                tokio::time::sleep(TIMEOUT).await;
                if let Err(error @ ClientError::Silent(_)) = self.status().await {
                    return error;
                }
            }
        };
        tokio::select! {
            reply = self.send_without_timeout(method, path, body) => reply,
            error = silence => Err(error),
        }
    }

    fn parse<T: DeserializeOwned>(&self, reply: &[u8]) -> Result<T, ClientError> {
        serde_json::from_slice(reply).map_err(|_| ClientError::Garbled(self.name.clone()))
    }

    async fn command(
        &self,
        method: Method,
        path: &str,
        body: impl Serialize,
    ) -> Result<(), ClientError> {
        self.send(method, path, to_json(body)).await.map(drop)
    }

    /// Returns `None` if the listener's backlog is full.
    fn try_connect(&self) -> Result<Option<UnixStream>, ClientError> {
        let name = || self.name.clone();
        match socket::connect(&self.socket) {
            Ok(stream) => {
                let stream = UnixStream::from_std(stream.into())
                    .map_err(|error| ClientError::Unreachable(name(), error))?;
                // A process can make its descriptor lead to any socket on the host.
                let listener = || stream.peer_cred().ok()?.pid().map(i32::cast_unsigned);
                if self.process.is_some() && self.process != listener() {
                    return Err(ClientError::NotRunning(name()));
                }
                Ok(Some(stream))
            }
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::NOENT | Errno::CONNREFUSED) => Err(ClientError::NotRunning(name())),
            Err(Errno::ACCESS) => Err(ClientError::Forbidden(name())),
            Err(error) => Err(ClientError::Unreachable(name(), error.into())),
        }
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Vec<u8>, ClientError> {
        let reply = tokio::time::timeout(TIMEOUT, self.send_without_timeout(method, path, body));
        reply.await.map_err(|_| ClientError::Silent(self.name.clone()))?
    }

    async fn send_without_timeout(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Vec<u8>, ClientError> {
        let name = || self.name.clone();
        let stream = loop {
            match self.try_connect()? {
                Some(stream) => break stream,
                None => tokio::time::sleep(CONNECT_RETRY).await,
            }
        };
        let limit =
            if self.process.is_some() { MAX_UNTRUSTED_REPLY_BYTES } else { MAX_REPLY_BYTES };
        let reply = match exchange(stream, method, &self.route(path), body, limit).await {
            Ok(reply) => reply,
            Err(error) => return Err(self.diagnose(&*error).await),
        };
        match reply {
            (status, body) if status.is_success() => Ok(body),
            (StatusCode::SERVICE_UNAVAILABLE, _) => Err(ClientError::Busy(name())),
            (_, body) => Err(match serde_json::from_slice(&body) {
                // The message may be any user's, and ends up on root's terminal or in its log.
                Ok(Fault { fault_message }) => {
                    ClientError::Refused(name(), fault_message.replace(char::is_control, " "))
                }
                Err(_) => ClientError::Garbled(name()),
            }),
        }
    }

    /// Works out why a request was cut off. A VMM closes the connection both when it exits and when
    /// it has too many connections.
    async fn diagnose(&self, error: &(dyn Error + Send + Sync + 'static)) -> ClientError {
        if error.downcast_ref().is_none_or(hyper::Error::is_parse) {
            return ClientError::Garbled(self.name.clone());
        }
        // An exiting process closes its sockets one by one, so the listener may outlive the
        // connection.
        for _ in 0..5 {
            if socket::is_bound(&self.socket) == Ok(false) {
                return ClientError::Stopped(self.name.clone());
            }
            tokio::time::sleep(CONNECT_RETRY).await;
        }
        ClientError::Busy(self.name.clone())
    }
}

fn to_json(body: impl Serialize) -> String {
    serde_json::to_string(&body).expect("these types have only string keys")
}

fn guest_path(name: &Name) -> String {
    let name = name.to_string();
    format!(
        "/ebb/v1/guests/{}",
        percent_encoding::utf8_percent_encode(&name, percent_encoding::NON_ALPHANUMERIC)
    )
}
