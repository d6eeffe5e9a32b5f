//! The HTTP routes of `ebb host`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post, put};
use ebb_api::{Holder, Lease, Order, Overview};
use ebb_control::http::{ApiError, Json, metrics_reply};
use ebb_host::{ManagedGuest, Manager, Service, Vmm};
use ebb_reclaim::mechanisms::{self, Controls};

/// The only route that is served on TCP.
pub fn metrics(service: &Arc<Service>) -> Router {
    let scrape = async |State(service): State<Arc<Service>>, headers: HeaderMap| {
        metrics_reply(&headers, |format| ebb_metrics::encode_host(service.report(), format))
    };
    Router::new().route("/metrics", get(scrape)).with_state(Arc::clone(service))
}

/// The routes on the service's Unix socket.
pub fn api(service: &Arc<Service>, manager: &Arc<Manager>) -> Router {
    let overview =
        async |State(service): State<Arc<Service>>| Json(Overview::from(service.report()));
    let registry = Arc::clone(manager);
    let decisions = async move |State(service): State<Arc<Service>>, Path(name): Path<String>| {
        let explanation = name.parse().ok().and_then(|name| match registry.registered_as(&name) {
            Some(guest) => guest.explain(&service),
            None => service.explain(&name),
        });
        explanation.map(Json).ok_or_else(|| {
            ApiError(format!(
                "`ebb host` does not watch {name:?}; try again in a second, or see its log"
            ))
        })
    };
    let own = Router::new()
        .route("/ebb/v1/host", get(overview))
        .route("/ebb/v1/guests/{name}/decisions", get(decisions));
    metrics(service)
        .merge(own.with_state(Arc::clone(service)))
        .merge(managed().with_state(Arc::clone(manager)))
}

/// The managed guest that a request's path names.
struct Guest(Arc<ManagedGuest>);

impl FromRequestParts<Arc<Manager>> for Guest {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        manager: &Arc<Manager>,
    ) -> Result<Self, ApiError> {
        let name = Path::<String>::from_request_parts(parts, manager)
            .await
            .map(|Path(name)| name)
            .unwrap_or_default();
        let guest = name.parse().ok().and_then(|name| manager.guest(&name));
        guest.map(Self).ok_or_else(|| {
            ApiError(format!("`ebb host` manages no guest of another VMM that is named {name:?}"))
        })
    }
}

/// The routes for guests outside the runtime folder. For one of another VMM, the service
/// answers the requests that an ebb guest's own VMM would.
fn managed() -> Router<Arc<Manager>> {
    let status = async |Guest(guest): Guest| {
        ManagedGuest::status(&guest).await.map(Json).map_err(ApiError::from)
    };
    let park =
        async |Guest(guest): Guest| mechanisms::park(guest).await.map(Json).map_err(ApiError);
    let wake =
        async |Guest(guest): Guest| mechanisms::wake(guest).await.map(Json).map_err(ApiError);
    let reclaim = async |Guest(guest): Guest, Json(order): Json<Order>| {
        mechanisms::carry_out(&*guest, order).await.map(Json).map_err(ApiError)
    };
    let lease = async |Guest(guest): Guest, Json(lease): Json<Lease>| set_lease(&guest, lease);
    let release = async |Guest(guest): Guest| set_lease(&guest, Lease { bytes: 0, ttl_ms: 0 });
    let process = async |State(manager): State<Arc<Manager>>, Path(name): Path<String>| {
        let guest = name.parse().ok().and_then(|name| manager.registered_as(&name));
        let unknown = || {
            ApiError(format!("`ebb host` has found no guest {name:?} outside its runtime folder"))
        };
        guest.map(|guest| Json(guest.pid)).ok_or_else(unknown)
    };
    Router::new()
        .route("/ebb/v1/guests/{name}/process", get(process))
        .route("/ebb/v1/guests/{name}/vmm", get(async |Guest(guest): Guest| Json(guest.kind())))
        .route("/ebb/v1/guests/{name}/guest", get(status))
        .route("/ebb/v1/guests/{name}/leases/trim", put(lease).delete(release))
        .route("/ebb/v1/guests/{name}/reclaim", post(reclaim))
        .route("/ebb/v1/guests/{name}/park", post(park))
        .route("/ebb/v1/guests/{name}/wake", post(wake))
}

fn set_lease(guest: &ManagedGuest, lease: Lease) -> Result<StatusCode, ApiError> {
    if lease.bytes > 0 {
        guest.require_allowed()?;
    }
    Controls::lease(guest, Holder::Trim, lease.bytes, Lease::ttl(lease.ttl_ms).map_err(ApiError)?);
    Ok(StatusCode::NO_CONTENT)
}
