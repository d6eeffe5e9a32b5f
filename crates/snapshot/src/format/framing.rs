//! The header of a state file, and the trailer of a memory file.

use std::collections::HashSet;

use anyhow::{Context, anyhow, bail, ensure};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::v2::Snapshot;
use super::{migrate, parse};

/// The format that this release writes. It reads every format up to this one.
pub const VERSION: u32 = 2;
const STATE_MAGIC: [u8; 8] = *b"EBBSTATE";
const MEMORY_MAGIC: [u8; 8] = *b"EBBMEMRY";
/// The high bytes of the magic number in Firecracker's state files on x86-64. Its releases differ
/// in the low bytes, and in where in the first 16 bytes they put the number.
const FIRECRACKER_MAGIC: [u8; 6] = [0x64, 0x86, 0x84, 0x19, 0x10, 0x07];
pub const TRAILER_BYTES: usize = 24;
/// Enough for the bitmap of ballooned pages of a 1 TiB guest whose balloon is scattered.
pub const MAX_STATE_BYTES: u64 = 256 << 20;
const REMEDY: &str = "take the snapshot again, or fetch another copy";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    crc32: U32,
    length: U64,
}

/// Puts the header in front of the JSON of a state file of that format.
pub fn frame(version: u32, json: &[u8]) -> Vec<u8> {
    let header = Header {
        magic: STATE_MAGIC,
        version: version.into(),
        crc32: crc32fast::hash(json).into(),
        length: (json.len() as u64).into(),
    };
    [header.as_bytes(), json].concat()
}

/// Checks the header and the checksum of a state file, and returns its format and its JSON.
pub fn unframe(bytes: &[u8]) -> anyhow::Result<(u32, &[u8])> {
    if bytes.windows(FIRECRACKER_MAGIC.len()).take(8).any(|window| window == FIRECRACKER_MAGIC) {
        bail!("it is Firecracker's, and ebb loads only its own snapshots; take it again under ebb");
    }
    ensure!(
        STATE_MAGIC.starts_with(&bytes[..bytes.len().min(STATE_MAGIC.len())]),
        "it is not a state file of ebb's; check the path"
    );
    let (header, json) =
        Header::read_from_prefix(bytes).map_err(|_| anyhow!("it is truncated; {REMEDY}"))?;
    let version = header.version.get();
    let length = header.length.get();
    ensure!(
        version <= VERSION,
        "it has format version {version}, and this ebb reads up to {VERSION}; upgrade ebb"
    );
    ensure!(
        json.len() as u64 >= length,
        "it is truncated, with {} of {length} bytes of state; {REMEDY}",
        json.len()
    );
    ensure!(
        version > 0 && json.len() as u64 == length && crc32fast::hash(json) == header.crc32.get(),
        "it is corrupt: its checksum is wrong; {REMEDY}"
    );
    Ok((version, json))
}

impl Snapshot {
    /// The bytes of the state file, in the present format.
    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        Ok(frame(VERSION, &serde_json::to_vec(self).context("cannot encode the guest's state")?))
    }

    /// Reads the bytes of a state file of any format, and migrates them to the present one.
    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        const INVALID: &str = "its contents are not valid";
        let snapshot: Self = match unframe(bytes)? {
            (1, json) => migrate::from_v1(parse(json).context(INVALID)?)?,
            (_, json) => parse(json).context(INVALID)?,
        };
        ensure!(
            snapshot.init_version.is_none() || !snapshot.machine.config.pmem.is_empty(),
            "it is of a guest that runs an image, but has no root image"
        );
        let mut ids = HashSet::new();
        for (id, _) in snapshot.machine.config.images() {
            ensure!(ids.insert(id.clone()), "it has two devices with the ID {id}");
        }
        Ok(snapshot)
    }

    /// The offset and the bytes of the trailer, which follows the guest's RAM in the memory file.
    pub fn memory_trailer(&self) -> (u64, Vec<u8>) {
        (self.machine.config.memory.size, [&MEMORY_MAGIC[..], &self.id].concat())
    }
}
