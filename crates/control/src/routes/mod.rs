//! The routes of a VM's API.

mod ebb;
mod errors;
mod firecracker;
mod metrics;
mod mmds;
mod pre_boot;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::routing::MethodRouter;
use serde_json::{Value, json};

pub(crate) use self::ebb::is_long_running;
pub(crate) use self::pre_boot::{PreBootApi, StartRequest};
use crate::Vm;
use crate::http::{ApiError, Json, discard_body};

/// One path of the API, and its handlers.
struct Route<S = Vm> {
    /// The methods, joined by `|`, as the reply to an unknown request lists them.
    methods: &'static str,
    path: &'static str,
    handlers: MethodRouter<Arc<S>>,
}

impl<S> Route<S> {
    fn new(methods: &'static str, path: &'static str, handlers: MethodRouter<Arc<S>>) -> Self {
        Self { methods, path, handlers }
    }
}

/// The router for the TCP listener, which serves only metrics.
pub fn metrics_only(vm: Arc<Vm>) -> Router {
    let Route { path, handlers, .. } = metrics::route();
    Router::new().route(path, handlers).with_state(vm)
}

fn after_boot() -> Vec<Route> {
    firecracker::routes().into_iter().chain(ebb::routes()).chain([metrics::route()]).collect()
}

/// The router of a VM that has been booted.
pub fn api(vm: Arc<Vm>) -> Router {
    router(after_boot(), &pre_boot::routes(), errors::too_late, vm)
}

/// Builds the router for before the boot, or for after it. `other` has the routes of the other
/// phase, and `wrong_phase` makes the error for a request to one of those.
fn router<S: Send + Sync + 'static, Other>(
    routes: Vec<Route<S>>,
    other: &[Route<Other>],
    wrong_phase: fn(&str) -> ApiError,
    state: Arc<S>,
) -> Router {
    let listing: Vec<_> =
        routes.iter().map(|route| format!("{} {}", route.methods, route.path)).collect();
    let other: Vec<_> = other.iter().map(|route| (route.methods, route.path)).collect();
    let known = Arc::new((listing.join(", "), other));
    let unknown = async move |method: Method, uri: Uri, request: Request| {
        discard_body(request).await;
        let (listing, other) = &*known;
        let request_line = format!("{method} {}", uri.path());
        let matches_request = |&(methods, path): &(&str, &str)| {
            let path_matches = match path.split_once('{') {
                Some((prefix, _)) => uri.path().starts_with(prefix),
                None => uri.path() == path,
            };
            path_matches && methods.split('|').any(|one| one == method)
        };
        if other.iter().any(matches_request) {
            return wrong_phase(&request_line);
        }
        errors::unsupported(&method, uri.path()).unwrap_or_else(|| {
            ApiError(format!(
                "Invalid request method and/or path: {request_line}. ebb serves: {listing}"
            ))
        })
    };
    let router = routes
        .into_iter()
        .fold(Router::new(), |router, route| router.route(route.path, route.handlers));
    router.fallback(unknown.clone()).method_not_allowed_fallback(unknown).with_state(state)
}

async fn version() -> Json<Value> {
    Json(json!({ "firecracker_version": ebb_api::firecracker::VERSION }))
}

/// Checks that the device ID at the end of the path is the same as `id`, which is the body's
/// `field`.
fn check_id(uri: &Uri, field: &str, id: &str) -> Result<(), ApiError> {
    match uri.path().rsplit('/').next().unwrap_or_default() {
        in_path if in_path == id => Ok(()),
        in_path => Err(ApiError(format!(
            "the path names {in_path:?}, and the body's {field} is {id:?}; make them the same"
        ))),
    }
}
