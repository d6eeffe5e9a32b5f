//! Adding a tar stream to a tree.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, bail, ensure};

use crate::accounts::Class;
use crate::attributes::Attributes;
use crate::entries::{Entries, Entry, Role};
use crate::errors::MULTI_VOLUME;
use crate::sparse::SparseMap;
use crate::store::Store;
use crate::text::quoted;
use crate::tree::{self, Kind, Node, Tree};

/// An entry's headers, sparse map and unused data count against the limit on metadata only as far
/// as they exceed this.
const USUAL_HEADER_BYTES: u64 = 4096;
/// The largest device numbers that Linux has.
const MAX_MAJOR: u32 = (1 << 12) - 1;
const MAX_MINOR: u32 = (1 << 20) - 1;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// What follows [`WHITEOUT_PREFIX`] in the name that makes a folder opaque.
const OPAQUE_MARKER: &[u8] = b".wh..opq";

/// Adds each entry of a tar stream to the tree, and its data to the store. `input` is read to its
/// end.
pub fn add(tree: &mut Tree, store: &mut Store, input: impl Read, role: Role) -> anyhow::Result<()> {
    let mut entries = Entries::new(input, role);
    while let Some(entry) = entries.next()? {
        let mut add = || {
            add_entry(tree, store, &entry, &mut entries, role)?;
            charge_excess(tree, entry.header_bytes + entries.finish_entry()?)
        };
        add().with_context(|| format!("at {}", quoted(&entry.path)))?;
    }
    Ok(())
}

fn charge_excess(tree: &mut Tree, bytes: u64) -> anyhow::Result<()> {
    match bytes.checked_sub(USUAL_HEADER_BYTES) {
        Some(excess) => tree.charge(excess.try_into()?),
        None => Ok(()),
    }
}

fn add_entry(
    tree: &mut Tree,
    store: &mut Store,
    entry: &Entry,
    entries: &mut Entries<impl Read>,
    role: Role,
) -> anyhow::Result<()> {
    let [type_flag] = entry.header.as_old().linkflag;
    // This is the volume label of `tar --label`, which is not a file.
    if type_flag == b'V' {
        return tree.charge(0);
    }
    let path = &entry.path;
    if let Some((folder, name)) = tree::split(path)?.filter(|_| role == Role::Layer)
        && let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX)
    {
        let hidden = (hidden != OPAQUE_MARKER).then_some(hidden);
        return tree.apply_whiteout(&folder, hidden);
    }
    let kind = match type_flag {
        b'1' => return tree.link(path, &entry.target),
        // `D` is a folder of an incremental archive, whose data lists its names.
        b'5' | b'D' => Kind::Folder(BTreeMap::new()),
        b'0' | 0 if path.ends_with(b"/") => Kind::Folder(BTreeMap::new()),
        b'0' | 0 | b'7' | b'S' => {
            let map = SparseMap::read(entry, entries)?;
            charge_excess(tree, map.map_bytes)?;
            Kind::File(store.add_sparse(entries.data(), map.file_bytes, &map.segments)?)
        }
        b'2' => Kind::Symlink(entry.target.clone()),
        b'3' => device(entry, libc::S_IFCHR)?,
        b'4' => device(entry, libc::S_IFBLK)?,
        b'6' => Kind::Special { format: libc::S_IFIFO, major: 0, minor: 0 },
        b'M' => bail!(MULTI_VOLUME),
        other => bail!("it has the unknown tar type {:?}", char::from(other)),
    };
    let attributes = Attributes::of_entry(entry, role)?;
    let user = entry.records.get("uname").or(entry.header.username_bytes());
    let group = entry.records.get("gname").or(entry.header.groupname_bytes());
    for (class, name, id) in
        [(Class::User, user, attributes.uid), (Class::Group, group, attributes.gid)]
    {
        let name = name.unwrap_or_default();
        if tree.owners.add(class, name, id) {
            tree.charge(name.len())?;
        }
    }
    tree.add(path, Node { kind, attributes })
}

fn device(entry: &Entry, format: u32) -> anyhow::Result<Kind> {
    let ustar = entry.header.as_ustar().map(|header| [header.dev_major, header.dev_minor]);
    let gnu = entry.header.as_gnu().map(|header| [header.dev_major, header.dev_minor]);
    let [major, minor] =
        ustar.or(gnu).context("it is a device, in a format that has no device numbers")?;
    let major = entry.records.number_or("SCHILY.devmajor", &major)?;
    let minor = entry.records.number_or("SCHILY.devminor", &minor)?;
    ensure!(
        major <= MAX_MAJOR && minor <= MAX_MINOR,
        "its device number is larger than Linux allows"
    );
    Ok(Kind::Special { format, major, minor })
}
