//! The messages between the host and ebb's init, which is the first process of a guest that runs an
//! image.
//!
//! The host connects to vsock port [`PORT`] and sends one [`Request`]. The init answers
//! [`Reply::Done`] or [`Reply::Failed`]. After a [`Request::Run`], [`Input`] and [`Reply`] messages
//! flow until the command exits. Each message is its length in four little-endian bytes, and then
//! its postcard encoding.
//!
//! A snapshot keeps the init that it was taken with, so the host must work with the init of every
//! release. The protocol therefore has a [`Version`], which snapshots record. The messages may only
//! grow: by a new last variant, or by a new field at the very end of a request, which an older init
//! does not read. Each such addition is a [`Feature`] of a new version.

#![no_std]

extern crate alloc;

pub mod pod;
pub mod tree;
mod version;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr};
use core::ops::Range;
use core::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::version::{Feature, Version};

/// The vsock port that the init listens on.
pub const PORT: u32 = 1;
/// The most data in one message.
pub const CHUNK_BYTES: usize = 64 << 10;
/// The most input that the host may send before a [`Reply::Consumed`]. The init can buffer this
/// much, so a signal never waits behind input that the command does not read.
pub const INPUT_WINDOW: usize = 4 * CHUNK_BYTES;
/// The most that is read from a stream after its command has exited, which is the limit on a pipe's
/// capacity. Reading to the end could take for ever, if the command has left a process behind that
/// keeps writing.
pub const MAX_DRAIN_BYTES: usize = 1 << 20;
/// The limit on a [`Request`], which is above Linux's on a command's arguments and environment.
pub const MAX_REQUEST_BYTES: usize = 3 << 20;
/// The limit on any other message.
pub const MAX_MESSAGE_BYTES: usize = 2 * CHUNK_BYTES;

/// How long the job gets to end after it is asked to, unless the user has chosen a time. This
/// matches `docker stop`.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// The exit status when ebb itself has failed. This status and the next two match `docker run`.
pub const OWN_FAILURE: u8 = 125;
/// The exit status for a command that exists and cannot be run.
pub const CANNOT_RUN: u8 = 126;
/// The exit status for a command that does not exist.
pub const NOT_FOUND: u8 = 127;

/// The first message on a connection, which says what the connection is for.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Finishes the boot, or gives a clone its own identity. Until the first set-up, the init hangs
    /// up on [`Self::Run`] and [`Self::Trim`].
    ///
    /// The connection stays open for [`Reply::HasCommand`] and [`Reply::Ended`]. An init without
    /// [`Feature::ReportEnding`] closes it.
    SetUp(Box<Setup>),
    /// Starts a command.
    Run(Run),
    /// Drops the page cache and compacts memory. Until the connection closes, free page reporting
    /// covers even single pages.
    Trim,
    /// Like [`Self::Stop`], with [`DEFAULT_GRACE`]. An init without [`Feature::StopGrace`] sends
    /// `SIGTERM` to every process.
    ShutDown,
    /// Kills every process, unmounts the disks, and powers off. This needs [`Feature::Kill`].
    Kill,
    /// Sends the main command its stop signal, or every process `SIGTERM` if there is no main
    /// command. When that has ended, or after this time, goes on as for [`Self::Kill`]. This needs
    /// [`Feature::StopGrace`].
    Stop(Duration),
    /// Sends the tree at this path as [`Reply::Item`]s. This needs [`Feature::Copy`].
    CopyOut(Vec<u8>),
    /// Writes the tree that follows as [`Input::Item`]s, and then answers [`Reply::Done`] again. This
    /// needs [`Feature::Copy`].
    CopyIn {
        /// The path in the guest.
        destination: Vec<u8>,
        /// The name of the source, from [`tree::name_of`].
        name: Option<Vec<u8>>,
    },
    /// Succeeds if the thread with this ID has a signal to handle. virtio-fs cannot tell the host
    /// that a wait for a lock has been interrupted, so the host asks.
    HasSignal(u32),
    /// Readies a guest that has not been set up to be saved as a template. [`Reply::KernelText`]
    /// follows the answer.
    BecomeTemplate,
    /// Until the connection closes, the guest writes its dirty pages early, and drops as much page
    /// cache as each [`Input::Written`] has added.
    DropBehind,
    /// Acts on a container, in a guest that has been set up with a [`Setup::pod`].
    Pod(pod::PodRequest),
}

/// Under [`Request::DropBehind`], the guest writes and drops its page cache in steps of this size.
pub const DROP_BEHIND_BYTES: u64 = 4 << 20;

/// A guest's identity and settings, which the host sends after a boot or a restore.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// The guest's host name.
    pub hostname: String,
    /// The time since the Unix epoch, or `None` to leave the guest's clock alone.
    pub time: Option<Duration>,
    /// The default context of every command. A clone gets `None`, and keeps the saved defaults.
    pub defaults: Option<Context>,
    /// The addresses and prefix lengths of `eth0`, `eth1` and so on.
    pub addresses: Vec<(Ipv4Addr, u8)>,
    /// The gateway for the default route.
    pub gateway: Option<Ipv4Addr>,
    /// The servers for `/etc/resolv.conf`.
    pub nameservers: Vec<IpAddr>,
    /// Random bytes to reseed the kernel with. Not every kernel does that by itself in a clone.
    pub seed: [u8; 32],
    /// Whether the scratch disk outlives the guest, and so must be written out like any other.
    pub keeps_scratch: bool,
    /// Whether a main command follows. Other commands then wait for it, so that it becomes PID 1.
    pub has_command: bool,
    /// The signal that asks the main command to end. `None` keeps the present one, which at first is
    /// `SIGTERM`.
    pub stop_signal: Option<i32>,
    /// Lines for `/etc/resolv.conf`, to follow those for the name servers.
    pub resolver_options: String,
    /// Further entries for `/etc/hosts`.
    pub hosts: Vec<(Ipv4Addr, String)>,
    /// The index of the disk with the kernel's modules, if those are to be mounted.
    pub modules_disk: Option<u8>,
    /// The volumes to mount, in this order.
    pub volumes: Vec<Volume>,
    /// How the clone of a template differs from the machine that has booted.
    pub devices: Option<DeviceChanges>,
    /// The MAC addresses of `eth0`, `eth1` and so on, for the clone of a snapshot. This needs
    /// [`Feature::ChangeMac`].
    pub macs: Vec<[u8; 6]>,
    /// If this is set, the guest is that of a pod, and has this network. It does not mount its image,
    /// and takes no name or addresses from the other fields.
    pub pod: Option<pod::network::Network>,
}

/// The devices that the clone of a template has, and its kernel has yet to find. A slot is the place
/// of a virtio device in the order of their addresses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceChanges {
    /// The size of the scratch disk, which has replaced that of the template.
    pub scratch_bytes: u64,
    /// The slots whose drivers must first let go, so that new devices get their names.
    pub unbind: Vec<u8>,
    /// The slots to probe, in this order.
    pub bind: Vec<u8>,
    /// How many pmem devices there are afterwards.
    pub pmem_count: u8,
}

/// A file or a folder that is mounted over the image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// Where its contents are.
    pub source: VolumeSource,
    /// The absolute path of its mount point.
    pub target: Vec<u8>,
}

/// Where the contents of a [`Volume`] are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum VolumeSource {
    /// In a folder of the scratch disk, which starts as a copy of what the image has there.
    Scratch,
    /// On the host.
    Shared {
        /// The volume's place among those of the virtio-fs device.
        index: usize,
        /// Whether the host refuses changes to it.
        is_read_only: bool,
    },
}

/// A command's environment, user and working directory. An empty field keeps the default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Context {
    /// `NAME=VALUE` pairs. If a name is repeated, its last value is used.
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
    /// Settings that are applied on top of [`Setup::defaults`].
    pub context: Context,
    /// If set, the command's standard input and output are a pseudo-terminal of this size.
    pub terminal: Option<WindowSize>,
    /// Whether the command's standard error is that terminal too.
    pub has_error_on_terminal: bool,
    /// Whether the guest ends when this command does. A main command keeps running if its
    /// connection closes, and its output then goes to the console.
    pub is_main: bool,
    /// Whether the command runs in the background, with `/dev/null` as its streams. The connection
    /// closes once it has started. This needs [`Feature::Detach`].
    pub is_detached: bool,
    /// Whether a main command leaves the place of PID 1 to a process of the init's.
    pub is_below_init: bool,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    /// The number of lines.
    pub rows: u16,
    /// The number of characters in a line.
    pub columns: u16,
}

/// What the host sends to a running command.
#[derive(Serialize, Deserialize)]
pub enum Input {
    /// Bytes for the command's standard input, within [`INPUT_WINDOW`].
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The end of the command's standard input. This also acknowledges [`Reply::Ended`].
    End,
    /// A signal for the command's process group. `SIGTERM` for a main command goes to that process
    /// alone, so that it can end its children in its own order.
    Signal(i32),
    /// The new size of the command's terminal.
    Resize(WindowSize),
    /// The next part of the tree of a [`Request::CopyIn`].
    Item(tree::Item),
    /// The guest has written this many more bytes to its disks. This is for a
    /// [`Request::DropBehind`].
    Written(u64),
    /// This many bytes of output have been passed on, so a process of a pod may send as many more.
    Consumed(usize),
}

/// What the init sends. All of it is guest-controlled.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The request has been carried out, or the command has started.
    Done,
    /// The request has failed, or the command could not be started.
    Failed {
        /// The exit status for ebb: [`OWN_FAILURE`], [`CANNOT_RUN`] or [`NOT_FOUND`].
        status: u8,
        /// The cause, in words for the user.
        message: String,
    },
    /// Bytes of the command's standard output.
    Output(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Bytes of the command's standard error.
    Error(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of input have been passed to the command, so the host may send as many more.
    Consumed(usize),
    /// The command's exit status, or 128 plus the number of the signal that killed it.
    Exited(u8),
    /// The kernel's line about a process that the OOM killer has ended, or for a container no text.
    /// It comes before the exit status.
    OutOfMemory(String),
    /// Follows the [`Self::Done`] of a set-up if the guest is a clone that was saved with a main
    /// command.
    HasCommand,
    /// The disks are written out, and the guest powers off once the host has answered.
    Ended(Ended),
    /// The next part of the tree of a [`Request::CopyOut`].
    Item(tree::Item),
    /// The guest physical addresses of the kernel's text, or an empty range if they are unknown.
    /// This follows the [`Self::Done`] of the first set-up in a guest that has booted for it.
    KernelText(Range<u64>),
    /// The files of a [`pod::PodRequest::Read`]. One that cannot be read is empty.
    Files(Vec<String>),
}

/// How the guest's first main command has ended. This is how the host of a clone learns the status
/// of the saved command, to which it has no connection.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    /// As in [`Reply::Exited`]. `None` if there was no command, or if it was killed as the guest
    /// ended.
    pub status: Option<u8>,
    /// As in [`Reply::OutOfMemory`].
    pub out_of_memory: Option<String>,
}

/// A message that is too long, or is not of the expected type.
#[derive(Debug, PartialEq)]
pub struct Garbled;

/// Encodes a message, with its length in front.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_allocvec(message).expect("every sequence has a known length");
    [&u32::try_from(body.len()).unwrap_or(u32::MAX).to_le_bytes()[..], &body].concat()
}

/// Removes the first message from `received` and decodes it, or returns `None` if it is still
/// incomplete. A message of more than `limit` bytes is an error.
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

    /// An init of version 1 must be able to read these bytes. It ignores the fields that later
    /// versions have added at the end of a request.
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
            ..Setup::default()
        };
        let network = b"\x01\x0a\0\0\x02\x18\x01\x0a\0\0\x01\x01\0\x0a\0\0\x03";
        let run = Run {
            arguments: alloc::vec![b"ls".into()],
            context,
            terminal: Some(WindowSize { rows: 24, columns: 80 }),
            has_error_on_terminal: false,
            is_main: true,
            is_detached: false,
            is_below_init: false,
        };
        let cases: [(Request, &[&[u8]]); 4] = [
            (
                Request::SetUp(setup.into()),
                &[b"\0\x01h\x01\x05\x06\x01", context_bytes, network, &[7; 32], b"\x01", &[0; 9]],
            ),
            (Request::Run(run), &[b"\x01\x01\x02ls", context_bytes, b"\x01\x18\x50\0\x01\0\0"]),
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
