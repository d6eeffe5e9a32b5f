//! ebb's own routes, under `/ebb/v1/`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use ebb_api::{
    DropBehind, ENDING_PROTOCOL, Ended, FetchLimit, Holder, Lease, Moved, OomScore, Order,
    SNAPSHOT_PROTOCOL, Status, Stop, VSOCK_PROTOCOL,
};
use ebb_machine::devices::Caller;
use ebb_machine::{Boot, Exit};
use ebb_reclaim::mechanisms::{self, Controls};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use strum::VariantArray;

use super::Route;
use crate::Vm;
use crate::http::{ApiError, EmptyReply, Json, NO_CONTENT, discard_body};
use crate::vm::STOPPED_BY_FORCE;

/// How long a connection to the vsock device waits for the guest to be ready. `ebb exec` then
/// connects again.
const VSOCK_WAIT: Duration = Duration::from_secs(30);

/// Whether a request for this path can take a time that grows with the guest's size, and so is
/// exempt from the idle timeout. None of these requests waits for its client.
pub fn is_long_running(path: &str) -> bool {
    // Only the end of the path is compared, because `ebb host` serves the first three under each
    // managed guest's path. `/vm` is here because a pause or a resume waits for any snapshot that
    // is in progress.
    ["/park", "/wake", "/reclaim", "/ebb/v1/trim", "/vm", super::firecracker::CREATE_SNAPSHOT]
        .iter()
        .any(|end| path.ends_with(end))
}

pub fn routes() -> [Route; 17] {
    [
        Route::new("GET", "/ebb/v1/guest", get(status)),
        Route::new("PUT|DELETE", "/ebb/v1/leases/{holder}", put(lease).delete(release)),
        Route::new("PUT", "/ebb/v1/protection", put(protect)),
        Route::new("PUT", "/ebb/v1/limit", put(limit)),
        Route::new("PUT", "/ebb/v1/oom-score", put(lease_oom_score)),
        Route::new("PUT", "/ebb/v1/drop-behind", put(lease_drop_behind)),
        Route::new("POST", "/ebb/v1/reclaim", post(reclaim)),
        Route::new("DELETE", "/ebb/v1/lazy-memory", delete(drop_lazy)),
        Route::new("POST", "/ebb/v1/trim", post(trim)),
        Route::new("POST", "/ebb/v1/park", post(park)),
        Route::new("POST", "/ebb/v1/wake", post(wake)),
        Route::new("POST", "/ebb/v1/page-out", post(page_out)),
        Route::new("PUT", "/ebb/v1/fetch-limit", put(limit_fetching)),
        Route::new("POST", "/ebb/v1/snapshot", post(snapshot)),
        Route::new("POST", "/ebb/v1/vsock", post(vsock)),
        Route::new("POST", "/ebb/v1/ending", post(ending)),
        Route::new("POST", "/ebb/v1/stop", post(stop)),
    ]
}

async fn status(State(vm): State<Arc<Vm>>) -> Json<Status> {
    Json(vm.status().await)
}

fn holder(uri: &Uri) -> Result<Holder, ApiError> {
    let name = uri.path().rsplit('/').next().unwrap_or_default();
    name.parse().map_err(|_| {
        let known: Vec<_> = Holder::VARIANTS.iter().map(Holder::to_string).collect();
        ApiError(format!("{name:?} cannot hold a lease; use {}", known.join(" or ")))
    })
}

fn ttl(ttl_ms: u64) -> Result<Duration, ApiError> {
    Lease::ttl(ttl_ms).map_err(ApiError)
}

async fn lease(State(vm): State<Arc<Vm>>, uri: Uri, Json(lease): Json<Lease>) -> EmptyReply {
    vm.lease(holder(&uri)?, vm.check_balloon_target(lease.bytes)?, ttl(lease.ttl_ms)?);
    NO_CONTENT
}

async fn protect(State(vm): State<Arc<Vm>>, Json(lease): Json<Lease>) -> EmptyReply {
    let ttl = ttl(lease.ttl_ms)?;
    vm.change_settings(|settings| settings.leases.protect(lease.bytes, ttl))?;
    NO_CONTENT
}

async fn limit(State(vm): State<Arc<Vm>>, Json(lease): Json<Lease>) -> EmptyReply {
    let ttl = ttl(lease.ttl_ms)?;
    vm.change_settings(|settings| settings.leases.limit(lease.bytes, ttl))?;
    NO_CONTENT
}

async fn lease_oom_score(State(vm): State<Arc<Vm>>, Json(lease): Json<OomScore>) -> EmptyReply {
    let ttl = ttl(lease.ttl_ms)?;
    vm.change_settings(|settings| settings.leases.set_oom_score(lease.score, ttl))?;
    NO_CONTENT
}

async fn lease_drop_behind(State(vm): State<Arc<Vm>>, Json(lease): Json<DropBehind>) -> EmptyReply {
    vm.lease_drop_behind(ttl(lease.ttl_ms)?)?;
    NO_CONTENT
}

async fn drop_lazy(State(vm): State<Arc<Vm>>) -> EmptyReply {
    vm.machine.balloon.drop_lazy();
    NO_CONTENT
}

async fn trim(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, ApiError> {
    mechanisms::trim(vm).await.map(Json).map_err(ApiError)
}

async fn park(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, ApiError> {
    mechanisms::park(vm).await.map(Json).map_err(ApiError)
}

async fn wake(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, ApiError> {
    mechanisms::wake(vm).await.map(Json).map_err(ApiError)
}

async fn reclaim(
    State(vm): State<Arc<Vm>>,
    Json(order): Json<Order>,
) -> Result<Json<Ended>, ApiError> {
    mechanisms::carry_out(&*vm, order).await.map(Json).map_err(ApiError)
}

/// Upgrades the connection to `protocol`, and then hands it to `serve`. `command` is the ebb
/// command that speaks the protocol, which the error suggests.
async fn upgrade<F: Future<Output = ()> + Send>(
    mut request: Request,
    protocol: &'static str,
    command: &str,
    serve: impl FnOnce(Upgraded) -> F + Send + 'static,
) -> Result<Response, ApiError> {
    if request.headers().get(UPGRADE).is_none_or(|wanted| wanted != protocol) {
        discard_body(request).await;
        return Err(ApiError(format!(
            "this route needs the header Upgrade: {protocol}; use `{command}`"
        )));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            serve(connection).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, protocol)])
        .into_response())
}

async fn snapshot(State(vm): State<Arc<Vm>>, request: Request) -> Result<Response, ApiError> {
    let send = move |connection| vm.run_exclusive(|vm| vm.send_snapshot(TokioIo::new(connection)));
    upgrade(request, SNAPSHOT_PROTOCOL, "ebb snapshot", send).await
}

/// Upgrades the connection, and hands its socket to the vsock device.
async fn vsock(State(vm): State<Arc<Vm>>, request: Request) -> Result<Response, ApiError> {
    if vm.config.machine.vsock.is_none() {
        discard_body(request).await;
        return Err(ApiError("the guest has no vsock device".into()));
    }
    let hand_over = move |connection: Upgraded| async move {
        // The device gets only the socket. If the client has sent bytes before the reply, hyper has
        // read them already, so the connection is dropped.
        let parts = connection
            .downcast::<TokioIo<tokio::net::UnixStream>>()
            .ok()
            .filter(|parts| parts.read_buf.is_empty());
        let Some(socket) = parts.map(|parts| parts.io.into_inner()) else { return };
        let is_ready = async {
            // Wait for the init's setup, or a clone would run a command before its kernel has been
            // reseeded. `ebb firecracker` never sets an init up, so there is nothing to wait for.
            if vm.config.has_init() && vm.config.firecracker_id.is_none() {
                vm.wait_for_init(|init| init.is_set_up).await;
            }
            vm.wait_for_save().await;
        };
        if tokio::time::timeout(VSOCK_WAIT, is_ready).await.is_ok()
            && let Ok(stream) = socket.into_std()
        {
            // This fails only without a vsock device, which has been checked.
            let _ = vm.connect_vsock(stream, Caller::Program);
        }
    };
    upgrade(request, VSOCK_PROTOCOL, "ebb exec", hand_over).await
}

async fn ending(State(vm): State<Arc<Vm>>, request: Request) -> Result<Response, ApiError> {
    // Subscribe before the reply is sent, so that the client cannot miss an ending that it then
    // causes itself.
    let watcher = vm.watch_ending();
    let notify = |connection| watcher.notify(TokioIo::new(connection));
    upgrade(request, ENDING_PROTOCOL, "ebb stop", notify).await
}

async fn page_out(State(vm): State<Arc<Vm>>) -> EmptyReply {
    vm.start_page_out().map_err(ApiError)?;
    NO_CONTENT
}

async fn limit_fetching(State(vm): State<Arc<Vm>>, Json(limit): Json<FetchLimit>) -> EmptyReply {
    let FetchLimit { bytes, on_refault, ttl_ms } = limit;
    vm.machine.balloon.limit_fetching(ebb_memory::FetchLimit {
        bytes,
        on_refault,
        expires: Instant::now() + ttl(ttl_ms)?,
    });
    NO_CONTENT
}

async fn release(State(vm): State<Arc<Vm>>, uri: Uri) -> EmptyReply {
    vm.lease(holder(&uri)?, 0, Duration::ZERO);
    NO_CONTENT
}

async fn stop(State(vm): State<Arc<Vm>>, Json(stop): Json<Stop>) -> EmptyReply {
    match vm.config.machine.boot {
        // The built-in guest has no data to write out, and no driver for the power button.
        Boot::BuiltIn(_) => vm.machine.end(Exit::PowerOff),
        _ if stop.force => vm.force_off(STOPPED_BY_FORCE),
        _ if vm.config.has_init() => {
            vm.ask_init_to_shut_down(stop.grace_ms.map(Duration::from_millis)).await
        }
        _ => vm.press_power_button().await,
    }
    NO_CONTENT
}
