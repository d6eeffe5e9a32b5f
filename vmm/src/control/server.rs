//! Serving HTTP to clients that may be many, slow or silent.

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
use tokio::time::timeout;

use super::http::Json;

/// For each listener, so scrapers cannot keep an operator from the socket.
const MAX_CONNECTIONS: usize = 32;
/// A request's line and headers.
const MAX_HEAD_BYTES: usize = 16 << 10;
/// A connection is closed when it has had no request answered for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// How long a connection past the limit may last.
const OVERFLOW_TIME: Duration = Duration::from_secs(2);

pub fn serve_unix(listener: std::os::unix::net::UnixListener, router: Router) -> io::Result<()> {
    tokio::spawn(serve(tokio::net::UnixListener::from_std(listener)?, router));
    Ok(())
}

pub fn serve_tcp(listener: std::net::TcpListener, router: Router) -> io::Result<()> {
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    listener.set_nonblocking(true)?;
    tokio::spawn(serve(tokio::net::TcpListener::from_std(listener)?, router));
    Ok(())
}

async fn serve(mut listener: impl Listener, router: Router) {
    let [regular, overflow] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    loop {
        let (stream, _) = listener.accept().await;
        let router = router.clone();
        if let Ok(place) = Arc::clone(&regular).try_acquire_owned() {
            tokio::spawn(async move { (converse(stream, router).await, place) });
        } else if let Ok(place) = Arc::clone(&overflow).acquire_owned().await {
            tokio::spawn(async move {
                (timeout(OVERFLOW_TIME, answer_once(stream, router)).await, place)
            });
        }
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) {
    let (router, answered) = (TowerToHyperService::new(router), Arc::new(Notify::new()));
    let service = service_fn(|request| {
        let (reply, answered) = (router.call(request), Arc::clone(&answered));
        async move { reply.await.inspect(|_| answered.notify_one()) }
    });
    let mut options = http1::Builder::new();
    let connection =
        options.max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = connection => {}
        () = async { while timeout(IDLE_LIMIT, answered.notified()).await.is_ok() {} } => {}
    }
}

/// Past the limit, a connection gets one request, and only to the routes that ebb's commands and its
/// service use. So another client that leaks connections cannot keep a guest from being stopped.
async fn answer_once(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) {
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
        .await;
}
