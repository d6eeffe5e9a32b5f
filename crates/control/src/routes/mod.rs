//! The routes of a VM's API.

mod firecracker;
mod metrics;
mod own;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Uri};
use axum::routing::MethodRouter;

pub(crate) use self::own::is_slow;
use crate::Vm;
use crate::http::Refusal;

/// A route's methods and path, as the reply to an unknown request lists them, and its handlers.
type Route = (&'static str, &'static str, MethodRouter<Arc<Vm>>);

/// The router for the TCP listener, which serves only metrics.
pub fn metrics_only(vm: Arc<Vm>) -> Router {
    let (_, path, handlers) = metrics::route();
    Router::new().route(path, handlers).with_state(vm)
}

/// The router for the VM's API socket.
pub fn api(vm: Arc<Vm>) -> Router {
    let routes: Vec<Route> =
        firecracker::routes().into_iter().chain(own::routes()).chain([metrics::route()]).collect();
    let listing: Vec<_> =
        routes.iter().map(|(methods, path, _)| format!("{methods} {path}")).collect();
    let listing = listing.join(", ");
    let unknown = async move |method: Method, uri: Uri| {
        Refusal(format!(
            "Invalid request method and/or path: {method} {}. ebb serves: {listing}",
            uri.path()
        ))
    };
    let router = routes
        .into_iter()
        .fold(Router::new(), |router, (_, path, handlers)| router.route(path, handlers));
    router.fallback(unknown.clone()).method_not_allowed_fallback(unknown).with_state(vm)
}
