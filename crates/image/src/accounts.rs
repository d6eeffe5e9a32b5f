//! Mapping the names of users and groups to IDs. Only the image is consulted, because the host's
//! accounts mean nothing inside it.

use std::collections::BTreeMap;

use crate::text::decimal;

/// Longer names are ignored.
const MAX_NAME_BYTES: usize = 256;

/// Whether a name or an ID is a user's or a group's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    User,
    Group,
}

impl Class {
    pub fn noun(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Group => "group",
        }
    }

    /// The file that lists the accounts of this class in an image.
    pub fn database(self) -> &'static str {
        match self {
            Self::User => "/etc/passwd",
            Self::Group => "/etc/group",
        }
    }
}

/// The ID of each name. A name that has been seen with two different IDs is ambiguous, and maps to
/// `None`.
#[derive(Default)]
pub struct Accounts(BTreeMap<(Class, Vec<u8>), Option<u32>>);

impl Accounts {
    /// Records the ID of a name, and returns whether the name is new.
    pub fn add(&mut self, class: Class, name: &[u8], id: u32) -> bool {
        let count = self.0.len();
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && id != u32::MAX {
            let known = self.0.entry((class, name.into())).or_insert(Some(id));
            known.take_if(|known| *known != id);
        }
        self.0.len() > count
    }

    /// Adds the accounts in the text of an `/etc/passwd` or an `/etc/group`.
    pub fn add_database(&mut self, class: Class, text: &[u8]) {
        for fields in lines(text) {
            if let [name, _, id, ..] = fields[..]
                && let Some(id) = decimal(id)
            {
                self.add(class, name, id);
            }
        }
    }

    pub fn get(&self, class: Class, name: &[u8]) -> Option<u32> {
        *self.0.get(&(class, name.into()))?
    }

    pub fn map_ids(&mut self, map: &impl Fn(Class, u32) -> u32) {
        for ((class, _), id) in &mut self.0 {
            *id = id.map(|id| map(*class, id));
        }
    }
}

/// The primary group of a user, according to the text of an `/etc/passwd`.
pub fn primary_group(passwd: &[u8], uid: u32) -> Option<u32> {
    lines(passwd).find_map(|fields| match fields[..] {
        [_, _, user, group, ..] if decimal(user) == Some(uid) => decimal(group),
        _ => None,
    })
}

/// Splits each line into its first four fields.
fn lines(text: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    text.split(|&byte| byte == b'\n').map(|line| line.split(|&byte| byte == b':').take(4).collect())
}
