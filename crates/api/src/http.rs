//! One HTTP request on a Unix socket.

use std::error::Error;

use http_body_util::{BodyExt, Limited};
pub use hyper::Method;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

/// Sends a JSON `body`, and returns the reply's status and its body, which may have up to `limit`
/// bytes.
pub async fn exchange(
    stream: UnixStream,
    method: Method,
    path: &str,
    body: String,
    limit: usize,
) -> Result<(StatusCode, Vec<u8>), Box<dyn Error + Send + Sync>> {
    let request = Request::builder().method(method).uri(path).header("host", "localhost");
    let request = request.header("content-type", "application/json").body(body)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let reply = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, limit).collect().await?.to_bytes().into()))
    };
    // The connection is driven in this task, so its file descriptor is closed before this returns.
    tokio::join!(connection, reply).1
}
