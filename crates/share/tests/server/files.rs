//! Files that the guest or the host renames, links, replaces and deletes.

use std::fs::{self, File};
use std::time::Duration;

use ebb_share::protocol::*;
use libc::{O_APPEND, O_RDONLY, O_WRONLY};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::guest::{Guest, name};

#[test]
fn nodes_follow_the_guests_renames() {
    let mut guest = Guest::new();
    let rw = guest.rw;
    let folder = guest.make_folder(rw, "a").unwrap();
    let inner = guest.make_node(folder, "inner", libc::S_IFREG | 0o644).unwrap().nodeid;
    let file = guest.node(rw, "file");
    guest.rename((rw, "a"), (rw, "b"), 0).unwrap();
    guest.rename((folder, "inner"), (rw, "file"), libc::RENAME_EXCHANGE).unwrap();
    assert_eq!([file, inner].map(|node| guest.stat(node).unwrap().size), [2, 0]);
    assert_eq!(fs::read(guest.path("rw/b/inner")).unwrap(), b"rw");
}

#[test]
fn hard_links_are_one_node_that_outlives_either_name() {
    let mut guest = Guest::new();
    let file = guest.node(guest.rw, "file");
    let link = guest.link(file, guest.rw, "link").unwrap();
    assert_eq!((link.nodeid, link.attr.nlink), (file, 2));
    guest.unlink(guest.rw, "link").unwrap();
    assert_eq!(guest.stat(file).unwrap().nlink, 1);
    assert_eq!(guest.node(guest.rw, "file"), file);
    assert!(guest.open(file, O_RDONLY).is_ok());
}

#[test]
fn a_deleted_file_works_until_the_guest_forgets_it() {
    let mut guest = Guest::new();
    let before = guest.descriptors();
    let file = guest.create(guest.rw, "new", 0o666).unwrap();
    let folder = guest.make_folder(guest.rw, "folder").unwrap();
    guest.unlink(guest.rw, "new").unwrap();
    guest.call(Opcode::Rmdir, guest.rw, &[&name("folder")]).unwrap();

    guest.write(file, "kept", 0).unwrap();
    let again = guest.open(file.node, O_RDONLY).unwrap();
    assert_eq!(guest.read(again), "kept");
    let attr = guest.stat(file.node).unwrap();
    assert_eq!((attr.nlink, attr.mode & 0o777), (0, 0o666));
    assert!(guest.stat(folder).is_ok());
    assert_ne!(guest.make_folder(guest.rw, "folder").unwrap(), folder);

    [file, again].into_iter().for_each(|open| guest.release(open));
    [file.node, folder].into_iter().for_each(|node| guest.forget(node));
    assert_eq!(guest.descriptors(), before);
}

#[test]
fn a_file_that_the_host_replaces_is_stale_unless_it_is_open() {
    let mut guest = Guest::new();
    let file = guest.node(guest.rw, "file");
    let open = guest.open(file, O_RDONLY).unwrap();
    fs::rename(guest.path("outside/file"), guest.path("rw/file")).unwrap();
    assert_eq!(guest.read(open), "rw");
    assert_eq!(guest.stat(file).unwrap().size, 2);
    guest.release(open);
    assert_eq!(guest.stat(file), Err(Errno::STALE));
    assert_eq!(guest.look_up(guest.rw, "file").unwrap().attr.size, 7);
}

#[test]
fn an_append_goes_after_what_the_host_has_written() {
    let mut guest = Guest::new();
    let file = guest.node(guest.rw, "file");
    let open = guest.open(file, O_WRONLY | O_APPEND).unwrap();
    fs::write(guest.path("rw/file"), "host, ").unwrap();
    guest.write(open, "guest", O_APPEND).unwrap();
    assert_eq!(fs::read(guest.path("rw/file")).unwrap(), b"host, guest");
}

#[test]
fn the_guest_drops_its_cache_after_a_change_that_keeps_size_and_mtime() {
    let mut guest = Guest::new();
    let path = guest.path("rw/file");
    let file = guest.node(guest.rw, "file");
    let mut keeps_cache = || {
        let reply: OpenOut =
            guest.ask(Opcode::Open, file, &[OpenIn::default().as_bytes()]).unwrap();
        reply.open_flags & OPEN_KEEP_CACHE != 0
    };
    std::thread::sleep(Duration::from_millis(30));
    assert_eq!([keeps_cache(), keeps_cache()], [false, true]);
    let mtime = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, "RW").unwrap();
    File::open(&path).unwrap().set_modified(mtime).unwrap();
    assert!(!keeps_cache());
}

#[test]
fn a_large_folder_is_listed_once_with_its_nodes() {
    let mut guest = Guest::new();
    for number in 0..500 {
        File::create(guest.path(&format!("rw/{number:0width$}", width = number % 250))).unwrap();
    }
    let folder = guest.open_folder(guest.rw);
    let entries = guest.list(folder);
    assert_eq!(entries.len(), 503);
    assert_eq!(entries[..2], [(".".into(), 0), ("..".into(), 0)]);
    assert!(entries[2..].iter().all(|(name, node)| guest.node(folder.node, name) == *node));
}

#[test]
fn the_server_has_no_timer_once_it_has_dropped_what_it_cached() {
    let mut guest = Guest::new();
    assert_eq!(guest.server.next_due(guest.now), None);
    let file = guest.create(guest.rw, "new", 0o644).unwrap();
    guest.write(file, "data", 0).unwrap();
    let start = guest.now;
    let mut seconds = Vec::new();
    while let Some(due) = guest.server.next_due(guest.now) {
        guest.now = due;
        guest.server.drop_cached_files(due);
        seconds.push((due - start).as_secs());
    }
    assert_eq!(seconds, [5, 10, 15, 20]);
}

#[test]
fn a_file_with_a_new_size_is_looked_up_again_before_it_is_opened() {
    let mut guest = Guest::new();
    let node = guest.node(guest.rw, "file");
    fs::write(guest.path("rw/file"), "longer").unwrap();
    assert_eq!(guest.open(node, libc::O_RDWR), Err(Errno::STALE));
    // Linux repeats an open only once, and the file may have grown again by then.
    assert_eq!(guest.look_up(guest.rw, "file").unwrap().attr_valid, 0);
    fs::write(guest.path("rw/file"), "longer still").unwrap();
    guest.open(node, libc::O_RDWR).unwrap();

    // The guest knows of its own changes.
    let own = guest.create(guest.rw, "own", 0o644).unwrap();
    guest.write(own, "text", 0).unwrap();
    guest.open(own.node, libc::O_RDWR).unwrap();
}

#[test]
fn the_attributes_of_a_volume_that_is_one_file_are_never_cached() {
    let mut guest = Guest::new().with_more(&["rw/file"]);
    assert_eq!(guest.look_up(ROOT_ID, "2").unwrap().attr_valid, 0);
}

#[test]
fn a_change_of_mode_does_not_hide_a_change_on_the_host() {
    let mut guest = Guest::new();
    let node = guest.node(guest.rw, "file");
    let modified = |attr: Attr| (attr.mtime, attr.mtimensec);
    let on_host = File::open(guest.path("rw/file")).unwrap();
    on_host.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_ne!(guest.chmod(node, 0o600).map(modified), Ok((0, 0)));
    assert_eq!(guest.stat(node).map(modified), Ok((0, 0)));
    assert_eq!(guest.chmod(node, 0o644).map(modified), Ok((0, 0)));
}

#[test]
fn a_file_keeps_its_place_while_another_name_for_it_comes_and_goes() {
    let mut guest = Guest::new();
    let node = guest.node(guest.rw, "file");
    assert_eq!(guest.link(node, guest.rw, "second").unwrap().nodeid, node);
    guest.unlink(guest.rw, "second").unwrap();
    let file = guest.open(node, O_RDONLY).unwrap();
    assert_eq!(guest.read(file), "rw");
}
