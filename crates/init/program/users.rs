//! Looking a user up in the image's `/etc/passwd` and `/etc/group`.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use rustix::process::{Gid, Uid};

use crate::failure::Outcome;
use crate::io;

pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: String,
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&io::read_file(path).unwrap_or_default()).into_owned()
}

fn records(text: &str, fields: usize) -> impl Iterator<Item = Vec<&str>> {
    text.lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter(move |record| record.len() >= fields)
}

/// The largest number means "unchanged" to the kernel.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

impl User {
    /// `USER[:GROUP]`. A number needs no entry, and its group is then 0, as in a container.
    pub fn find(text: &str) -> Outcome<Self> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let user = if user.is_empty() { "0" } else { user };
        let passwd = read("/etc/passwd");
        let groups = read("/etc/group");
        let entry =
            records(&passwd, 6).find(|entry| entry[if id(user).is_some() { 2 } else { 0 }] == user);
        let number = |name, listed: Option<&str>| {
            listed.and_then(id).or(id(name)).or((name == "root").then_some(0))
        };
        let uid = number(user, entry.as_ref().map(|entry| entry[2]));
        let uid = uid.ok_or_else(|| {
            format!("the image's /etc/passwd has no user {user:?}; give --user a number")
        })?;
        let gid = if group.is_empty() {
            entry.as_ref().and_then(|entry| id(entry[3])).unwrap_or(0)
        } else {
            let gid = number(
                group,
                records(&groups, 3).find(|entry| entry[0] == group).map(|entry| entry[2]),
            );
            gid.ok_or_else(|| {
                format!("the image's /etc/group has no group {group:?}; give --user a number")
            })?
        };
        let name = entry.as_ref().map(|entry| entry[0]).filter(|_| group.is_empty());
        let memberships = records(&groups, 4)
            .filter(|entry| entry[3].split(',').any(|member| Some(member) == name));
        Ok(Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            groups: [gid]
                .into_iter()
                .chain(memberships.filter_map(|entry| id(entry[2])))
                .map(Gid::from_raw)
                .collect(),
            home: entry.map_or("/", |entry| entry[5]).into(),
        })
    }
}
