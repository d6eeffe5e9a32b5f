//! `ebb host`: runs the service, and serves its metrics and overview.

use std::process::ExitCode;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::routing::get;
use ebb_api::{Overview, RuntimeDir};
use ebb_control::http::{Json, Refusal, metrics_reply};
use ebb_control::server;
use ebb_control::socket::{self, Claim};
use ebb_host::{Options, Service};
use ebb_units::Size;
use tokio::time::MissedTickBehavior;

use crate::cli::HostArgs;
use crate::signals::Termination;

pub async fn run(args: &HostArgs) -> anyhow::Result<ExitCode> {
    let (mut termination, runtime) = (Termination::new()?, RuntimeDir::open()?);
    let claim = Claim::for_host(&runtime)?;
    let public = args.metrics_addr.as_deref().map(server::bind_metrics).transpose()?;
    // Each guest takes six descriptors.
    crate::survey::raise_file_limit();

    let options = Options {
        budget: args.budget,
        is_dry_run: args.dry_run,
        parent_cgroup: args.parent_cgroup.clone(),
    };
    let service = Arc::new(Service::for_this_host(runtime.clone(), &options)?);
    service.tick();

    let scrape = async |State(service): State<Arc<Service>>, headers: HeaderMap| {
        metrics_reply(&headers, |format| ebb_metrics::encode_host(service.report(), format))
    };
    let overview =
        async |State(service): State<Arc<Service>>| Json(Overview::from(service.report()));
    let decisions = async |State(service): State<Arc<Service>>, Path(name): Path<String>| {
        let explanation = name.parse().ok().and_then(|name| service.explain(&name));
        explanation.map(Json).ok_or_else(|| {
            Refusal(format!(
                "`ebb host` does not watch {name:?}; try again in a second, or see its log"
            ))
        })
    };
    let router = Router::new().route("/metrics", get(scrape));
    if let Some(listener) = public {
        server::serve_tcp(listener, router.clone().with_state(Arc::clone(&service)))?;
    }
    let router = router
        .route("/ebb/v1/host", get(overview))
        .route("/ebb/v1/guests/{name}/decisions", get(decisions));
    server::serve_unix(claim.listener()?, router.with_state(Arc::clone(&service)))?;
    let budget = Size(service.report().budget);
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
