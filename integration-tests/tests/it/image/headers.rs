//! Pax records that the installed tools cannot be made to write: ACLs with other names, and damaged
//! values.

use tar::EntryType;

use super::add;
use super::archives::Item::File;
use super::archives::{docker_archive, header, pax, saved, tar};
use super::bad_input::assert_archive_refused;
use super::listing::{self, FileInfo};

const ACCESS: &str = "SCHILY.acl.access";

/// An archive whose first entry is `file`, with these records.
fn with_records(records: &[(&str, &str)]) -> Vec<u8> {
    [pax(EntryType::XHeader, records), tar(&[("file", File(b"data"))])].concat()
}

#[track_caller]
fn converted(archive: &[u8]) -> FileInfo {
    listing::of_image(&add(saved(archive).path()))["./file"].clone()
}

/// An ACL that has `entry` beside the required entries, and gives the owning group no permissions.
fn acl_with(entry: &str) -> String {
    format!("user::rw-\n{entry}\ngroup::---\nmask::rw-\nother::r--\n")
}

/// The ID in the extra entry of [`acl_with`], which must be a user's.
#[track_caller]
fn named_user(info: &FileInfo) -> u32 {
    let acl = hex::decode(&info.xattrs["system.posix_acl_access"]).unwrap();
    assert_eq!((acl.len(), acl[12], info.mode & 0o777), (44, 2, 0o664));
    u32::from_le_bytes(acl[16..20].try_into().unwrap())
}

#[test]
fn a_name_in_an_acl_gets_its_number_from_the_image_and_never_from_the_host() {
    let passwd = b"root:x:77:0::/:\ntwo words:x:78:0::/:\nowner:x:79:0::/:\n";
    let mut owned = header("owned", EntryType::Regular, 0, "");
    owned.set_uid(80);
    owned.set_username("owner").unwrap();
    owned.set_cksum();
    let accounts = [owned.as_bytes(), &tar(&[("etc/passwd", File(passwd))])[..]].concat();
    for (entry, uid) in [
        ("user:root:rwx\t#effective:rw-", 77),
        ("user:two\\040words:r--", 78),
        ("user:owner:r--", 80),
        ("user:root:r--:81", 81),
        ("u:82:r", 82),
    ] {
        // The names are in a later layer than the file.
        let layers = [with_records(&[(ACCESS, &acl_with(entry))]), accounts.clone()];
        assert_eq!(named_user(&converted(&docker_archive(&layers, |_| {}))), uid, "{entry}");
    }
}

#[test]
fn an_acl_with_an_unknown_name_is_refused_since_the_entry_may_deny_access() {
    for (entry, cause) in [
        ("user:root:---", "names the user \"root\""),
        ("group:root:---", "names the group \"root\""),
    ] {
        let archive = with_records(&[(ACCESS, &acl_with(entry))]);
        assert_archive_refused(&archive, cause);
        let layers = [archive, tar(&[("file", File(b"new"))])];
        assert!(converted(&docker_archive(&layers, |_| {})).xattrs.is_empty());
    }
}

#[test]
fn a_size_in_a_pax_header_holds_after_a_value_with_a_newline() {
    let records = pax(EntryType::XHeader, &[("comment", "a\nb"), ("size", "4")]);
    let file = header("file", EntryType::Regular, 0, "");
    let archive = [&records, &file.as_bytes()[..], b"data", &[0; 508 + 1024]].concat();
    assert_eq!(converted(&archive).contents, (4, crc32fast::hash(b"data")));
}

#[test]
fn a_later_record_overrides_or_cancels_a_global_one() {
    let global = pax(EntryType::XGlobalHeader, &[("uid", "5"), ("gid", "6"), ("mtime", "-0.25")]);
    let found = converted(&[global, with_records(&[("uid", "7"), ("gid", "")])].concat());
    assert_eq!((found.uid, found.gid, found.modified), (7, 0, (-1, 750_000_000)));
}

#[test]
fn a_value_that_cannot_be_kept_is_refused() {
    let sparse = |map| [("GNU.sparse.size", "8"), ("GNU.sparse.map", map)];
    for (records, cause) in [
        (&[("uid", "many")][..], "uid is not a number"),
        (&[("gid", "4294967296")], "gid is not a number, or is out of range"),
        (&[("mtime", "1.5e3")], "is not a time"),
        (&[(ACCESS, "user::rwz")], "invalid entry \"user::rwz\""),
        (&[(ACCESS, "u::rw,u:5:r,g::r,o::r")], "one mask"),
        (&[("SCHILY.xattr.system.posix_acl_access", "junk")], "ACL is damaged"),
        (&[("SCHILY.acl.ace", "everyone@:r::deny")], "NFSv4"),
        (&[("LIBARCHIVE.xattr.user.a", "!")], "base64"),
        (&sparse("6,4"), "sparse map is damaged"),
        (&sparse("2,2,1,2"), "sparse map is damaged"),
        (&sparse("0,3"), "sparse map is damaged"),
        (&sparse("18446744073709551615,4"), "sparse map is damaged"),
        (
            &[("GNU.sparse.size", "18446744073709551615"), ("GNU.sparse.map", "0,4")],
            "limit of 16 GiB",
        ),
        (&[("GNU.sparse.major", "2")], "unknown format"),
    ] {
        assert_archive_refused(&with_records(records), cause);
    }
    let global = pax(EntryType::XGlobalHeader, &[("path", "same")]);
    assert_archive_refused(&[global, with_records(&[])].concat(), "every file the same \"path\"");
}

#[test]
fn a_device_keeps_its_number_or_is_refused() {
    let device = |major| {
        let records =
            pax(EntryType::XHeader, &[("SCHILY.devmajor", major), ("SCHILY.devminor", "1048575")]);
        let mut device = header("file", EntryType::Char, 0, "");
        device.set_device_major(1).and_then(|()| device.set_device_minor(3)).unwrap();
        device.set_cksum();
        [&records, &device.as_bytes()[..], &[0; 1024]].concat()
    };
    assert_eq!(converted(&device("4095")).device, rustix::fs::makedev(4095, 1_048_575));
    assert_archive_refused(&device("4096"), "device number");
}
