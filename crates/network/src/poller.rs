//! Keeps the queue of the sockets and connections that have work to do.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::addresses::Flow;

const EVENTS_PER_BATCH: usize = 64;

/// Something that can have work to do. A published port is known by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The connections that a clone's guest was saved with, which have no sockets.
    LostConnections,
    TcpPort(usize),
    Connection(Flow),
    UdpPort(usize),
    UdpFlow(Flow),
}

/// Events are edge-triggered, so a socket whose data must wait for the guest causes no wake-ups. In
/// return, a source that stops before `EAGAIN` must see to it that it is scheduled again.
pub struct Poller {
    epoll: Arc<OwnedFd>,
    /// The source of each descriptor, by its number.
    sources: Vec<Source>,
    queue: VecDeque<Source>,
    queued: HashSet<Source>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            sources: Vec::new(),
            queue: VecDeque::new(),
            queued: HashSet::new(),
        })
    }

    pub fn descriptor(&self) -> &Arc<OwnedFd> {
        &self.epoll
    }

    /// Watches a socket until it is closed.
    pub fn watch(&mut self, socket: &OwnedFd, source: Source) -> io::Result<()> {
        let number = socket.as_raw_fd().unsigned_abs() as usize;
        self.sources.resize(self.sources.len().max(number + 1), source);
        self.sources[number] = source;
        let mut flags = EventFlags::ET | EventFlags::IN;
        flags.set(EventFlags::OUT, matches!(source, Source::Connection(_)));
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(number as u64), flags)?)
    }

    /// Schedules the sources of a batch of events, and passes each event to `notice`.
    pub fn collect(&mut self, mut notice: impl FnMut(Source, EventFlags)) {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_BATCH];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            let source = usize::try_from(data.u64()).ok().and_then(|index| self.sources.get(index));
            if let Some(&source) = source {
                notice(source, flags);
                self.schedule(source);
            }
        }
    }

    /// Puts a source at the end of the queue, unless it is in it.
    pub fn schedule(&mut self, source: Source) {
        if self.queued.insert(source) {
            self.queue.push_back(source);
        }
    }

    /// Removes a source that has been closed, so that the queue holds only those that exist.
    pub fn cancel(&mut self, source: Source) {
        if self.queued.remove(&source) {
            self.queue.retain(|&other| other != source);
        }
    }

    pub fn take_next(&mut self) -> Option<Source> {
        let source = self.queue.pop_front()?;
        self.queued.remove(&source);
        Some(source)
    }

    pub fn has_work(&self) -> bool {
        !self.queue.is_empty()
    }
}
