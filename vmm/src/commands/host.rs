//! `ebb host`: runs the service, and serves what it knows.

use std::process::ExitCode;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::get;
use ebb_api::RuntimeDir;
use ebb_host::{Options, Service};
use ebb_units::Size;
use tokio::time::MissedTickBehavior;

use crate::cli::HostArgs;
use crate::control::http::Json;
use crate::control::socket::{self, Claim};
use crate::control::{metrics, server};
use crate::signals::Termination;

pub async fn run(args: &HostArgs) -> anyhow::Result<ExitCode> {
    let (mut termination, runtime) = (Termination::new()?, RuntimeDir::open()?);
    let claim = Claim::for_host(&runtime)?;
    let public = args.metrics_addr.as_deref().map(metrics::bind).transpose()?;
    // Each guest takes five descriptors.
    crate::survey::raise_file_limit();

    let parent = args.parent_cgroup.as_deref().map(ebb_cgroup::Cgroup::find).transpose()?;
    let options = Options { budget: args.budget, is_dry_run: args.dry_run, parent };
    let service = Service::new(runtime.clone(), options);
    service.tick();

    let scrape = async |State(service): State<Arc<Service>>, headers: HeaderMap| {
        metrics::reply(&headers, |format| ebb_metrics::encode_host(service.sample(), format))
    };
    let overview = async |State(service): State<Arc<Service>>| Json(service.overview());
    let router = Router::new().route("/metrics", get(scrape));
    if let Some(listener) = public {
        server::serve_tcp(listener, router.clone().with_state(Arc::clone(&service)))?;
    }
    let router = router.route("/ebb/v1/host", get(overview));
    server::serve_unix(claim.listener()?, router.with_state(Arc::clone(&service)))?;
    let budget = Size(service.overview().budget_bytes);
    tracing::info!("watching the guests in {:?}, with a budget of {budget}", runtime.path());

    let mut ticks = tokio::time::interval(Service::TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            status = termination.received() => {
                service.stop().await;
                return Ok(status);
            }
        }
        for gone in service.tick().iter().filter(|_| !args.dry_run) {
            socket::remove_if_stale(&runtime, gone);
        }
    }
}
