//! Reading and changing attributes.

use std::ffi::CString;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::Server;
use crate::guest_cache::CACHE_SECONDS;
use crate::host::{HostFile, Status, is_privileged};
use crate::nodes::NodeId;
use crate::owners::Owner;
use crate::protocol::{Attr, AttrOut, ROOT_ID, SetattrIn, StatfsOut, set};

impl Server {
    /// The inode number that the guest sees. All volumes are one device there, so a file that is
    /// not on the first volume's device has its own device mixed into its number.
    pub(super) fn inode_number(&self, device: u32, inode: u64) -> u64 {
        inode ^ u64::from(device ^ self.first_device) << 32
    }

    /// The attributes for a reply to the guest.
    pub(super) fn attributes(&mut self, node: NodeId, status: &Status) -> AttrOut {
        let mut attr = self.translate(status);
        let attr_valid = match self.nodes.cache(node) {
            Ok(cache) if status.kind().is_file() => cache.tell(status, &mut attr, self.now),
            _ => CACHE_SECONDS,
        };
        AttrOut { attr_valid, attr, ..AttrOut::default() }
    }

    fn translate(&self, status: &Status) -> Attr {
        let Owner { uid, gid } = self.owners.of(status);
        let Status(raw) = status;
        Attr {
            ino: self.inode_number(status.identity().device, raw.stx_ino),
            size: raw.stx_size,
            blocks: raw.stx_blocks,
            atime: raw.stx_atime.tv_sec,
            mtime: raw.stx_mtime.tv_sec,
            ctime: raw.stx_ctime.tv_sec,
            atimensec: raw.stx_atime.tv_nsec,
            mtimensec: raw.stx_mtime.tv_nsec,
            ctimensec: raw.stx_ctime.tv_nsec,
            mode: raw.stx_mode.into(),
            nlink: raw.stx_nlink,
            uid,
            gid,
            // A device node of the host must not open whichever device has its number in the guest.
            rdev: 0,
            blksize: raw.stx_blksize,
            flags: 0,
        }
    }

    pub(super) fn get_attributes(&mut self, node: NodeId) -> Result<AttrOut> {
        if node == NodeId::ROOT {
            let Owner { uid, gid } = self.owners.job_user;
            let mode = libc::S_IFDIR | 0o555;
            let attr = Attr { ino: ROOT_ID, mode, nlink: 2, uid, gid, ..Attr::default() };
            return Ok(AttrOut { attr_valid: CACHE_SECONDS, attr, ..AttrOut::default() });
        }
        let file = self.kept_or_found(node)?;
        Ok(self.attributes(node, &file.status))
    }

    pub(super) fn set_attributes(&mut self, node: NodeId, new: &SetattrIn) -> Result<AttrOut> {
        let has = |bits| new.valid & bits != 0;
        let new_owner = |old: Owner| Owner {
            uid: if has(set::UID) { new.uid } else { old.uid },
            gid: if has(set::GID) { new.gid } else { old.gid },
        };
        // The init says who the job's user is by giving the root to that user.
        if node == NodeId::ROOT {
            self.owners.job_user = new_owner(self.owners.job_user);
            return self.get_attributes(node);
        }
        self.allow_change(node)?;
        let file = self.kept_or_found(node)?;
        let mode = Mode::from_raw_mode(new.mode);
        let is_device = is_privileged(file.status.kind(), Mode::empty());
        if is_device || (has(set::MODE) && is_privileged(file.status.kind(), mode)) {
            return Err(Errno::PERM);
        }
        if has(set::SIZE) {
            let writable = if has(set::FH) {
                Arc::clone(&self.handles.get(node, new.fh)?.fd)
            } else {
                self.open_node(node, OFlags::WRONLY)?.fd
            };
            file.clear_set_id()?;
            fs::ftruncate(writable, new.size)?;
        }
        if has(set::UID | set::GID) {
            self.owners.set(&file, new_owner(self.owners.of(&file.status)))?;
        }
        if has(set::MODE) {
            file.set_mode(mode)?;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |given, now, tv_sec, nanoseconds: u32| match (has(given), has(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
                (true, false) => Timespec { tv_sec, tv_nsec: nanoseconds.into() },
            };
            file.set_times(&Timestamps {
                last_access: time(set::ATIME, set::ATIME_NOW, new.atime, new.atimensec),
                last_modification: time(set::MTIME, set::MTIME_NOW, new.mtime, new.mtimensec),
            })?;
        }
        let status = Status::of(&file.fd)?;
        // Linux takes the mtime of this reply without dropping any pages. It must get the true one
        // only from a later reply, or it would never notice an earlier change.
        if status.kind().is_file() && self.nodes.cache(node)?.may_be_outdated(&file.status) {
            let mut attr = self.translate(&status);
            self.nodes.cache(node)?.disguise(&mut attr);
            return Ok(AttrOut { attr, ..AttrOut::default() });
        }
        Ok(self.attributes(node, &status))
    }

    pub(super) fn read_link(&mut self, node: NodeId) -> Result<CString> {
        fs::readlinkat(self.kept_or_found(node)?.fd, c"", Vec::new())
    }

    pub(super) fn file_system_status(&mut self, node: NodeId) -> Result<StatfsOut> {
        if node == NodeId::ROOT {
            return Ok(StatfsOut::default());
        }
        let HostFile { fd, .. } = self.kept_or_found(node)?;
        let status = fs::fstatvfs(fd)?;
        let narrow = |value: u64| value.try_into().unwrap_or(u32::MAX);
        Ok(StatfsOut {
            blocks: status.f_blocks,
            bfree: status.f_bfree,
            bavail: status.f_bavail,
            files: status.f_files,
            ffree: status.f_ffree,
            bsize: narrow(status.f_bsize),
            namelen: narrow(status.f_namemax),
            frsize: narrow(status.f_frsize),
            ..StatfsOut::default()
        })
    }
}
