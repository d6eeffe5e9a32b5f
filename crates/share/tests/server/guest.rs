//! A FUSE client, and the folders that it is given.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use ebb_share::protocol::*;
use ebb_share::{LockWaits, Outcome, Server, Volume, Volumes};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

/// The ID of the thread that sends every request.
pub const THREAD: u32 = 77;

/// A node, and a handle on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Open {
    pub node: u64,
    pub fh: u64,
}

/// A guest with the volumes `rw` and `ro`. Beside them is the folder `outside`. Each of the three
/// has a `file` that contains the folder's name.
pub struct Guest {
    pub server: Server,
    pub waits: Arc<LockWaits>,
    pub now: Instant,
    pub rw: u64,
    pub ro: u64,
    folder: tempfile::TempDir,
}

pub fn name(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

impl Guest {
    pub fn new() -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for name in ["rw", "ro", "outside"] {
            fs::create_dir(folder.path().join(name)).unwrap();
            fs::write(folder.path().join(name).join("file"), name).unwrap();
        }
        Self::with_volumes(folder, &["rw", "ro"])
    }

    /// Starts the guest again with further volumes. Each has the same path in the guest, and is
    /// read-only if that ends with `ro`.
    pub fn with_more(self, paths: &[&str]) -> Self {
        Self::with_volumes(self.folder, &[&["rw", "ro"], paths].concat())
    }

    fn with_volumes(folder: tempfile::TempDir, paths: &[&str]) -> Self {
        let volume = |path: &&str| Volume {
            host: folder.path().join(path),
            guest: path.into(),
            is_read_only: path.ends_with("ro"),
        };
        let volumes = Volumes::open(&paths.iter().map(volume).collect::<Vec<_>>()).unwrap();
        let waits = volumes.lock_waits();
        let server = Server::new(volumes);
        let mut guest = Self { server, waits, now: Instant::now(), rw: 0, ro: 0, folder };
        guest.rw = guest.node(ROOT_ID, "0");
        guest.ro = guest.node(ROOT_ID, "1");
        guest
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn send(&mut self, opcode: Opcode, nodeid: u64, parts: &[&[u8]]) -> Outcome<'_> {
        let header = InHeader { opcode: opcode as u32, nodeid, pid: THREAD, ..Default::default() };
        self.server.handle(&[header.as_bytes(), &parts.concat()].concat(), self.now)
    }

    /// Returns the body of the reply.
    pub fn call(&mut self, opcode: Opcode, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>> {
        let Outcome::Done(reply) = self.send(opcode, node, parts) else { panic!("it is parked") };
        let (header, body) = OutHeader::read_from_prefix(reply).unwrap();
        assert_eq!(header.len as usize, reply.len());
        if header.error == 0 {
            Ok(body.into())
        } else {
            Err(Errno::from_raw_os_error(-header.error))
        }
    }

    pub fn ask<T: FromBytes>(&mut self, opcode: Opcode, node: u64, parts: &[&[u8]]) -> Result<T> {
        Ok(T::read_from_bytes(&self.call(opcode, node, parts)?).unwrap())
    }

    pub fn look_up(&mut self, parent: u64, text: &str) -> Result<EntryOut> {
        self.ask(Opcode::Lookup, parent, &[&name(text)])
    }

    /// Looks up each name of a path, which must exist.
    pub fn node(&mut self, start: u64, path: &str) -> u64 {
        let node =
            path.split('/').fold(start, |parent, name| self.look_up(parent, name).unwrap().nodeid);
        assert_ne!(node, 0, "{path} does not exist");
        node
    }

    pub fn forget(&mut self, node: u64) {
        assert_eq!(self.send(Opcode::Forget, node, &[u64::MAX.as_bytes()]), Outcome::Done(&[]));
    }

    pub fn stat(&mut self, node: u64) -> Result<Attr> {
        self.ask(Opcode::Getattr, node, &[]).map(|reply: AttrOut| reply.attr)
    }

    pub fn set(&mut self, node: u64, new: SetattrIn) -> Result<Attr> {
        self.ask(Opcode::Setattr, node, &[new.as_bytes()]).map(|reply: AttrOut| reply.attr)
    }

    pub fn chmod(&mut self, node: u64, mode: u32) -> Result<Attr> {
        self.set(node, SetattrIn { valid: set::MODE, mode, ..Default::default() })
    }

    pub fn truncate(&mut self, node: u64) -> Result<Attr> {
        self.set(node, SetattrIn { valid: set::SIZE, ..Default::default() })
    }

    pub fn open(&mut self, node: u64, flags: i32) -> Result<Open> {
        let request = OpenIn { flags: flags.cast_unsigned(), open_flags: 0 };
        let reply: OpenOut = self.ask(Opcode::Open, node, &[request.as_bytes()])?;
        Ok(Open { node, fh: reply.fh })
    }

    pub fn create(&mut self, parent: u64, text: &str, mode: u32) -> Result<Open> {
        let request = CreateIn { flags: libc::O_RDWR.cast_unsigned(), mode, ..Default::default() };
        let reply = self.call(Opcode::Create, parent, &[request.as_bytes(), &name(text)])?;
        let (entry, rest) = EntryOut::read_from_prefix(&reply).unwrap();
        Ok(Open { node: entry.nodeid, fh: OpenOut::read_from_bytes(rest).unwrap().fh })
    }

    pub fn make_node(&mut self, parent: u64, text: &str, mode: u32) -> Result<EntryOut> {
        let request = MknodIn { mode, ..Default::default() };
        self.ask(Opcode::Mknod, parent, &[request.as_bytes(), &name(text)])
    }

    pub fn make_folder(&mut self, parent: u64, text: &str) -> Result<u64> {
        let request = MkdirIn { mode: 0o755, umask: 0 };
        let entry: EntryOut =
            self.ask(Opcode::Mkdir, parent, &[request.as_bytes(), &name(text)])?;
        Ok(entry.nodeid)
    }

    pub fn link(&mut self, node: u64, parent: u64, text: &str) -> Result<EntryOut> {
        self.ask(Opcode::Link, parent, &[node.as_bytes(), &name(text)])
    }

    pub fn unlink(&mut self, parent: u64, text: &str) -> Result<()> {
        self.ask(Opcode::Unlink, parent, &[&name(text)])
    }

    pub fn rename(&mut self, from: (u64, &str), to: (u64, &str), flags: u32) -> Result<()> {
        let request = Rename2In { newdir: to.0, flags, padding: 0 };
        self.ask(Opcode::Rename2, from.0, &[request.as_bytes(), &name(from.1), &name(to.1)])
    }

    pub fn read(&mut self, Open { node, fh }: Open) -> String {
        let request = TransferIn { fh, size: 4096, ..Default::default() };
        String::from_utf8(self.call(Opcode::Read, node, &[request.as_bytes()]).unwrap()).unwrap()
    }

    /// Writes at the start of a file, with these flags of `open`.
    pub fn write(&mut self, Open { node, fh }: Open, text: &str, flags: i32) -> Result<u32> {
        let size = text.len().try_into().unwrap();
        let request = TransferIn { fh, size, flags: flags.cast_unsigned(), ..Default::default() };
        let parts = [request.as_bytes(), text.as_bytes()];
        self.ask(Opcode::Write, node, &parts).map(|reply: WriteOut| reply.size)
    }

    pub fn release(&mut self, Open { node, fh }: Open) {
        let request = CloseIn { fh, ..Default::default() };
        self.call(Opcode::Release, node, &[request.as_bytes()]).unwrap();
    }

    pub fn open_folder(&mut self, node: u64) -> Open {
        Open { node, fh: self.ask::<OpenOut>(Opcode::Opendir, node, &[]).unwrap().fh }
    }

    /// Lists a folder a page at a time, and returns each name with its node.
    pub fn list(&mut self, Open { node, fh }: Open) -> Vec<(String, u64)> {
        let mut request = TransferIn { fh, size: 4096, ..Default::default() };
        let mut found = Vec::new();
        loop {
            let page = self.call(Opcode::Readdirplus, node, &[request.as_bytes()]).unwrap();
            assert!(page.len() <= 4096);
            if page.is_empty() {
                found.sort();
                return found;
            }
            let mut rest = &page[..];
            while let Ok((entry, after)) = EntryOut::read_from_prefix(rest) {
                let (dirent, after) = Dirent::read_from_prefix(after).unwrap();
                let length = dirent.namelen as usize;
                found.push((String::from_utf8_lossy(&after[..length]).into(), entry.nodeid));
                request.offset = dirent.off;
                rest = &after[length.next_multiple_of(8)..];
            }
        }
    }

    /// The number of descriptors that this process has for the guest's files.
    pub fn descriptors(&self) -> usize {
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = links.filter_map(|link| fs::read_link(link.path()).ok());
        let folder = self.folder.path().canonicalize().unwrap();
        targets.filter(|target| target.starts_with(&folder)).count()
    }
}
