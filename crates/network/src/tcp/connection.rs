//! The life of one connection, from its SYN to its close or its reset.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber};

use super::stream::Stream;
use crate::addresses::Flow;
use crate::context::Context;
use crate::host;
use crate::stack::{BufferSize, Endpoint, Stack};

/// How long the guest has to complete a handshake.
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
/// How long the guest has to take what a peer has sent before it reset the connection.
const RESET_DELAY: Duration = Duration::from_secs(2);
/// When the guest is first asked whether it still has a connection whose stream it has ended. Linux
/// forgets a closed socket after 60 s without telling the peer.
const FIRST_PROBE_DELAY: Duration = Duration::from_secs(65);

enum Phase {
    /// The host is connecting, and the guest's SYN is held until that has ended.
    Connecting(Box<TcpRepr<'static>>),
    /// A client has connected, and the SYN has yet to be sent to the guest.
    Accepted,
    Open,
    /// The guest's side has closed in good order, but the host has yet to take the last data.
    Draining,
    /// The guest has reset the connection.
    Reset,
}

/// What a connection needs after its turn.
pub enum Next {
    /// Another turn at this time if there is one, and otherwise only after an event.
    Turn(Option<Instant>),
    Close,
}

pub struct Connection {
    flow: Flow,
    phase: Phase,
    pub stream: Stream,
    endpoint: Endpoint,
    pub size: BufferSize,
    /// The sequence number of the guest's SYN, if it was the guest that opened the connection.
    opened_with: Option<TcpSeqNumber>,
    /// When to reset the connection, if its handshake has not ended or its socket has failed.
    deadline: Option<Instant>,
    /// When to probe the guest next, and how long the wait for that is.
    probe: Option<(Instant, Duration)>,
    /// The time for which the connection is in the set of timers.
    pub timer: Option<Instant>,
}

impl Connection {
    /// Creates a connection that the guest opens with `syn`, or else one that a client has opened.
    pub fn new(flow: Flow, socket: OwnedFd, size: BufferSize, syn: Option<&TcpRepr<'_>>) -> Self {
        if size != BufferSize::Large {
            host::limit_unsent_data(&socket);
        }
        Self {
            flow,
            phase: syn
                .map_or(Phase::Accepted, |syn| Phase::Connecting(adjust_syn(syn, size).into())),
            stream: Stream::new(socket),
            endpoint: Endpoint::new(size),
            size,
            opened_with: syn.map(|syn| syn.seq_number),
            deadline: None,
            probe: None,
            timer: None,
        }
    }

    pub fn is_from_client(&self) -> bool {
        self.opened_with.is_none()
    }

    /// Whether a SYN shows that the guest has forgotten this connection, and wants a new one. One
    /// that is draining stays, and the guest will repeat its SYN.
    pub fn is_replaced_by(&self, syn: &TcpRepr<'_>) -> bool {
        self.opened_with != Some(syn.seq_number) && !matches!(self.phase, Phase::Draining)
    }

    /// Processes a segment of the guest's, which was parsed from `packet`.
    pub fn input(
        &mut self,
        stack: &mut Stack,
        context: &mut Context,
        segment: &TcpRepr<'_>,
        packet: &[u8],
    ) {
        // smoltcp panics on a SYN that comes before it has sent its own.
        if !matches!(self.phase, Phase::Open) || !self.endpoint.is_plausible(segment.seq_number) {
            return;
        }
        let mut input = |segment: TcpRepr<'_>| {
            stack.input_segment(
                &mut context.outbox,
                context.now,
                Some(&mut self.endpoint),
                self.flow,
                &segment,
            );
        };
        match segment.control {
            TcpControl::Syn => input(adjust_syn(segment, self.size)),
            // smoltcp would accept the FIN even if it had to drop the end of the data.
            TcpControl::Fin if !segment.payload.is_empty() => {
                let end = segment.seq_number + segment.payload.len();
                let plain = TcpRepr { payload: segment.payload, ..bare(segment) };
                input(TcpRepr { control: TcpControl::None, ..plain });
                input(TcpRepr { seq_number: end, payload: &[], ..plain });
            }
            _ => stack.input(&mut context.outbox, context.now, Some(&mut self.endpoint), packet),
        }
        match self.endpoint.socket().state() {
            State::Closed | State::Listen if segment.control == TcpControl::Rst => {
                self.phase = Phase::Reset;
            }
            State::Closed => self.phase = Phase::Draining,
            // The guest had an earlier connection with these ports in TIME-WAIT, and has just been
            // sent a reset for it. Starting again saves the client a retransmission timeout.
            State::SynSent if segment.control == TcpControl::None => {
                self.endpoint.socket().abort();
                self.phase = Phase::Accepted;
            }
            _ => {}
        }
    }

    /// Moves data both ways, and queues segments. The outbox must have room for one.
    pub fn take_turn(&mut self, stack: &mut Stack, context: &mut Context) -> Next {
        match &self.phase {
            Phase::Connecting(syn) if self.stream.has_failed_to_connect() => {
                stack.input_segment(&mut context.outbox, context.now, None, self.flow, syn);
                return Next::Close;
            }
            Phase::Connecting(_) if !self.stream.is_writable => return Next::Turn(None),
            Phase::Connecting(syn) => {
                // This fails only for port 0, which no parsed segment has.
                let _ = self.endpoint.socket().listen(self.flow.peer);
                stack.input_segment(
                    &mut context.outbox,
                    context.now,
                    Some(&mut self.endpoint),
                    self.flow,
                    syn,
                );
            }
            Phase::Accepted => stack.connect(&mut self.endpoint, self.flow),
            Phase::Open => {}
            Phase::Draining => return if self.flush() { Next::Close } else { Next::Turn(None) },
            Phase::Reset => {
                self.flush();
                return Next::Close;
            }
        }
        self.phase = Phase::Open;
        self.relay(stack, context)
    }

    fn relay(&mut self, stack: &mut Stack, context: &mut Context) -> Next {
        let guest = self.endpoint.socket();
        self.stream.write_from(guest);
        self.stream.read_into(guest);

        let has_failed = self.stream.error.is_some();
        if has_failed {
            let limit = context.now + RESET_DELAY;
            self.deadline = Some(self.deadline.map_or(limit, |deadline| deadline.min(limit)));
        } else if matches!(guest.state(), State::SynSent | State::SynReceived) {
            self.deadline.get_or_insert(context.now + HANDSHAKE_TIME);
        } else {
            self.deadline = None;
        }
        let has_nothing_left = has_failed && self.stream.has_read_all && guest.send_queue() == 0;
        if has_nothing_left || self.deadline.is_some_and(|deadline| context.now >= deadline) {
            guest.abort();
        }

        self.probe_if_due(context.now);
        stack.output(&mut context.outbox, context.now, &mut self.endpoint);
        self.endpoint.socket().set_keep_alive(None);
        match self.endpoint.socket().state() {
            State::Closed | State::Listen => Next::Close,
            // The link loses no frames, so the guest will not repeat its FIN.
            State::TimeWait => {
                self.phase = Phase::Draining;
                if self.flush() { Next::Close } else { Next::Turn(None) }
            }
            _ => {
                let output = stack.next_output(context.now, &self.endpoint);
                let probe = self.probe.map(|(due, _)| due);
                Next::Turn([output, self.deadline, probe].into_iter().flatten().min())
            }
        }
    }

    /// Has a keep-alive sent to a guest that has ended its stream, at ever longer intervals. One that
    /// has forgotten the connection answers with a reset, which frees the connection's place.
    fn probe_if_due(&mut self, now: Instant) {
        if !self.stream.has_written_all {
            return;
        }
        let (due, wait) = self.probe.get_or_insert((now + FIRST_PROBE_DELAY, FIRST_PROBE_DELAY));
        if now >= *due {
            *wait *= 2;
            *due = now + *wait;
            self.endpoint.socket().set_keep_alive(Some((*wait).into()));
        }
    }

    /// Writes to the host what the guest has sent. Returns whether no more of that can be written
    /// later.
    pub fn flush(&mut self) -> bool {
        let guest = self.endpoint.socket();
        self.stream.write_from(guest);
        !guest.can_recv() || self.stream.error.is_some()
    }
}

/// A segment without its data and its options.
fn bare(segment: &TcpRepr<'_>) -> TcpRepr<'static> {
    TcpRepr {
        payload: &[],
        max_seg_size: None,
        window_scale: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        ..*segment
    }
}

/// Limits segments for the guest to a third of the buffer. Linux delays its ACK until it has more
/// than one full segment, so a buffer that held only one would stall each time.
fn adjust_syn(syn: &TcpRepr<'_>, size: BufferSize) -> TcpRepr<'static> {
    let most = u16::try_from(size as usize / 3).unwrap_or(u16::MAX);
    TcpRepr {
        max_seg_size: syn.max_seg_size.map(|size| size.min(most)),
        window_scale: syn.window_scale,
        sack_permitted: syn.sack_permitted,
        ..bare(syn)
    }
}
