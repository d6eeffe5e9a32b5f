//! The guest's byte-range locks, which are open file description locks on the host.
//!
//! The host would merge the classic locks of one process. So each owner in the guest gets an open
//! file description of its own for each file that it locks.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};

use crate::limits::MAX_LOCKED_RANGES;
use crate::nodes::NodeId;
use crate::protocol::{FileLock, LockIn};

/// The `end` of a lock that reaches to the end of the file, however that grows.
const TO_THE_END: u64 = i64::MAX as u64;

/// The locks of one owner on one file.
struct Holder {
    fd: OwnedFd,
    /// The handle through which the owner first asked for a lock.
    handle: u64,
    /// A copy of what the host's kernel holds, so that it can be counted.
    ranges: Vec<FileLock>,
}

#[derive(Default)]
pub struct Locks {
    holders: BTreeMap<(NodeId, u64), Holder>,
    range_count: usize,
}

impl Locks {
    pub fn holder_count(&self) -> usize {
        self.holders.len()
    }

    pub fn has_holder(&self, node: NodeId, owner: u64) -> bool {
        self.holders.contains_key(&(node, owner))
    }

    pub fn add_holder(&mut self, node: NodeId, request: &LockIn, fd: OwnedFd) {
        let holder = Holder { fd, handle: request.fh, ranges: Vec::new() };
        self.holders.insert((node, request.owner), holder);
    }

    /// Locks or unlocks a range. This fails with `EAGAIN` if another owner's lock is in the way.
    pub fn set(&mut self, node: NodeId, owner: u64, lock: FileLock) -> Result<()> {
        // An owner that is not a holder has nothing to unlock.
        let Some(holder) = self.holders.get_mut(&(node, owner)) else { return Ok(()) };
        let mut ranges: Vec<_> =
            holder.ranges.iter().flat_map(|held| parts_outside(*held, lock)).collect();
        ranges.extend((lock.kind != libc::F_UNLCK).then_some(lock));
        let range_count = self.range_count - holder.ranges.len() + ranges.len();
        if range_count > MAX_LOCKED_RANGES {
            return Err(Errno::NOLCK);
        }
        fcntl(&holder.fd, libc::F_OFD_SETLK, lock)?;
        holder.ranges = ranges;
        self.range_count = range_count;
        Ok(())
    }

    /// A lock that is in the way of the request, or one of the kind `F_UNLCK`. Its `pid` is 0 if it
    /// is not the guest's. `file` is the handle that the request names.
    pub fn conflict(&self, node: NodeId, request: &LockIn, file: &OwnedFd) -> Result<FileLock> {
        let file = self.holders.get(&(node, request.owner)).map_or(file, |holder| &holder.fd);
        let found = fcntl(file, libc::F_OFD_GETLK, request.lock)?;
        let others = self.holders.range(all_owners(node)).filter(|(key, _)| key.1 != request.owner);
        let mut ranges = others.flat_map(|(_, holder)| &holder.ranges);
        let held = ranges.find(|held| held.start == found.start && held.kind == found.kind);
        Ok(FileLock { pid: held.map_or(0, |held| held.pid), ..found })
    }

    /// Drops an owner's locks on a file, as closing any of its descriptors for that file does.
    pub fn remove_owner(&mut self, node: NodeId, owner: u64) {
        if let Some(holder) = self.holders.remove(&(node, owner)) {
            self.range_count -= holder.ranges.len();
        }
    }

    /// Drops the locks that were taken through a handle. The guest's own open file description
    /// locks end in no other way.
    pub fn remove_handle(&mut self, node: NodeId, handle: u64) {
        let removed = self.holders.extract_if(all_owners(node), |_, held| held.handle == handle);
        self.range_count -= removed.map(|(_, holder)| holder.ranges.len()).sum::<usize>();
    }
}

fn all_owners(node: NodeId) -> RangeInclusive<(NodeId, u64)> {
    (node, 0)..=(node, u64::MAX)
}

/// The parts of `held` that lie before and after `other`.
fn parts_outside(held: FileLock, other: FileLock) -> impl Iterator<Item = FileLock> {
    let before =
        (held.start < other.start).then(|| FileLock { end: held.end.min(other.start - 1), ..held });
    let after =
        (held.end > other.end).then(|| FileLock { start: held.start.max(other.end + 1), ..held });
    before.into_iter().chain(after)
}

/// Sets or tests a lock, and returns the lock that the kernel has written back.
fn fcntl(file: &OwnedFd, command: libc::c_int, lock: FileLock) -> Result<FileLock> {
    if lock.start > lock.end || lock.end > TO_THE_END {
        return Err(Errno::INVAL);
    }
    let length = if lock.end == TO_THE_END { 0 } else { lock.end - lock.start + 1 };
    let mut raw = libc::flock {
        l_type: lock.kind.try_into().map_err(|_| Errno::INVAL)?,
        // This is `SEEK_SET`.
        l_whence: 0,
        l_start: lock.start.cast_signed(),
        l_len: length.cast_signed(),
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut raw) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let start = raw.l_start.cast_unsigned();
    let end = if raw.l_len == 0 { TO_THE_END } else { start + raw.l_len.cast_unsigned() - 1 };
    Ok(FileLock { start, end, kind: raw.l_type.into(), pid: 0 })
}
