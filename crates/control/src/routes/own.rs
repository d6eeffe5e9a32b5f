//! ebb's own routes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::Uri;
use axum::routing::{delete, get, post, put};
use ebb_api::{Holder, Lease, Status, Stop};
use strum::VariantArray;

use super::Route;
use crate::Vm;
use crate::http::{DONE, Done, Json, Refusal};
use ebb_machine::Boot;
use ebb_machine::{Exit, Machine};

pub fn routes() -> [Route; 5] {
    [
        ("GET", "/ebb/v1/guest", get(status)),
        ("PUT|DELETE", "/ebb/v1/leases/{holder}", put(lease).delete(release)),
        ("PUT", "/ebb/v1/protection", put(protect)),
        ("DELETE", "/ebb/v1/lazy-memory", delete(drop_lazy)),
        ("POST", "/ebb/v1/stop", post(stop)),
    ]
}

async fn status(State(vm): State<Arc<Vm>>) -> Json<Status> {
    Json(vm.blocking(Vm::status).await)
}

fn holder(uri: &Uri) -> Result<Holder, Refusal> {
    let name = uri.path().rsplit('/').next().unwrap_or_default();
    name.parse().map_err(|_| {
        let known: Vec<_> = Holder::VARIANTS.iter().map(Holder::to_string).collect();
        Refusal(format!("{name:?} cannot hold a lease; use {}", known.join(" or ")))
    })
}

fn expires(lease: Lease) -> Result<Instant, Refusal> {
    if lease.ttl_ms > Lease::MAX_TTL_MS {
        return Err(Refusal(format!(
            "ttl_ms is over the limit of {}; renew the lease instead",
            Lease::MAX_TTL_MS
        )));
    }
    Ok(Instant::now() + Duration::from_millis(lease.ttl_ms))
}

async fn lease(State(vm): State<Arc<Vm>>, uri: Uri, Json(lease): Json<Lease>) -> Done {
    let (holder, bytes, expires) = (holder(&uri)?, vm.check_target(lease.bytes)?, expires(lease)?);
    vm.change(|settings| settings.targets.set_lease(holder, Some((bytes, expires))));
    DONE
}

async fn protect(State(vm): State<Arc<Vm>>, Json(lease): Json<Lease>) -> Done {
    let expires = expires(lease)?;
    vm.change(|settings| settings.protection.set(lease.bytes, expires))?;
    DONE
}

async fn drop_lazy(State(vm): State<Arc<Vm>>) -> Done {
    vm.machine.balloon.drop_lazy();
    DONE
}

async fn release(State(vm): State<Arc<Vm>>, uri: Uri) -> Done {
    let holder = holder(&uri)?;
    vm.change(|settings| settings.targets.set_lease(holder, None));
    DONE
}

async fn stop(State(vm): State<Arc<Vm>>, Json(stop): Json<Stop>) -> Done {
    match vm.config.machine.boot {
        // The built-in guest has nothing to save, and no driver for the button.
        Boot::BuiltIn(_) => vm.machine.end(Exit::PowerOff),
        _ if stop.force => vm.machine.end(Exit::Failed("the guest was stopped by force".into())),
        _ => vm.transition(Machine::press_power_button).await,
    }
    DONE
}
