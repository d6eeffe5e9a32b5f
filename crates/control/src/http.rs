//! Bodies and errors, as Firecracker's clients expect them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use ebb_api::firecracker::Fault;
use ebb_metrics::Format;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The limit on a request's body, for the whole process. The default is Firecracker's.
pub static MAX_BODY_BYTES: AtomicUsize = AtomicUsize::new(51_200);

/// A JSON body. A request's `Content-Type` is ignored, since scripts often leave it out.
pub struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        (
            [(header::CONTENT_TYPE, "application/json")],
            crate::json::without_nulls(self.0).to_string(),
        )
            .into_response()
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        crate::json::parse(&read_body(request).await?)
            .map(Self)
            .map_err(|error| ApiError(format!("the body is not valid: {error}")))
    }
}

/// Reads a request's body, within [`MAX_BODY_BYTES`].
pub(crate) async fn read_body(request: Request) -> Result<Bytes, ApiError> {
    let limit = MAX_BODY_BYTES.load(Relaxed);
    let body = axum::body::to_bytes(request.into_body(), limit).await;
    body.map_err(|_| ApiError(format!("the body is cut short, or over the limit of {limit} bytes")))
}

/// Reads a request's body and drops it. Call this before refusing a request whose body has not been
/// read. Otherwise a client that is still writing would get a broken pipe, and no reply.
pub(crate) async fn discard_body(request: Request) {
    let _ = read_body(request).await;
}

/// The reply to a request that was not carried out: status 400, and a `fault_message`.
pub struct ApiError(pub String);

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (StatusCode::BAD_REQUEST, Json(Fault { fault_message: self.0 })).into_response()
    }
}

/// The reply to a request that changes something: status 204, or an error.
pub(crate) type EmptyReply = Result<StatusCode, ApiError>;

pub(crate) const NO_CONTENT: EmptyReply = Ok(StatusCode::NO_CONTENT);

/// A metrics page in the format that the request asks for.
pub fn metrics_reply(headers: &HeaderMap, encode: impl FnOnce(Format) -> String) -> Response {
    let accept = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok());
    let format = Format::accepted_by(accept.unwrap_or_default());
    ([(header::CONTENT_TYPE, format.content_type())], encode(format)).into_response()
}
