//! From a socket to the process behind it.

use std::time::Duration;

use ebb_api::{Client, ClientError};

use crate::Service;
use crate::signals::Process;

/// How long a socket that cannot be used is left before it is tried again.
const RETRY: Duration = Duration::from_secs(10);

/// The process behind a socket, unless it has gone. The kernel names it, so it cannot be lied about.
pub(crate) async fn find(service: &Service, client: &Client) -> Option<Process> {
    let mut has_warned = false;
    loop {
        let cause = match client.pid().map(|pid| u32::try_from(pid?).ok()) {
            Err(ClientError::NotRunning(_)) => return None,
            Err(error) => error.to_string(),
            Ok(None) => format!("{} is in another PID namespace", client.name()),
            // This is a second name for a guest.
            Ok(Some(pid)) if service.is_watching(pid) => {
                tokio::time::sleep(RETRY).await;
                continue;
            }
            Ok(Some(pid)) => match Process::open(pid) {
                Ok(process) => return Some(process),
                Err(error) => format!("cannot read /proc/{pid} for {}: {error}", client.name()),
            },
        };
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "{cause}; it is left out until `ebb host` runs beside it, as root or as its user"
            );
        }
        tokio::time::sleep(RETRY).await;
    }
}
