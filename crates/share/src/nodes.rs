//! The files that the guest knows by a node ID.
//!
//! A node has no descriptor. It records the folder and the name under which its file was last seen,
//! and each request opens that path from the volume's root.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use rustix::io::{Errno, Result};

use crate::guest_cache::GuestCache;
use crate::host::{HostFile, Identity, Status};
use crate::limits::{MAX_DEPTH, MAX_NODES};
use crate::message::Name;
use crate::protocol::ROOT_ID;
use crate::volumes::Root;

/// The number of nodes that are evicted at once, since finding them takes a pass over all.
const EVICTION_BATCH: usize = MAX_NODES / 8;
/// This many names always fit in `PATH_MAX`.
const NAMES_PER_PATH: usize = 15;
/// The bits of a node ID that tell apart the files that have had one inode number.
const BIRTH_BITS: u64 = 0xffff;

/// A node ID. It is a hash of the file's volume, identity and birth time, so a file whose node was
/// evicted gets the same ID again, and the guest keeps its inode and its cached pages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The folder that lists the volumes. It is not in the table.
    pub const ROOT: Self = Self(ROOT_ID);
}

struct Node {
    volume: usize,
    identity: Identity,
    born: i64,
    /// This is [`NodeId::ROOT`] for a volume's root.
    parent: NodeId,
    name: Box<[u8]>,
    /// The lookups that the guest has not forgotten yet.
    lookups: u64,
    /// The number of children, handles and other users in the server that need this node.
    holds: u32,
    last_used: u64,
    cache: GuestCache,
}

pub struct Nodes {
    roots: BTreeMap<usize, Root>,
    table: BTreeMap<NodeId, Node>,
    /// This counts uses, to order the nodes by their last one.
    clock: u64,
}

impl Nodes {
    pub fn new(roots: Vec<Root>) -> Self {
        let mut nodes =
            Self { roots: (0..).zip(roots).collect(), table: BTreeMap::new(), clock: 0 };
        nodes.clear();
        nodes
    }

    /// Forgets everything but the volumes' roots.
    pub fn clear(&mut self) {
        self.table.clear();
        for (&volume, root) in &self.roots {
            self.table.insert(Self::of_root(volume), Node::of_root(volume, root));
        }
    }

    pub fn add_root(&mut self, volume: usize, root: Root) {
        self.table.insert(Self::of_root(volume), Node::of_root(volume, &root));
        self.roots.insert(volume, root);
    }

    /// Makes the nodes of a volume stale. They leave the table as the guest forgets them.
    pub fn remove_root(&mut self, volume: usize) {
        if self.roots.remove(&volume).is_some() {
            self.release(Self::of_root(volume));
        }
    }

    pub fn root(&self, volume: usize) -> Result<&Root> {
        self.roots.get(&volume).ok_or(Errno::STALE)
    }

    pub fn of_root(volume: usize) -> NodeId {
        NodeId(ROOT_ID + 1 + volume as u64)
    }

    /// The node that the table has for the file that `name` leads to. A node with that inode number
    /// but with another place and another birth time is that of a deleted file.
    pub fn of_file(&self, parent: NodeId, name: Name<'_>, status: &Status) -> Option<NodeId> {
        let volume = self.volume(parent).ok()?;
        let first = first_id(volume, status.identity());
        let nodes = self.table.range(NodeId(first)..=NodeId(first | BIRTH_BITS));
        let mut alike =
            nodes.filter(|(_, node)| node.volume == volume && node.identity == status.identity());
        let same = alike.clone().find(|(_, node)| node.born == status.born());
        same.or_else(|| alike.find(|&(&id, _)| self.is_at(id, parent, name))).map(|(&id, _)| id)
    }

    fn free_id(&self, volume: usize, status: &Status) -> Result<NodeId> {
        let first = first_id(volume, status.identity());
        let start = hash(status.born());
        let mut ids =
            (0..=BIRTH_BITS).map(|step| NodeId(first | start.wrapping_add(step) & BIRTH_BITS));
        ids.find(|id| !self.table.contains_key(id)).ok_or(Errno::NFILE)
    }

    /// Whether the node is in a read-only volume, or in one that is mounted inside its own.
    pub fn is_read_only(&self, id: NodeId) -> Result<bool> {
        let Root { is_read_only, read_only_inside, .. } = self.root(self.volume(id)?)?;
        let is_inside = |&root| self.lineage(id).any(|(_, node)| node.identity == root);
        Ok(*is_read_only || read_only_inside.iter().any(is_inside))
    }

    pub fn cache(&mut self, id: NodeId) -> Result<&mut GuestCache> {
        self.table.get_mut(&id).map(|node| &mut node.cache).ok_or(Errno::STALE)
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
        let volume = node.volume;
        let root = &self.root(volume)?.fd;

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

    /// Counts a lookup of `name` in `parent` that has found a file with this status.
    pub fn add_lookup(
        &mut self,
        parent: NodeId,
        name: Name<'_>,
        status: &Status,
    ) -> Result<NodeId> {
        let id = if let Some(id) = self.of_file(parent, name, status) {
            // A file with several names keeps its place for as long as that leads to it.
            let has_other_names = !status.identity().is_folder() && status.0.stx_nlink > 1;
            let stays = self.is_at(id, parent, name) || (has_other_names && self.find(id).is_ok());
            if !stays {
                self.move_to(id, parent, name)?;
            }
            id
        } else {
            let volume = self.volume(parent)?;
            let id = self.free_id(volume, status)?;
            self.hold(parent);
            self.make_room().inspect_err(|_| self.release(parent))?;
            let node = Node { parent, name: name.bytes().into(), ..Node::new(volume, status) };
            self.table.insert(id, node);
            id
        };
        self.clock += 1;
        let node = self.table.get_mut(&id).ok_or(Errno::STALE)?;
        node.born = status.born();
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
    /// Linux does not look the root of a mount up again, not even after `ESTALE`, so this is held.
    fn of_root(volume: usize, root: &Root) -> Self {
        Self { holds: 1, cache: GuestCache::of_shared_file(), ..Self::new(volume, &root.status) }
    }

    fn new(volume: usize, status: &Status) -> Self {
        Self {
            volume,
            identity: status.identity(),
            born: status.born(),
            parent: NodeId::ROOT,
            name: Box::default(),
            lookups: 0,
            holds: 0,
            last_used: 0,
            cache: GuestCache::default(),
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// The lowest ID that a file can have. The top bit keeps it apart from the IDs of the roots.
fn first_id(volume: usize, identity: Identity) -> u64 {
    hash((volume, identity)) & !BIRTH_BITS | 1 << 63
}

/// Turns the errors that say that a path has changed into `ESTALE`.
fn stale_if_gone(error: Errno) -> Errno {
    match error {
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV => Errno::STALE,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Volume, Volumes};

    #[test]
    fn a_reused_inode_number_gets_a_node_of_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let volume = Volume { host: folder.path().into(), guest: "/v".into(), is_read_only: false };
        let mut nodes = Nodes::new(Volumes::open(&[volume]).unwrap().roots);
        let mut status = nodes.roots[&0].status;
        let mut look_up = |name: &str, born| {
            status.0.stx_btime.tv_sec = born;
            let name = Name::new(name.as_bytes()).unwrap();
            nodes.add_lookup(Nodes::of_root(0), name, &status).unwrap().0
        };
        let old = look_up("old", 1);
        let new = look_up("new", 2);
        assert_ne!(new, old);
        assert_eq!(look_up("renamed", 2), new);
        assert_eq!(look_up("renamed", 3), new, "an overlay has copied the file up");
    }
}
