//! The control plane: what the outside can see of a running guest.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use ebb_balloon::Tag;
use ebb_metrics::{Format, GuestFigures, GuestSample};

use crate::config::Config;
use crate::machine::Machine;

/// Statistics older than this are asked for again.
const STATISTICS_MAX_AGE: Duration = Duration::from_secs(1);
/// How long a reply waits for them.
const STATISTICS_PATIENCE: Duration = Duration::from_millis(50);

pub struct Guest {
    pub config: Config,
    pub machine: Machine,
}

impl Guest {
    /// This blocks while the kernel walks the page tables and the guest gives its figures.
    fn sample(&self) -> GuestSample {
        let balloon = &self.machine.balloon;
        let statistics = balloon.statistics(STATISTICS_MAX_AGE, STATISTICS_PATIENCE);
        GuestSample {
            name: self.config.name.to_string(),
            memory: self.config.memory.size,
            residency: self.machine.ram.residency().ok(),
            figures: statistics.map(|statistics| GuestFigures {
                free: statistics.get(Tag::FreeMemory),
                available: statistics.get(Tag::AvailableMemory),
                cache: statistics.get(Tag::DiskCaches),
                age: statistics.received.elapsed(),
            }),
            balloon_target: balloon.target(),
            balloon_actual: balloon.actual(),
            discards: balloon.discards(),
        }
    }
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
    let routes = Router::new().route("/metrics", get(metrics)).with_state(guest);
    tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).into_future());
    Ok(())
}

async fn metrics(
    State(guest): State<Arc<Guest>>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, StatusCode> {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    let format = Format::accepted_by(accept.unwrap_or_default());
    let sample = tokio::task::spawn_blocking(move || guest.sample()).await;
    let text =
        ebb_metrics::encode(vec![sample.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?], format);
    Ok(([(header::CONTENT_TYPE, format.content_type())], text))
}
