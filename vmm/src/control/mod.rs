//! The control plane: what the outside can see of a running guest, and do to it.

mod firecracker;
mod guest;
pub mod http;
pub mod metrics;
mod own;
mod protection;
pub mod server;
pub mod socket;
mod targets;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Uri};
use axum::routing::MethodRouter;

pub use self::guest::Guest;
use self::http::Refusal;

/// The methods and the path of a route, as a refusal lists them, and its handlers.
type Route = (&'static str, &'static str, MethodRouter<Arc<Guest>>);

pub fn serve_api(
    listener: std::os::unix::net::UnixListener,
    guest: Arc<Guest>,
) -> std::io::Result<()> {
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
    let router =
        router.fallback(unknown.clone()).method_not_allowed_fallback(unknown).with_state(guest);
    server::serve_unix(listener, router)
}
