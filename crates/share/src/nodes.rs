//! The files that the guest knows by a node ID.
//!
//! A node has no descriptor. It records the folder and the name under which its file was last seen,
//! and each request opens that path from the volume's root.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use rustix::fs::StatxTimestamp;
use rustix::io::{Errno, Result};

use crate::host::{HostFile, Identity};
use crate::limits::{MAX_DEPTH, MAX_NODES};
use crate::message::Name;
use crate::protocol::ROOT_ID;
use crate::volumes::Root;

/// The number of nodes that are evicted at once, since finding them takes a pass over all.
const EVICTION_BATCH: usize = MAX_NODES / 8;
/// This many names always fit in `PATH_MAX`.
const NAMES_PER_PATH: usize = 15;

/// A node ID. It is a hash of the file's volume and identity, so a file whose node was evicted gets
/// the same ID again, and the guest keeps its inode and its cached pages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The folder that lists the volumes. It is not in the table.
    pub const ROOT: Self = Self(ROOT_ID);
}

struct Node {
    volume: usize,
    identity: Identity,
    /// This is [`NodeId::ROOT`] for a volume's root.
    parent: NodeId,
    name: Box<[u8]>,
    /// The lookups that the guest has not forgotten yet.
    lookups: u64,
    /// The number of children, handles and other users in the server that need this node.
    holds: u32,
    last_used: u64,
    /// The file's ctime in nanoseconds when it was last opened, wrapped to 64 bits.
    ctime_at_open: Option<i64>,
}

pub struct Nodes {
    roots: Vec<Root>,
    table: BTreeMap<NodeId, Node>,
    /// This counts uses, to order the nodes by their last one.
    clock: u64,
}

impl Nodes {
    pub fn new(roots: Vec<Root>) -> Self {
        let mut nodes = Self { roots, table: BTreeMap::new(), clock: 0 };
        nodes.clear();
        nodes
    }

    /// Forgets everything but the volumes' roots.
    pub fn clear(&mut self) {
        self.table.clear();
        for (volume, root) in self.roots.iter().enumerate() {
            let node = Node { holds: 1, ..Node::new(volume, root.identity) };
            self.table.insert(self.id_for(volume, root.identity), node);
        }
    }

    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// The ID that a file has, or would get.
    pub fn id_for(&self, volume: usize, identity: Identity) -> NodeId {
        let mut hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((volume, identity));
        let is_other = |node: &Node| node.volume != volume || node.identity != identity;
        while hash <= ROOT_ID || self.table.get(&NodeId(hash)).is_some_and(is_other) {
            hash = hash.wrapping_add(1);
        }
        NodeId(hash)
    }

    fn get(&self, id: NodeId) -> Result<&Node> {
        self.table.get(&id).ok_or(Errno::STALE)
    }

    pub fn volume(&self, id: NodeId) -> Result<usize> {
        Ok(self.get(id)?.volume)
    }

    /// Whether the guest still refers to the node.
    pub fn is_looked_up(&self, id: NodeId) -> bool {
        self.get(id).is_ok_and(|node| node.lookups > 0)
    }

    pub fn is_at(&self, id: NodeId, parent: NodeId, name: Name<'_>) -> bool {
        self.get(id).is_ok_and(|node| node.parent == parent && *node.name == *name.bytes())
    }

    /// The node and its ancestors, up to the volume's root.
    fn lineage(&self, id: NodeId) -> impl Iterator<Item = (&NodeId, &Node)> {
        let entry = |id| self.table.get_key_value(&id);
        std::iter::successors(entry(id), move |(_, node)| entry(node.parent))
    }

    /// Finds a node's file by its path. This fails with `ESTALE` if the file is no longer there.
    pub fn find(&mut self, id: NodeId) -> Result<HostFile> {
        self.clock += 1;
        let node = self.table.get_mut(&id).ok_or(Errno::STALE)?;
        node.last_used = self.clock;
        let identity = node.identity;
        let root = &self.roots[node.volume].fd;

        let below_root = self.lineage(id).filter(|(_, node)| node.parent != NodeId::ROOT);
        let mut names: Vec<_> =
            below_root.map(|(_, node)| &*node.name).take(MAX_DEPTH + 1).collect();
        if names.len() > MAX_DEPTH {
            return Err(Errno::NAMETOOLONG);
        }
        names.reverse();
        let mut found: Option<HostFile> = None;
        for names in names.chunks(NAMES_PER_PATH) {
            let folder = found.as_ref().map_or(root, |folder| &folder.fd);
            found = Some(HostFile::find(folder, &names.join(&b'/')).map_err(stale_if_gone)?);
        }
        let file = found.map_or_else(|| HostFile::new(Arc::clone(root)), Ok)?;
        if file.status.identity() == identity { Ok(file) } else { Err(Errno::STALE) }
    }

    /// Counts a lookup of `name` in `parent` that has found the file `identity`.
    pub fn add_lookup(
        &mut self,
        parent: NodeId,
        name: Name<'_>,
        identity: Identity,
    ) -> Result<NodeId> {
        let volume = self.volume(parent)?;
        let id = self.id_for(volume, identity);
        if self.table.contains_key(&id) {
            self.move_to(id, parent, name)?;
        } else {
            self.hold(parent);
            self.make_room().inspect_err(|_| self.release(parent))?;
            let node = Node { parent, name: name.bytes().into(), ..Node::new(volume, identity) };
            self.table.insert(id, node);
        }
        self.clock += 1;
        let node = self.table.get_mut(&id).ok_or(Errno::STALE)?;
        node.lookups += 1;
        node.last_used = self.clock;
        Ok(id)
    }

    /// Records a new place for a node, if the table has that node.
    pub fn move_to(&mut self, id: NodeId, parent: NodeId, name: Name<'_>) -> Result<()> {
        if self.is_at(id, parent, name) {
            return Ok(());
        }
        // Renames or a bind mount on the host can make a folder appear inside itself.
        if self.lineage(parent).any(|(&ancestor, _)| ancestor == id) {
            return Err(Errno::STALE);
        }
        let Some(node) = self.table.get_mut(&id) else { return Ok(()) };
        node.name = name.bytes().into();
        let old_parent = std::mem::replace(&mut node.parent, parent);
        self.hold(parent);
        self.release(old_parent);
        Ok(())
    }

    /// Records the ctime of a file that is being opened, and returns whether the previous open
    /// recorded the same. `None` never matches.
    pub fn note_open(&mut self, id: NodeId, ctime: Option<StatxTimestamp>) -> bool {
        let ctime = ctime
            .map(|time| time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into()));
        let Some(node) = self.table.get_mut(&id) else { return false };
        std::mem::replace(&mut node.ctime_at_open, ctime) == ctime && ctime.is_some()
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if let Some(node) = self.table.get_mut(&id) {
            // The guest's count is the higher one if the node has been evicted in between.
            node.lookups = node.lookups.saturating_sub(lookups);
            self.remove_if_unused(id);
        }
    }

    /// Keeps a node in the table until [`Self::release`].
    pub fn hold(&mut self, id: NodeId) {
        if let Some(node) = self.table.get_mut(&id) {
            node.holds += 1;
        }
    }

    pub fn release(&mut self, id: NodeId) {
        self.drop_hold(id);
        self.remove_if_unused(id);
    }

    fn drop_hold(&mut self, id: NodeId) {
        if let Some(node) = self.table.get_mut(&id) {
            node.holds -= 1;
        }
    }

    /// Removes a node that nothing needs, and then each ancestor that only it needed.
    fn remove_if_unused(&mut self, mut id: NodeId) {
        while let Some(&Node { lookups: 0, holds: 0, parent, .. }) = self.table.get(&id) {
            self.table.remove(&id);
            self.drop_hold(parent);
            id = parent;
        }
    }

    /// Evicts the least recently used nodes if the table is full. Folders go last, because the
    /// guest cannot look up a process's working directory again.
    fn make_room(&mut self) -> Result<()> {
        if self.table.len() < MAX_NODES {
            return Ok(());
        }
        let unheld = self.table.iter().filter(|(_, node)| node.holds == 0);
        let mut candidates: Vec<_> =
            unheld.map(|(&id, node)| (node.identity.is_folder(), node.last_used, id)).collect();
        candidates.sort_unstable();
        for &(.., id) in candidates.iter().take(EVICTION_BATCH) {
            self.forget(id, u64::MAX);
        }
        if candidates.is_empty() { Err(Errno::NFILE) } else { Ok(()) }
    }
}

impl Node {
    fn new(volume: usize, identity: Identity) -> Self {
        Self {
            volume,
            identity,
            parent: NodeId::ROOT,
            name: Box::default(),
            lookups: 0,
            holds: 0,
            last_used: 0,
            ctime_at_open: None,
        }
    }
}

/// Turns the errors that say that a path has changed into `ESTALE`.
fn stale_if_gone(error: Errno) -> Errno {
    match error {
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV => Errno::STALE,
        other => other,
    }
}
