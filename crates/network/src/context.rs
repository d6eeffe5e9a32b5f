//! What TCP and UDP share.

use std::os::fd::OwnedFd;
use std::time::Instant;

use crate::filter::Filter;
use crate::host::{Host, Transport};
use crate::outbox::Outbox;
use crate::poller::{Poller, Source};
use crate::settings::Publish;

pub struct Context {
    pub filter: Filter,
    pub outbox: Outbox,
    pub poller: Poller,
    /// The time that the network's owner last gave.
    pub now: Instant,
}

/// A published port.
pub struct Port {
    pub socket: OwnedFd,
    pub guest_port: u16,
}

/// Opens and watches the published ports of one protocol.
pub fn publish(
    host: &mut dyn Host,
    poller: &mut Poller,
    all: &[Publish],
    transport: Transport,
) -> anyhow::Result<Vec<Port>> {
    let source = if transport == Transport::Tcp { Source::TcpPort } else { Source::UdpPort };
    let chosen = all.iter().filter(|publish| publish.transport == transport);
    let ports = chosen.enumerate().map(|(index, publish)| {
        let socket = host.listen(transport, publish.host)?;
        poller.watch(&socket, source(index))?;
        Ok(Port { socket, guest_port: publish.guest_port })
    });
    ports.collect()
}

/// How many of `limit` flows the clients of published ports may have. The rest are kept for the
/// guest's own, so that a flood of clients cannot cut the guest off.
pub fn client_share(limit: usize) -> usize {
    limit - limit / 4
}
