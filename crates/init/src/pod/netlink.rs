//! Requests to the kernel's routing socket. The netlink crates need the standard library, which the
//! init lacks.

use alloc::vec;
use alloc::vec::Vec;

use rustix::fd::OwnedFd;
use rustix::io::{Errno, Result, read, write};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// The flags of a request that makes something new.
pub const CREATE: u16 = 0x400 | APPEND;
/// The flags of a request that makes something new, and fails if its place is taken.
pub const CREATE_ONLY: u16 = 0x400 | 0x200;
const APPEND: u16 = 0x800;
const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const DUMP: u16 = 0x300;

/// The two kinds of message that end a reply, each with an error number.
const ERROR: u16 = 2;
const DONE: u16 = 3;
const HEADER_BYTES: usize = 16;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
/// The upper bits of an attribute's type are flags.
const TYPE_MASK: u16 = 0x3fff;
/// The kernel fills a datagram only as far as the reader's buffer goes, if that has this size.
const BUFFER_BYTES: usize = 8192;

/// A routing socket, for the network namespace in which it was opened.
pub struct Socket(OwnedFd);

impl Socket {
    /// Opens a socket in the calling thread's namespace.
    pub fn open() -> Result<Self> {
        socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).map(Self)
    }

    /// Sends a request, and returns once it has been carried out.
    pub fn change(&self, kind: u16, flags: u16, body: &[u8]) -> Result<()> {
        self.exchange(kind, flags | ACKNOWLEDGE, body).map(drop)
    }

    /// Returns the body of each message that lists something of this kind.
    pub fn list(&self, kind: u16, body: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.exchange(kind, DUMP, body)
    }

    fn exchange(&self, kind: u16, flags: u16, body: &[u8]) -> Result<Vec<Vec<u8>>> {
        let length = u32::try_from(HEADER_BYTES + body.len()).or(Err(Errno::MSGSIZE))?;
        let fields = [kind, flags | REQUEST].map(u16::to_ne_bytes);
        write(&self.0, &[&length.to_ne_bytes(), fields.as_flattened(), &[0; 8], body].concat())?;
        let mut bodies = Vec::new();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let received = read(&self.0, &mut buffer[..])?;
            let mut rest = &buffer[..received];
            while !rest.is_empty() {
                let length = word(rest, 0) as usize;
                let body = rest.get(HEADER_BYTES..length).ok_or(Errno::BADMSG)?;
                match (half_word(rest, 4), word(body, 0).cast_signed()) {
                    (ERROR | DONE, 0..) => return Ok(bodies),
                    (ERROR | DONE, error) => return Err(Errno::from_raw_os_error(-error)),
                    _ => bodies.push(body.into()),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// The 32-bit number at this offset, or 0 if the bytes end before that.
pub fn word(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |&word| u32::from_ne_bytes(word))
}

/// Like [`word`], for a 16-bit number.
pub fn half_word(bytes: &[u8], offset: usize) -> u16 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |&half| u16::from_ne_bytes(half))
}

/// Encodes an attribute. The value may itself be attributes.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(ATTRIBUTE_HEADER_BYTES + value.len()).unwrap_or(u16::MAX);
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The type and the value of each attribute in `bytes`.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    core::iter::from_fn(move || {
        let length = usize::from(half_word(bytes, 0));
        let found = (half_word(bytes, 2) & TYPE_MASK, bytes.get(ATTRIBUTE_HEADER_BYTES..length)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(found)
    })
}

/// The value of the attribute of this type, if there is one.
pub fn find(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(found, _)| found == kind).map(|(_, value)| value)
}
