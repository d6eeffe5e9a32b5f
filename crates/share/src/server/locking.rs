//! Taking locks, and waiting for them.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::{Errno, Result};

use super::Server;
use crate::host::{HostFile, Status};
use crate::limits::MAX_LOCK_WAITS;
use crate::message::reply_header;
use crate::nodes::NodeId;
use crate::protocol::{FileLock, InHeader, LOCK_FLOCK, LockIn, OutHeader};
use crate::waits::{Ticket, Wait};

/// Nothing announces that a process of the host has unlocked, so parked requests are tried this
/// often. When the guest unlocks, they are tried at once.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

impl Server {
    pub(super) fn test_lock(&self, node: NodeId, request: &LockIn) -> Result<FileLock> {
        self.locks.conflict(node, request, &self.handles.get(node, request.fh)?.fd)
    }

    /// Locks or unlocks without waiting. This fails with `EAGAIN` if another lock is in the way, and
    /// with `EINPROGRESS` if the lock is held but the guest would still read old contents under it.
    pub(super) fn set_lock(&mut self, node: NodeId, request: &LockIn) -> Result<()> {
        self.set_lock_on_host(node, request)?;
        if request.lock.kind == libc::F_UNLCK {
            return Ok(());
        }
        let status = Status::of(&self.handles.get(node, request.fh)?.fd)?;
        let is_current = self.nodes.cache(node)?.note_lock(&status, self.now);
        if is_current { Ok(()) } else { Err(Errno::INPROGRESS) }
    }

    fn set_lock_on_host(&mut self, node: NodeId, request: &LockIn) -> Result<()> {
        let handle = self.handles.get(node, request.fh)?;
        if request.lock_flags & LOCK_FLOCK != 0 {
            let operation = match request.lock.kind {
                libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
                libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                libc::F_UNLCK => FlockOperation::NonBlockingUnlock,
                _ => return Err(Errno::INVAL),
            };
            return flock(&handle.fd, operation);
        }
        if request.lock.kind != libc::F_UNLCK && !self.locks.has_holder(node, request.owner) {
            let description = self.description_for_locks(node, request.fh)?;
            self.locks.add_holder(node, request, description);
        }
        self.locks.set(node, request.owner, request.lock)
    }

    /// An open file description for one owner's locks. It is writable if possible, since the owner
    /// may later take a write lock through another handle.
    fn description_for_locks(&self, node: NodeId, handle: u64) -> Result<OwnedFd> {
        self.allow_descriptor().map_err(|_| Errno::NOLCK)?;
        let handle = self.handles.get(node, handle)?;
        let file = HostFile::new(Arc::clone(&handle.fd))?;
        let is_read_only = self.nodes.is_read_only(node)?;
        let widest = if is_read_only { OFlags::RDONLY } else { OFlags::RDWR };
        let _access = (!is_read_only).then(|| self.add_access(&file, Mode::RUSR | Mode::WUSR));
        file.open(widest).or_else(|_| file.open(handle.access)).map_err(|_| Errno::NOLCK)
    }

    pub(super) fn park(&mut self, header: InHeader, request: LockIn) -> Result<Ticket> {
        if self.waits.len() >= MAX_LOCK_WAITS {
            return Err(Errno::NOLCK);
        }
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.waits.push(Wait { ticket, header, request });
        self.lock_waits.publish(&self.waits);
        self.next_lock_retry.get_or_insert(self.now + RETRY_INTERVAL);
        Ok(ticket)
    }

    pub(super) fn retry_waits_at(&mut self, time: Instant) {
        self.next_lock_retry = (!self.waits.is_empty()).then_some(time);
    }

    /// Returns the replies to the parked requests that have got their locks, have failed or have
    /// been interrupted.
    pub fn finish_waits(&mut self, now: Instant) -> Vec<(Ticket, OutHeader)> {
        let interrupted = self.lock_waits.take_interrupted();
        let mut replies = Vec::new();
        if interrupted.is_empty() && self.next_lock_retry.is_none_or(|due| due > now) {
            return replies;
        }
        self.now = now;
        for wait in std::mem::take(&mut self.waits) {
            let result = match self.set_lock(NodeId(wait.header.nodeid), &wait.request) {
                Err(Errno::AGAIN) if interrupted.contains(&wait.header.pid) => Err(Errno::INTR),
                Err(Errno::AGAIN | Errno::INPROGRESS) => {
                    self.waits.push(wait);
                    continue;
                }
                result => result,
            };
            replies.push((wait.ticket, reply_header(wait.header.unique, result.map(|()| 0))));
        }
        if !replies.is_empty() {
            self.lock_waits.publish(&self.waits);
        }
        self.retry_waits_at(now + RETRY_INTERVAL);
        replies
    }
}
