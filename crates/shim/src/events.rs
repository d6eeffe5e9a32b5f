//! Publishing events to containerd, in order. Those that happen while it restarts wait for it.

use std::time::{Duration, SystemTime};

use containerd_shim_protos::api::ForwardRequest;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::shim::event::Envelope;
use containerd_shim_protos::shim_async::{Client, EventsClient};
use containerd_shim_protos::ttrpc::{self, context};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

/// Further events are dropped. Nearly all follow from a request, and a containerd that is down makes none.
const MAX_WAITING: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_secs(1);

enum Item {
    Event(ForwardRequest),
    /// This is dropped once all before it has been delivered.
    Marker(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Publisher {
    namespace: String,
    queue: mpsc::Sender<Item>,
}

/// Wraps a message, under the name that containerd knows its type by.
pub fn to_any(type_url: String, message: &impl Message) -> Any {
    Any { type_url, value: message.write_to_bytes().unwrap_or_default(), ..Any::default() }
}

impl Publisher {
    /// `socket` is the path of containerd's ttrpc socket.
    pub fn start(socket: &str, namespace: String) -> Self {
        let (queue, mut items) = mpsc::channel(MAX_WAITING);
        let address = format!("unix://{}", socket.trim_start_matches("unix://"));
        tokio::spawn(async move {
            let mut client = None;
            while let Some(item) = items.recv().await {
                match item {
                    Item::Marker(marker) => drop(marker),
                    Item::Event(request) => {
                        while !deliver(&mut client, &address, &request).await {
                            sleep(RETRY_PERIOD).await;
                        }
                    }
                }
            }
        });
        Self { namespace, queue }
    }

    pub fn publish<M: Message>(&self, topic: &str, event: M) {
        let envelope = Envelope {
            timestamp: Some(SystemTime::now().into()).into(),
            namespace: self.namespace.clone(),
            topic: topic.into(),
            event: Some(to_any(format!("containerd.events.{}", M::NAME), &event)).into(),
            ..Envelope::default()
        };
        let request = ForwardRequest { envelope: Some(envelope).into(), ..Default::default() };
        let _ = self.queue.try_send(Item::Event(request));
    }

    /// Waits until containerd has the events so far, unless it is down.
    pub async fn flush(&self) {
        let (marker, delivered) = oneshot::channel();
        let _ = self.queue.try_send(Item::Marker(marker));
        let _ = timeout(TIMEOUT, delivered).await;
    }
}

/// Returns `false` if containerd could not be reached.
async fn deliver(
    client: &mut Option<EventsClient>,
    address: &str,
    request: &ForwardRequest,
) -> bool {
    let connected = match client.take() {
        Some(connected) => connected,
        None => match Client::connect(address).await {
            Ok(connection) => EventsClient::new(connection),
            Err(_) => return false,
        },
    };
    match connected.forward(context::with_duration(TIMEOUT), request).await {
        Ok(_) => {}
        Err(ttrpc::Error::RpcStatus(status)) => {
            tracing::warn!("containerd has refused an event: {}", status.message);
        }
        Err(_) => return false,
    }
    *client = Some(connected);
    true
}
