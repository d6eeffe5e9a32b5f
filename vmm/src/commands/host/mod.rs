//! `ebb host`: runs the service, and serves its metrics and overview.

mod routes;
mod users;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::{RuntimeDir, USERS_SOCKET};
use ebb_control::server;
use ebb_control::socket::{self, SocketClaim};
use ebb_host::{Manager, Options, Service, UserLimits};
use ebb_units::Size;
use tokio::time::Instant;

use crate::cli::HostArgs;
use crate::signals::Termination;

/// The delay before a dry run's first summary. By then the service has seen which guests sleep.
const FIRST_SUMMARY: Duration = Duration::from_secs(50);
const SUMMARY_PERIOD: Duration = Duration::from_secs(600);

pub async fn run(args: &HostArgs) -> anyhow::Result<ExitCode> {
    let mut termination = Termination::new()?;
    let runtime = RuntimeDir::open()?;
    let rules = args.managed.rules()?;
    let claim = SocketClaim::for_host(&runtime)?;
    let metrics_listener = args.metrics_addr.as_deref().map(server::bind_metrics).transpose()?;
    // The service keeps several descriptors open for each guest.
    crate::survey::raise_file_limit();

    let limits = UserLimits::new(args.max_weight.clone(), args.max_min_memory.clone());
    let manager =
        Manager::start(runtime.clone(), &args.managed.manage, rules, limits, args.dry_run)?;
    if args.undo {
        return manager.stop().await.map(|()| ExitCode::SUCCESS);
    }
    let options = Options {
        budget: args.budget,
        reclaim_idle: args.reclaim_idle,
        is_dry_run: args.dry_run,
        parent_cgroup: args.parent_cgroup.clone(),
        eviction_threshold: args.eviction_threshold,
    };
    let service = Arc::new(Service::for_this_host(Arc::clone(&manager), &options)?);
    service.tick();

    if let Some(listener) = metrics_listener {
        server::serve_tcp(listener, routes::metrics(&service))?;
    }
    server::serve_unix(claim.listener()?, routes::api(&service, &manager))?;
    let budget = Size(service.budget());
    let users_socket = runtime.is_systems().then(SocketClaim::for_users).transpose()?;
    if let Some(claim) = &users_socket {
        let users = users::Users::new(&service, &manager);
        server::serve_each_user(claim.listener()?, move |uid| users.api(uid))?;
        tracing::info!("watching every guest of ebb on this host, with a budget of {budget}");
    } else {
        if ebb_api::socket::is_bound(USERS_SOCKET.as_ref()) == Ok(true) {
            tracing::warn!(
                "root's `ebb host` manages these guests too, and the two will undo each other's work"
            );
        }
        tracing::info!("watching the guests in {:?}, with a budget of {budget}", runtime.path());
    }

    let mut summaries = tokio::time::interval_at(Instant::now() + FIRST_SUMMARY, SUMMARY_PERIOD);
    let log_summary = || {
        for line in ebb_host::savings(&service.report()) {
            tracing::info!("dry run: {line}");
        }
    };
    loop {
        tokio::select! {
            () = service.until_next_tick() => {}
            _ = summaries.tick(), if args.dry_run => log_summary(),
            status = termination.received() => {
                if args.dry_run {
                    log_summary();
                }
                service.stop().await;
                manager.stop().await?;
                return Ok(status);
            }
        }
        let ended_guests = service.tick();
        if !args.dry_run {
            for name in &ended_guests {
                socket::remove_if_stale(&runtime, name);
            }
        }
    }
}
