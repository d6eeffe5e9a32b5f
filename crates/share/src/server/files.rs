//! Opening, reading, writing and closing files.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, Result, pread, pwritev2};

use super::Server;
use crate::guest_cache::GuestCache;
use crate::handles::Handle;
use crate::host::{HostFile, Status, is_privileged};
use crate::limits::MAX_TRANSFER_BYTES;
use crate::message::{Name, Reply};
use crate::nodes::NodeId;
use crate::owners::Owner;
use crate::page_cache::Use;
use crate::protocol::*;

impl Server {
    /// Opens a node's file anew. The file must be in its volume still, or have been deleted.
    pub(super) fn open_node(&mut self, node: NodeId, access: OFlags) -> Result<HostFile> {
        let file = self.nodes.find(node).or_else(|error| {
            let kept = HostFile::new(self.handles.descriptor(node).ok_or(error)?)?;
            if kept.status.is_deleted() { Ok(kept) } else { Err(error) }
        })?;
        let root = self.nodes.root(self.nodes.volume(node)?)?;
        if file.status.identity().device != root.status.identity().device && file.is_in_procfs()? {
            return Err(Errno::ACCESS);
        }
        let needed = match access {
            OFlags::WRONLY => Mode::WUSR,
            OFlags::RDWR => Mode::RUSR | Mode::WUSR,
            _ => Mode::RUSR,
        };
        let _access = (!self.nodes.is_read_only(node)?).then(|| self.add_access(&file, needed));
        Ok(HostFile { fd: file.open(access)?.into(), ..file })
    }

    pub(super) fn add_handle(&mut self, node: NodeId, fd: Arc<OwnedFd>, access: OFlags) -> OpenOut {
        self.nodes.hold(node);
        OpenOut { fh: self.handles.insert(node, Handle { fd, access }), ..OpenOut::default() }
    }

    pub(super) fn open(&mut self, node: NodeId, request: OpenIn) -> Result<OpenOut> {
        let truncates = OFlags::from_bits_retain(request.flags).contains(OFlags::TRUNC);
        let access = match access_mode(request.flags) {
            OFlags::RDONLY if truncates => OFlags::RDWR,
            access => access,
        };
        if access != OFlags::RDONLY {
            self.allow_change(node)?;
        }
        self.allow_descriptor()?;
        let file = self.open_node(node, access)?;
        let cache = self.nodes.cache(node)?;
        if truncates {
            file.clear_set_id()?;
            fs::ftruncate(&file.fd, 0)?;
            cache.note_change();
        } else if cache.take_wrong_size(&file.status, self.now) {
            // This error makes the guest look the file up again, and then repeat the open.
            return Err(Errno::STALE);
        }
        let open_flags = if cache.note_open(&file.status) { OPEN_KEEP_CACHE } else { 0 };
        Ok(OpenOut { open_flags, ..self.add_handle(node, file.fd, access) })
    }

    pub(super) fn create(
        &mut self,
        parent: NodeId,
        caller: Owner,
        request: CreateIn,
        name: Name<'_>,
    ) -> Result<(EntryOut, OpenOut)> {
        let access = access_mode(request.flags);
        let mode = Mode::from_raw_mode(request.mode);
        if is_privileged(FileType::RegularFile, mode) {
            return Err(Errno::PERM);
        }
        self.allow_descriptor()?;
        let is_exclusive = OFlags::from_bits_retain(request.flags).contains(OFlags::EXCL);
        let create = |folder: &_| match HostFile::create(folder, name, access, mode) {
            // The host has made the file since the guest looked. This error makes the guest look
            // again, and check its permission to open what it finds.
            Err(Errno::EXIST) if !is_exclusive => Err(Errno::STALE),
            outcome => outcome,
        };
        let (entry, fd) = self.make(parent, caller, name, Some(mode), create)?;
        Ok((entry, self.add_handle(NodeId(entry.nodeid), fd, access)))
    }

    pub(super) fn read(
        &mut self,
        node: NodeId,
        request: &TransferIn,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let file = &self.handles.get(node, request.fh)?.fd;
        self.nodes.cache(node)?.note_read(&Status::of(file)?);
        let buffer = reply.spare(MAX_TRANSFER_BYTES.min(request.size as usize))?;
        // The guest takes a short read for the end of the file.
        let mut done = 0;
        while done < buffer.len() {
            match pread(file, &mut buffer[done..], request.offset + done as u64)? {
                0 => break,
                count => done += count,
            }
        }
        reply.advance(done);
        self.note_cached(node, request.offset..request.offset + done as u64, Use::Read);
        Ok(())
    }

    /// The file of a handle, made ready for a change of its contents.
    fn for_writing(&mut self, node: NodeId, handle: u64) -> Result<HostFile> {
        self.allow_change(node)?;
        let handle = self.handles.get(node, handle)?;
        if handle.access == OFlags::RDONLY {
            return Err(Errno::BADF);
        }
        let file = HostFile::new(Arc::clone(&handle.fd))?;
        file.clear_set_id()?;
        Ok(file)
    }

    pub(super) fn write(
        &mut self,
        node: NodeId,
        request: &TransferIn,
        data: &[u8],
    ) -> Result<WriteOut> {
        let file = self.for_writing(node, request.fh)?;
        // The guest's idea of the file's end may be old, and would overwrite what the host has
        // appended since.
        let appends = OFlags::from_bits_retain(request.flags).contains(OFlags::APPEND)
            && request.transfer_flags & WRITE_CACHE == 0;
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let start = if appends { file.status.0.stx_size } else { request.offset };
        i64::try_from(start).map_err(|_| Errno::INVAL)?;
        // The guest does not repeat a short write of a mapped page, so that must end in an error.
        let mut done = 0;
        while done < data.len() {
            match pwritev2(&file.fd, &[IoSlice::new(&data[done..])], start + done as u64, flags) {
                Ok(0) => return Err(Errno::IO),
                Ok(count) => done += count,
                Err(_) if done > 0 && request.transfer_flags & WRITE_CACHE == 0 => break,
                Err(error) => return Err(error),
            }
        }
        if request.transfer_flags & WRITE_CACHE == 0 {
            self.nodes.cache(node)?.note_change();
        }
        self.note_cached(node, start..start + done as u64, Use::Write);
        Ok(WriteOut { size: done.try_into().unwrap_or(request.size), padding: 0 })
    }

    pub(super) fn allocate(&mut self, node: NodeId, request: FallocateIn) -> Result<()> {
        let file = self.for_writing(node, request.fh)?;
        let flags = FallocateFlags::from_bits_retain(request.mode);
        fs::fallocate(file.fd, flags, request.offset, request.length)?;
        self.nodes.cache(node).map(GuestCache::note_change)
    }

    /// Finds data or a hole. The guest does every other kind of seek by itself.
    pub(super) fn seek(&self, node: NodeId, request: LseekIn) -> Result<u64> {
        let target = match request.whence.cast_signed() {
            libc::SEEK_DATA => SeekFrom::Data(request.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(request.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(&self.handles.get(node, request.fh)?.fd, target)
    }

    pub(super) fn sync_file(&self, node: NodeId, request: FsyncIn) -> Result<()> {
        let file = &self.handles.get(node, request.fh)?.fd;
        if request.fsync_flags & FSYNC_DATA_ONLY == 0 {
            fs::fsync(file)
        } else {
            fs::fdatasync(file)
        }
    }

    pub(super) fn sync_volumes(&mut self) -> Result<()> {
        while let Some(volume) = self.unsynced.pop_first() {
            let root = HostFile::new(Arc::clone(&self.nodes.root(volume)?.fd))?;
            fs::syncfs(root.open(OFlags::RDONLY)?)?;
        }
        Ok(())
    }

    /// Handles the closing of one descriptor in the guest.
    pub(super) fn flush(&mut self, node: NodeId, request: CloseIn) {
        self.locks.remove_owner(node, request.lock_owner);
        self.retry_waits_at(self.now);
    }

    /// Handles the closing of the last descriptor of a handle.
    pub(super) fn release(&mut self, node: NodeId, request: CloseIn) -> Result<()> {
        self.handles.remove(node, request.fh)?;
        self.locks.remove_handle(node, request.fh);
        self.nodes.release(node);
        self.retry_waits_at(self.now);
        Ok(())
    }
}

fn access_mode(flags: u32) -> OFlags {
    match flags.cast_signed() & libc::O_ACCMODE {
        libc::O_RDONLY => OFlags::RDONLY,
        libc::O_WRONLY => OFlags::WRONLY,
        _ => OFlags::RDWR,
    }
}
