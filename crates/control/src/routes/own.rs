//! ebb's own routes.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{delete, get, post, put};
use ebb_api::{FetchLimit, Holder, Lease, Moved, SNAPSHOT_PROTOCOL, Status, Stop};
use hyper_util::rt::TokioIo;
use strum::VariantArray;

use super::Route;
use crate::Vm;
use crate::http::{DONE, Done, Json, Refusal, discard_body};
use crate::snapshot::stream;
use ebb_machine::Boot;
use ebb_machine::{Exit, Machine};

/// Whether a request for this path takes as long as the guest is large. None of these waits for the client.
pub fn is_slow(path: &str) -> bool {
    // `ebb host` has the first two under each managed guest's path.
    ["/park", "/wake", super::firecracker::CREATE_SNAPSHOT].iter().any(|end| path.ends_with(end))
}

pub fn routes() -> [Route; 10] {
    [
        ("GET", "/ebb/v1/guest", get(status)),
        ("PUT|DELETE", "/ebb/v1/leases/{holder}", put(lease).delete(release)),
        ("PUT", "/ebb/v1/protection", put(protect)),
        ("DELETE", "/ebb/v1/lazy-memory", delete(drop_lazy)),
        ("POST", "/ebb/v1/park", post(park)),
        ("POST", "/ebb/v1/wake", post(wake)),
        ("POST", "/ebb/v1/page-out", post(page_out)),
        ("PUT", "/ebb/v1/fetch-limit", put(limit_fetching)),
        ("POST", "/ebb/v1/snapshot", post(snapshot)),
        ("POST", "/ebb/v1/stop", post(stop)),
    ]
}

async fn status(State(vm): State<Arc<Vm>>) -> Json<Status> {
    Json(vm.status().await)
}

fn holder(uri: &Uri) -> Result<Holder, Refusal> {
    let name = uri.path().rsplit('/').next().unwrap_or_default();
    name.parse().map_err(|_| {
        let known: Vec<_> = Holder::VARIANTS.iter().map(Holder::to_string).collect();
        Refusal(format!("{name:?} cannot hold a lease; use {}", known.join(" or ")))
    })
}

fn expires(ttl_ms: u64) -> Result<Instant, Refusal> {
    Ok(Instant::now() + Lease::ttl(ttl_ms).map_err(Refusal)?)
}

async fn lease(State(vm): State<Arc<Vm>>, uri: Uri, Json(lease): Json<Lease>) -> Done {
    let (holder, bytes, expires) =
        (holder(&uri)?, vm.check_target(lease.bytes)?, expires(lease.ttl_ms)?);
    vm.change(|settings| settings.targets.set_lease(holder, Some((bytes, expires))));
    DONE
}

async fn protect(State(vm): State<Arc<Vm>>, Json(lease): Json<Lease>) -> Done {
    let expires = expires(lease.ttl_ms)?;
    vm.change(|settings| settings.protection.set(lease.bytes, expires))?;
    DONE
}

async fn drop_lazy(State(vm): State<Arc<Vm>>) -> Done {
    vm.machine.balloon.drop_lazy();
    DONE
}

async fn park(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, Refusal> {
    vm.park().await.map(Json)
}

async fn wake(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, Refusal> {
    vm.wake().await.map(Json)
}

async fn snapshot(
    State(vm): State<Arc<Vm>>,
    mut request: Request,
) -> Result<impl IntoResponse, Refusal> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != SNAPSHOT_PROTOCOL) {
        discard_body(request).await;
        return Err(Refusal(format!(
            "this route needs the header Upgrade: {SNAPSHOT_PROTOCOL}; use `ebb snapshot`"
        )));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            vm.in_turn(|vm| stream::send(vm, TokioIo::new(connection))).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, SNAPSHOT_PROTOCOL)]))
}

async fn page_out(State(vm): State<Arc<Vm>>) -> Done {
    vm.start_page_out()?;
    DONE
}

async fn limit_fetching(State(vm): State<Arc<Vm>>, Json(limit): Json<FetchLimit>) -> Done {
    let FetchLimit { bytes, on_refault, ttl_ms } = limit;
    vm.machine.balloon.limit_fetching(ebb_memory::FetchLimit {
        bytes,
        on_refault,
        expires: expires(ttl_ms)?,
    });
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
