//! Adding a tar stream to a tree.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, anyhow, bail, ensure};
use tar::{Archive, Entry, EntryType, Header};

use crate::pax;
use crate::store::Store;
use crate::tree::{self, Attributes, Kind, Node, Tree};

/// The limit on an entry's headers, which the tar crate reads into memory.
const MAX_HEADER_BYTES: usize = 1 << 20;
/// Anything past this that is not a file's data counts as metadata.
const USUAL_HEADER_BYTES: usize = 4096;
/// The limit on what follows the last entry.
const MAX_PADDING_BYTES: u64 = 64 << 20;

const TOO_MUCH: &str = "it has too much that is not a file's data";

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

/// What the tar crate has read.
#[derive(Default)]
struct Tap {
    position: Cell<u64>,
    /// Between two entries' data, the bytes themselves.
    headers: RefCell<Option<Vec<u8>>>,
}

struct Tapped<'a, R>(R, &'a Tap);

impl<R: Read> Read for Tapped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, tap) = (self.0.read(buffer)?, self.1);
        tap.position.set(tap.position.get() + count as u64);
        match &mut *tap.headers.borrow_mut() {
            Some(headers) if headers.len() + count > MAX_HEADER_BYTES => {
                return Err(io::Error::other(TOO_MUCH));
            }
            Some(headers) => headers.extend(&buffer[..count]),
            None => {}
        }
        Ok(count)
    }
}

/// The tar crate's errors quote raw bytes of the header.
fn damaged(error: io::Error) -> anyhow::Error {
    let cause: String = error.to_string().chars().take(80).collect();
    anyhow!("it is not a tar file, or is damaged: {}", cause.escape_debug())
}

/// Reads what is left of something that has no use, and returns its length.
fn skip(input: impl Read, limit: u64) -> anyhow::Result<u64> {
    let bytes = io::copy(&mut input.take(limit + 1), &mut io::sink()).map_err(damaged)?;
    ensure!(bytes <= limit, TOO_MUCH);
    Ok(bytes)
}

/// Reads `input` to its end, where a compressed stream has its checksum.
pub fn add(
    tree: &mut Tree,
    store: &mut Store,
    input: impl Read,
    whiteouts: Whiteouts,
) -> anyhow::Result<()> {
    let tap = Tap::default();
    let mut archive = Archive::new(Tapped(input, &tap));
    let mut entries = archive.entries()?;
    loop {
        let padding = usize::try_from(tap.position.get().wrapping_neg() % 512)?;
        tap.headers.replace(Some(Vec::new()));
        let (entry, headers) = (entries.next(), tap.headers.take().unwrap_or_default());
        let Some(mut entry) = entry.transpose().map_err(damaged)? else { break };
        let records = pax::records(headers.get(padding..).unwrap_or_default())?;
        let path =
            find(&records, "path").map_or_else(|| entry.path_bytes().into_owned(), Vec::from);
        let mut add = || {
            add_entry(tree, store, &mut entry, &path, &records, whiteouts)?;
            let unused = usize::try_from(skip(&mut entry, MAX_HEADER_BYTES as u64)?)?;
            (headers.len() + unused)
                .checked_sub(USUAL_HEADER_BYTES)
                .map_or(Ok(()), |extra| tree.charge(extra))
        };
        add().with_context(|| {
            format!("at {:?}", String::from_utf8_lossy(&path[..path.len().min(256)]))
        })?;
    }
    // The end of an archive is two blocks of zeros, and the tar crate has read one. Some layers have neither.
    let padding = skip(archive.into_inner(), MAX_PADDING_BYTES)?;
    ensure!(padding > 0 || whiteouts == Whiteouts::Apply, "it is empty, or is cut short");
    Ok(())
}

type Records<'a> = [(&'a [u8], &'a [u8])];

fn find<'a>(records: &Records<'a>, wanted: &str) -> Option<&'a [u8]> {
    records.iter().rfind(|(key, _)| *key == wanted.as_bytes()).map(|&(_, value)| value)
}

fn add_entry(
    tree: &mut Tree,
    store: &mut Store,
    entry: &mut Entry<'_, impl Read>,
    path: &[u8],
    records: &Records<'_>,
    whiteouts: Whiteouts,
) -> anyhow::Result<()> {
    if let Some((folder, name)) = tree::split(path)?.filter(|_| whiteouts == Whiteouts::Apply)
        && let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX)
    {
        return tree.remove_earlier(&folder, Some(hidden).filter(|&name| name != OPAQUE_MARKER));
    }
    ensure!(
        records.iter().all(|(key, _)| !key.starts_with(b"GNU.sparse.")),
        "it is a sparse file in the pax format; make the archive without --sparse"
    );
    let header = entry.header().clone();
    let target = find(records, "linkpath")
        .map_or_else(|| entry.link_name_bytes().unwrap_or_default().into_owned(), Vec::from);
    let device = |format| {
        let (major, minor) =
            (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0));
        io::Result::Ok(Kind::Special { format, major, minor })
    };
    let kind = match header.entry_type() {
        EntryType::Link => return tree.link(path, &target),
        // A comment, as `git archive` writes it.
        EntryType::XGlobalHeader => return tree.charge(0),
        EntryType::Directory => Kind::Folder(BTreeMap::new()),
        EntryType::Regular if path.ends_with(b"/") => Kind::Folder(BTreeMap::new()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let bytes = entry.size();
            Kind::File(store.add(entry, bytes)?)
        }
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Char => device(libc::S_IFCHR)?,
        EntryType::Block => device(libc::S_IFBLK)?,
        EntryType::Fifo => Kind::Special { format: libc::S_IFIFO, major: 0, minor: 0 },
        other => bail!("it has the unknown tar type {:?}", char::from(other.as_byte())),
    };
    tree.add(path, Node { kind, attributes: attributes(&header, records)? })
}

fn attributes(header: &Header, records: &Records<'_>) -> anyhow::Result<Attributes> {
    let id = |key, in_header: io::Result<u64>| {
        let stated = find(records, key).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        // Some tools leave the header's fields blank.
        u32::try_from(stated.or(in_header.ok()).unwrap_or(0))
            .context("its owner's number is too large")
    };
    let extended = |&(key, value): &(&[u8], &[u8])| {
        Some((key.strip_prefix(b"SCHILY.xattr.")?.into(), value.into()))
    };
    Ok(Attributes {
        mode: header.mode()? & 0o7777,
        uid: id("uid", header.uid())?,
        gid: id("gid", header.gid())?,
        modified: (header.mtime().unwrap_or(0), 0),
        extended: records.iter().filter_map(extended).collect(),
    })
}
