//! Copying trees, and writing whatever items a hostile guest may send.

use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use ebb_init::tree::{Header, Item, Keep, Reader, Writer, name_of};

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// Returns how many special files were left out.
fn copy(source: &Path, destination: &Path) -> Result<u64, String> {
    let run = || {
        let mut reader = Reader::new(bytes(source));
        let mut writer = Writer::new(bytes(destination), name_of(bytes(source)), Keep::Nothing)?;
        while !writer.write(reader.next_item()?.expect("the tree goes on"))? {}
        assert_eq!(reader.next_item()?, None);
        Ok(writer.skipped())
    };
    run().map_err(|error: ebb_init::tree::Error| error.message(|number| number.to_string()))
}

/// Each file's path, type, mode, size, time and link target, as `find` sees them.
fn listing(folder: &Path) -> Vec<String> {
    let mut find = Command::new("find");
    find.arg(folder).args(["-mindepth", "1", "-printf", "%P %y %m %T@ %l", "("]);
    find.args(["-type", "f", "-printf", " %s\\0", "-o", "-printf", "\\0", ")"]);
    let output = find.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut lines: Vec<_> = output
        .stdout
        .split(|&byte| byte == 0)
        .map(|line| line.escape_ascii().to_string())
        .collect();
    lines.sort();
    lines
}

#[test]
fn a_copy_keeps_contents_modes_times_links_and_holes() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("source");
    fs::create_dir_all(source.join("a b/empty")).unwrap();
    let mut data = vec![0; 200_000];
    fastrand::Rng::with_seed(1).fill(&mut data);
    fs::write(source.join("a b/line\nbreak"), &data).unwrap();
    fs::set_permissions(source.join("a b/line\nbreak"), Permissions::from_mode(0o751)).unwrap();
    let sparse = File::create(source.join("sparse")).unwrap();
    sparse.write_all_at(b"middle", 32 << 20).and_then(|()| sparse.set_len(64 << 20)).unwrap();
    symlink("/nowhere", source.join("link")).unwrap();

    let destination = folder.path().join("copy");
    assert_eq!(copy(&source, &destination), Ok(0));
    assert_eq!(listing(&destination), listing(&source));
    for name in ["a b/line\nbreak", "sparse"] {
        assert!(fs::read(destination.join(name)).unwrap() == fs::read(source.join(name)).unwrap());
    }
    assert!(destination.join("sparse").metadata().unwrap().blocks() < 1024);
}

#[test]
fn a_hole_is_not_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 34).unwrap();
    let mut reader = Reader::new(bytes(file.path()));
    let items = std::iter::from_fn(|| reader.next_item().unwrap());
    assert_eq!(items.skip(1).take(3).collect::<Vec<_>>(), [Item::Hole(1 << 34), Item::End]);
}

#[test]
fn a_copy_is_placed_as_cp_places_it_and_is_never_setuid() {
    let folder = tempfile::tempdir().unwrap();
    let at = |path| folder.path().join(path);
    fs::create_dir(at("tree")).and_then(|()| fs::create_dir(at("into"))).unwrap();
    fs::write(at("tree/file"), "text").unwrap();
    fs::set_permissions(at("tree/file"), Permissions::from_mode(0o6755)).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(at("tree/socket")).unwrap();
    for (source, destination, result, skipped) in [
        ("tree", "into", "into/tree/file", 1),
        ("tree/.", "into", "into/file", 1),
        ("tree/", "new/", "new/file", 1),
        ("tree/file", "renamed", "renamed", 0),
        ("tree/file", "renamed", "renamed", 0),
    ] {
        assert_eq!(copy(&at(source), &at(destination)), Ok(skipped));
        assert_eq!(fs::read(at(result)).unwrap(), b"text");
        assert_eq!(at(result).metadata().unwrap().mode() & 0o7777, 0o755);
    }
    for (source, destination, cause) in [
        ("tree/file", "absent/", "no such folder"),
        ("tree", "renamed", "a file has the name"),
        ("absent", "into", "absent"),
    ] {
        let error = copy(&at(source), &at(destination)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn no_sequence_of_items_changes_anything_outside_the_destination() {
    let folder = tempfile::tempdir().unwrap();
    let outside = folder.path().join("outside");
    fs::create_dir_all(outside.join("a")).unwrap();
    fs::write(outside.join("b"), "precious").unwrap();
    let destination = outside.join("destination");
    fs::create_dir(&destination).unwrap();
    let beside = || listing(&outside).into_iter().filter(|line| !line.starts_with("destination"));
    let before: Vec<_> = beside().collect();

    let file_outside = outside.join("b");
    let names =
        [&b"a"[..], b"b", b"a", b"b", b"a", b"b", b"..", b".", b"", b"../b", b"a/b", b"b\0"];
    let targets = [&b".."[..], b"../b", b"../a", bytes(&outside), bytes(&file_outside)];
    let mut random = fastrand::Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..5000 {
        let top = random.choice([None, Some(&b"a"[..]), Some(b"b")]).unwrap();
        let mut writer = Writer::new(bytes(&destination), top, Keep::Nothing).unwrap();
        loop {
            let name = random.choice(names).unwrap().into();
            let header = Header { name, mode: 0o700 | random.u32(..0o10000), ..Header::default() };
            let item = match random.u8(..8) {
                0 | 1 => Item::Folder(header),
                2 => Item::File(header),
                3 | 4 => Item::Symlink(header, random.choice(targets).unwrap().into()),
                5 => Item::Data(b"overwritten".into()),
                _ => Item::End,
            };
            if !matches!(writer.write(item), Ok(false)) {
                break;
            }
            accepted += 1;
        }
    }
    assert!(accepted > 1000, "{accepted}");
    assert_eq!(beside().collect::<Vec<_>>(), before);
    assert!(!listing(&destination).concat().contains(".ebb-cp"));
}
