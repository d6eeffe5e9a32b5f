//! Looking up, making, moving and removing names.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, RenameFlags};
use rustix::io::{Errno, Result};

use super::Server;
use crate::access::CHANGE_ENTRIES;
use crate::guest_cache::CACHE_SECONDS;
use crate::host::{HostFile, Status, is_privileged};
use crate::message::Name;
use crate::nodes::{NodeId, Nodes};
use crate::owners::Owner;
use crate::protocol::{AttrOut, EntryOut, MkdirIn, MknodIn};

impl Server {
    pub(super) fn look_up(&mut self, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        if parent == NodeId::ROOT {
            return self.look_up_volume(name);
        }
        match Status::of_entry(self.nodes.find(parent)?.fd, name) {
            Err(Errno::NOENT) => Ok(entry(NodeId(0), AttrOut::default())),
            status => self.enter(parent, name, &status?),
        }
    }

    fn look_up_volume(&mut self, name: Name<'_>) -> Result<EntryOut> {
        let number = str::from_utf8(name.bytes()).ok().and_then(|name| name.parse().ok());
        let volume: usize = number.ok_or(Errno::NOENT)?;
        let root = self.nodes.root(volume).or(Err(Errno::NOENT))?;
        let status = Status::of(&root.fd)?;
        let node = Nodes::of_root(volume);
        Ok(entry(node, self.attributes(node, &status)))
    }

    /// Gives the guest a node for the file that `name` leads to.
    pub(super) fn enter(
        &mut self,
        parent: NodeId,
        name: Name<'_>,
        status: &Status,
    ) -> Result<EntryOut> {
        let node = self.nodes.add_lookup(parent, name, status)?;
        // The node has a name that works again.
        self.handles.take_unlinked(node);
        Ok(entry(node, self.attributes(node, status)))
    }

    pub(super) fn forget(&mut self, node: NodeId, lookups: u64) {
        self.nodes.forget(node, lookups);
        if !self.nodes.is_looked_up(node)
            && let Some(file) = self.handles.take_unlinked(node)
        {
            self.close_unlinked(file);
        }
    }

    /// Has `make` create a file in the folder `parent`, and gives that file its owner and its mode.
    pub(super) fn make(
        &mut self,
        parent: NodeId,
        caller: Owner,
        name: Name<'_>,
        mode: Option<Mode>,
        make: impl FnOnce(&OwnedFd) -> Result<HostFile>,
    ) -> Result<(EntryOut, Arc<OwnedFd>)> {
        self.allow_change(parent)?;
        let folder = self.nodes.find(parent)?;
        let owner = self.owners.for_new_file(caller, &folder.status)?;
        let _access = self.add_access(&folder, CHANGE_ENTRIES);
        let file = make(&folder.fd)?;
        // Some file systems have no owners or modes. The file exists by now, so the request
        // succeeds with whatever the host has given it.
        if self.owners.of(&file.status) != owner {
            let _ = self.owners.set(&file, owner);
        }
        // The guest has applied its own umask, and the VMM's must not narrow the mode further.
        if let Some(mode) = mode.filter(|&mode| !file.status.mode().contains(mode)) {
            let _ = file.set_mode(file.status.mode() | mode);
        }
        Ok((self.enter(parent, name, &Status::of(&file.fd)?)?, file.fd))
    }

    /// Like [`Self::make`], for the system calls that return no descriptor.
    fn make_and_find(
        &mut self,
        parent: NodeId,
        caller: Owner,
        name: Name<'_>,
        mode: Option<Mode>,
        make: impl FnOnce(&OwnedFd) -> Result<()>,
    ) -> Result<EntryOut> {
        let find = |folder: &_| make(folder).and_then(|()| HostFile::find(folder, name.bytes()));
        self.make(parent, caller, name, mode, find).map(|(entry, _)| entry)
    }

    pub(super) fn make_symlink(
        &mut self,
        parent: NodeId,
        caller: Owner,
        name: Name<'_>,
        target: &[u8],
    ) -> Result<EntryOut> {
        self.make_and_find(parent, caller, name, None, |folder| {
            fs::symlinkat(target, folder, name.bytes())
        })
    }

    pub(super) fn make_node(
        &mut self,
        parent: NodeId,
        caller: Owner,
        request: MknodIn,
        name: Name<'_>,
    ) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(request.mode);
        let mode = Mode::from_raw_mode(request.mode);
        if is_privileged(kind, mode) {
            return Err(Errno::PERM);
        }
        self.make_and_find(parent, caller, name, Some(mode), |folder| {
            fs::mknodat(folder, name.bytes(), kind, mode, 0)
        })
    }

    pub(super) fn make_folder(
        &mut self,
        parent: NodeId,
        caller: Owner,
        request: MkdirIn,
        name: Name<'_>,
    ) -> Result<EntryOut> {
        let mode = Mode::from_raw_mode(request.mode) - Mode::SUID - Mode::SGID;
        self.make_and_find(parent, caller, name, Some(mode), |folder| {
            fs::mkdirat(folder, name.bytes(), mode)
        })
    }

    pub(super) fn link(
        &mut self,
        node: NodeId,
        parent: NodeId,
        name: Name<'_>,
    ) -> Result<EntryOut> {
        self.allow_move(node, parent)?;
        let file = self.nodes.find(node)?;
        if is_privileged(file.status.kind(), file.status.mode()) {
            return Err(Errno::PERM);
        }
        let folder = self.nodes.find(parent)?;
        let _access = self.add_access(&folder, CHANGE_ENTRIES);
        file.link(folder.fd, name)?;
        self.enter(parent, name, &Status::of(&file.fd)?)
    }

    pub(super) fn remove(&mut self, parent: NodeId, name: Name<'_>, flags: AtFlags) -> Result<()> {
        self.allow_change(parent)?;
        let folder = self.nodes.find(parent)?;
        let _access = self.add_access(&folder, CHANGE_ENTRIES);
        let file = HostFile::find(&folder.fd, name.bytes())?;
        self.allow_removal(parent, &file)?;
        fs::unlinkat(&folder.fd, name.bytes(), flags)?;
        self.note_unlinked(parent, name, file);
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        old_parent: NodeId,
        old_name: Name<'_>,
        new_parent: NodeId,
        new_name: Name<'_>,
        flags: RenameFlags,
    ) -> Result<()> {
        // The remaining flag makes a whiteout, which is a device node.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        self.allow_move(old_parent, new_parent)?;
        let old_folder = self.nodes.find(old_parent)?;
        let new_folder = self.nodes.find(new_parent)?;
        let _access =
            [&old_folder, &new_folder].map(|folder| self.add_access(folder, CHANGE_ENTRIES));
        let moved = HostFile::find(&old_folder.fd, old_name.bytes())?;
        let replaced = HostFile::find(&new_folder.fd, new_name.bytes());
        for file in replaced.iter().chain([&moved]) {
            self.allow_removal(old_parent, file)?;
        }
        // A folder that gets another parent has its entry `..` changed.
        let _own_access = (moved.status.kind().is_dir() && old_parent != new_parent)
            .then(|| self.add_access(&moved, Mode::WUSR));
        fs::renameat_with(old_folder.fd, old_name.bytes(), new_folder.fd, new_name.bytes(), flags)?;

        // The rename has happened. A node that cannot follow it goes stale, and is looked up again.
        // The old parent is held, since the move of its last child could otherwise remove it.
        self.nodes.hold(old_parent);
        let mut follow = |status: &Status, (from, from_name), (to, to_name)| {
            if let Some(node) = self.nodes.of_file(from, from_name, status) {
                let _ = self.nodes.move_to(node, to, to_name);
            }
        };
        follow(&moved.status, (old_parent, old_name), (new_parent, new_name));
        match replaced {
            Ok(file) if flags.contains(RenameFlags::EXCHANGE) => {
                follow(&file.status, (new_parent, new_name), (old_parent, old_name));
            }
            Ok(file) => self.note_unlinked(new_parent, new_name, file),
            Err(_) => {}
        }
        self.nodes.release(old_parent);
        Ok(())
    }

    /// Fails unless both nodes are in the same writable volume.
    fn allow_move(&mut self, from: NodeId, to: NodeId) -> Result<()> {
        self.allow_change(to)?;
        if self.nodes.volume(from)? != self.nodes.volume(to)? {
            return Err(Errno::XDEV);
        }
        self.allow_change(from)
    }

    /// Fails if `file` is the root of a read-only volume that is mounted inside that of `parent`.
    fn allow_removal(&self, parent: NodeId, file: &HostFile) -> Result<()> {
        let mounted = &self.nodes.root(self.nodes.volume(parent)?)?.read_only_inside;
        if mounted.contains(&file.status.identity()) { Err(Errno::BUSY) } else { Ok(()) }
    }

    /// Keeps a file that has lost a name, if the guest could not reach it otherwise.
    fn note_unlinked(&mut self, parent: NodeId, name: Name<'_>, file: HostFile) {
        let is_lost = |node| file.status.0.stx_nlink == 1 || self.nodes.is_at(node, parent, name);
        let unneeded = match self.nodes.of_file(parent, name, &file.status) {
            Some(node) if is_lost(node) && self.nodes.is_looked_up(node) => {
                self.handles.keep_unlinked(node, file.fd)
            }
            _ => Some(file.fd),
        };
        if let Some(file) = unneeded {
            self.close_unlinked(file);
        }
    }

    fn close_unlinked(&mut self, file: Arc<OwnedFd>) {
        if let Some(status) = Status::of(file).ok().filter(Status::is_deleted) {
            self.owners.forget(&status);
        }
    }
}

fn entry(node: NodeId, AttrOut { attr_valid, attr, .. }: AttrOut) -> EntryOut {
    EntryOut { nodeid: node.0, entry_valid: CACHE_SECONDS, attr_valid, attr, ..EntryOut::default() }
}
