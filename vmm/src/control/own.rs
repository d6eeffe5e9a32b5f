//! ebb's own routes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::Uri;
use axum::routing::{get, post, put};
use ebb_api::{BalloonStatus, Driver, GuestStatistics, Holder, Lease, Status, Stop};
use ebb_balloon::feature;

use super::http::{DONE, Done, Json, Refusal};
use super::{Guest, Route};
use crate::config::Boot;
use crate::machine::{Exit, Machine};

pub fn routes() -> [Route; 3] {
    [
        ("GET", "/ebb/v1/guest", get(status)),
        ("PUT|DELETE", "/ebb/v1/leases/{holder}", put(lease).delete(release)),
        ("POST", "/ebb/v1/stop", post(stop)),
    ]
}

async fn status(State(guest): State<Arc<Guest>>) -> Json<Status> {
    let sample = guest.blocking(Guest::sample).await;
    Json(Status {
        name: sample.name,
        pid: std::process::id(),
        state: guest.state(),
        uptime_seconds: guest.started.elapsed().as_secs(),
        cpus: guest.config.cpus,
        memory_bytes: sample.memory,
        resident_bytes: sample.residency.map(|residency| residency.resident),
        lazy_free_bytes: sample.residency.map(|residency| residency.lazy_free),
        balloon: BalloonStatus {
            operator_bytes: guest.operator_target(),
            target_bytes: sample.balloon_target,
            actual_bytes: sample.balloon_actual,
            driver: guest.machine.balloon.driver_features().map(|features| Driver {
                reporting: features & feature::REPORTING != 0,
                statistics: features & feature::STATISTICS != 0,
                deflate_on_oom: features & feature::DEFLATE_ON_OOM != 0,
            }),
        },
        statistics: sample.figures.map(|figures| GuestStatistics {
            age_ms: figures.age.as_millis().try_into().unwrap_or(u64::MAX),
            free_bytes: figures.free,
            available_bytes: figures.available,
            cache_bytes: figures.cache,
        }),
    })
}

fn holder(uri: &Uri) -> Result<Holder, Refusal> {
    let name = uri.path().rsplit('/').next().unwrap_or_default();
    let known = Holder::ALL.into_iter().find(|holder| holder.name() == name);
    known.ok_or_else(|| {
        Refusal(format!(
            "{name:?} cannot hold a lease; use {}",
            Holder::ALL.map(Holder::name).join(" or ")
        ))
    })
}

async fn lease(State(guest): State<Arc<Guest>>, uri: Uri, Json(lease): Json<Lease>) -> Done {
    let (holder, bytes) = (holder(&uri)?, guest.check_target(lease.bytes)?);
    if lease.ttl_ms > Lease::MAX_TTL_MS {
        return Err(Refusal(format!(
            "ttl_ms is over the limit of {}; renew the lease instead",
            Lease::MAX_TTL_MS
        )));
    }
    let lapses = Instant::now() + Duration::from_millis(lease.ttl_ms);
    guest.change(|settings| settings.targets.set_lease(holder, Some((bytes, lapses))));
    DONE
}

async fn release(State(guest): State<Arc<Guest>>, uri: Uri) -> Done {
    let holder = holder(&uri)?;
    guest.change(|settings| settings.targets.set_lease(holder, None));
    DONE
}

async fn stop(State(guest): State<Arc<Guest>>, Json(stop): Json<Stop>) -> Done {
    match guest.config.boot {
        // It has nothing to save, and no driver for the button.
        Boot::BuiltIn(_) => guest.machine.end(Exit::PowerOff),
        _ if stop.force => guest.machine.end(Exit::Failed("the guest was stopped by force".into())),
        _ => guest.transition(Machine::press_power_button).await,
    }
    DONE
}
