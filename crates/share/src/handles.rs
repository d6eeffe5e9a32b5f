//! The descriptors that the server keeps for the guest.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::limits::MAX_UNLINKED;
use crate::nodes::NodeId;

/// A file or a folder that the guest has open. Each has its own open file description on the host.
pub struct Handle {
    pub fd: Arc<OwnedFd>,
    /// `O_RDONLY`, `O_WRONLY` or `O_RDWR`.
    pub access: OFlags,
}

#[derive(Default)]
pub struct Handles {
    open: BTreeMap<(NodeId, u64), Handle>,
    last_number: u64,
    /// Files that have lost the name which their node records, oldest first. The descriptor lets
    /// the guest go on using such a file, and keeps the host from reusing its inode number.
    unlinked: VecDeque<(NodeId, Arc<OwnedFd>)>,
}

impl Handles {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Adds a handle, and returns its number.
    pub fn insert(&mut self, node: NodeId, handle: Handle) -> u64 {
        self.last_number += 1;
        self.open.insert((node, self.last_number), handle);
        self.last_number
    }

    pub fn get(&self, node: NodeId, number: u64) -> Result<&Handle> {
        self.open.get(&(node, number)).ok_or(Errno::BADF)
    }

    pub fn remove(&mut self, node: NodeId, number: u64) -> Result<()> {
        self.open.remove(&(node, number)).map(drop).ok_or(Errno::BADF)
    }

    /// Closes everything. Numbers are not reused, so an old one never leads to another file.
    pub fn clear(&mut self) {
        self.open.clear();
        self.unlinked.clear();
    }

    /// Any descriptor that is kept for this node.
    pub fn descriptor(&self, node: NodeId) -> Option<Arc<OwnedFd>> {
        let open = self.open.range((node, 0)..=(node, u64::MAX)).next();
        let unlinked = || self.unlinked.iter().find(|(id, _)| *id == node).map(|(_, fd)| fd);
        open.map(|(_, handle)| &handle.fd).or_else(unlinked).cloned()
    }

    /// Keeps an unlinked file. Returns the one that had to make room for it, if any.
    pub fn keep_unlinked(&mut self, node: NodeId, fd: Arc<OwnedFd>) -> Option<Arc<OwnedFd>> {
        let replaced = self.take_unlinked(node);
        self.unlinked.push_back((node, fd));
        if self.unlinked.len() > MAX_UNLINKED {
            return self.unlinked.pop_front().map(|(_, fd)| fd);
        }
        replaced
    }

    pub fn take_unlinked(&mut self, node: NodeId) -> Option<Arc<OwnedFd>> {
        let index = self.unlinked.iter().position(|(id, _)| *id == node)?;
        self.unlinked.remove(index).map(|(_, fd)| fd)
    }
}
