//! Port forwarding. containerd connects to the loopback of the pod's network namespace, where no
//! container is. The VMM takes each such connection, and has the init make the same one in the guest.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ebb_control::Vm;
use ebb_init::Request;
use ebb_init::pod::PodRequest;
use ebb_init::pod::bpf::catch_connections;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

/// Further connections wait, so that these leave room on the vsock device for the containers' streams.
static CONNECTIONS: Semaphore = Semaphore::const_new(128);
const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// The socket that gets every connection within this process's network namespace.
pub struct Forwarder {
    listener: TcpListener,
    _catcher: [OwnedFd; 2],
}

impl Forwarder {
    /// Call this before the process is confined.
    pub async fn open() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
        let namespace = File::open("/proc/self/ns/net")?;
        Ok(Self { _catcher: catch_connections(namespace.as_fd(), listener.as_fd())?, listener })
    }

    pub async fn serve(self, vm: Arc<Vm>) {
        while let Ok(permit) = CONNECTIONS.acquire().await {
            let Ok((client, _)) = self.listener.accept().await else {
                tokio::time::sleep(RETRY_PERIOD).await;
                continue;
            };
            let vm = Arc::clone(&vm);
            tokio::spawn(async move {
                // The client learns of a failure as its connection closes.
                let _ = relay(client, &vm).await;
                drop(permit);
            });
        }
    }
}

async fn relay(mut client: TcpStream, vm: &Vm) -> anyhow::Result<()> {
    let request = Request::Pod(PodRequest::Connect(client.local_addr()?.port()));
    let (mut guest, received) = vm.call_init_for_program(&request).await?.into_stream()?;
    client.write_all(&received).await?;
    copy_bidirectional(&mut client, &mut guest).await?;
    Ok(())
}
