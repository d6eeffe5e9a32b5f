//! Joining a guest to the interfaces of the network namespace that its VMM is in.
//!
//! Each interface gets a tap, and traffic control redirects all that either receives to the other.
//! The guest takes the interface's MAC address, so nothing changes for the CNI plugin.

use std::io;

use anyhow::{Context, ensure};
use ebb_init::pod::netlink::{CREATE_ONLY, Socket, attribute};
use ebb_init::pod::network::{Link, Network, bring_up, links};
use ebb_machine::{Interface, Mac, RateLimit};
use rustix::io::Errno;

/// Linux fills the receive queue with buffers of over 64 KiB, so the usual 256 would cost an idle pod
/// 18 MiB. Packets that do not fit wait in the tap.
const RECEIVE_BUFFERS: u16 = 32;
const TAP_PREFIX: &str = "ebb-tap";

const NEW_QDISC: u16 = 36;
const DELETE_QDISC: u16 = 37;
const NEW_FILTER: u16 = 44;
const DELETE_FILTER: u16 = 45;
const LIST_FILTERS: u16 = 46;
const KIND: u16 = 1;
const OPTIONS: u16 = 2;
/// The parent of the ingress qdisc, and its handle.
const INGRESS_PARENT: u32 = 0xffff_fff1;
const INGRESS: u32 = 0xffff_0000;
/// A filter's priority, by which ebb knows its own, and its protocol, which is any.
const OWN_FILTER: u32 = 0xebb << 16 | (libc::ETH_P_ALL as u32) << 8;

/// Reads the namespace's settings, and describes the guest's interfaces.
pub fn read() -> anyhow::Result<(Network, Vec<Interface>)> {
    let network = Socket::open().and_then(|socket| Network::read(&socket));
    let network = network.map_err(io::Error::from).context("cannot read the pod's network")?;
    ensure!(
        !network.has_multipath_route(),
        "the pod's network has a route with several gateways, which ebb cannot give a guest"
    );
    let describe = |(number, link): (usize, &Link)| {
        let mac = link.mac.with_context(|| {
            format!("the pod's interface {:?} is not Ethernet, which a guest needs", link.name)
        })?;
        anyhow::Ok(Interface {
            id: link.name.clone(),
            tap: format!("{TAP_PREFIX}{number}"),
            mac: Mac(mac),
            mtu: Some(link.mtu.try_into().unwrap_or(u16::MAX)),
            receive_buffers: Some(RECEIVE_BUFFERS),
            rx_limit: RateLimit::default(),
            tx_limit: RateLimit::default(),
        })
    };
    let interfaces =
        network.links.iter().enumerate().map(describe).collect::<anyhow::Result<_>>()?;
    Ok((network, interfaces))
}

/// Joins each interface to its tap, which must exist by now.
pub fn connect(interfaces: &[Interface]) -> anyhow::Result<()> {
    let socket = Socket::open()?;
    let present = links(&socket)?;
    for Interface { id, tap, .. } in interfaces {
        let connect = || {
            let find =
                |name: &str| present.iter().find(|link| link.name == name).ok_or(Errno::NODEV);
            let (link, tap) = (find(id)?, find(tap)?);
            bring_up(&socket, tap.index, link.mtu)?;
            redirect(&socket, link.index, tap.index)?;
            redirect(&socket, tap.index, link.index)
        };
        connect().map_err(io::Error::from).with_context(|| {
            format!(
                "cannot join the guest to {id:?}, for which the host needs the modules sch_ingress, cls_u32 and act_mirred"
            )
        })?;
    }
    Ok(())
}

/// Whether the calling thread's namespace has the tap of a VMM.
pub fn has_tap() -> io::Result<bool> {
    Ok(links(&Socket::open()?)?.iter().any(|link| link.name.starts_with(TAP_PREFIX)))
}

/// Gives the interfaces of the calling thread's namespace back to that.
pub fn disconnect() -> io::Result<()> {
    let socket = Socket::open()?;
    for Link { index, .. } in links(&socket)? {
        let had_filter =
            socket.change(DELETE_FILTER, 0, &header(index, 0, INGRESS, OWN_FILTER)).is_ok();
        if had_filter && socket.list(LIST_FILTERS, &header(index, 0, INGRESS, 0))?.is_empty() {
            socket.change(DELETE_QDISC, 0, &header(index, INGRESS, INGRESS_PARENT, 0))?;
        }
    }
    Ok(())
}

/// Linux's `tcmsg`.
fn header(interface: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, interface, handle, parent, info].map(u32::to_ne_bytes).concat()
}

fn redirect(socket: &Socket, from: u32, to: u32) -> rustix::io::Result<()> {
    const U32_SELECTOR: u16 = 5;
    const U32_ACTIONS: u16 = 7;
    const MIRRED_PARAMETERS: u16 = 2;
    /// `TC_ACT_STOLEN` and `TCA_EGRESS_REDIR`.
    const STOLEN: u32 = 4;
    const TO_EGRESS: u32 = 1;
    /// A `tc_u32_sel` that is terminal and has no keys, and so takes every packet.
    const ANY_PACKET: [u8; 16] = 1u128.to_le_bytes();

    let qdisc = [header(from, INGRESS, INGRESS_PARENT, 0), attribute(KIND, b"ingress\0")].concat();
    match socket.change(NEW_QDISC, CREATE_ONLY, &qdisc) {
        Ok(()) | Err(Errno::EXIST) => {}
        failure => return failure,
    }
    let parameters = [0, 0, STOLEN, 0, 0, TO_EGRESS, to].map(u32::to_ne_bytes).concat();
    let parameters = attribute(MIRRED_PARAMETERS, &parameters);
    let action = [attribute(KIND, b"mirred\0"), attribute(OPTIONS, &parameters)].concat();
    let options =
        [attribute(U32_SELECTOR, &ANY_PACKET), attribute(U32_ACTIONS, &attribute(1, &action))];
    let filter = [
        header(from, 0, INGRESS, OWN_FILTER),
        attribute(KIND, b"u32\0"),
        attribute(OPTIONS, &options.concat()),
    ];
    socket.change(NEW_FILTER, CREATE_ONLY, &filter.concat())
}
