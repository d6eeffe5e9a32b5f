//! Listing folders.

use std::mem::MaybeUninit;
use std::sync::Arc;

use rustix::fs::{self, FileType, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result};

use super::Server;
use crate::host::Status;
use crate::limits::MAX_TRANSFER_BYTES;
use crate::message::{Name, Reply};
use crate::nodes::NodeId;
use crate::protocol::{Dirent, EntryOut, OpenOut, TransferIn};

/// Linux asks for a page of entries at a time. Entries that are read from the host and do not fit
/// are read again for the next request, so a larger buffer would be wasted.
const BUFFER_BYTES: usize = 2048;

impl Server {
    pub(super) fn open_folder(&mut self, node: NodeId) -> Result<OpenOut> {
        // The init knows the volumes' numbers, so nothing needs to list them.
        if node == NodeId::ROOT {
            return Err(Errno::ACCESS);
        }
        self.allow_descriptor()?;
        let folder = self.open_node(node, OFlags::RDONLY | OFlags::DIRECTORY)?;
        Ok(self.add_handle(node, folder.fd, OFlags::RDONLY))
    }

    /// Lists entries from an offset, which is the host's own. If `looks_up` is set, each entry
    /// comes with the result of its lookup.
    pub(super) fn read_folder(
        &mut self,
        node: NodeId,
        request: &TransferIn,
        looks_up: bool,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let folder = Arc::clone(&self.handles.get(node, request.fh)?.fd);
        let device = Status::of(&folder)?.identity().device;
        // A folder that the host has moved may be outside the volume now, where nothing is looked up.
        let is_in_place = looks_up && self.nodes.find(node).is_ok();
        let room = MAX_TRANSFER_BYTES.min(request.size as usize);
        let fixed_bytes = size_of::<Dirent>() + if looks_up { size_of::<EntryOut>() } else { 0 };
        fs::seek(&folder, SeekFrom::Start(request.offset))?;
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        let mut entries = RawDir::new(&folder, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = match entry {
                // The guest must get the lookups that have been counted.
                Err(_) if reply.len() > 0 => break,
                entry => entry?,
            };
            let name = entry.file_name().to_bytes();
            let padding = name.len().next_multiple_of(8) - name.len();
            if reply.len() + fixed_bytes + name.len() + padding > room {
                break;
            }
            if looks_up {
                // An empty result makes the guest look the name up when it needs to.
                let found = Name::new(name).ok().filter(|_| is_in_place).and_then(|name| {
                    self.enter(node, name, &Status::of_entry(&folder, name).ok()?).ok()
                });
                reply.push(&found.unwrap_or_default())?;
            }
            reply.push(&Dirent {
                ino: self.inode_number(device, entry.ino()),
                off: entry.next_entry_cookie(),
                namelen: name.len().try_into().map_err(|_| Errno::NAMETOOLONG)?,
                kind: match entry.file_type() {
                    FileType::Unknown => libc::DT_UNKNOWN.into(),
                    kind => kind.as_raw_mode() >> 12,
                },
            })?;
            reply.push(name)?;
            reply.push(&[0u8; 8][..padding])?;
        }
        Ok(())
    }
}
