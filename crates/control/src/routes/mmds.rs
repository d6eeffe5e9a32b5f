//! `/mmds`, which is the same before the boot and after it. Its bodies are the user's own JSON, so
//! they need not be objects, and keep their nulls.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use ebb_network::mmds::{Store, StoreError};
use serde_json::Value;

use super::Route;
use crate::http::{ApiError, read_body};

/// The route, for a state in which `store` finds the data.
pub fn route<S: Send + Sync + 'static>(store: fn(&S) -> &Store) -> Route<S> {
    let read = async move |State(state): State<Arc<S>>| {
        let json =
            store(&state).read(|data| if data.is_null() { "{}".into() } else { data.to_string() });
        ([(header::CONTENT_TYPE, "application/json")], json)
    };
    let replace = async move |State(state): State<Arc<S>>, request: Request| {
        change(request, |data| store(&state).put(data)).await
    };
    let patch = async move |State(state): State<Arc<S>>, request: Request| {
        change(request, |patch| store(&state).patch(&patch)).await
    };
    Route::new("GET|PUT|PATCH", "/mmds", get(read).put(replace).patch(patch))
}

async fn change(
    request: Request,
    apply: impl FnOnce(Value) -> Result<(), StoreError>,
) -> Result<Response, ApiError> {
    let body = serde_json::from_slice(&read_body(request).await?);
    match apply(body.map_err(|error| ApiError(format!("the body is not valid: {error}")))?) {
        Ok(()) => Ok(StatusCode::NO_CONTENT.into_response()),
        Err(error @ StoreError::TooLarge { .. }) => {
            Ok((StatusCode::PAYLOAD_TOO_LARGE, ApiError(error.to_string())).into_response())
        }
        Err(error) => Err(ApiError(error.to_string())),
    }
}
