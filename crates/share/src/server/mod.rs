//! The server's state, and the way from a request to the code that carries it out.

mod attributes;
mod caching;
mod files;
mod folders;
mod locking;
mod names;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{AtFlags, Mode, RenameFlags};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::access::AddedAccess;
use crate::handles::Handles;
use crate::host::HostFile;
use crate::limits::{MAX_MESSAGE_BYTES, MAX_TRANSFER_BYTES};
use crate::locks::Locks;
use crate::message::{Arguments, Reply, reply_header};
use crate::nodes::{NodeId, Nodes};
use crate::owners::{Owner, Owners};
use crate::page_cache::Schedule;
use crate::protocol::*;
use crate::volumes::{Volume, Volumes, open_root};
use crate::waits::{LockWaits, Ticket, Wait};

/// The features that the server takes if the guest offers them. There is no writeback cache, so the
/// host has every write by the time that it returns in the guest.
const FEATURES: u32 = feature::ASYNC_READ
    | feature::POSIX_LOCKS
    | feature::ATOMIC_O_TRUNC
    | feature::BIG_WRITES
    | feature::FLOCK_LOCKS
    | feature::AUTO_INVAL_DATA
    | feature::DO_READDIRPLUS
    | feature::READDIRPLUS_AUTO
    | feature::ASYNC_DIO
    | feature::PARALLEL_DIROPS
    | feature::MAX_PAGES
    | feature::HANDLE_KILLPRIV_V2;
/// The most readahead and writeback requests that the guest keeps in flight.
const MAX_BACKGROUND: u16 = 32;

/// What has become of a request.
#[derive(Debug, PartialEq)]
pub enum Outcome<'a> {
    /// The request is done, and this is its reply. That is empty if the request takes none.
    Done(&'a [u8]),
    /// The request waits for a lock. [`Server::finish_waits`] will have its reply.
    Parked(Ticket),
}

/// A FUSE server for one guest's volumes.
pub struct Server {
    nodes: Nodes,
    /// The device of the first volume that the server has started with.
    first_device: u32,
    handles: Handles,
    max_open_files: usize,
    owners: Owners,
    locks: Locks,
    waits: Vec<Wait>,
    lock_waits: Arc<LockWaits>,
    /// When the parked requests are next tried.
    next_lock_retry: Option<Instant>,
    last_ticket: u64,
    cached: Schedule,
    /// The volumes that may have changed since the guest's last `sync`.
    unsynced: BTreeSet<usize>,
    reply_buffer: Vec<u8>,
    /// The time of the request that is being served.
    now: Instant,
}

/// Whether a request shows that the guest is at work. Those that a trim causes do not, and neither
/// does a check of the free space.
pub fn shows_activity(request: &[u8]) -> bool {
    use Opcode::{BatchForget, Forget, Statfs, Syncfs};
    let header = Arguments(request).read::<InHeader>();
    let opcode = header.ok().and_then(|header| Opcode::from_repr(header.opcode));
    !matches!(opcode, Some(Forget | BatchForget | Syncfs | Statfs))
}

impl Server {
    /// Creates a server that knows only the volumes' roots.
    pub fn new(volumes: Volumes) -> Self {
        Self {
            lock_waits: volumes.lock_waits(),
            first_device: volumes.roots.first().map_or(0, |root| root.status.identity().device),
            nodes: Nodes::new(volumes.roots),
            handles: Handles::default(),
            max_open_files: volumes.max_open_files,
            owners: volumes.owners,
            locks: Locks::default(),
            waits: Vec::new(),
            next_lock_retry: None,
            last_ticket: 0,
            cached: Schedule::default(),
            unsynced: BTreeSet::new(),
            reply_buffer: vec![0; MAX_MESSAGE_BYTES],
            now: Instant::now(),
        }
    }

    /// Starts to share a volume under this index, or with `None` stops that. An index must not be
    /// used twice, since the guest may still know the old volume by it.
    pub fn set_volume(&mut self, index: usize, volume: Option<&Volume>) -> anyhow::Result<()> {
        match volume {
            Some(volume) => self.nodes.add_root(index, open_root(volume)?),
            None => {
                self.unsynced.remove(&index);
                self.nodes.remove_root(index);
            }
        }
        Ok(())
    }

    /// Carries out one request, which may be any bytes.
    pub fn handle(&mut self, request: &[u8], now: Instant) -> Outcome<'_> {
        let mut arguments = Arguments(request);
        let Ok(header) = arguments.read::<InHeader>() else { return Outcome::Done(&[]) };
        let opcode = Opcode::from_repr(header.opcode);
        self.now = now;
        let mut buffer = std::mem::take(&mut self.reply_buffer);
        let (head, body) = buffer.split_at_mut(size_of::<OutHeader>());
        let mut reply = Reply::new(body);
        let result = opcode
            .ok_or(Errno::NOSYS)
            .and_then(|opcode| self.dispatch(opcode, &header, Arguments(arguments.0), &mut reply));
        let result = match (opcode, result) {
            (Some(Opcode::Setlkw), Err(Errno::AGAIN))
            | (Some(Opcode::Setlk | Opcode::Setlkw), Err(Errno::INPROGRESS)) => {
                arguments.read().and_then(|request| self.park(header, request)).map(Some)
            }
            (_, result) => result.map(|()| None),
        };
        let answer = reply_header(header.unique, result.map(|_| reply.len()));
        head.copy_from_slice(answer.as_bytes());
        self.reply_buffer = buffer;
        match (opcode, result) {
            (Some(Opcode::Forget | Opcode::BatchForget), _) => Outcome::Done(&[]),
            (_, Ok(Some(ticket))) => Outcome::Parked(ticket),
            _ => Outcome::Done(&self.reply_buffer[..answer.len as usize]),
        }
    }

    /// When [`Self::finish_waits`] or [`Self::drop_cached_files`] next has work. This is `None` for
    /// an idle guest.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        [self.next_lock_retry, self.cached.next_due(now)].into_iter().flatten().min()
    }

    /// Closes all that the guest has open, and drops its parked requests without a reply.
    pub fn reset(&mut self) {
        self.unmount();
        self.waits.clear();
        self.lock_waits.publish(&self.waits);
        self.next_lock_retry = None;
    }

    fn dispatch(
        &mut self,
        opcode: Opcode,
        header: &InHeader,
        mut input: Arguments<'_>,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let node = NodeId(header.nodeid);
        let caller = Owner { uid: header.uid, gid: header.gid };
        match opcode {
            Opcode::Init => reply.push(&self.mount(input.read()?)?),
            Opcode::Destroy => {
                self.unmount();
                Ok(())
            }
            Opcode::Lookup => reply.push(&self.look_up(node, input.name()?)?),
            Opcode::Forget => input.read().map(|lookups| self.forget(node, lookups)),
            Opcode::BatchForget => {
                let [count, _padding] = input.read::<[u32; 2]>()?;
                (0..count).try_for_each(|_| {
                    input.read().map(|one: ForgetOne| self.forget(NodeId(one.nodeid), one.nlookup))
                })
            }

            Opcode::Getattr => reply.push(&self.get_attributes(node)?),
            Opcode::Setattr => reply.push(&self.set_attributes(node, &input.read()?)?),
            Opcode::Readlink => reply.push(self.read_link(node)?.as_bytes()),
            Opcode::Statfs => reply.push(&self.file_system_status(node)?),

            Opcode::Symlink => {
                reply.push(&self.make_symlink(node, caller, input.name()?, input.string()?)?)
            }
            Opcode::Mknod => {
                reply.push(&self.make_node(node, caller, input.read()?, input.name()?)?)
            }
            Opcode::Mkdir => {
                reply.push(&self.make_folder(node, caller, input.read()?, input.name()?)?)
            }
            Opcode::Link => reply.push(&self.link(NodeId(input.read()?), node, input.name()?)?),
            Opcode::Unlink => self.remove(node, input.name()?, AtFlags::empty()),
            Opcode::Rmdir => self.remove(node, input.name()?, AtFlags::REMOVEDIR),
            Opcode::Rename => {
                let to = NodeId(input.read()?);
                self.rename(node, input.name()?, to, input.name()?, RenameFlags::empty())
            }
            Opcode::Rename2 => {
                let Rename2In { newdir, flags, .. } = input.read()?;
                let flags = RenameFlags::from_bits_retain(flags);
                self.rename(node, input.name()?, NodeId(newdir), input.name()?, flags)
            }

            Opcode::Open => reply.push(&self.open(node, input.read()?)?),
            Opcode::Create => {
                let (entry, opened) = self.create(node, caller, input.read()?, input.name()?)?;
                reply.push(&entry)?;
                reply.push(&opened)
            }
            Opcode::Read => self.read(node, &input.read()?, reply),
            Opcode::Write => {
                let request: TransferIn = input.read()?;
                reply.push(&self.write(node, &request, input.data(request.size)?)?)
            }
            Opcode::Fallocate => self.allocate(node, input.read()?),
            Opcode::Lseek => reply.push(&self.seek(node, input.read()?)?),
            Opcode::Fsync | Opcode::Fsyncdir => self.sync_file(node, input.read()?),
            Opcode::Syncfs => self.sync_volumes(),
            Opcode::Flush => input.read().map(|request| self.flush(node, request)),
            Opcode::Release | Opcode::Releasedir => self.release(node, input.read()?),

            Opcode::Opendir => reply.push(&self.open_folder(node)?),
            Opcode::Readdir | Opcode::Readdirplus => {
                self.read_folder(node, &input.read()?, opcode == Opcode::Readdirplus, reply)
            }

            Opcode::Getlk => reply.push(&self.test_lock(node, &input.read()?)?),
            Opcode::Setlk | Opcode::Setlkw => {
                self.set_lock(node, &input.read()?).map(|()| self.retry_waits_at(self.now))
            }
        }
    }

    fn mount(&mut self, offer: InitIn) -> Result<InitOut> {
        if offer.major != MAJOR_VERSION || offer.minor < OLDEST_MINOR_VERSION {
            return Err(Errno::PROTO);
        }
        self.unmount();
        Ok(InitOut {
            major: MAJOR_VERSION,
            minor: offer.minor.min(MINOR_VERSION),
            max_readahead: offer.max_readahead,
            flags: offer.flags & FEATURES,
            max_background: MAX_BACKGROUND,
            congestion_threshold: MAX_BACKGROUND,
            max_write: MAX_TRANSFER_BYTES.try_into().unwrap_or(u32::MAX),
            time_gran: 1,
            max_pages: (MAX_TRANSFER_BYTES / 4096).try_into().unwrap_or(u16::MAX),
            ..InitOut::default()
        })
    }

    /// Drops all nodes, handles and locks. A parked request then fails when it is next tried.
    fn unmount(&mut self) {
        self.cached = Schedule::default();
        self.locks = Locks::default();
        self.handles.clear();
        self.nodes.clear();
    }

    /// Fails unless the node may be changed. Every change starts with this.
    fn allow_change(&mut self, node: NodeId) -> Result<()> {
        if node == NodeId::ROOT || self.nodes.is_read_only(node)? {
            return Err(Errno::ROFS);
        }
        self.unsynced.insert(self.nodes.volume(node)?);
        Ok(())
    }

    /// Gives a VMM without root the access that it needs to a file of a writable volume.
    fn add_access(&self, file: &HostFile, needed: Mode) -> Option<AddedAccess> {
        if self.owners.passes_through() { None } else { AddedAccess::new(file, needed) }
    }

    /// A node's file, through a descriptor that the server keeps for it or else by its path. An
    /// open file may have left the volume, so this is never the way to another file.
    fn kept_or_found(&mut self, node: NodeId) -> Result<HostFile> {
        self.handles.descriptor(node).map_or_else(|| self.nodes.find(node), HostFile::new)
    }

    /// Fails if the guest may not have another descriptor.
    fn allow_descriptor(&self) -> Result<()> {
        let count = self.handles.len() + self.locks.holder_count();
        if count < self.max_open_files { Ok(()) } else { Err(Errno::NFILE) }
    }
}
