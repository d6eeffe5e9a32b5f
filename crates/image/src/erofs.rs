//! Making a store into an EROFS file system, by adding a tree's metadata after its data.
//!
//! Files are uncompressed and start on a block, which lets the guest map them straight from pmem. Small folders and
//! symbolic links are stored beside their inodes.

use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};

use crate::errors::Unwritten;
use crate::little_endian::little_endian;
use crate::store::{BLOCK, Store};
use crate::tree::{Id, Kind, Node, ROOT, Tree};

const BLOCK_BYTES: usize = 4096;
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number is its offset in the metadata, in units of this.
const SLOT_BYTES: usize = 32;
const INODE_BYTES: usize = 64;
const DIRENT_BYTES: usize = 12;
const XATTR_HEADER_BYTES: usize = 12;
/// An inode's format: the extended form, with its data in blocks or right after it.
const IN_BLOCKS: u16 = 1;
const INLINE: u16 = 1 | 2 << 1;

/// The namespaces of extended attributes that are kept, with EROFS's index for each. `trusted.` is left out,
/// since the overlay would act on it, and so are the host's security labels.
const NAMESPACES: [(&[u8], u8, usize); 4] = [
    (b"user.", 1, 5),
    (b"system.posix_acl_access", 2, 23),
    (b"system.posix_acl_default", 3, 24),
    (b"security.capability", 6, 9),
];

/// A node that can be reached from the root.
#[derive(Clone, Copy, Default)]
struct Place {
    parent: Id,
    links: u32,
    /// The offset of its inode in the metadata.
    offset: usize,
}

/// `uuid` names the file system.
pub fn finish(mut tree: Tree, store: &mut Store, uuid: &[u8]) -> anyhow::Result<()> {
    let (order, mut places) = survey(&tree);
    let nodes = tree.nodes.iter_mut().zip(&places).filter(|(_, place)| place.links > 0);
    store.compact(
        nodes
            .filter_map(
                |(node, _)| {
                    if let Kind::File(extent) = &mut node.kind { Some(extent) } else { None }
                },
            )
            .collect(),
    )?;

    // Folders hold inode numbers, so those come first. None is 0, which programs take for a deleted entry.
    let mut end = SLOT_BYTES;
    for &id in &order {
        let head = INODE_BYTES + xattrs(&tree.nodes[id])?.len();
        let contents = contents(&tree, &places, id)?.len();
        let bytes = head + if head + contents <= BLOCK_BYTES { contents } else { 0 };
        if end % BLOCK_BYTES + bytes > BLOCK_BYTES {
            end = end.next_multiple_of(BLOCK_BYTES);
        }
        places[id].offset = end;
        end = (end + bytes).next_multiple_of(SLOT_BYTES);
    }
    let metadata_start = store.end;
    let mut metadata = vec![0; end];
    store.end += (end as u64).next_multiple_of(BLOCK);
    for &id in &order {
        let inode = inode(&tree, &places, id, store)?;
        metadata[places[id].offset..][..inode.len()].copy_from_slice(&inode);
    }

    let root = u16::try_from(places[ROOT].offset / SLOT_BYTES)?;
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
    store.file.write_all_at(&metadata, metadata_start).map_err(Unwritten)?;
    store.file.write_all_at(&superblock.concat(), SUPERBLOCK_OFFSET).map_err(Unwritten)?;
    Ok(store.seal()?)
}

fn block(offset: u64) -> anyhow::Result<u32> {
    u32::try_from(offset / BLOCK).context("it is larger than EROFS allows")
}

/// The live nodes, each folder's together, and a place for every node.
fn survey(tree: &Tree) -> (Vec<Id>, Vec<Place>) {
    let mut order = vec![ROOT];
    let mut places = vec![Place::default(); tree.nodes.len()];
    let mut next = 0;
    places[ROOT].links = 2;
    while let Some(&folder) = order.get(next) {
        next += 1;
        for child in
            tree.nodes[folder].children().into_iter().flat_map(|children| children.values())
        {
            if places[child.id].links == 0 {
                order.push(child.id);
            }
            // A folder's `.` and `..` are links too.
            let is_folder = u32::from(tree.nodes[child.id].children().is_some());
            places[child.id].parent = folder;
            places[child.id].links += 1 + is_folder;
            places[folder].links += is_folder;
        }
    }
    (order, places)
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

/// An inode, and what is stored beside it. Larger contents go to the end of `store`.
fn inode(tree: &Tree, places: &[Place], id: Id, store: &mut Store) -> anyhow::Result<Vec<u8>> {
    let node = &tree.nodes[id];
    let xattrs = xattrs(node)?;
    let contents = contents(tree, places, id)?;
    let is_inline =
        !contents.is_empty() && INODE_BYTES + xattrs.len() + contents.len() <= BLOCK_BYTES;
    let bytes = contents.len() as u64;
    let (bytes, location) = match node.kind {
        Kind::File(extent) => {
            (extent.bytes, if extent.bytes == 0 { 0 } else { block(extent.start)? })
        }
        Kind::Special { major, minor, .. } => {
            (0, minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12)
        }
        _ if is_inline => (bytes, 0),
        _ => (bytes, block(store.add(&contents[..], bytes)?.start)?),
    };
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
        places[id].links,
        0_u128,
    ];
    Ok([fields, xattrs, if is_inline { contents } else { Vec::new() }].concat())
}

fn xattrs(node: &Node) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &node.attributes.extended {
        let Some(&(_, index, prefix_bytes)) = NAMESPACES
            .iter()
            .find(|(kept, ..)| name == kept || (kept.ends_with(b".") && name.starts_with(kept)))
        else {
            continue;
        };
        ensure!(!name.contains(&0), "an extended attribute has a NUL byte in its name");
        let name = &name[prefix_bytes..];
        ensure!(
            name.len() <= u8::MAX.into() && value.len() <= u16::MAX.into(),
            "an extended attribute is longer than Linux allows"
        );
        bytes.resize(bytes.len().max(XATTR_HEADER_BYTES), 0);
        bytes.extend(
            [
                &little_endian![u8::try_from(name.len())?, index, u16::try_from(value.len())?],
                name,
                value,
            ]
            .concat(),
        );
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

/// A link's target, or a folder's blocks. Each block has its entries and then their names, in byte order.
fn contents(tree: &Tree, places: &[Place], id: Id) -> anyhow::Result<Vec<u8>> {
    let children = match &tree.nodes[id].kind {
        Kind::Folder(children) => children,
        Kind::Symlink(target) => return Ok(target.clone()),
        _ => return Ok(Vec::new()),
    };
    let mut entries: Vec<(&[u8], Id)> =
        children.iter().map(|(name, child)| (&name[..], child.id)).collect();
    entries.extend([(&b"."[..], id), (b"..", places[id].parent)]);
    entries.sort_unstable();
    let mut bytes = Vec::new();
    let mut left = &entries[..];
    while !left.is_empty() {
        let mut used = 0;
        let fits = left.iter().take_while(|(name, _)| {
            used += DIRENT_BYTES + name.len();
            used <= BLOCK_BYTES
        });
        let (these, rest) = left.split_at(fits.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
        let mut name_offset = these.len() * DIRENT_BYTES;
        for &(name, id) in these {
            let number = (places[id].offset / SLOT_BYTES) as u64;
            bytes.extend(little_endian![
                number,
                u16::try_from(name_offset)?,
                types(&tree.nodes[id]).1
            ]);
            name_offset += name.len();
        }
        bytes.extend(these.iter().flat_map(|(name, _)| *name));
        left = rest;
    }
    Ok(bytes)
}
