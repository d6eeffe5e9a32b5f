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

// The fields of `/etc/passwd`. `/etc/group` has a group's name and ID in the same places.
const NAME: usize = 0;
const ID: usize = 2;
const PRIMARY_GID: usize = 3;
const HOME: usize = 5;
/// The field of `/etc/group` that lists a group's members.
const MEMBERS: usize = 3;

/// Splits each line at its colons, and skips the lines that have fewer than `fields` fields.
fn records(text: &str, fields: usize) -> impl Iterator<Item = Vec<&str>> {
    text.lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter(move |record| record.len() >= fields)
}

/// Parses a user or group ID. `u32::MAX` is refused, because to the kernel it means "leave
/// unchanged".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

impl User {
    /// Looks up `USER[:GROUP]`. As in a container, a numeric user needs no entry, and without one
    /// its group is 0. Supplementary groups are added only if no group is given.
    pub fn find(text: &str) -> Outcome<Self> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let user = if user.is_empty() { "0" } else { user };
        let passwd = io::read_text("/etc/passwd");
        let groups = io::read_text("/etc/group");
        let key = if parse_id(user).is_some() { ID } else { NAME };
        let entry = records(&passwd, HOME + 1).find(|entry| entry[key] == user);
        // An ID comes from the file's entry, or else is the name itself. "root" needs no entry.
        let resolve = |name, listed: Option<&str>| {
            listed.and_then(parse_id).or(parse_id(name)).or((name == "root").then_some(0))
        };
        let uid = resolve(user, entry.as_ref().map(|entry| entry[ID]));
        let uid = uid.ok_or_else(|| {
            format!("the image's /etc/passwd has no user {user:?}; give --user a number")
        })?;
        let gid = if group.is_empty() {
            entry.as_ref().and_then(|entry| parse_id(entry[PRIMARY_GID])).unwrap_or(0)
        } else {
            let gid = resolve(
                group,
                records(&groups, ID + 1).find(|entry| entry[NAME] == group).map(|entry| entry[ID]),
            );
            gid.ok_or_else(|| {
                format!("the image's /etc/group has no group {group:?}; give --user a number")
            })?
        };
        let name = entry.as_ref().map(|entry| entry[NAME]).filter(|_| group.is_empty());
        let memberships = records(&groups, MEMBERS + 1)
            .filter(|entry| entry[MEMBERS].split(',').any(|member| Some(member) == name));
        Ok(Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            groups: [gid]
                .into_iter()
                .chain(memberships.filter_map(|entry| parse_id(entry[ID])))
                .map(Gid::from_raw)
                .collect(),
            home: entry.map_or("/", |entry| entry[HOME]).into(),
        })
    }
}
