//! The fuzz target for image archives. Random bytes would seldom pass a checksum or a digest, so an
//! input is interpreted in one of three ways:
//!
//! - a tar file, whose headers get their checksums repaired, or a compressed file;
//! - a list of files that can state each other's digests, if its first line is `files`;
//! - otherwise, a description of entries.

use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};
use ebb_image::{Cache, NoProgress, Pull, Source};
use ebb_units::Size;
use serde_json::json;
use sha2::{Digest, Sha256, Sha512};
use tar::{EntryType, Header};

use crate::files::check_error_message;

const LIMIT: Size = Size::mib(1);
const MAX_ENTRIES: usize = 24;
/// Paths are made of few names, so that entries often collide. The last names are chosen least
/// often.
const NAMES: [&str; 9] = ["a", "b", "bin", ".wh.a", ".wh..wh..opq", ".", "", "\x1b\n", ".."];
const PAX_KEYS: [&str; 20] = [
    "path",
    "linkpath",
    "uid",
    "uname",
    "size",
    "mtime",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.system.posix_acl_access",
    "LIBARCHIVE.xattr.user.%61",
    "SCHILY.acl.access",
    "SCHILY.acl.default",
    "SCHILY.acl.ace",
    "SCHILY.devmajor",
    "GNU.sparse.size",
    "GNU.sparse.map",
    "GNU.sparse.offset",
    "GNU.sparse.numbytes",
    "GNU.sparse.major",
    "GNU.sparse.minor",
    "GNU.sparse.name",
];
const PAX_VALUES: [&str; 9] = [
    "0",
    "1",
    "64",
    "-1.5",
    "0,32,4096,32",
    "9223372036854775807",
    "18446744073709551615",
    "u::rw-,u:a:r--,g::r--,m::rwx,o::---",
    "user::rwx\ngroup:b:r-x:7\ngroup::---\nmask::r--\nother::r--\n",
];
const FILE_LIST_MARKER: &[u8] = b"files\n";
/// Where a header has its magic.
const MAGIC_OFFSET: usize = 257;
/// The start of a gzip, an xz and a zstd stream.
const MAGICS: [&[u8]; 3] = [b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd"];

#[derive(Arbitrary)]
enum Form {
    RootFileSystem,
    /// The output of `docker save`.
    Layers,
    /// One byte of a root file system's archive is changed, and the archive may be cut off there.
    Damaged {
        offset: u16,
        byte: u8,
        is_cut: bool,
    },
    Compressed(u8, Vec<u8>),
}

#[derive(Arbitrary)]
enum Entry {
    Folder(EntryPath),
    File(EntryPath, u8),
    Symlink(EntryPath, EntryPath),
    HardLink(EntryPath, EntryPath),
    /// A pax header for the next entry, or for all later ones.
    Pax {
        is_global: bool,
        first: (u8, Value),
        more: [Option<(u8, Value)>; 3],
    },
    NextLayer,
}

#[derive(Arbitrary)]
enum Value {
    Path(EntryPath),
    Common(u8),
    Any(Vec<u8>),
}

/// Encodes a pax record.
fn record((key, value): &(u8, Value)) -> Vec<u8> {
    let key = PAX_KEYS[usize::from(*key) % PAX_KEYS.len()];
    let value = match value {
        Value::Path(path) => path.text().into(),
        Value::Common(index) => PAX_VALUES[usize::from(*index) % PAX_VALUES.len()].into(),
        Value::Any(bytes) => bytes.clone(),
    };
    let length = "000000 =\n".len() + key.len() + value.len();
    [format!("{length:06} {key}=").as_bytes(), &value, b"\n"].concat()
}

/// A path of up to three names.
#[derive(Arbitrary)]
struct EntryPath(u8, [u8; 3]);

impl EntryPath {
    fn text(&self) -> String {
        let name = |&byte: &u8| NAMES[usize::from(byte).pow(2) * NAMES.len() / (1 << 16)];
        self.1[..=usize::from(self.0 % 3)].iter().map(name).collect::<Vec<_>>().join("/")
    }
}

/// Encodes a tar entry. The names are copied into the header directly, to bypass the tar crate's
/// checks on paths.
fn member(kind: EntryType, path: &str, target: &str, data: &[u8]) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(data.len() as u64);
    header.set_cksum();
    [header.as_bytes(), data, &vec![0; data.len().wrapping_neg() % 512]].concat()
}

impl Entry {
    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Folder(path) => member(EntryType::Directory, &path.text(), "", b""),
            Self::File(path, size) => {
                member(EntryType::Regular, &path.text(), "", &vec![1; usize::from(*size) * 64])
            }
            Self::Symlink(path, to) => member(EntryType::Symlink, &path.text(), &to.text(), b""),
            Self::HardLink(path, to) => member(EntryType::Link, &path.text(), &to.text(), b""),
            Self::Pax { is_global, first, more } => {
                let records = [first].into_iter().chain(more.iter().flatten());
                let kind = if *is_global { EntryType::XGlobalHeader } else { EntryType::XHeader };
                member(kind, "pax", "", &records.flat_map(record).collect::<Vec<_>>())
            }
            Self::NextLayer => Vec::new(),
        }
    }
}

fn tar(members: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    members.chain([vec![0; 1024]]).flatten().collect()
}

fn docker_archive(layers: Vec<Vec<u8>>) -> Vec<u8> {
    let digest = |layer| format!("sha256:{}", hex::encode(Sha256::digest(layer)));
    let digests: Vec<_> = layers.iter().map(digest).collect();
    let names: Vec<_> = (0..layers.len()).map(|number| format!("{number}.tar")).collect();
    let mut files: Vec<_> = names.iter().cloned().zip(layers).collect();
    let config =
        json!({ "os": "linux", "architecture": "amd64", "rootfs": { "diff_ids": digests } });
    let manifest = json!([{ "Config": "config.json", "Layers": names }]);
    files.push(("config.json".into(), config.to_string().into()));
    files.push(("manifest.json".into(), manifest.to_string().into()));
    tar(files.iter().map(|(name, data)| member(EntryType::Regular, name, "", data)))
}

fn build(form: Form, entries: &[Entry]) -> Vec<u8> {
    let mut plain = tar(entries.iter().map(Entry::bytes));
    match form {
        Form::RootFileSystem => plain,
        Form::Layers => {
            let layers = entries.split(|entry| matches!(entry, Entry::NextLayer));
            docker_archive(layers.map(|layer| tar(layer.iter().map(Entry::bytes))).collect())
        }
        Form::Damaged { offset, byte, is_cut } => {
            let offset = usize::from(offset) % plain.len();
            plain[offset] = byte;
            plain.truncate(if is_cut { offset } else { usize::MAX });
            plain
        }
        Form::Compressed(kind, rest) => [MAGICS[usize::from(kind) % MAGICS.len()], &rest].concat(),
    }
}

fn is_header(block: &[u8]) -> bool {
    block.get(MAGIC_OFFSET..).is_some_and(|rest| rest.starts_with(b"ustar"))
}

fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut archive = input.to_vec();
    for block in archive.chunks_exact_mut(512).filter(|block| is_header(block)) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    archive
}

/// Builds a tar file from a list. Each line is a path, a space and the contents, where `LAYER`
/// stands for a small tar file. In a path, `@` and `$` stand for the file's SHA-256 and SHA-512. In
/// contents, `@N`, `$N` and `#N` stand for the SHA-256, the SHA-512 and the size of the file on
/// line N.
fn listed_files(list: &[u8]) -> Vec<u8> {
    let mut placeholders: Vec<(String, String)> = Vec::new();
    let mut members = Vec::new();
    for (label, line) in ('0'..='9').chain('a'..='z').zip(String::from_utf8_lossy(list).lines()) {
        let (path, text) = line.split_once(' ').unwrap_or((line, ""));
        let filled = |text: String, (from, to): &(String, String)| text.replace(from, to);
        let data = match text {
            "LAYER" => tar([member(EntryType::Regular, "a", "", b"a")].into_iter()),
            _ => placeholders.iter().fold(text.into(), filled).into(),
        };
        let sha256 = hex::encode(Sha256::digest(&data));
        let sha512 = hex::encode(Sha512::digest(&data));
        let path = path.replace('@', &sha256).replace('$', &sha512);
        members.push(member(EntryType::GNULongName, "long", "", path.as_bytes()));
        members.push(member(EntryType::Regular, "short", "", &data));
        let values = [('@', sha256), ('$', sha512), ('#', data.len().to_string())];
        placeholders.extend(values.map(|(sign, value)| (format!("{sign}{label}"), value)));
    }
    tar(members.into_iter())
}

fn count_files(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

/// Returns whether the archive that the input stands for was accepted.
pub fn archive(input: &[u8]) -> bool {
    if let Some(list) = input.strip_prefix(FILE_LIST_MARKER) {
        return convert(&listed_files(list));
    }
    if MAGICS.iter().any(|magic| input.starts_with(magic)) {
        return convert(input);
    }
    if is_header(input) {
        let archive = with_checksums(input);
        let is_accepted = convert(&archive);
        return convert(&docker_archive(vec![archive])) || is_accepted;
    }
    let mut input = Unstructured::new(input);
    let (Ok(form), Ok(count)) = (input.arbitrary(), input.int_in_range(0..=MAX_ENTRIES)) else {
        return false;
    };
    let entries: Vec<_> = (0..count).map_while(|_| input.arbitrary().ok()).collect();
    convert(&build(form, &entries))
}

/// Converts an archive into a new cache. Returns whether it was accepted.
fn convert(archive: &[u8]) -> bool {
    let (_file, path) = crate::file_of(archive);
    let parent = tempfile::tempdir().unwrap();
    let cache = Cache::at(&parent.path().join("cache")).unwrap();
    let outcome =
        Source::parse(path.as_os_str()).unwrap().image(&cache, LIMIT, Pull::Never, &NoProgress);

    assert_eq!(count_files(parent.path()), 1, "a file was made beside the cache");
    match &outcome {
        // The two files are the image and its record.
        Ok(_) => assert_eq!((count_files(cache.path()), cache.list().unwrap().len()), (2, 1)),
        Err(error) => {
            check_error_message(&format!("{error:#}"));
            assert_eq!(count_files(cache.path()), 0, "{error:#}");
        }
    }
    outcome.is_ok()
}

#[cfg(test)]
mod tests {
    /// A seed that is refused would lead the fuzzer only as far as the error.
    #[test]
    fn every_seed_is_accepted() {
        let seeds = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/archive"));
        let paths: Vec<_> = seeds.unwrap().map(|seed| seed.unwrap().path()).collect();
        assert!(!paths.is_empty());
        for path in paths {
            assert!(super::archive(&std::fs::read(&path).unwrap()), "{path:?}");
        }
    }
}
