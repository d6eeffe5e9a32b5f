//! Who owns a shared file, as the guest sees it.
//!
//! A VMM that runs as root passes owners through. Any other can only create files of its own user.
//! It shows those as the job's user, and remembers in memory which of them the guest has given to
//! someone else.

use std::collections::BTreeMap;

use rustix::fs::{AtFlags, Gid, Mode, Uid, chownat};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid, getgroups};

use crate::host::{HostFile, Status};
use crate::limits::MAX_OWNERS;

/// The ID that stands for the host's other users and groups, as it does in a user namespace.
const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// A file's device, inode number and birth time. The birth time keeps a new file from getting the
/// owner of a deleted one whose number it reuses.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key(u32, u64, i64);

impl Key {
    fn of(status: &Status) -> Self {
        let identity = status.identity();
        Self(identity.device, identity.inode, status.born())
    }
}

pub struct Owners {
    host_user: u32,
    host_groups: Vec<u32>,
    pub job_user: Owner,
    remembered: BTreeMap<Key, Owner>,
}

impl Owners {
    pub fn of_this_process() -> Result<Self> {
        let groups = getgroups()?.into_iter().chain([getegid()]);
        Ok(Self {
            host_user: geteuid().as_raw(),
            host_groups: groups.map(Gid::as_raw).collect(),
            job_user: Owner::default(),
            remembered: BTreeMap::new(),
        })
    }

    pub fn passes_through(&self) -> bool {
        self.host_user == 0
    }

    pub fn of(&self, status: &Status) -> Owner {
        self.remembered.get(&Key::of(status)).copied().unwrap_or_else(|| self.translate(status))
    }

    fn translate(&self, status: &Status) -> Owner {
        let on_host = Owner { uid: status.0.stx_uid, gid: status.0.stx_gid };
        if self.passes_through() {
            return on_host;
        }
        Owner {
            uid: if on_host.uid == self.host_user { self.job_user.uid } else { NOBODY },
            gid: if self.host_groups.contains(&on_host.gid) { self.job_user.gid } else { NOBODY },
        }
    }

    /// The owner of a file that `caller` is about to create in `folder`. This fails if there is no
    /// room to remember that owner.
    pub fn for_new_file(&self, caller: Owner, folder: &Status) -> Result<Owner> {
        let gid = if folder.mode().contains(Mode::SGID) { self.of(folder).gid } else { caller.gid };
        let owner = Owner { gid, ..caller };
        if owner != self.job_user && self.remembered.len() >= MAX_OWNERS {
            return Err(Errno::DQUOT);
        }
        Ok(owner)
    }

    pub fn set(&mut self, file: &HostFile, owner: Owner) -> Result<()> {
        let chown = |uid, gid| chownat(&file.fd, c"", uid, gid, AtFlags::EMPTY_PATH);
        if owner.uid == u32::MAX || owner.gid == u32::MAX {
            return Err(Errno::INVAL);
        }
        if self.passes_through() {
            return chown(Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)));
        }
        let key = Key::of(&file.status);
        if owner == self.translate(&file.status) {
            self.remembered.remove(&key);
        } else if file.status.0.stx_uid != self.host_user {
            return Err(Errno::PERM);
        } else if self.remembered.len() >= MAX_OWNERS && !self.remembered.contains_key(&key) {
            return Err(Errno::DQUOT);
        } else {
            self.remembered.insert(key, owner);
        }
        // This has the other effects of a change of owner: a new ctime, and no setuid bit.
        chown(None, None)
    }

    /// Forgets the owner of a file that no longer has a name.
    pub fn forget(&mut self, status: &Status) {
        self.remembered.remove(&Key::of(status));
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn remembered_owners_meet_a_limit_and_a_deleted_file_makes_room() {
        let job_user = Owner { uid: 5, gid: 6 };
        let other = Owner { uid: 7, gid: 8 };
        let mut owners =
            Owners { host_user: 1000, host_groups: vec![100], job_user, remembered: [].into() };
        let mut file = HostFile::new(OwnedFd::from(tempfile::tempfile().unwrap()).into()).unwrap();
        file.status.0.stx_uid = 1000;
        file.status.0.stx_gid = 100;
        assert!(owners.of(&file.status) == job_user);
        for inode in 0..=MAX_OWNERS {
            file.status.0.stx_ino = inode as u64;
            assert_eq!(
                owners.set(&file, other).err(),
                (inode == MAX_OWNERS).then_some(Errno::DQUOT)
            );
        }
        assert!(owners.for_new_file(other, &file.status).is_err());
        assert!(owners.for_new_file(job_user, &file.status).is_ok());

        file.status.0.stx_ino = 0;
        assert!(owners.of(&file.status) == other);
        owners.forget(&file.status);
        assert!(owners.for_new_file(other, &file.status).is_ok());

        file.status.0.stx_uid = 1001;
        assert_eq!(owners.of(&file.status).uid, NOBODY);
        assert_eq!(owners.set(&file, other), Err(Errno::PERM));
    }
}
