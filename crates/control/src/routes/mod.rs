//! The routes of a VM's API.

mod firecracker;
mod metrics;
mod own;
mod refusals;
mod setup;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::routing::MethodRouter;
use serde_json::{Value, json};

pub(crate) use self::own::is_slow;
pub(crate) use self::setup::{Stage, StartRequest};
use crate::Vm;
use crate::http::{Json, Refusal, discard_body};

/// A route's methods and path, as the reply to an unknown request lists them, and its handlers.
type Route<S = Vm> = (&'static str, &'static str, MethodRouter<Arc<S>>);

/// The router for the TCP listener, which serves only metrics.
pub fn metrics_only(vm: Arc<Vm>) -> Router {
    let (_, path, handlers) = metrics::route();
    Router::new().route(path, handlers).with_state(vm)
}

fn after_boot() -> Vec<Route> {
    firecracker::routes().into_iter().chain(own::routes()).chain([metrics::route()]).collect()
}

/// The router of a VM that has been booted.
pub fn api(vm: Arc<Vm>) -> Router {
    router(after_boot(), &setup::routes(), refusals::too_late, vm)
}

/// A request for one of the routes of the `other` state gets the refusal from `untimely`.
fn router<S: Send + Sync + 'static, Other>(
    routes: Vec<Route<S>>,
    other: &[Route<Other>],
    untimely: fn(&str) -> Refusal,
    state: Arc<S>,
) -> Router {
    let listing: Vec<_> =
        routes.iter().map(|(methods, path, _)| format!("{methods} {path}")).collect();
    let other: Vec<_> = other.iter().map(|&(methods, path, _)| (methods, path)).collect();
    let known = Arc::new((listing.join(", "), other));
    let unknown = async move |method: Method, uri: Uri, unread: Request| {
        discard_body(unread).await;
        let (listing, other) = &*known;
        let request = format!("{method} {}", uri.path());
        let is_route = |&(methods, path): &(&str, &str)| {
            let fits = match path.split_once('{') {
                Some((prefix, _)) => uri.path().starts_with(prefix),
                None => uri.path() == path,
            };
            fits && methods.split('|').any(|one| one == method)
        };
        if other.iter().any(is_route) {
            return untimely(&request);
        }
        refusals::unsupported(&method, uri.path()).unwrap_or_else(|| {
            Refusal(format!("Invalid request method and/or path: {request}. ebb serves: {listing}"))
        })
    };
    let router = routes
        .into_iter()
        .fold(Router::new(), |router, (_, path, handlers)| router.route(path, handlers));
    router.fallback(unknown.clone()).method_not_allowed_fallback(unknown).with_state(state)
}

async fn version() -> Json<Value> {
    Json(json!({ "firecracker_version": ebb_api::firecracker::VERSION }))
}

/// A device's ID is both the end of the path and a field of the body.
fn check_id(uri: &Uri, field: &str, id: &str) -> Result<(), Refusal> {
    match uri.path().rsplit('/').next().unwrap_or_default() {
        in_path if in_path == id => Ok(()),
        in_path => Err(Refusal(format!(
            "the path names {in_path:?}, and the body's {field} is {id:?}; make them the same"
        ))),
    }
}
