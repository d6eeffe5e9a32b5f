//! `ebb host`: runs the service, and serves its metrics and overview.

mod routes;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::RuntimeDir;
use ebb_control::server;
use ebb_control::socket::{self, Claim};
use ebb_host::{Manager, Options, Service};
use ebb_units::Size;
use tokio::time::Instant;

use crate::cli::HostArgs;
use crate::signals::Termination;

/// When a dry run first sums up. By then it has seen which guests sleep.
const FIRST_SUMMARY: Duration = Duration::from_secs(50);
const SUMMARY_PERIOD: Duration = Duration::from_secs(600);

pub async fn run(args: &HostArgs) -> anyhow::Result<ExitCode> {
    let mut termination = Termination::new()?;
    let runtime = RuntimeDir::open()?;
    let rules = args.managed.rules()?;
    let claim = Claim::for_host(&runtime)?;
    let public = args.metrics_addr.as_deref().map(server::bind_metrics).transpose()?;
    // Each guest takes five descriptors, and a managed one eight.
    crate::survey::raise_file_limit();

    let manager = Manager::start(runtime.clone(), &args.managed.manage, rules, args.dry_run)?;
    if args.undo {
        return manager.stop().await.map(|()| ExitCode::SUCCESS);
    }
    let options = Options {
        budget: args.budget,
        reclaim_idle: args.reclaim_idle,
        is_dry_run: args.dry_run,
        parent_cgroup: args.parent_cgroup.clone(),
    };
    let service = Arc::new(Service::for_this_host(Arc::clone(&manager), &options)?);
    service.tick();

    if let Some(listener) = public {
        server::serve_tcp(listener, routes::metrics(&service))?;
    }
    server::serve_unix(claim.listener()?, routes::api(&service, &manager))?;
    let budget = Size(service.budget());
    tracing::info!("watching the guests in {:?}, with a budget of {budget}", runtime.path());

    let mut summaries = tokio::time::interval_at(Instant::now() + FIRST_SUMMARY, SUMMARY_PERIOD);
    let sum_up = || {
        ebb_host::savings(&service.report())
            .iter()
            .for_each(|line| tracing::info!("dry run: {line}"))
    };
    loop {
        tokio::select! {
            () = service.until_next_tick() => {}
            _ = summaries.tick(), if args.dry_run => sum_up(),
            status = termination.received() => {
                if args.dry_run {
                    sum_up();
                }
                service.stop().await;
                manager.stop().await?;
                return Ok(status);
            }
        }
        for gone in service.tick().iter().filter(|_| !args.dry_run) {
            socket::remove_if_stale(&runtime, gone);
        }
    }
}
