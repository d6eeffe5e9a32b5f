//! ebb's own routes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, UPGRADE};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use ebb_api::{
    ENDING_PROTOCOL, Ended, FetchLimit, Holder, Lease, Moved, OomScore, Order, SNAPSHOT_PROTOCOL,
    Status, Stop, VSOCK_PROTOCOL,
};
use ebb_machine::devices::Caller;
use ebb_machine::{Boot, Exit};
use ebb_reclaim::mechanisms::{self, Controls};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use strum::VariantArray;

use super::Route;
use crate::Vm;
use crate::http::{DONE, Done, Json, Refusal, discard_body};
use crate::vm::STOPPED_BY_FORCE;

/// How long a connection to the vsock device waits for the guest to be ready. `ebb exec` then connects again.
const VSOCK_WAIT: Duration = Duration::from_secs(30);

/// Whether a request for this path takes as long as the guest is large. None of these waits for the client.
pub fn is_slow(path: &str) -> bool {
    // `ebb host` has the first three under each managed guest's path. A pause or a resume waits for a save.
    ["/park", "/wake", "/reclaim", "/ebb/v1/trim", "/vm", super::firecracker::CREATE_SNAPSHOT]
        .iter()
        .any(|end| path.ends_with(end))
}

pub fn routes() -> [Route; 16] {
    [
        ("GET", "/ebb/v1/guest", get(status)),
        ("PUT|DELETE", "/ebb/v1/leases/{holder}", put(lease).delete(release)),
        ("PUT", "/ebb/v1/protection", put(protect)),
        ("PUT", "/ebb/v1/limit", put(limit)),
        ("PUT", "/ebb/v1/oom-score", put(lease_oom_score)),
        ("POST", "/ebb/v1/reclaim", post(reclaim)),
        ("DELETE", "/ebb/v1/lazy-memory", delete(drop_lazy)),
        ("POST", "/ebb/v1/trim", post(trim)),
        ("POST", "/ebb/v1/park", post(park)),
        ("POST", "/ebb/v1/wake", post(wake)),
        ("POST", "/ebb/v1/page-out", post(page_out)),
        ("PUT", "/ebb/v1/fetch-limit", put(limit_fetching)),
        ("POST", "/ebb/v1/snapshot", post(snapshot)),
        ("POST", "/ebb/v1/vsock", post(vsock)),
        ("POST", "/ebb/v1/ending", post(ending)),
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

fn ttl(ttl_ms: u64) -> Result<Duration, Refusal> {
    Lease::ttl(ttl_ms).map_err(Refusal)
}

async fn lease(State(vm): State<Arc<Vm>>, uri: Uri, Json(lease): Json<Lease>) -> Done {
    vm.lease(holder(&uri)?, vm.check_target(lease.bytes)?, ttl(lease.ttl_ms)?);
    DONE
}

async fn protect(State(vm): State<Arc<Vm>>, Json(lease): Json<Lease>) -> Done {
    let time = ttl(lease.ttl_ms)?;
    vm.change(|settings| settings.leases.protect(lease.bytes, time))?;
    DONE
}

async fn limit(State(vm): State<Arc<Vm>>, Json(lease): Json<Lease>) -> Done {
    let time = ttl(lease.ttl_ms)?;
    vm.change(|settings| settings.leases.limit(lease.bytes, time))?;
    DONE
}

async fn lease_oom_score(State(vm): State<Arc<Vm>>, Json(lease): Json<OomScore>) -> Done {
    let time = ttl(lease.ttl_ms)?;
    vm.change(|settings| settings.leases.set_oom_score(lease.score, time))?;
    DONE
}

async fn drop_lazy(State(vm): State<Arc<Vm>>) -> Done {
    vm.machine.balloon.drop_lazy();
    DONE
}

async fn trim(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, Refusal> {
    mechanisms::trim(vm).await.map(Json).map_err(Refusal)
}

async fn park(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, Refusal> {
    mechanisms::park(vm).await.map(Json).map_err(Refusal)
}

async fn wake(State(vm): State<Arc<Vm>>) -> Result<Json<Moved>, Refusal> {
    mechanisms::wake(vm).await.map(Json).map_err(Refusal)
}

async fn reclaim(
    State(vm): State<Arc<Vm>>,
    Json(order): Json<Order>,
) -> Result<Json<Ended>, Refusal> {
    mechanisms::carry_out(&*vm, order).await.map(Json).map_err(Refusal)
}

/// Switches the connection to `protocol`, which `command` speaks, and then hands it to `serve`.
async fn upgrade<F: Future<Output = ()> + Send>(
    mut request: Request,
    protocol: &'static str,
    command: &str,
    serve: impl FnOnce(Upgraded) -> F + Send + 'static,
) -> Result<Response, Refusal> {
    if request.headers().get(UPGRADE).is_none_or(|wanted| wanted != protocol) {
        discard_body(request).await;
        return Err(Refusal(format!(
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

async fn snapshot(State(vm): State<Arc<Vm>>, request: Request) -> Result<Response, Refusal> {
    let send = move |connection| vm.in_turn(|vm| vm.send_snapshot(TokioIo::new(connection)));
    upgrade(request, SNAPSHOT_PROTOCOL, "ebb snapshot", send).await
}

async fn vsock(State(vm): State<Arc<Vm>>, request: Request) -> Result<Response, Refusal> {
    if vm.config.machine.vsock.is_none() {
        discard_body(request).await;
        return Err(Refusal("the guest has no vsock device".into()));
    }
    let hand_over = move |connection: Upgraded| async move {
        // Bytes that came before the reply cannot be put back on the socket.
        let parts = connection
            .downcast::<TokioIo<tokio::net::UnixStream>>()
            .ok()
            .filter(|parts| parts.read_buf.is_empty());
        let Some(socket) = parts.map(|parts| parts.io.into_inner()) else { return };
        let is_ready = async {
            // A clone's init would run a command before its kernel has been reseeded. `ebb firecracker` sets up none.
            if vm.config.has_init() && vm.config.firecracker_id.is_none() {
                vm.wait_for_init(|init| init.is_set_up).await;
            }
            vm.wait_for_save().await;
        };
        if tokio::time::timeout(VSOCK_WAIT, is_ready).await.is_ok()
            && let Ok(stream) = socket.into_std()
        {
            // This fails only without a vsock device, which has been checked.
            let _ = vm.adopt_vsock(stream, Caller::Program);
        }
    };
    upgrade(request, VSOCK_PROTOCOL, "ebb exec", hand_over).await
}

async fn ending(State(vm): State<Arc<Vm>>, request: Request) -> Result<Response, Refusal> {
    // The watch starts before the reply, so the client cannot miss an ending that it causes itself.
    let watch = vm.watch_ending();
    let tell = |connection| watch.tell(TokioIo::new(connection));
    upgrade(request, ENDING_PROTOCOL, "ebb stop", tell).await
}

async fn page_out(State(vm): State<Arc<Vm>>) -> Done {
    vm.start_page_out().map_err(Refusal)?;
    DONE
}

async fn limit_fetching(State(vm): State<Arc<Vm>>, Json(limit): Json<FetchLimit>) -> Done {
    let FetchLimit { bytes, on_refault, ttl_ms } = limit;
    vm.machine.balloon.limit_fetching(ebb_memory::FetchLimit {
        bytes,
        on_refault,
        expires: Instant::now() + ttl(ttl_ms)?,
    });
    DONE
}

async fn release(State(vm): State<Arc<Vm>>, uri: Uri) -> Done {
    vm.lease(holder(&uri)?, 0, Duration::ZERO);
    DONE
}

async fn stop(State(vm): State<Arc<Vm>>, Json(stop): Json<Stop>) -> Done {
    match vm.config.machine.boot {
        // The built-in guest has nothing to save, and no driver for the button.
        Boot::BuiltIn(_) => vm.machine.end(Exit::PowerOff),
        _ if stop.force => vm.force_off(STOPPED_BY_FORCE),
        _ if vm.config.has_init() => vm.ask_init_to_shut_down().await,
        _ => vm.press_power_button().await,
    }
    DONE
}
