//! `GET /metrics`, on the API socket and on TCP.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::get;

use super::Route;
use crate::Vm;
use crate::http::metrics_reply;

pub fn route() -> Route {
    Route::new("GET", "/metrics", get(metrics))
}

async fn metrics(State(vm): State<Arc<Vm>>, headers: HeaderMap) -> Response {
    let status = vm.status().await;
    metrics_reply(&headers, |format| ebb_metrics::encode_guest(status, format))
}
