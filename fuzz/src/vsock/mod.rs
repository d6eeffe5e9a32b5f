//! Fuzzes the vsock device with arbitrary packets from the guest, and arbitrary behaviour of host
//! programs.

mod harness;
#[cfg(test)]
mod tests;

use std::io::{Read, Write};
use std::net::Shutdown;

use arbitrary::Arbitrary;
use ebb_machine::devices::vsock::packet::{HOST_CID, Header};

use self::harness::{CID, Harness, header};
use crate::driver::Number;

/// All of the guest's data consists of one byte value, and all of the host's of another, so a check
/// can tell where any byte came from.
const FROM_GUEST: u8 = b'g';
const FROM_HOST: u8 = b'h';

#[derive(Arbitrary, Debug)]
enum Step {
    /// A packet on one of a few pairs of ports, or on those of the last packet that the guest got.
    Send {
        ports: Option<(u8, u8)>,
        op: u8,
        flags: u8,
        length: u16,
        credit: (Number, Number),
    },
    SendAnything([u8; 44], u16),
    Receive(u16),
    Connect(u8),
    ConnectWithLine(Vec<u8>),
    Write(u8, u16),
    Read(u8),
    ShutDown(u8, bool),
    Close(u8),
    Wait(u16),
    Reset,
}

/// Runs a script of [`Step`]s against the device. Nothing may panic or hang, each packet for the
/// guest must be well formed, and each side may get only the other's data.
pub fn vsock(input: &[u8]) {
    let Some(((), steps)) = crate::script::<(), Step>(input) else { return };
    let mut harness = Harness::new();
    let mut peers = Vec::new();
    let mut last = Header::default();
    let data = [FROM_GUEST; 1 << 16];
    for step in steps {
        peers.extend(harness.accepted.try_iter().map(|(_, stream)| stream));
        let count = peers.len().max(1);
        let peer = |index: u8| peers.get(usize::from(index) % count);
        match step {
            Step::Send { ports, op, flags, length, credit } => {
                let (guest, host) = match ports {
                    Some((guest, host)) => (u32::from(guest % 2), u32::from(host % 3)),
                    None => (last.dst_port.get(), last.src_port.get()),
                };
                let packet = Header {
                    flags: u32::from(flags % 4).into(),
                    buf_alloc: credit.0.narrow().into(),
                    fwd_cnt: credit.1.narrow().into(),
                    len: u32::from(length).into(),
                    ..header(guest, host, (op % 8).into())
                };
                harness.send(packet, &data[..length.into()]);
            }
            Step::SendAnything(bytes, length) => {
                let packet: Header = zerocopy::transmute!(bytes);
                harness.send(
                    Header { src_cid: u64::from(CID).into(), ..packet },
                    &data[..length.into()],
                );
            }
            Step::Receive(room) => {
                if let Some((packet, payload)) = harness.receive(u32::from(room) + 1) {
                    assert!(packet.operation().is_some() && packet.dst_cid.get() == u64::from(CID));
                    assert!(payload.is_empty() || packet.src_cid.get() == HOST_CID);
                    assert!(payload.iter().all(|&byte| byte == FROM_HOST));
                    last = packet;
                }
            }
            Step::Connect(port) => {
                peers.push(harness.connect_from_host(format!("CONNECT {}\n", port % 2).as_bytes()))
            }
            Step::ConnectWithLine(line) => {
                let line = line.split_inclusive(|&byte| byte == b'\n').next();
                drop(harness.connect_from_host(line.unwrap_or_default()));
            }
            Step::Write(index, length) => {
                drop(peer(index).map(|mut peer| peer.write(&vec![FROM_HOST; length.into()])));
            }
            Step::Read(index) => {
                let mut bytes = Vec::new();
                drop(peer(index).map(|mut peer| peer.read_to_end(&mut bytes)));
                let is_expected =
                    |byte: &u8| *byte == FROM_GUEST || b"OK 0123456789\n".contains(byte);
                assert!(bytes.iter().all(is_expected));
            }
            Step::ShutDown(index, is_write) => {
                let how = if is_write { Shutdown::Write } else { Shutdown::Read };
                drop(peer(index).map(|peer| peer.shutdown(how)));
            }
            Step::Close(index) if !peers.is_empty() => {
                drop(peers.remove(usize::from(index) % count))
            }
            Step::Close(_) => {}
            Step::Wait(millis) => harness.driver.serve(millis),
            Step::Reset => harness.reset(),
        }
    }
}
