//! What the host refuses, whatever the guest's own mounts and checks allow.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use ebb_share::protocol::*;
use ebb_share::{Volume, Volumes};
use libc::{O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY};
use rustix::io::Errno;

use crate::guest::{Guest, name};

#[test]
fn a_name_cannot_lead_to_another_folder() {
    let mut guest = Guest::new();
    for text in ["..", ".", "", "../outside", "../outside/file"] {
        assert_eq!(guest.look_up(guest.rw, text), Err(Errno::INVAL));
        assert_eq!(guest.create(guest.rw, text, 0o644), Err(Errno::INVAL));
        assert_eq!(guest.unlink(guest.rw, text), Err(Errno::INVAL));
        assert_eq!(guest.rename((guest.rw, "file"), (guest.rw, text), 0), Err(Errno::INVAL));
    }
}

#[test]
fn the_host_follows_no_symbolic_link() {
    let mut guest = Guest::new();
    symlink("../outside", guest.path("rw/to-folder")).unwrap();
    symlink("../outside/file", guest.path("rw/to-file")).unwrap();
    symlink("../outside/new", guest.path("rw/to-nothing")).unwrap();
    let outside = guest.path("outside/file");
    let changed = || fs::metadata(&outside).map(|file| (file.ctime(), file.ctime_nsec())).unwrap();
    let before = changed();

    let folder = guest.node(guest.rw, "to-folder");
    assert_eq!(guest.call(Opcode::Readlink, folder, &[]).unwrap(), b"../outside");
    assert_eq!(guest.look_up(folder, "file"), Err(Errno::NOTDIR));
    assert_eq!(guest.create(folder, "new", 0o644), Err(Errno::NOTDIR));
    assert_eq!(guest.call(Opcode::Opendir, folder, &[]), Err(Errno::PERM));
    assert_eq!(guest.create(guest.rw, "to-nothing", 0o644), Err(Errno::STALE));

    let file = guest.node(guest.rw, "to-file");
    assert_eq!(guest.open(file, O_RDONLY), Err(Errno::PERM));
    assert_eq!(guest.truncate(file), Err(Errno::PERM));
    assert_eq!(guest.chmod(file, 0o777), Err(Errno::OPNOTSUPP));
    let times = SetattrIn { valid: set::MTIME, mtime: 5, ..Default::default() };
    assert_eq!(guest.set(file, times).unwrap().mtime, 5);
    guest.link(file, guest.rw, "second").unwrap();
    assert!(guest.path("rw/second").is_symlink());

    assert_eq!(changed(), before);
    assert_eq!(fs::read_dir(guest.path("outside")).unwrap().count(), 1);
}

#[test]
fn a_folder_that_leaves_the_volume_leads_to_nothing() {
    let mut guest = Guest::new();
    let folder = guest.make_folder(guest.rw, "folder").unwrap();
    let listing = guest.open_folder(folder);
    let file = guest.create(folder, "file", 0o644).unwrap();
    fs::rename(guest.path("rw/folder"), guest.path("outside/folder")).unwrap();
    for _ in ["without a link in its place", "with one"] {
        assert_eq!(guest.look_up(folder, "file"), Err(Errno::STALE));
        assert_eq!(guest.create(folder, "new", 0o644), Err(Errno::STALE));
        assert_eq!(guest.open(file.node, O_RDONLY), Err(Errno::STALE));
        assert_eq!(guest.link(file.node, guest.rw, "back"), Err(Errno::STALE));
        assert!(guest.list(listing).iter().all(|(_, node)| *node == 0));
        let _ = symlink("../outside/folder", guest.path("rw/folder"));
    }
    assert_eq!(guest.write(file, "open", 0), Ok(4));
}

#[test]
fn a_read_only_volume_takes_no_change() {
    let mut guest = Guest::new();
    let Guest { ro, rw, .. } = guest;
    let file = guest.node(ro, "file");
    let open = guest.open(file, O_RDONLY).unwrap();
    let errors = [
        guest.open(file, O_WRONLY).err(),
        guest.open(file, O_RDONLY | O_TRUNC).err(),
        guest.write(open, "x", 0).err(),
        guest.truncate(file).err(),
        guest.chmod(file, 0o600).err(),
        guest.create(ro, "new", 0o644).err(),
        guest.make_folder(ro, "new").err(),
        guest.make_node(ro, "new", libc::S_IFIFO).err(),
        guest.call(Opcode::Symlink, ro, &[&name("new"), &name("file")]).err(),
        guest.link(file, ro, "new").err(),
        guest.unlink(ro, "file").err(),
        guest.rename((rw, "file"), (ro, "new"), 0).err(),
        guest.make_folder(ROOT_ID, "2").err(),
    ];
    assert_eq!(errors, [Some(Errno::ROFS); 13]);
    assert_eq!(guest.link(file, rw, "new"), Err(Errno::XDEV));
    assert_eq!(guest.rename((ro, "file"), (rw, "new"), 0), Err(Errno::XDEV));
    assert_eq!(guest.read(open), "ro");
}

#[test]
fn the_guest_makes_no_device_node_and_no_setuid_file() {
    let mut guest = Guest::new();
    let rw = guest.rw;
    let file = guest.node(rw, "file");
    for mode in [libc::S_IFCHR, libc::S_IFBLK, libc::S_IFREG | 0o4755] {
        assert_eq!(guest.make_node(rw, "new", mode), Err(Errno::PERM));
    }
    for mode in [0o4755, 0o2755] {
        assert_eq!(guest.create(rw, "new", mode), Err(Errno::PERM));
        assert_eq!(guest.chmod(file, mode), Err(Errno::PERM));
    }
    assert_eq!(guest.rename((rw, "file"), (rw, "new"), libc::RENAME_WHITEOUT), Err(Errno::INVAL));
    assert_eq!(guest.chmod(rw, 0o2775).unwrap().mode & 0o7777, 0o2775);
}

#[test]
fn a_change_of_contents_clears_the_setuid_bit() {
    let mut guest = Guest::new();
    let file = guest.node(guest.rw, "file");
    let open = guest.open(file, O_RDWR).unwrap();
    for change in 0..3 {
        fs::set_permissions(guest.path("rw/file"), Permissions::from_mode(0o6755)).unwrap();
        match change {
            0 => drop(guest.write(open, "x", 0).unwrap()),
            1 => drop(guest.truncate(file).unwrap()),
            _ => drop(guest.open(file, O_WRONLY | O_TRUNC).unwrap()),
        }
        assert_eq!(guest.stat(file).unwrap().mode & 0o7777, 0o755);
    }
}

#[test]
fn a_fifo_is_never_opened_on_the_host() {
    let mut guest = Guest::new();
    let fifo = guest.make_node(guest.rw, "fifo", libc::S_IFIFO | 0o666).unwrap();
    assert_eq!(fifo.attr.mode, libc::S_IFIFO | 0o666);
    assert_eq!(guest.open(fifo.nodeid, O_RDONLY), Err(Errno::PERM));
    assert_eq!(guest.truncate(fifo.nodeid), Err(Errno::PERM));

    for (path, reason) in [("rw/fifo", "it is neither a folder"), ("none", "No such file")] {
        let host = guest.path(path);
        let start = format!("cannot share {}: {reason}", host.display());
        let error = Volumes::open(&[Volume { host, guest: "/v".into(), is_read_only: true }])
            .err()
            .unwrap();
        assert!(format!("{error:#}").starts_with(&start), "{error:#}");
    }
}

#[test]
fn a_read_only_volume_cannot_be_changed_through_the_one_that_it_is_mounted_in() {
    let guest = Guest::new();
    fs::create_dir_all(guest.path("rw/ro/out")).unwrap();
    fs::write(guest.path("rw/ro/file"), "kept").unwrap();
    let mut guest = guest.with_more(&["rw/ro", "rw/ro/out"]);
    let rw = guest.rw;
    let folder = guest.node(rw, "ro");
    let file = guest.node(folder, "file");
    assert_eq!(guest.open(file, O_WRONLY), Err(Errno::ROFS));
    assert_eq!(guest.chmod(folder, 0o777).err(), Some(Errno::ROFS));
    assert_eq!(guest.create(folder, "new", 0o644), Err(Errno::ROFS));
    assert_eq!(guest.link(file, rw, "link").err(), Some(Errno::ROFS));
    assert_eq!(guest.rename((folder, "file"), (rw, "moved"), 0), Err(Errno::ROFS));
    assert_eq!(guest.rename((rw, "ro"), (rw, "moved"), 0), Err(Errno::BUSY));
    assert_eq!(guest.rename((rw, "file"), (rw, "ro"), libc::RENAME_EXCHANGE), Err(Errno::BUSY));

    guest.create(rw, "new", 0o644).unwrap();
    let writable_again = guest.node(ROOT_ID, "3");
    guest.create(writable_again, "new", 0o644).unwrap();
}
