//! `GET /metrics`, on the control socket and on TCP.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use ebb_metrics::Format;

use super::{Guest, Route};

pub fn route() -> Route {
    ("GET", "/metrics", get(metrics))
}

pub fn bind(address: &str) -> anyhow::Result<TcpListener> {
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

pub fn serve(listener: TcpListener, guest: Arc<Guest>) -> std::io::Result<()> {
    let (_, path, handlers) = route();
    super::server::serve_tcp(listener, Router::new().route(path, handlers).with_state(guest))
}

/// A page in the format that the request asks for.
pub fn reply(headers: &HeaderMap, encode: impl FnOnce(Format) -> String) -> Response {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    let format = Format::accepted_by(accept.unwrap_or_default());
    ([(header::CONTENT_TYPE, format.content_type())], encode(format)).into_response()
}

async fn metrics(State(guest): State<Arc<Guest>>, headers: HeaderMap) -> Response {
    let sample = guest.blocking(Guest::status).await.sample(Duration::ZERO);
    reply(&headers, |format| ebb_metrics::encode(vec![sample], format))
}
