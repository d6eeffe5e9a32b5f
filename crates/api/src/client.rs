//! Talking to one guest's monitor.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::UnixStream;

use crate::firecracker::{BalloonUpdate, Fault};
use crate::{Holder, Lease, Name, Overview, RuntimeDir, Status, Stop};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 1 << 20;

/// Why a request came to nothing.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum ClientError {
    #[error("no guest named {0} is running; `ebb ls` lists those that are")]
    NotRunning(Name),
    #[error("{0} has not answered in {TIMEOUT:?}; see whether its process is stopped")]
    Silent(Name),
    #[error("{0} refuses: {1}")]
    Refused(Name, String),
    #[error("cannot talk to {0}: {1}")]
    Broken(Name, Box<dyn std::error::Error + Send + Sync>),
}

/// A way to one guest. Each request has a connection of its own.
pub struct Client {
    name: Name,
    socket: PathBuf,
}

impl Client {
    /// The guest of this name, which need not be running.
    pub fn new(runtime: &RuntimeDir, name: Name) -> Self {
        Self { socket: runtime.socket(&name), name }
    }

    /// What `ebb host` says, or `None` if it is not running or does not answer.
    pub async fn overview(runtime: &RuntimeDir) -> Option<Overview> {
        let service = Self { name: "host".parse().ok()?, socket: runtime.host_socket() };
        let reply = service.send(Method::GET, "/ebb/v1/host", String::new()).await.ok()?;
        serde_json::from_slice(&reply).ok()
    }

    /// The guest's name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// How the guest is.
    pub async fn status(&self) -> Result<Status, ClientError> {
        let reply = self.send(Method::GET, "/ebb/v1/guest", String::new()).await?;
        serde_json::from_slice(&reply).map_err(|error| self.broken(error))
    }

    /// Sets the operator's balloon target.
    pub async fn set_balloon(&self, amount_mib: u32) -> Result<(), ClientError> {
        self.command(Method::PATCH, "/balloon", BalloonUpdate { amount_mib }).await
    }

    /// Takes or renews a lease.
    pub async fn lease(&self, holder: Holder, lease: Lease) -> Result<(), ClientError> {
        self.command(Method::PUT, &lease_path(holder), lease).await
    }

    /// Gives a lease up.
    pub async fn release(&self, holder: Holder) -> Result<(), ClientError> {
        self.send(Method::DELETE, &lease_path(holder), String::new()).await.map(drop)
    }

    /// Takes or renews the lease on the guest's `memory.low`. An amount of 0 gives it up.
    pub async fn protect(&self, lease: Lease) -> Result<(), ClientError> {
        self.command(Method::PUT, "/ebb/v1/protection", lease).await
    }

    /// Has the guest's lazily freed memory dropped.
    pub async fn drop_lazy(&self) -> Result<(), ClientError> {
        self.send(Method::DELETE, "/ebb/v1/lazy-memory", String::new()).await.map(drop)
    }

    /// Presses the power button, or ends the guest at once.
    pub async fn stop(&self, force: bool) -> Result<(), ClientError> {
        self.command(Method::POST, "/ebb/v1/stop", Stop { force }).await
    }

    /// The process that listens on the socket. This works even if it does not answer.
    pub async fn pid(&self) -> Result<Option<i32>, ClientError> {
        Ok(self.connect().await?.peer_cred().map_err(|error| self.broken(error))?.pid())
    }

    async fn command(
        &self,
        method: Method,
        path: &str,
        body: impl Serialize,
    ) -> Result<(), ClientError> {
        let body = serde_json::to_string(&body).map_err(|error| self.broken(error))?;
        self.send(method, path, body).await.map(drop)
    }

    async fn connect(&self) -> Result<UnixStream, ClientError> {
        UnixStream::connect(&self.socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                ClientError::NotRunning(self.name.clone())
            }
            _ => self.broken(error),
        })
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Vec<u8>, ClientError> {
        let stream = TokioIo::new(self.connect().await?);
        let exchange = async {
            let request = Request::builder().method(method).uri(path).header("host", "localhost");
            let request = request.header("content-type", "application/json").body(body)?;
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, body))
        };
        let outcome = tokio::time::timeout(TIMEOUT, exchange).await;
        let (status, body) = outcome
            .map_err(|_| ClientError::Silent(self.name.clone()))?
            .map_err(|error| self.broken(error))?;
        if status.is_success() {
            return Ok(body.into());
        }
        let reason = serde_json::from_slice(&body)
            .map_or_else(|_| status.to_string(), |fault: Fault| fault.fault_message);
        Err(ClientError::Refused(self.name.clone(), reason))
    }

    fn broken(&self, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> ClientError {
        ClientError::Broken(self.name.clone(), error.into())
    }
}

fn lease_path(holder: Holder) -> String {
    format!("/ebb/v1/leases/{}", holder.name())
}
