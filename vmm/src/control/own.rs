//! ebb's own routes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::Uri;
use axum::routing::{delete, get, post, put};
use ebb_api::{Holder, Lease, Status, Stop};

use super::http::{DONE, Done, Json, Refusal};
use super::{Guest, Route};
use crate::config::Boot;
use crate::machine::{Exit, Machine};

pub fn routes() -> [Route; 5] {
    [
        ("GET", "/ebb/v1/guest", get(status)),
        ("PUT|DELETE", "/ebb/v1/leases/{holder}", put(lease).delete(release)),
        ("PUT", "/ebb/v1/protection", put(protect)),
        ("DELETE", "/ebb/v1/lazy-memory", delete(drop_lazy)),
        ("POST", "/ebb/v1/stop", post(stop)),
    ]
}

async fn status(State(guest): State<Arc<Guest>>) -> Json<Status> {
    Json(guest.blocking(Guest::status).await)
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

fn lapses(lease: Lease) -> Result<Instant, Refusal> {
    if lease.ttl_ms > Lease::MAX_TTL_MS {
        return Err(Refusal(format!(
            "ttl_ms is over the limit of {}; renew the lease instead",
            Lease::MAX_TTL_MS
        )));
    }
    Ok(Instant::now() + Duration::from_millis(lease.ttl_ms))
}

async fn lease(State(guest): State<Arc<Guest>>, uri: Uri, Json(lease): Json<Lease>) -> Done {
    let (holder, bytes, lapses) = (holder(&uri)?, guest.check_target(lease.bytes)?, lapses(lease)?);
    guest.change(|settings| settings.targets.set_lease(holder, Some((bytes, lapses))));
    DONE
}

async fn protect(State(guest): State<Arc<Guest>>, Json(lease): Json<Lease>) -> Done {
    let lapses = lapses(lease)?;
    guest.change(|settings| settings.protection.set(lease.bytes, lapses))?;
    DONE
}

async fn drop_lazy(State(guest): State<Arc<Guest>>) -> Done {
    guest.machine.balloon.drop_lazy();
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
