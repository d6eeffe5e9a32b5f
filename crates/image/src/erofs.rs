//! Making a store into an EROFS file system, by adding a tree's metadata after its data.
//!
//! Files are uncompressed and start on a block boundary, which lets the guest map them straight
//! from pmem with DAX. Small folders and symbolic links are stored inline, right after their
//! inodes.

use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};

use crate::errors::CacheWriteError;
use crate::little_endian::little_endian;
use crate::store::{BLOCK, Store};
use crate::tree::{Kind, Node, NodeId, ROOT, Tree};

const BLOCK_BYTES: usize = 4096;
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number (EROFS's nid) is its offset in the metadata area, in units of this.
const SLOT_BYTES: usize = 32;
const INODE_BYTES: usize = 64;
const DIRENT_BYTES: usize = 12;
const XATTR_HEADER_BYTES: usize = 12;
/// The `i_format` of an extended inode whose data is in blocks (`EROFS_INODE_FLAT_PLAIN`).
const IN_BLOCKS: u16 = 1;
/// The `i_format` of an extended inode whose data follows it (`EROFS_INODE_FLAT_INLINE`).
const INLINE: u16 = 1 | 2 << 1;

/// An extended attribute is stored as the index of a well-known prefix, and the rest of its name.
struct XattrPrefix {
    text: &'static [u8],
    index: u8,
}

impl XattrPrefix {
    /// Returns `None` for an attribute that is left out of the image. Those include `trusted.*`,
    /// which overlayfs would act on, and the security labels of the host that made the archive.
    fn of(name: &[u8]) -> Option<Self> {
        let (text, index) = match name {
            _ if name.starts_with(b"user.") => (&b"user."[..], 1),
            b"system.posix_acl_access" => (&b"system.posix_acl_access"[..], 2),
            b"system.posix_acl_default" => (&b"system.posix_acl_default"[..], 3),
            b"security.capability" => (&b"security."[..], 6),
            _ => return None,
        };
        Some(Self { text, index })
    }
}

/// Where a node is in the file system.
#[derive(Clone, Copy, Default)]
struct Placement {
    parent: NodeId,
    /// The link count. It is 0 for a node that cannot be reached from the root.
    links: u32,
    /// The offset of the node's inode in the metadata area.
    offset: usize,
}

/// Drops the data of unreachable files from `store`, and then writes the inodes, the folders and
/// the superblock. The first 16 bytes of `uuid` become the file system's UUID.
pub fn finish(mut tree: Tree, store: &mut Store, uuid: &[u8]) -> anyhow::Result<()> {
    let (order, mut placements) = count_links(&tree);
    let live_nodes =
        tree.nodes.iter_mut().zip(&placements).filter(|(_, placement)| placement.links > 0);
    let live_extents = live_nodes.filter_map(|(node, _)| match &mut node.kind {
        Kind::File(extent) => Some(extent),
        _ => None,
    });
    store.compact(live_extents.collect())?;

    // Folders contain inode numbers, so all of those are assigned before anything is written.
    // Number 0 is skipped, because programs take it for a deleted entry.
    let mut end = SLOT_BYTES;
    for &id in &order {
        let head = INODE_BYTES + xattrs(&tree.nodes[id])?.len();
        let contents = contents(&tree, &placements, id)?.len();
        let bytes = head + if head + contents <= BLOCK_BYTES { contents } else { 0 };
        // An inode and its inline data must not cross a block boundary.
        if end % BLOCK_BYTES + bytes > BLOCK_BYTES {
            end = end.next_multiple_of(BLOCK_BYTES);
        }
        placements[id].offset = end;
        end = (end + bytes).next_multiple_of(SLOT_BYTES);
    }
    let metadata_start = store.end;
    let mut metadata = vec![0; end];
    store.end += (end as u64).next_multiple_of(BLOCK);
    for &id in &order {
        let inode = inode(&tree, &placements, id, store)?;
        metadata[placements[id].offset..][..inode.len()].copy_from_slice(&inode);
    }

    let root = u16::try_from(placements[ROOT].offset / SLOT_BYTES)?;
    let checksum = 0_u32;
    let features = 0_u32;
    let block_bits = 12_u16;
    let build_time = [0_u8; 12];
    let superblock = [
        &little_endian![MAGIC, checksum, features, block_bits, root, order.len() as u64][..],
        &build_time,
        &little_endian![block(store.end)?, block(metadata_start)?, 0_u32],
        &uuid[..16],
    ];
    store.file.write_all_at(&metadata, metadata_start).map_err(CacheWriteError)?;
    store.file.write_all_at(&superblock.concat(), SUPERBLOCK_OFFSET).map_err(CacheWriteError)?;
    Ok(store.seal()?)
}

fn block(offset: u64) -> anyhow::Result<u32> {
    u32::try_from(offset / BLOCK).context("it is larger than EROFS allows")
}

/// Walks the tree breadth first. Returns the reachable nodes in that order, which keeps the
/// children of a folder together, and the parent and link count of every node.
fn count_links(tree: &Tree) -> (Vec<NodeId>, Vec<Placement>) {
    let mut order = vec![ROOT];
    let mut placements = vec![Placement::default(); tree.nodes.len()];
    let mut next = 0;
    placements[ROOT].links = 2;
    while let Some(&folder) = order.get(next) {
        next += 1;
        for child in
            tree.nodes[folder].children().into_iter().flat_map(|children| children.values())
        {
            if placements[child.id].links == 0 {
                order.push(child.id);
            }
            // A folder's `.` and `..` are links too.
            let is_folder = u32::from(tree.nodes[child.id].is_folder());
            placements[child.id].parent = folder;
            placements[child.id].links += 1 + is_folder;
            placements[folder].links += is_folder;
        }
    }
    (order, placements)
}

/// The `S_IFMT` bits of a node, and its type in a folder's entry.
fn types(node: &Node) -> (u32, u16) {
    match node.kind {
        Kind::File(_) => (libc::S_IFREG, 1),
        Kind::Folder(_) => (libc::S_IFDIR, 2),
        Kind::Special { format: format @ libc::S_IFCHR, .. } => (format, 3),
        Kind::Special { format: format @ libc::S_IFBLK, .. } => (format, 4),
        Kind::Special { format, .. } => (format, 5),
        Kind::Symlink(_) => (libc::S_IFLNK, 7),
    }
}

/// Encodes an inode with its extended attributes and inline data. The contents of a folder or a
/// link that do not fit inline are appended to `store`.
fn inode(
    tree: &Tree,
    placements: &[Placement],
    id: NodeId,
    store: &mut Store,
) -> anyhow::Result<Vec<u8>> {
    let node = &tree.nodes[id];
    let xattrs = xattrs(node)?;
    let contents = contents(tree, placements, id)?;
    let is_inline =
        !contents.is_empty() && INODE_BYTES + xattrs.len() + contents.len() <= BLOCK_BYTES;
    let bytes = contents.len() as u64;
    let (bytes, location) = match node.kind {
        Kind::File(extent) => {
            (extent.bytes, if extent.bytes == 0 { 0 } else { block(extent.start)? })
        }
        Kind::Special { major, minor, .. } => {
            // This is the encoding of Linux's `new_encode_dev`.
            (0, minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12)
        }
        _ if is_inline => (bytes, 0),
        _ => (bytes, block(store.add(&contents[..], bytes)?.start)?),
    };
    // `i_xattr_icount` counts the header as one, and then each 4 bytes of entries.
    let xattr_count =
        xattrs.len().checked_sub(XATTR_HEADER_BYTES).map_or(0, |entries| entries / 4 + 1);
    let attributes = &node.attributes;
    let fields = little_endian![
        if is_inline { INLINE } else { IN_BLOCKS },
        u16::try_from(xattr_count).context("a file has over 256 KiB of extended attributes")?,
        types(node).0 | attributes.mode,
        bytes,
        location,
        u32::try_from(id)?,
        attributes.uid,
        attributes.gid,
        attributes.modified.seconds,
        attributes.modified.nanoseconds,
        placements[id].links,
        0_u128,
    ];
    Ok([fields, xattrs, if is_inline { contents } else { Vec::new() }].concat())
}

/// Encodes a node's extended attributes. The result is empty if none of them is kept.
fn xattrs(node: &Node) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &node.attributes.extended {
        let Some(prefix) = XattrPrefix::of(name) else { continue };
        ensure!(!name.contains(&0), "an extended attribute has a NUL byte in its name");
        let name = &name[prefix.text.len()..];
        ensure!(
            name.len() <= u8::MAX.into() && value.len() <= u16::MAX.into(),
            "an extended attribute is longer than Linux allows"
        );
        // A header of zeros comes before the first entry.
        bytes.resize(bytes.len().max(XATTR_HEADER_BYTES), 0);
        let name_length = u8::try_from(name.len())?;
        let value_length = u16::try_from(value.len())?;
        bytes.extend(little_endian![name_length, prefix.index, value_length]);
        bytes.extend(name);
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

/// Returns a symbolic link's target, or a folder's blocks. Each block has its entries, sorted by
/// name, followed by their names.
fn contents(tree: &Tree, placements: &[Placement], id: NodeId) -> anyhow::Result<Vec<u8>> {
    let children = match &tree.nodes[id].kind {
        Kind::Folder(children) => children,
        Kind::Symlink(target) => return Ok(target.clone()),
        _ => return Ok(Vec::new()),
    };
    let mut entries: Vec<(&[u8], NodeId)> =
        children.iter().map(|(name, child)| (&name[..], child.id)).collect();
    entries.extend([(&b"."[..], id), (b"..", placements[id].parent)]);
    entries.sort_unstable();
    let mut bytes = Vec::new();
    let mut left = &entries[..];
    while !left.is_empty() {
        let mut used = 0;
        let fits = left.iter().take_while(|(name, _)| {
            used += DIRENT_BYTES + name.len();
            used <= BLOCK_BYTES
        });
        let (in_block, rest) = left.split_at(fits.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
        let mut name_offset = in_block.len() * DIRENT_BYTES;
        for &(name, id) in in_block {
            let number = (placements[id].offset / SLOT_BYTES) as u64;
            bytes.extend(little_endian![
                number,
                u16::try_from(name_offset)?,
                types(&tree.nodes[id]).1
            ]);
            name_offset += name.len();
        }
        bytes.extend(in_block.iter().flat_map(|(name, _)| *name));
        left = rest;
    }
    Ok(bytes)
}
