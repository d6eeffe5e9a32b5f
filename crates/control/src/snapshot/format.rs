//! The framing of a state file, and the trailer of a memory file.

use anyhow::{Context, anyhow, bail, ensure};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Snapshot;

/// The version of the state file that this release writes. It reads every one up to that.
pub const FORMAT_VERSION: u32 = 1;
const STATE_MAGIC: [u8; 8] = *b"EBBSTATE";
const MEMORY_MAGIC: [u8; 8] = *b"EBBMEMRY";
/// Firecracker's files have this on x86-64, at the start or just after it. Older releases put a version in its low bits.
const FIRECRACKER_MAGIC: [u8; 6] = [0x64, 0x86, 0x84, 0x19, 0x10, 0x07];
pub const TRAILER_BYTES: usize = 24;
/// Enough for the ledger of a 1 TiB guest with a scattered balloon.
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

pub fn trailer(id: [u8; 16]) -> Vec<u8> {
    [&MEMORY_MAGIC[..], &id].concat()
}

impl Snapshot {
    /// The bytes of its state file.
    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        Ok(Self::frame(&serde_json::to_vec(self).context("cannot encode the guest's state")?))
    }

    /// Puts the header in front of a state file's JSON.
    pub fn frame(body: &[u8]) -> Vec<u8> {
        let crc32 = crc32fast::hash(body).into();
        let length = (body.len() as u64).into();
        [
            Header { magic: STATE_MAGIC, version: FORMAT_VERSION.into(), crc32, length }.as_bytes(),
            body,
        ]
        .concat()
    }

    /// Reads and checks the bytes of a state file.
    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        if bytes.windows(FIRECRACKER_MAGIC.len()).take(8).any(|window| window == FIRECRACKER_MAGIC)
        {
            bail!(
                "it is Firecracker's, and ebb loads only its own snapshots; take it again under ebb"
            );
        }
        ensure!(
            STATE_MAGIC.starts_with(&bytes[..bytes.len().min(STATE_MAGIC.len())]),
            "it is not a state file of ebb's; check the path"
        );
        let (header, body) =
            Header::read_from_prefix(bytes).map_err(|_| anyhow!("it is truncated; {REMEDY}"))?;
        let version = header.version.get();
        let length = header.length.get();
        ensure!(
            version <= FORMAT_VERSION,
            "it has format version {version}, and this ebb reads up to {FORMAT_VERSION}; upgrade ebb"
        );
        ensure!(
            body.len() as u64 >= length,
            "it is truncated, with {} of {length} bytes of state; {REMEDY}",
            body.len()
        );
        ensure!(
            version > 0
                && body.len() as u64 == length
                && crc32fast::hash(body) == header.crc32.get(),
            "it is corrupt: its checksum is wrong; {REMEDY}"
        );
        let snapshot: Self = crate::json::parse(body).context("its contents are not valid")?;
        snapshot
            .clone_config()
            .machine
            .check()
            .map_err(anyhow::Error::msg)
            .context("its machine is not valid")?;
        ensure!(snapshot.has_consistent_images(), "its images do not match its configuration");
        Ok(snapshot)
    }
}
