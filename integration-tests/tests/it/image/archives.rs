//! Building tar archives entry by entry, including ones that no tool would write.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::NamedTempFile;

#[derive(Clone, Copy)]
pub enum Item<'a> {
    Folder,
    File(&'a [u8]),
    Symlink(&'a str),
    HardLink(&'a str),
}

/// Builds a header. The names are copied into it directly, to bypass the tar crate's checks on
/// paths.
pub fn header(path: &str, kind: EntryType, bytes: u64, target: &str) -> Header {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(bytes);
    header.set_cksum();
    header
}

pub fn tar(items: &[(&str, Item<'_>)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(path, item) in items {
        let kind = match item {
            Item::Folder => EntryType::Directory,
            Item::File(_) => EntryType::Regular,
            Item::Symlink(_) => EntryType::Symlink,
            Item::HardLink(_) => EntryType::Link,
        };
        let data = if let Item::File(data) = item { data } else { &[] };
        let target =
            if let Item::Symlink(target) | Item::HardLink(target) = item { target } else { "" };
        archive.append(&header(path, kind, data.len() as u64, target), data).unwrap();
    }
    archive.into_inner().unwrap()
}

/// A pax header, to go before an entry.
pub fn pax(kind: EntryType, records: &[(&str, &str)]) -> Vec<u8> {
    let record = |(key, value): &(&str, &str)| {
        format!("{:04} {key}={value}\n", "0000 =\n".len() + key.len() + value.len())
    };
    let text: String = records.iter().map(record).collect();
    let mut bytes =
        [header("pax", kind, text.len() as u64, "").as_bytes(), text.as_bytes()].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

/// The output of `docker save`. `change` may alter the image's config.
pub fn docker_archive(layers: &[Vec<u8>], change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let digests: Vec<_> = layers
        .iter()
        .map(|layer| format!("sha256:{}", hex::encode(Sha256::digest(layer))))
        .collect();
    let mut config = json!({ "os": "linux", "architecture": "amd64", "config": { "Env": null }, "rootfs": { "diff_ids": digests } });
    change(&mut config);
    let names: Vec<_> = (0..layers.len()).map(|number| format!("{number}/layer.tar")).collect();
    let config = config.to_string();
    let manifest = json!([{ "Config": "config.json", "Layers": names }]).to_string();
    let mut items: Vec<_> =
        names.iter().zip(layers).map(|(name, layer)| (&**name, Item::File(layer))).collect();
    items.extend([
        ("config.json", Item::File(config.as_bytes())),
        ("manifest.json", Item::File(manifest.as_bytes())),
    ]);
    tar(&items)
}

pub fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}
