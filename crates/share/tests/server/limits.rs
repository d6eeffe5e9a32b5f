//! A guest that asks for more without end.

use std::fs::{self, File};

use ebb_share::limits::*;
use rustix::io::Errno;

use crate::guest::Guest;

#[test]
fn old_nodes_make_room_and_come_back_with_the_same_id() {
    let mut guest = Guest::new();
    let before = guest.descriptors();
    let folder = guest.make_folder(guest.rw, "folder").unwrap();
    let open = guest.create(guest.rw, "open", 0o644).unwrap();
    let first = guest.node(guest.rw, "file");
    for number in 0..MAX_NODES {
        File::create(guest.path(&format!("ro/{number}"))).unwrap();
        guest.node(guest.ro, &number.to_string());
    }
    assert_eq!(guest.descriptors(), before + 1);
    assert!(guest.stat(folder).is_ok() && guest.open(open.node, libc::O_RDONLY).is_ok());
    assert_eq!(guest.stat(first), Err(Errno::STALE));
    assert_eq!(guest.node(guest.rw, "file"), first);
    assert!(guest.stat(first).is_ok());
}

#[test]
fn open_files_meet_a_limit_and_a_reset_closes_them() {
    let mut guest = Guest::new();
    let before = guest.descriptors();
    let file = guest.node(guest.rw, "file");
    let opened: Vec<_> = std::iter::from_fn(|| guest.open(file, libc::O_RDONLY).ok()).collect();
    assert!((512..=MAX_OPEN_FILES).contains(&opened.len()));
    assert_eq!(guest.create(guest.rw, "new", 0o644), Err(Errno::NFILE));
    guest.release(opened[0]);
    assert!(guest.open(file, libc::O_RDONLY).is_ok());
    guest.server.reset();
    assert_eq!(guest.descriptors(), before);
}

#[test]
fn deleted_files_that_the_guest_never_forgets_keep_few_descriptors() {
    let mut guest = Guest::new();
    let before = guest.descriptors();
    for _ in 0..3 * MAX_UNLINKED {
        guest.make_node(guest.rw, "new", libc::S_IFREG).unwrap();
        guest.unlink(guest.rw, "new").unwrap();
    }
    assert_eq!(guest.descriptors(), before + MAX_UNLINKED);
}

#[test]
fn a_tree_may_be_deeper_than_a_path_is_long_but_not_without_end() {
    let mut guest = Guest::new();
    let mut folders = vec![guest.rw];
    while let Ok(folder) = guest.make_folder(folders[folders.len() - 1], "eight-by") {
        folders.push(folder);
    }
    assert_eq!(folders.len(), MAX_DEPTH + 2);
    assert_eq!(guest.stat(folders[MAX_DEPTH + 1]), Err(Errno::NAMETOOLONG));
}

#[test]
fn renames_on_the_host_cannot_make_a_node_its_own_ancestor() {
    let mut guest = Guest::new();
    fs::create_dir_all(guest.path("rw/a/b")).unwrap();
    let inner = guest.node(guest.rw, "a/b");
    fs::rename(guest.path("rw/a"), guest.path("rw/old")).unwrap();
    fs::create_dir(guest.path("rw/a")).unwrap();
    fs::rename(guest.path("rw/old/b"), guest.path("rw/a/b")).unwrap();
    fs::rename(guest.path("rw/old"), guest.path("rw/a/b/old")).unwrap();
    assert_eq!(guest.look_up(inner, "old"), Err(Errno::STALE));
    let old = guest.node(guest.rw, "a/b/old");
    assert!(guest.stat(old).is_ok());
}
