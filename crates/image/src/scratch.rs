//! An empty ext4 file system without a journal, for what a guest writes.
//!
//! All the metadata is at the start, and most of it is zeros. Formatting therefore writes only a
//! few blocks of a sparse file, however large that is. It needs no `mke2fs`, and takes no time in
//! the guest.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ebb_units::Size;

use crate::little_endian::little_endian;

/// The smallest scratch disk, which is one block group. Sizes are rounded up to a multiple of this.
pub const MIN_SCRATCH: Size = Size::mib(128);
/// The largest scratch disk.
pub const MAX_SCRATCH: Size = Size::mib(1 << 20);

const BLOCK_BYTES: u32 = 4096;
/// Each group has as many blocks, and as many inodes, as one block has bits.
const PER_GROUP: u32 = 8 * BLOCK_BYTES;
const INODE_BYTES: u16 = 256;
const TABLE_BLOCKS: u32 = PER_GROUP * INODE_BYTES as u32 / BLOCK_BYTES;
const DESCRIPTOR_BYTES: u32 = 32;
const ROOT_INODE: u32 = 2;
/// The first inode that is not reserved.
const LOST_AND_FOUND_INODE: u32 = 11;
const MAGIC: u16 = 0xef53;
/// `ext_attr`, `dir_index`, and `sparse_super2`, with which there are no backups of the superblock.
const COMPATIBLE: u32 = 0x8 | 0x20 | 0x200;
/// `filetype`, `extent` and `flex_bg`.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `dir_nlink` and `extra_isize`.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

/// Formats `file`, which must be empty, and sets its length.
pub fn format(file: &File, size: Size) -> anyhow::Result<()> {
    let groups = u32::try_from(size.clamp(MIN_SCRATCH, MAX_SCRATCH).0.div_ceil(MIN_SCRATCH.0))?;
    // These are the first blocks of the areas that follow the superblock and the group descriptors.
    let block_bitmaps = 1 + (groups * DESCRIPTOR_BYTES).div_ceil(BLOCK_BYTES);
    let inode_bitmaps = block_bitmaps + groups;
    let tables = block_bitmaps + 2 * groups;
    let folders = tables + groups * TABLE_BLOCKS;
    let total = groups * PER_GROUP;
    // The root and `lost+found` take one block each.
    let used = folders + 2;
    let write = |block: u32, offset: u32, bytes: &[u8]| {
        file.write_all_at(bytes, u64::from(block) * u64::from(BLOCK_BYTES) + u64::from(offset))
    };
    file.set_len(u64::from(groups) * MIN_SCRATCH.0)?;

    write(0, 1024, &superblock(total, used))?;
    let mut descriptors = Vec::new();
    for group in 0..groups {
        let free_blocks = PER_GROUP - used.saturating_sub(group * PER_GROUP).min(PER_GROUP);
        let used_inodes = if group == 0 { LOST_AND_FOUND_INODE } else { 0 };
        let folder_count: u16 = if group == 0 { 2 } else { 0 };
        descriptors.extend(little_endian![
            block_bitmaps + group,
            inode_bitmaps + group,
            tables + group * TABLE_BLOCKS
        ]);
        descriptors.extend(little_endian![
            u16::try_from(free_blocks)?,
            u16::try_from(PER_GROUP - used_inodes)?,
            folder_count
        ]);
        descriptors.resize(descriptors.len().next_multiple_of(DESCRIPTOR_BYTES as usize), 0);
    }
    write(1, 0, &descriptors)?;
    write(block_bitmaps, 0, &bitmap(used))?;
    write(inode_bitmaps, 0, &bitmap(LOST_AND_FOUND_INODE))?;

    let root = [(".", ROOT_INODE), ("..", ROOT_INODE), ("lost+found", LOST_AND_FOUND_INODE)];
    let lost_and_found = [(".", LOST_AND_FOUND_INODE), ("..", ROOT_INODE)];
    for (block, entries) in (folders..).zip([&root[..], &lost_and_found]) {
        let mode = 0o040_700_u32;
        let links = u16::try_from(entries.len())?;
        let sectors = BLOCK_BYTES / 512;
        let inode = little_endian![mode, BLOCK_BYTES, 0_u128, 0_u16, links, sectors, 0_u64, block];
        // The first entry is `.`, and inode numbers start at 1.
        let (_, inode_number) = entries[0];
        write(tables, (inode_number - 1) * u32::from(INODE_BYTES), &inode)?;
        write(block, 0, &folder(entries)?)?;
    }
    Ok(())
}

/// Encodes the superblock. `total` is the number of blocks, and also of inodes. `used` is the
/// number of blocks in use.
fn superblock(total: u32, used: u32) -> Vec<u8> {
    let log_block_kib = 2_u32;
    let is_clean = 1_u16;
    let on_error_go_read_only = 2_u16;
    let revision = 1_u32;
    let half_md4 = 1_u8;
    let signed_hashes = 1_u32;
    let extra_inode_bytes = 32_u16;
    let log_groups_per_flex = 4_u8;
    let mut bytes = vec![0; 1024];
    for (offset, fields) in [
        (0x00, little_endian![total, total, 0_u32, total - used, total - LOST_AND_FOUND_INODE]),
        (0x18, little_endian![log_block_kib, log_block_kib, PER_GROUP, PER_GROUP, PER_GROUP]),
        (0x36, little_endian![-1_i16, MAGIC, is_clean, on_error_go_read_only]),
        (0x4c, little_endian![revision, 0_u32, LOST_AND_FOUND_INODE, INODE_BYTES, 0_u16]),
        // The features, and a UUID.
        (0x5c, little_endian![COMPATIBLE, INCOMPATIBLE, READ_ONLY_COMPATIBLE, 0xebb_u128]),
        (0xfc, little_endian![half_md4]),
        (0x15c, little_endian![extra_inode_bytes, extra_inode_bytes, signed_hashes]),
        (0x174, little_endian![log_groups_per_flex]),
    ] {
        bytes[offset..][..fields.len()].copy_from_slice(&fields);
    }
    bytes
}

/// The start of a bitmap whose first `set` bits are set.
fn bitmap(set: u32) -> Vec<u8> {
    let mut bytes = vec![u8::MAX; set as usize / 8];
    bytes.push(!(u8::MAX << (set % 8)));
    bytes
}

/// Encodes the block of a folder whose entries are all folders. The last entry extends to the end
/// of the block.
fn folder(entries: &[(&str, u32)]) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let is_folder = 2_u8;
    for (index, (name, inode)) in entries.iter().enumerate() {
        let start = bytes.len();
        let end = if index + 1 == entries.len() {
            BLOCK_BYTES as usize
        } else {
            start + 8 + name.len().next_multiple_of(4)
        };
        bytes.extend(little_endian![
            inode,
            u16::try_from(end - start)?,
            u8::try_from(name.len())?,
            is_folder
        ]);
        bytes.extend(name.as_bytes());
        bytes.resize(end, 0);
    }
    Ok(bytes)
}
