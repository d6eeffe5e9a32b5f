//! Image archives. Random bytes would seldom pass a tar header's checksum, so the input describes the entries.

use std::io;
use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};
use ebb_image::{Cache, Progress, Source};
use ebb_units::Size;
use serde_json::json;
use tar::{EntryType, Header};

use crate::files::check_error_message;

const LIMIT: Size = Size::mib(1);
const MAX_ENTRIES: usize = 24;
/// Paths are made of few names, so that entries often meet. The last ones are chosen least often.
const NAMES: [&str; 9] = ["a", "b", "bin", ".wh.a", ".wh..wh..opq", ".", "", "\x1b\n", ".."];
const PAX_KEYS: [&str; 6] =
    ["path", "linkpath", "uid", "size", "SCHILY.xattr.user.a", "GNU.sparse.size"];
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
    Folder(Place),
    File(Place, u8),
    Symlink(Place, Place),
    HardLink(Place, Place),
    /// A pax record for the next entry.
    Record(u8, Place),
    NextLayer,
}

/// A path of up to three names.
#[derive(Arbitrary)]
struct Place(u8, [u8; 3]);

impl Place {
    fn text(&self) -> String {
        let name = |&byte: &u8| NAMES[usize::from(byte).pow(2) * NAMES.len() / (1 << 16)];
        self.1[..=usize::from(self.0 % 3)].iter().map(name).collect::<Vec<_>>().join("/")
    }
}

/// This goes round the tar crate's checks on paths.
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
            Self::Folder(place) => member(EntryType::Directory, &place.text(), "", b""),
            Self::File(place, size) => {
                member(EntryType::Regular, &place.text(), "", &vec![1; usize::from(*size) * 64])
            }
            Self::Symlink(place, to) => member(EntryType::Symlink, &place.text(), &to.text(), b""),
            Self::HardLink(place, to) => member(EntryType::Link, &place.text(), &to.text(), b""),
            Self::Record(key, value) => {
                let key = PAX_KEYS[usize::from(*key) % PAX_KEYS.len()];
                let pair = format!(" {key}={}\n", value.text());
                let record = format!("{:03}{pair}", pair.len() + 3);
                member(EntryType::XHeader, "pax", "", record.as_bytes())
            }
            Self::NextLayer => Vec::new(),
        }
    }
}

fn tar(members: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    members.chain([vec![0; 1024]]).flatten().collect()
}

fn docker_archive(entries: &[Entry]) -> Vec<u8> {
    let layers = entries.split(|entry| matches!(entry, Entry::NextLayer));
    let mut files: Vec<_> = (0..)
        .zip(layers)
        .map(|(number, layer)| (format!("{number}.tar"), tar(layer.iter().map(Entry::bytes))))
        .collect();
    let names: Vec<_> = files.iter().map(|(name, _)| name.clone()).collect();
    // A digest of an unknown kind is not checked.
    let config = json!({ "os": "linux", "architecture": "amd64", "rootfs": { "diff_ids": names } });
    let manifest = json!([{ "Config": "config.json", "Layers": names }]);
    files.push(("config.json".into(), config.to_string().into()));
    files.push(("manifest.json".into(), manifest.to_string().into()));
    tar(files.iter().map(|(name, data)| member(EntryType::Regular, name, "", data)))
}

fn build(form: Form, entries: &[Entry]) -> Vec<u8> {
    let mut plain = tar(entries.iter().map(Entry::bytes));
    match form {
        Form::RootFileSystem => plain,
        Form::Layers => docker_archive(entries),
        Form::Damaged { offset, byte, is_cut } => {
            let offset = usize::from(offset) % plain.len();
            plain[offset] = byte;
            plain.truncate(if is_cut { offset } else { usize::MAX });
            plain
        }
        Form::Compressed(kind, rest) => [MAGICS[usize::from(kind) % MAGICS.len()], &rest].concat(),
    }
}

struct Unwatched;

impl Progress for Unwatched {
    fn begin(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) -> io::Result<()> {
        Ok(())
    }
}

fn count_files(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

/// Converts an archive into a new cache. Returns whether it was accepted.
pub fn archive(input: &[u8]) -> bool {
    let mut input = Unstructured::new(input);
    let (Ok(form), Ok(count)) = (input.arbitrary(), input.int_in_range(0..=MAX_ENTRIES)) else {
        return false;
    };
    let entries: Vec<_> = (0..count).map_while(|_| input.arbitrary().ok()).collect();
    let (_file, path) = crate::file_of(&build(form, &entries));
    let parent = tempfile::tempdir().unwrap();
    let cache = Cache::at(&parent.path().join("cache")).unwrap();
    let outcome = Source::parse(path.as_os_str()).unwrap().image(&cache, LIMIT, &Unwatched);

    assert_eq!(count_files(parent.path()), 1, "a file was made beside the cache");
    match &outcome {
        // These are the image and its settings.
        Ok(_) => assert_eq!((count_files(cache.path()), cache.list().unwrap().len()), (2, 1)),
        Err(error) => {
            check_error_message(&format!("{error:#}"));
            assert_eq!(count_files(cache.path()), 0, "{error:#}");
        }
    }
    outcome.is_ok()
}
