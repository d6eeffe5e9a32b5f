//! Serving HTTP to clients that may be many, slow or silent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

/// For each listener, so scrapers cannot keep an operator from the socket.
const MAX_CONNECTIONS: usize = 32;
/// A request's line and headers.
const MAX_HEAD_BYTES: usize = 16 << 10;
/// A connection is closed when it has had no request answered for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// How long a client that is turned away is given to read why.
const PARTING_TIME: Duration = Duration::from_millis(200);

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
    let [served, refused] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    loop {
        let (stream, _) = listener.accept().await;
        if let Ok(place) = Arc::clone(&served).try_acquire_owned() {
            let router = router.clone();
            tokio::spawn(async move { (converse(stream, router).await, place) });
        } else if let Ok(place) = Arc::clone(&refused).try_acquire_owned() {
            tokio::spawn(async move { (timeout(PARTING_TIME, turn_away(stream)).await, place) });
        }
    }
}

async fn converse(
    stream: impl AsyncReadExt + AsyncWriteExt + Unpin + Send + 'static,
    router: Router,
) {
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

async fn turn_away(mut stream: impl AsyncReadExt + AsyncWriteExt + Unpin) -> io::Result<()> {
    let body = format!(
        r#"{{"fault_message":"the limit of {MAX_CONNECTIONS} connections is reached; close some"}}"#
    );
    let head =
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nconnection: close";
    stream
        .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await?;
    // Closing with its request unread would reset the connection, and the reply with it.
    while stream.read(&mut [0; 1024]).await? > 0 {}
    Ok(())
}
