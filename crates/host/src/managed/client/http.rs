//! JSON over HTTP on a VMM's socket.

use anyhow::{Context, anyhow, ensure};
use ebb_api::http::{Method, exchange};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{MAX_REPLY_BYTES, Socket, quoted};

impl Socket {
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let reply = self.request(Method::GET, path, String::new()).await?;
        serde_json::from_slice(&reply)
            .ok()
            .with_context(|| format!("its reply to GET {path} is not that of this VMM"))
    }

    pub(super) async fn patch(&self, path: &str, body: Value) -> anyhow::Result<()> {
        self.request(Method::PATCH, path, body.to_string()).await.map(drop)
    }

    async fn request(&self, method: Method, path: &str, body: String) -> anyhow::Result<Vec<u8>> {
        let request = format!("{method} {path}");
        let reply = exchange(self.connect()?, method, path, body, MAX_REPLY_BYTES).await;
        let (status, body) =
            reply.map_err(|error| anyhow!("it gives no usable HTTP reply: {error}"))?;
        ensure!(
            status.is_success(),
            "it refuses {request}: {}",
            quoted(&String::from_utf8_lossy(&body))
        );
        Ok(body)
    }
}
