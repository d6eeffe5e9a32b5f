//! Adding a tar stream to a tree.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, anyhow, bail};
use tar::{Archive, Entry, EntryType};

use crate::store::Store;
use crate::tree::{self, Attributes, Kind, Node, Tree};

/// The limit on an entry's headers, which the tar crate reads into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The limit on what follows the last entry.
const MAX_PADDING_BYTES: u64 = 64 << 20;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..opq";

/// What names that start with `.wh.` are.
#[derive(Clone, Copy, PartialEq)]
pub enum Whiteouts {
    /// Deletions from earlier layers.
    Apply,
    /// Files like any other.
    Keep,
}

/// A reader that fails once it has given its allowance.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(
            left.ok_or_else(|| io::Error::other("it has too much that is not a file's data"))?,
        );
        Ok(count)
    }
}

/// Reads `input` to its end, where a compressed stream has its checksum.
pub fn add(
    tree: &mut Tree,
    store: &mut Store,
    input: impl Read,
    whiteouts: Whiteouts,
) -> anyhow::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed(input, &allowance));
    // The tar crate's errors quote raw bytes of the header.
    let damaged = |error: io::Error| {
        anyhow!(
            "it is not a tar file, or is damaged: {}",
            error.to_string().chars().take(80).collect::<String>().escape_debug()
        )
    };
    for entry in archive.entries()? {
        let mut entry = entry.map_err(damaged)?;
        allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        let path = entry.path_bytes().into_owned();
        add_entry(tree, store, &mut entry, &path, whiteouts).with_context(|| {
            format!("at {:?}", String::from_utf8_lossy(&path[..path.len().min(256)]))
        })?;
        allowance.set(MAX_HEADER_BYTES);
    }
    allowance.set(MAX_PADDING_BYTES);
    let padding = io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(damaged)?;
    // The end of an archive is two blocks of zeros, and the tar crate has read one. Some layers have neither.
    anyhow::ensure!(padding > 0 || whiteouts == Whiteouts::Apply, "it is empty, or is cut short");
    Ok(())
}

fn add_entry(
    tree: &mut Tree,
    store: &mut Store,
    entry: &mut Entry<'_, impl Read>,
    path: &[u8],
    whiteouts: Whiteouts,
) -> anyhow::Result<()> {
    if let Some((folder, name)) = tree::split(path)?.filter(|_| whiteouts == Whiteouts::Apply)
        && let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX)
    {
        let folder = tree.folder(&folder)?;
        tree.remove_earlier(folder, Some(hidden).filter(|&name| name != OPAQUE_MARKER));
        return tree.charge(0);
    }
    let (header, target) =
        (entry.header().clone(), entry.link_name_bytes().unwrap_or_default().into_owned());
    let device = |format| {
        let (major, minor) =
            (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0));
        io::Result::Ok(Kind::Special { format, major, minor })
    };
    let kind = match header.entry_type() {
        EntryType::Link => return tree.link(path, &target),
        // A comment, as `git archive` writes it.
        EntryType::XGlobalHeader => {
            return tree.charge(usize::try_from(entry.size())?.min(1 << 30));
        }
        EntryType::Directory => Kind::Folder(BTreeMap::new()),
        EntryType::Regular if path.ends_with(b"/") => Kind::Folder(BTreeMap::new()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let bytes = entry.size();
            Kind::File(store.add(&mut *entry, bytes)?)
        }
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Char => device(libc::S_IFCHR)?,
        EntryType::Block => device(libc::S_IFBLK)?,
        EntryType::Fifo => Kind::Special { format: libc::S_IFIFO, major: 0, minor: 0 },
        other => bail!("it has the unknown tar type {:?}", char::from(other.as_byte())),
    };
    tree.add(path, Node { kind, attributes: attributes(entry)? })
}

fn attributes(entry: &mut Entry<'_, impl Read>) -> anyhow::Result<Attributes> {
    let header = entry.header();
    // Some tools leave these fields blank.
    let id = |id: io::Result<u64>| {
        u32::try_from(id.unwrap_or(0)).context("its owner's number is too large")
    };
    let mut attributes = Attributes {
        mode: header.mode()? & 0o7777,
        uid: id(header.uid())?,
        gid: id(header.gid())?,
        modified: (header.mtime().unwrap_or(0), 0),
        extended: Vec::new(),
    };
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let record = record?;
        if let Some(name) = record.key_bytes().strip_prefix(b"SCHILY.xattr.") {
            attributes.extended.push((name.into(), record.value_bytes().into()));
        } else if record.key_bytes().starts_with(b"GNU.sparse.") {
            bail!("it is a sparse file in the pax format; make the archive without --sparse");
        }
    }
    Ok(attributes)
}
