//! Fuzzes the virtio-fs device and its FUSE server, on real folders that the host changes too.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arbitrary::Arbitrary;
use ebb_machine::devices::{IoStatus, share};
use ebb_memory::{Backing, GuestRam, Options};
use ebb_share::protocol::*;
use ebb_share::{LockWaits, Volume, Volumes};
use ebb_virtio::Notifiers;
use rustix::fs::OFlags;
use strum::VariantArray;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, IntoBytes};

use crate::driver::{Driver, Number, RAM_BYTES};

const REQUEST_QUEUE: u8 = 1;
const REQUEST: u64 = 0x1_0000;
const REPLY: u64 = 0x2_0000;
const REPLY_BYTES: u32 = 8192;
/// The contents of a file outside the volumes, and the name of another.
const SECRET: &str = "not for the guest";
/// Names and link targets. Each that leaves a volume stays in the target's own temporary folder.
const NAMES: [&str; 12] =
    ["a", "b", "c", "a", "b", "file", "file", "folder", "link", "..", "../outside", "link/file"];
/// Places where the host renames files.
const PATHS: [&str; 6] = ["a", "b", "file", "folder", "folder/a", "link"];

/// The material for a request's arguments. `node`, `other` and `handle` choose among those that the
/// server has given out.
#[derive(Arbitrary, Debug)]
struct Fields {
    opcode: u8,
    node: u8,
    other: u8,
    handle: u8,
    names: [u8; 2],
    flags: u16,
    mode: u16,
    numbers: [Number; 2],
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// Well-formed requests, which random bytes seldom are.
    Requests(Box<[Fields; 6]>),
    /// A well-formed request that is cut short, or has little room for its reply.
    Cut(Fields, u8, u8),
    /// Any bytes as the arguments.
    Raw {
        opcode: u8,
        node: u8,
        arguments: [u8; 64],
    },
    HostRenames(u8, u8),
    Interrupt,
    /// Advances the clock by this many milliseconds.
    Wait(u16),
}

struct Guest {
    driver: Driver,
    waits: Arc<LockWaits>,
    nodes: Vec<u64>,
    /// Each handle's node and number.
    handles: Vec<(u64, u64)>,
    succeeded: Vec<Opcode>,
}

/// Chooses an item, with a bias to the last ones.
fn choose<T: Copy>(items: &[T], choice: u8) -> T {
    let among = if choice < 128 { items.len() } else { items.len().min(3) };
    items[items.len() - 1 - usize::from(choice) % among]
}

fn one_of<T: Copy>(items: &[T], choice: u8) -> T {
    items[usize::from(choice) % items.len()]
}

impl Guest {
    /// Starts the device, and looks up and opens some files for the script to start from.
    fn mount(&mut self) {
        self.driver.start(u32::MAX);
        self.require(Opcode::Lookup, ROOT_ID, b"2\0");
        for volume in [b"1\0", b"0\0"] {
            let root = self.require(Opcode::Lookup, ROOT_ID, volume);
            self.require(Opcode::Lookup, root, b"link\0");
            let file = self.require(Opcode::Lookup, root, b"file\0");
            self.require(Opcode::Opendir, root, &[]);
            let flags = if volume == b"0\0" { OFlags::RDWR } else { OFlags::RDONLY };
            self.require(Opcode::Open, file, [flags.bits(), 0].as_bytes());
            self.require(Opcode::Lookup, root, b"folder\0");
        }
        // The writable root has the most names to act on, so it comes last and is chosen most.
        self.require(Opcode::Lookup, ROOT_ID, b"0\0");
        self.succeeded.clear();
    }

    /// Sends a request that must succeed, and returns the newest node.
    fn require(&mut self, opcode: Opcode, node: u64, arguments: &[u8]) -> u64 {
        let before = self.succeeded.len();
        self.send(opcode as u32, node, arguments, usize::MAX, REPLY_BYTES);
        assert!(self.succeeded.len() > before, "{opcode:?} has failed");
        self.nodes[self.nodes.len() - 1]
    }

    /// Sends at most `length` bytes of a request, and learns the nodes and handles in its reply.
    fn send(&mut self, opcode: u32, nodeid: u64, arguments: &[u8], length: usize, room: u32) {
        let header = InHeader { opcode, nodeid, ..InHeader::default() };
        let request = [header.as_bytes(), arguments].concat();
        let length = request.len().min(length).try_into().unwrap();
        let mut reply = [0; REPLY_BYTES as usize];
        self.driver.put(REQUEST, &request);
        self.driver.put(REPLY, &reply);
        self.driver.offer(REQUEST_QUEUE, &[(REQUEST, length, 0), (REPLY, room, 2)], None);
        self.driver.serve(0);
        self.driver.ram.memory().read_slice(&mut reply, GuestAddress(REPLY)).unwrap();

        let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
        let shown = &reply[..reply.len().min(header.len as usize)];
        assert!(!shown.windows(SECRET.len()).any(|bytes| bytes == SECRET.as_bytes()));
        let opcode = Opcode::from_repr(opcode).filter(|_| header.len > 0 && header.error == 0);
        self.succeeded.extend(opcode);
        let word = |offset| u64::read_from_prefix(&body[offset..]).unwrap().0;
        match opcode {
            Some(Opcode::Open | Opcode::Opendir) => self.handles.push((nodeid, word(0))),
            Some(Opcode::Create) => {
                self.nodes.push(word(0));
                self.handles.push((word(0), word(size_of::<EntryOut>())));
            }
            Some(Opcode::Lookup | Opcode::Mkdir | Opcode::Mknod | Opcode::Symlink) => {
                self.nodes.extend(Some(word(0)).filter(|&node| node != 0));
            }
            _ => {}
        }
    }

    fn request(&mut self, fields: &Fields, length: usize, room: u32) {
        use Opcode::*;
        let opcode = match one_of(Opcode::VARIANTS, fields.opcode) {
            // These two end all handles, so they are rare, and the others open files instead.
            Init if !fields.flags.is_multiple_of(8) => Create,
            Destroy if !fields.flags.is_multiple_of(8) => Open,
            opcode => opcode,
        };
        let node = choose(&self.nodes, fields.node);
        // A rename seldom succeeds between two random nodes.
        let other =
            if fields.other.is_multiple_of(2) { node } else { choose(&self.nodes, fields.other) };
        let (opened, fh) = choose(&self.handles, fields.handle);
        let [name, second] = fields.names.map(|name| format!("{}\0", one_of(&NAMES, name)));
        let named = |head: &[u8]| [head, name.as_bytes()].concat();
        let twice = |head: &[u8]| [&named(head), second.as_bytes()].concat();
        let plain = |head: &[u8]| head.to_vec();
        let flags = u32::from(fields.flags);
        let mode = u32::from(fields.mode);
        let [offset, end] = fields.numbers.map(Number::wide);
        let size = fields.numbers[1].narrow();
        let transfer = TransferIn { fh, offset, size, flags, ..TransferIn::default() };
        let (node, arguments) = match opcode {
            Init => (node, plain([MAJOR_VERSION, mode, size, flags].as_bytes())),
            Destroy | Getattr | Readlink | Statfs | Syncfs | Opendir => (node, Vec::new()),
            Lookup | Unlink | Rmdir => (node, named(&[])),
            Forget => (node, plain(offset.as_bytes())),
            BatchForget => (0, plain([size.into(), node, offset, other, end].as_bytes())),
            Setattr => {
                let new = SetattrIn { valid: flags, fh, size: offset, mode, ..Default::default() };
                let mtime = end.cast_signed();
                (node, plain(SetattrIn { mtime, mtimensec: size, uid: size, ..new }.as_bytes()))
            }
            Symlink => (node, twice(&[])),
            Mknod => (node, named([mode, 0, 0, 0].as_bytes())),
            Mkdir => (node, named([mode, 0].as_bytes())),
            Link => (node, named(other.as_bytes())),
            Rename => (node, twice(other.as_bytes())),
            Rename2 => (node, twice([other, (flags % 5).into()].as_bytes())),
            Open => (node, plain([flags, 0].as_bytes())),
            Create => (node, named([flags, mode, 0, 0].as_bytes())),
            Read | Readdir | Readdirplus => (opened, plain(transfer.as_bytes())),
            Write => (opened, twice(TransferIn { size: size % 8, ..transfer }.as_bytes())),
            // The length is small, so that the disk does not fill up.
            Fallocate => (opened, plain([fh, offset, end % 65_536, (flags % 4).into()].as_bytes())),
            Lseek => (opened, plain([fh, offset, (flags % 5).into()].as_bytes())),
            Fsync | Fsyncdir | Flush | Release | Releasedir => {
                (opened, plain([fh, flags.into(), (mode % 3).into()].as_bytes()))
            }
            Getlk | Setlk | Setlkw => {
                let lock = FileLock { start: offset, end, kind: (fields.flags % 3).into(), pid: 1 };
                let owner = (mode % 3).into();
                let request = LockIn { fh, owner, lock, lock_flags: mode % 2, padding: 0 };
                (opened, plain(request.as_bytes()))
            }
        };
        self.send(opcode as u32, node, &arguments, length, room);
    }
}

/// The path, the ctime and the size of everything at and below `path`.
fn fingerprint(path: &Path) -> Vec<(PathBuf, i64, i64, u64)> {
    let file = path.symlink_metadata().unwrap();
    let mut found = vec![(path.into(), file.ctime(), file.ctime_nsec(), file.len())];
    if file.is_dir() {
        found
            .extend(path.read_dir().unwrap().flat_map(|entry| fingerprint(&entry.unwrap().path())));
    }
    found
}

/// Checks that a tree has no device node and no setuid file, and makes its folders removable.
fn check_unprivileged(path: &Path) {
    let file = path.symlink_metadata().unwrap();
    if file.is_dir() {
        fs::set_permissions(path, Permissions::from_mode(0o700)).unwrap();
        path.read_dir().unwrap().for_each(|entry| check_unprivileged(&entry.unwrap().path()));
    } else {
        assert!(!file.file_type().is_char_device() && !file.file_type().is_block_device());
        assert_eq!(file.mode() & 0o6000, 0);
    }
}

/// Runs a script of [`Step`]s against a writable folder, a read-only one and a single file. Nothing
/// may panic or hang, show or change what is outside the volumes, change the read-only one, or make
/// a privileged file. Returns the opcodes of the requests that have succeeded.
pub fn fuse(input: &[u8]) -> Vec<Opcode> {
    let Some(((), steps)) = crate::script::<(), Step>(input) else { return Vec::new() };
    // A disk would make each `fsync` slow.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = |path: &str| folder.path().join(path);
    for volume in ["rw", "ro"].map(path) {
        fs::create_dir_all(volume.join("folder")).unwrap();
        fs::write(volume.join("file"), "shared").unwrap();
        symlink("../outside", volume.join("link")).unwrap();
    }
    fs::write(path("single"), "shared").unwrap();
    fs::create_dir_all(path("outside").join(SECRET)).unwrap();
    fs::write(path("outside/file"), SECRET).unwrap();
    let protected = || ["ro", "outside"].map(|name| fingerprint(&path(name)));
    let before = protected();

    let volume =
        |name: &str| Volume { host: path(name), guest: name.into(), is_read_only: name == "ro" };
    let volumes = Volumes::open(&["rw", "ro", "single"].map(volume)).unwrap();
    let waits = volumes.lock_waits();
    let options = Options { size: RAM_BYTES.into(), backing: Backing::Small, ..Options::default() };
    let ram = Arc::new(GuestRam::new(options).unwrap());
    let device = share::device(volumes, Arc::clone(&ram), &IoStatus::default());
    let driver = Driver::new(ram, device, Notifiers::new().unwrap());
    let mut guest =
        Guest { driver, waits, nodes: vec![ROOT_ID], handles: Vec::new(), succeeded: Vec::new() };

    guest.mount();
    for step in steps {
        match step {
            Step::Requests(requests) => {
                requests.iter().for_each(|fields| guest.request(fields, usize::MAX, REPLY_BYTES));
            }
            Step::Cut(fields, length, room) => guest.request(&fields, length.into(), room.into()),
            Step::Raw { opcode, .. } if u32::from(opcode % 64) == Opcode::Fallocate as u32 => {}
            Step::Raw { opcode, node, arguments } => {
                // Only the paths in `NAMES` are known to stay in the temporary folder.
                let arguments = arguments.map(|byte| if byte == b'/' { 0 } else { byte });
                let node = choose(&guest.nodes, node);
                guest.send((opcode % 64).into(), node, &arguments, usize::MAX, REPLY_BYTES);
            }
            Step::HostRenames(from, to) if !path("rw/folder").is_symlink() => {
                let [from, to] = [from, to].map(|choice| path("rw").join(one_of(&PATHS, choice)));
                // The file may not exist, or may not fit in its new place.
                let _ = fs::rename(from, to);
            }
            Step::HostRenames(..) => {}
            Step::Interrupt => guest.waits.interrupt(0),
            Step::Wait(millis) => guest.driver.serve(millis),
        }
    }

    assert_eq!(guest.driver.get(VIRTIO_MMIO_STATUS), 0xf, "the device has stopped");
    guest.driver.start(0);
    guest.require(Opcode::Lookup, ROOT_ID, b"0\0");
    assert_eq!(protected(), before);
    assert_eq!(folder.path().read_dir().unwrap().count(), 4);
    check_unprivileged(folder.path());
    guest.succeeded
}
