//! `GET /metrics`, on the control socket and on TCP.

use std::net::TcpListener;
use std::sync::Arc;

use anyhow::anyhow;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use axum::routing::get;
use ebb_metrics::Format;

use super::{Guest, Route};

pub fn route() -> Route {
    ("GET", "/metrics", get(metrics))
}

pub fn bind_metrics(address: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let remedy = match error.kind() {
            std::io::ErrorKind::AddrInUse => {
                "stop what is using it, or give --metrics-addr another port"
            }
            _ => "give --metrics-addr an address of this host and a port, such as 127.0.0.1:9464",
        };
        anyhow!("cannot serve metrics on {address:?}: {error}; {remedy}")
    })
}

pub fn serve_metrics(listener: TcpListener, guest: Arc<Guest>) -> anyhow::Result<()> {
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    listener.set_nonblocking(true)?;
    let (_, path, handlers) = route();
    let router = Router::new().route(path, handlers).with_state(guest);
    tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, router).into_future());
    Ok(())
}

async fn metrics(State(guest): State<Arc<Guest>>, headers: HeaderMap) -> impl IntoResponse {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    let format = Format::accepted_by(accept.unwrap_or_default());
    let text = ebb_metrics::encode(vec![guest.blocking(Guest::sample).await], format);
    ([(header::CONTENT_TYPE, format.content_type())], text)
}
