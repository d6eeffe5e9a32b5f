//! What the vsock device does in cases that Linux cannot be made to produce on demand.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use ebb_machine::devices::vsock::MAX_CONNECTIONS;
use ebb_machine::devices::vsock::packet::Operation::{self, *};
use ebb_machine::devices::vsock::packet::{Header, SHUTDOWN_RECEIVE, SHUTDOWN_SEND};

use super::rig::{CLOSED_PORT, Rig, header};

const PORT: u32 = 1;

impl Rig {
    fn tell(&mut self, guest_port: u32, operation: Operation, payload: &[u8]) {
        let len = u32::try_from(payload.len()).unwrap().into();
        assert!(self.send(Header { len, ..header(guest_port, PORT, operation as u16) }, payload));
    }

    #[track_caller]
    fn expect(&mut self, operation: Operation) -> (Header, Vec<u8>) {
        let packet = self.receive(4096).expect("a packet");
        assert_eq!(packet.0.operation(), Some(operation));
        packet
    }

    /// Returns the host's end, and the guest's credit.
    fn connect(&mut self, guest_port: u32) -> (UnixStream, u32) {
        self.tell(guest_port, Request, b"");
        let credit = self.expect(Response).0.buf_alloc.get();
        (self.accepted.try_recv().unwrap().1, credit)
    }

    /// Sends numbered words until the credit is used up, and returns them.
    fn fill(&mut self, guest_port: u32, mut limit: u32) -> Vec<u8> {
        let mut sent = Vec::new();
        while let count = u32::try_from(sent.len()).unwrap()
            && count + 4096 <= limit
        {
            let data: Vec<_> = (count..count + 1024).flat_map(u32::to_le_bytes).collect();
            self.tell(guest_port, Data, &data);
            sent.extend(data);
            if let Some((update, _)) = self.receive(4096) {
                limit = update.fwd_cnt.get() + update.buf_alloc.get();
            }
        }
        sent
    }

    fn read_to_end(&self, mut stream: &UnixStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        let has_ended =
            (0..1000).any(|_| (self.driver.serve(0), stream.read_to_end(&mut bytes)).1.is_ok());
        assert!(has_ended, "the stream is still open after {} bytes", bytes.len());
        bytes
    }
}

#[test]
fn a_peer_that_does_not_read_stalls_only_itself_and_loses_nothing_when_the_guest_goes() {
    let endings: [fn(&mut Rig); 3] = [
        |rig| rig.tell(10, Reset, b""),
        Rig::reset,
        // More than its credit.
        |rig| (rig.tell(10, Data, &[0; 60_000]), rig.expect(Reset)).0,
    ];
    for end in endings {
        let mut rig = Rig::new();
        let (stalled, credit) = rig.connect(10);
        let sent = rig.fill(10, credit);
        assert!(sent.len() > credit as usize);

        let (mut other, _) = rig.connect(11);
        rig.tell(11, Data, b"ping");
        assert_eq!(other.read(&mut [0; 16]).unwrap(), 4);
        end(&mut rig);
        assert!(rig.read_to_end(&stalled) == sent);
    }
}

#[test]
fn the_guest_gets_no_more_than_its_credit() {
    let mut rig = Rig::new();
    let credit = |op: Operation, consumed: u32| Header {
        buf_alloc: 3.into(),
        fwd_cnt: consumed.into(),
        ..header(10, PORT, op as u16)
    };
    rig.send(credit(Request, 0), b"");
    rig.expect(Response);
    rig.accepted.try_recv().unwrap().1.write_all(b"hello").unwrap();
    assert_eq!(rig.expect(Data).1, b"hel");
    assert_eq!(rig.expect(Shutdown).0.flags.get(), SHUTDOWN_RECEIVE);
    assert!(rig.receive(4096).is_none());
    rig.send(credit(CreditUpdate, 3), b"");
    assert_eq!(rig.expect(Data).1, b"lo");
    assert_eq!(rig.expect(Shutdown).0.flags.get(), SHUTDOWN_RECEIVE | SHUTDOWN_SEND);
}

#[test]
fn a_guest_with_a_small_buffer_gets_credit_before_it_has_sent_that_much() {
    let mut rig = Rig::new();
    let _peer = rig.connect(10);
    let data = Header { buf_alloc: 2048.into(), len: 1024.into(), ..header(10, PORT, Data as u16) };
    rig.send(data, &[0; 1024]);
    assert_eq!(rig.expect(CreditUpdate).0.fwd_cnt.get(), 1024);
}

#[test]
fn each_side_can_go_on_sending_after_the_other_has_finished() {
    let mut rig = Rig::new();
    let stream = rig.call(b"connect 10\r\nearly");
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let port = rig.expect(Request).0.src_port.get();
    rig.send(header(10, port, Response as u16), b"");
    assert_eq!(rig.expect(Data).1, b"early");
    assert_eq!(rig.expect(Shutdown).0.flags.get(), SHUTDOWN_SEND);
    rig.send(Header { len: 4.into(), ..header(10, port, Data as u16) }, b"late");
    rig.send(Header { flags: SHUTDOWN_SEND.into(), ..header(10, port, Shutdown as u16) }, b"");
    assert_eq!(rig.read_to_end(&stream), format!("OK {port}\nlate").as_bytes());
}

#[test]
fn a_bad_first_line_closes_the_socket_and_reaches_no_guest() {
    let mut rig = Rig::new();
    for line in
        ["CONNECT\n", "CONNECT -1\n", "CONNECT 4294967296\n", "GET / HTTP/1.1\n", &"9".repeat(33)]
    {
        assert_eq!(rig.read_to_end(&rig.call(line.as_bytes())), b"", "{line}");
        assert!(rig.receive(4096).is_none());
    }
}

#[test]
fn a_full_backlog_is_retried_for_a_while_and_a_closed_port_is_refused() {
    let mut rig = Rig::new();
    rig.send(header(10, CLOSED_PORT, Request as u16), b"");
    rig.expect(Reset);
    for (is_still_full, millis, answer) in [(true, 3000, Reset), (false, 20, Response)] {
        rig.is_backlog_full.store(true, SeqCst);
        rig.tell(10, Request, b"");
        assert!(rig.receive(4096).is_none());
        rig.is_backlog_full.store(is_still_full, SeqCst);
        rig.driver.serve(millis);
        rig.expect(answer);
    }
}

#[test]
fn connections_and_unanswered_packets_are_limited() {
    let mut rig = Rig::new();
    // Only the device's ends stay open, which keeps the test within the usual limit on descriptors.
    for port in 0..u32::try_from(MAX_CONNECTIONS).unwrap() {
        rig.connect(port);
        rig.expect(Shutdown);
    }
    rig.tell(9999, Request, b"");
    rig.expect(Reset);
    assert!(rig.accepted.try_recv().is_err());
    rig.tell(0, Reset, b"");
    rig.connect(9999);

    let taken = (0..1000).take_while(|_| rig.send(header(5000, PORT, Data as u16), b"")).count();
    assert_eq!(taken, 256, "the guest takes none of the resets");
}
