//! What the vsock device does in cases that Linux cannot be made to produce on demand.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use ebb_machine::devices::vsock::MAX_CONNECTIONS;
use ebb_machine::devices::vsock::packet::Operation::{self, *};
use ebb_machine::devices::vsock::packet::{Header, SHUTDOWN_RECEIVE, SHUTDOWN_SEND};

use super::harness::{CLOSED_PORT, Harness, header};

const PORT: u32 = 1;

impl Harness {
    fn send_op(&mut self, guest_port: u32, operation: Operation, payload: &[u8]) {
        let len = u32::try_from(payload.len()).unwrap().into();
        assert!(self.send(Header { len, ..header(guest_port, PORT, operation as u16) }, payload));
    }

    #[track_caller]
    fn expect(&mut self, operation: Operation) -> (Header, Vec<u8>) {
        let packet = self.receive(4096).expect("a packet");
        assert_eq!(packet.0.operation(), Some(operation));
        packet
    }

    /// Opens a connection from the guest. Returns the host's end of it, and the guest's credit.
    fn connect(&mut self, guest_port: u32) -> (UnixStream, u32) {
        self.send_op(guest_port, Request, b"");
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
            self.send_op(guest_port, Data, &data);
            sent.extend(data);
            if let Some((update, _)) = self.receive(4096) {
                limit = update.fwd_cnt.get() + update.buf_alloc.get();
            }
        }
        sent
    }

    fn read_to_end(&self, mut stream: &UnixStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        let has_ended = (0..1000).any(|_| {
            self.driver.serve(0);
            stream.read_to_end(&mut bytes).is_ok()
        });
        assert!(has_ended, "the stream is still open after {} bytes", bytes.len());
        bytes
    }
}

#[test]
fn a_peer_that_does_not_read_stalls_only_itself_and_loses_nothing_when_the_guest_goes() {
    let endings: [fn(&mut Harness); 3] = [
        |harness| harness.send_op(10, Reset, b""),
        Harness::reset,
        // The guest sends more than its credit allows.
        |harness| {
            harness.send_op(10, Data, &[0; 60_000]);
            harness.expect(Reset);
        },
    ];
    for end in endings {
        let mut harness = Harness::new();
        let (stalled, credit) = harness.connect(10);
        let sent = harness.fill(10, credit);
        assert!(sent.len() > credit as usize);

        let (mut other, _) = harness.connect(11);
        harness.send_op(11, Data, b"ping");
        assert_eq!(other.read(&mut [0; 16]).unwrap(), 4);
        end(&mut harness);
        assert!(harness.read_to_end(&stalled) == sent);
    }
}

#[test]
fn the_guest_gets_no_more_than_its_credit() {
    let mut harness = Harness::new();
    let credit = |op: Operation, consumed: u32| Header {
        buf_alloc: 3.into(),
        fwd_cnt: consumed.into(),
        ..header(10, PORT, op as u16)
    };
    harness.send(credit(Request, 0), b"");
    harness.expect(Response);
    harness.accepted.try_recv().unwrap().1.write_all(b"hello").unwrap();
    assert_eq!(harness.expect(Data).1, b"hel");
    assert_eq!(harness.expect(Shutdown).0.flags.get(), SHUTDOWN_RECEIVE);
    assert!(harness.receive(4096).is_none());
    harness.send(credit(CreditUpdate, 3), b"");
    assert_eq!(harness.expect(Data).1, b"lo");
    assert_eq!(harness.expect(Shutdown).0.flags.get(), SHUTDOWN_RECEIVE | SHUTDOWN_SEND);
}

#[test]
fn a_guest_with_a_small_buffer_gets_credit_before_it_has_sent_that_much() {
    let mut harness = Harness::new();
    let _peer = harness.connect(10);
    let data = Header { buf_alloc: 2048.into(), len: 1024.into(), ..header(10, PORT, Data as u16) };
    harness.send(data, &[0; 1024]);
    assert_eq!(harness.expect(CreditUpdate).0.fwd_cnt.get(), 1024);
}

#[test]
fn each_side_can_go_on_sending_after_the_other_has_finished() {
    let mut harness = Harness::new();
    let stream = harness.connect_from_host(b"connect 10\r\nearly");
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let port = harness.expect(Request).0.src_port.get();
    harness.send(header(10, port, Response as u16), b"");
    assert_eq!(harness.expect(Data).1, b"early");
    assert_eq!(harness.expect(Shutdown).0.flags.get(), SHUTDOWN_SEND);
    harness.send(Header { len: 4.into(), ..header(10, port, Data as u16) }, b"late");
    harness.send(Header { flags: SHUTDOWN_SEND.into(), ..header(10, port, Shutdown as u16) }, b"");
    assert_eq!(harness.read_to_end(&stream), format!("OK {port}\nlate").as_bytes());
}

#[test]
fn a_bad_first_line_closes_the_socket_and_reaches_no_guest() {
    let mut harness = Harness::new();
    for line in
        ["CONNECT\n", "CONNECT -1\n", "CONNECT 4294967296\n", "GET / HTTP/1.1\n", &"9".repeat(33)]
    {
        assert_eq!(harness.read_to_end(&harness.connect_from_host(line.as_bytes())), b"", "{line}");
        assert!(harness.receive(4096).is_none());
    }
}

#[test]
fn a_full_backlog_is_retried_for_a_while_and_a_closed_port_is_refused() {
    let mut harness = Harness::new();
    harness.send(header(10, CLOSED_PORT, Request as u16), b"");
    harness.expect(Reset);
    for (is_still_full, millis, answer) in [(true, 3000, Reset), (false, 20, Response)] {
        harness.is_backlog_full.store(true, SeqCst);
        harness.send_op(10, Request, b"");
        assert!(harness.receive(4096).is_none());
        harness.is_backlog_full.store(is_still_full, SeqCst);
        harness.driver.serve(millis);
        harness.expect(answer);
    }
}

#[test]
fn connections_and_unanswered_packets_are_limited() {
    let mut harness = Harness::new();
    // Only the device's ends stay open, which keeps the test within the usual limit on descriptors.
    for port in 0..u32::try_from(MAX_CONNECTIONS).unwrap() {
        harness.connect(port);
        harness.expect(Shutdown);
    }
    harness.send_op(9999, Request, b"");
    harness.expect(Reset);
    assert!(harness.accepted.try_recv().is_err());
    harness.send_op(0, Reset, b"");
    harness.connect(9999);

    let taken =
        (0..1000).take_while(|_| harness.send(header(5000, PORT, Data as u16), b"")).count();
    assert_eq!(taken, 256, "the guest takes none of the resets");
}
