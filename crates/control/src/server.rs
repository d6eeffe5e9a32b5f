//! The HTTP server, with connection limits and timeouts against slow, idle or numerous clients.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{Request, StatusCode};
use axum::response::IntoResponse;
use axum::serve::Listener;
use ebb_api::firecracker::Fault;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::http::Json;

/// The limit on connections. It is per listener, so that scrapers on TCP cannot lock an operator
/// out of the Unix socket.
const MAX_CONNECTIONS: usize = 32;
/// The limit on a request's first line and headers.
const MAX_HEAD_BYTES: usize = 16 << 10;
/// A connection is closed after this long without a completed request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout for a connection beyond [`MAX_CONNECTIONS`].
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(2);

/// Binds the address of `--metrics-addr`.
pub fn bind_metrics(address: &str) -> anyhow::Result<std::net::TcpListener> {
    std::net::TcpListener::bind(address).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "stop what is using it, or give --metrics-addr another port"
            }
            _ => "give --metrics-addr an address of this host and a port, such as 127.0.0.1:9464",
        };
        anyhow::anyhow!("cannot serve metrics on {address:?}: {error}; {remedy}")
    })
}

/// Serves `router` on a non-blocking Unix socket, in a task of its own.
pub fn serve_unix(listener: std::os::unix::net::UnixListener, router: Router) -> io::Result<()> {
    tokio::spawn(serve(tokio::net::UnixListener::from_std(listener)?, move |_| router.clone()));
    Ok(())
}

/// Like [`serve_unix`], with a router for each connection, which is made from the ID that the kernel
/// gives for the client's user.
pub fn serve_each_user(
    listener: std::os::unix::net::UnixListener,
    router_for: impl Fn(u32) -> Router + Send + 'static,
) -> io::Result<()> {
    let router_for = move |stream: &tokio::net::UnixStream| {
        stream.peer_cred().map_or_else(|_| Router::new(), |peer| router_for(peer.uid()))
    };
    tokio::spawn(serve(tokio::net::UnixListener::from_std(listener)?, router_for));
    Ok(())
}

/// Serves metrics on TCP, in a task of its own.
pub fn serve_tcp(listener: std::net::TcpListener, router: Router) -> io::Result<()> {
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    listener.set_nonblocking(true)?;
    tokio::spawn(serve(tokio::net::TcpListener::from_std(listener)?, move |_| router.clone()));
    Ok(())
}

/// Accepts connections for ever. The first [`MAX_CONNECTIONS`] are served in full. As many again
/// get one request each, and a further one displaces the oldest of those.
async fn serve<L: Listener>(mut listener: L, router_for: impl Fn(&L::Io) -> Router) {
    let regular = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut overflow = VecDeque::<JoinHandle<_>>::new();
    loop {
        let (stream, _) = listener.accept().await;
        let router = router_for(&stream);
        if let Ok(permit) = Arc::clone(&regular).try_acquire_owned() {
            tokio::spawn(async move { (serve_connection(stream, router).await, permit) });
        } else {
            overflow.retain(|task| !task.is_finished());
            if overflow.len() == MAX_CONNECTIONS
                && let Some(oldest) = overflow.pop_front()
            {
                oldest.abort();
            }
            overflow.push_back(tokio::spawn(timeout(
                OVERFLOW_TIMEOUT,
                serve_one_request(stream, router),
            )));
            // An aborted connection is closed only when its task next runs.
            tokio::task::yield_now().await;
        }
    }
}

/// Serves a connection until the client closes it, or it has been idle for [`IDLE_TIMEOUT`].
async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let activity = Arc::new(Notify::new());
    let service = service_fn(|request: Request<Incoming>| {
        let is_long_running = crate::routes::is_long_running(request.uri().path());
        let reply = router.call(request);
        let activity = Arc::clone(&activity);
        async move {
            let mut reply = std::pin::pin!(reply);
            loop {
                match timeout(IDLE_TIMEOUT / 2, &mut reply).await {
                    Ok(reply) => return reply.inspect(|_| activity.notify_one()),
                    // The client is waiting for us, so it is not idle.
                    Err(_) if is_long_running => activity.notify_one(),
                    Err(_) => {}
                }
            }
        }
    });
    let mut options = http1::Builder::new();
    let connection = options
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let idle = async { while timeout(IDLE_TIMEOUT, activity.notified()).await.is_ok() {} };
    tokio::select! {
        _ = connection => {}
        () = idle => {}
    }
}

/// Serves a connection beyond the limit. It gets one request, and only to the routes that ebb's
/// commands and its service use. So another client that leaks connections cannot keep a guest from
/// being stopped.
async fn serve_one_request(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request: Request<Incoming>| {
        let path = request.uri().path();
        let reply =
            (path.starts_with("/ebb/v1/") || path == "/actions").then(|| router.call(request));
        async move {
            let Some(reply) = reply else {
                let fault_message =
                    format!("the limit of {MAX_CONNECTIONS} connections is reached; close some");
                return Ok((StatusCode::SERVICE_UNAVAILABLE, Json(Fault { fault_message }))
                    .into_response());
            };
            reply.await
        }
    });
    let mut options = http1::Builder::new();
    let _ = options
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
}
