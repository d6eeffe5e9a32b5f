//! The messages between the host and ebb's init, which is the first process of a guest that runs an image.
//!
//! The host connects to vsock port [`PORT`] and sends one [`Request`]. The init answers [`Reply::Done`] or
//! [`Reply::Failed`]. After a [`Request::Run`], [`Input`] and [`Reply`] messages flow until the command exits. Each
//! message is its length in four little-endian bytes, and then its postcard encoding.
//!
//! A snapshot keeps the init that it was taken with, so the host must work with the init of every
//! release. The protocol therefore has a [`Version`], which snapshots record. The messages may only
//! grow: by a new last variant, or by a new field at the very end of a request, which an older init
//! does not read. Each such addition is a [`Feature`] of a new version.

#![no_std]

extern crate alloc;

mod version;

use alloc::string::String;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr};
use core::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::version::{Feature, Version};

/// The vsock port that the init listens on.
pub const PORT: u32 = 1;
/// The most data in one message.
pub const CHUNK_BYTES: usize = 64 << 10;
/// The most input that may be on its way to a command. So the init can always read on to the next signal.
pub const INPUT_WINDOW: usize = 4 * CHUNK_BYTES;
/// The limit on a [`Request`], which is above Linux's on a command's arguments and environment.
pub const MAX_REQUEST_BYTES: usize = 3 << 20;
/// The limit on any other message.
pub const MAX_MESSAGE_BYTES: usize = 2 * CHUNK_BYTES;

/// The exit status when ebb itself has failed. These three are those of `docker run`.
pub const OWN_FAILURE: u8 = 125;
/// The exit status for a command that exists and cannot be run.
pub const CANNOT_RUN: u8 = 126;
/// The exit status for a command that does not exist.
pub const NOT_FOUND: u8 = 127;

/// What a connection is for.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Finishes the boot, or gives a clone its identity. Until then, the init hangs up on requests for commands and trims.
    ///
    /// The connection stays open for [`Reply::HasCommand`] and [`Reply::Ended`]. An init without
    /// [`Feature::ReportEnding`] closes it.
    SetUp(Setup),
    /// Starts a command.
    Run(Run),
    /// Drops the page cache and compacts memory. Single pages are reported until the connection closes.
    Trim,
    /// Sends every process `SIGTERM`, gives them time to end, and then goes on as for [`Self::Kill`].
    ShutDown,
    /// Kills every process, unmounts the disks, and powers off. This needs [`Feature::Kill`].
    Kill,
}

/// A guest's identity.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// The guest's host name.
    pub hostname: String,
    /// The time since the Unix epoch, for a clock that has to be set.
    pub time: Option<Duration>,
    /// What each command starts from. A clone gets `None`, and keeps what it has.
    pub defaults: Option<Context>,
    /// The addresses and prefix lengths of `eth0`, `eth1` and so on.
    pub addresses: Vec<(Ipv4Addr, u8)>,
    /// The default route.
    pub gateway: Option<Ipv4Addr>,
    /// The servers for `/etc/resolv.conf`.
    pub nameservers: Vec<IpAddr>,
    /// Random bytes to reseed the kernel with. Not every kernel does that by itself in a clone.
    pub seed: [u8; 32],
    /// Whether the scratch disk outlives the guest, and so must be written out like any other.
    pub keeps_scratch: bool,
}

/// What a command runs with. An empty field keeps the default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Context {
    /// `NAME=VALUE` pairs. The last of each name counts.
    pub environment: Vec<Vec<u8>>,
    /// `USER[:GROUP]`, by name or number.
    pub user: String,
    /// The working directory.
    pub directory: Vec<u8>,
}

/// A command to start.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Run {
    /// The program and its arguments.
    pub arguments: Vec<Vec<u8>>,
    /// What it has on top of the guest's defaults.
    pub context: Context,
    /// With this, its standard input and output are a pseudo-terminal.
    pub terminal: Option<WindowSize>,
    /// Whether its standard error is that terminal too.
    pub has_error_on_terminal: bool,
    /// Whether the guest ends with it. Such a command outlives its connection, and then writes to the console.
    pub is_main: bool,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// What the host sends to a running command.
#[derive(Serialize, Deserialize)]
pub enum Input {
    /// Bytes for its standard input, within [`INPUT_WINDOW`].
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The end of its standard input. This is also the answer to [`Reply::Ended`].
    End,
    /// A signal for its process group.
    Signal(i32),
    /// Its terminal's new size.
    Resize(WindowSize),
}

/// What the init sends. All of it is guest-controlled.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The request has been carried out, or the command has started.
    Done,
    /// It has not.
    Failed {
        /// The exit status for that.
        status: u8,
        /// The cause.
        message: String,
    },
    /// Bytes of the command's standard output.
    Output(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Bytes of its standard error.
    Error(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of input have left the window.
    Consumed(usize),
    /// Its exit status, or 128 plus the signal that ended it.
    Exited(u8),
    /// The kernel's line about a process that the OOM killer has ended. It comes just before the exit status.
    OutOfMemory(String),
    /// This guest is a clone of one that had a main command.
    HasCommand,
    /// The disks are written out, and the guest powers off once the host has answered.
    Ended(Ended),
}

/// How the guest's first main command has ended. A clone has no other connection to the command that was saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    /// As in [`Reply::Exited`]. `None` if there was no command, or if it was killed as the guest ended.
    pub status: Option<u8>,
    /// As in [`Reply::OutOfMemory`].
    pub out_of_memory: Option<String>,
}

/// A message that is too long, or is not of the expected type.
#[derive(Debug, PartialEq)]
pub struct Garbled;

/// The bytes of a message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_allocvec(message).expect("every sequence has a known length");
    [&u32::try_from(body.len()).unwrap_or(u32::MAX).to_le_bytes()[..], &body].concat()
}

/// Takes the first message out of `received`, if all of it is there.
pub fn decode<T: DeserializeOwned>(
    received: &mut Vec<u8>,
    limit: usize,
) -> Result<Option<T>, Garbled> {
    let Some((&length, rest)) = received.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(length) as usize;
    if length > limit {
        return Err(Garbled);
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let message = postcard::from_bytes(body).map_err(|_| Garbled)?;
    received.drain(..size_of::<u32>() + length);
    Ok(Some(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_it_is_whole() {
        let mut received = Vec::new();
        let bytes = encode(&Reply::Output(b"hi".into()));
        assert_eq!(bytes, b"\x04\0\0\0\x02\x02hi");
        for byte in bytes {
            assert_eq!(decode::<Reply>(&mut received, 4), Ok(None));
            received.push(byte);
        }
        received.push(9);
        assert_eq!(decode(&mut received, 4), Ok(Some(Reply::Output(b"hi".into()))));
        assert_eq!(received, [9]);
    }

    /// An init of version 1 reads these bytes, up to the two last fields of the set-up.
    #[test]
    fn the_requests_of_version_1_keep_their_encoding() {
        let context = Context {
            environment: alloc::vec![b"A=1".into()],
            user: "u".into(),
            directory: b"/d".into(),
        };
        let context_bytes = b"\x01\x03A=1\x01u\x02/d";
        let setup = Setup {
            hostname: "h".into(),
            time: Some(Duration::new(5, 6)),
            defaults: Some(context.clone()),
            addresses: alloc::vec![(Ipv4Addr::new(10, 0, 0, 2), 24)],
            gateway: Some(Ipv4Addr::new(10, 0, 0, 1)),
            nameservers: alloc::vec![Ipv4Addr::new(10, 0, 0, 3).into()],
            seed: [7; 32],
            keeps_scratch: true,
        };
        let network = b"\x01\x0a\0\0\x02\x18\x01\x0a\0\0\x01\x01\0\x0a\0\0\x03";
        let run = Run {
            arguments: alloc::vec![b"ls".into()],
            context,
            terminal: Some(WindowSize { rows: 24, columns: 80 }),
            has_error_on_terminal: false,
            is_main: true,
        };
        let cases: [(Request, &[&[u8]]); 4] = [
            (
                Request::SetUp(setup),
                &[b"\0\x01h\x01\x05\x06\x01", context_bytes, network, &[7; 32], b"\x01"],
            ),
            (Request::Run(run), &[b"\x01\x01\x02ls", context_bytes, b"\x01\x18\x50\0\x01"]),
            (Request::Trim, &[b"\x02"]),
            (Request::ShutDown, &[b"\x03"]),
        ];
        for (request, parts) in cases {
            assert_eq!(encode(&request)[size_of::<u32>()..], parts.concat());
        }
    }

    #[test]
    fn a_false_length_is_refused_before_anything_is_allocated() {
        for bytes in
            [&b"\xff\xff\xff\xff"[..], b"\x06\0\0\0\x02\xff\xff\xff\xff\x0f", b"\x01\0\0\0\x7f"]
        {
            assert_eq!(decode::<Reply>(&mut bytes.into(), MAX_MESSAGE_BYTES), Err(Garbled));
        }
    }
}
