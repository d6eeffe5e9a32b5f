//! The numbers of users and groups. They come from the image alone, since the host's mean nothing in it.

use std::collections::BTreeMap;

use crate::text::decimal;

/// A longer name is no account's.
const MAX_NAME_BYTES: usize = 256;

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

    /// The file that lists them in an image.
    pub fn database(self) -> &'static str {
        match self {
            Self::User => "/etc/passwd",
            Self::Group => "/etc/group",
        }
    }
}

/// A name that has been seen with two numbers has none.
#[derive(Default)]
pub struct Accounts(BTreeMap<(Class, Vec<u8>), Option<u32>>);

impl Accounts {
    /// Returns whether the name is new.
    pub fn add(&mut self, class: Class, name: &[u8], id: u32) -> bool {
        let count = self.0.len();
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && id != u32::MAX {
            let known = self.0.entry((class, name.into())).or_insert(Some(id));
            known.take_if(|known| *known != id);
        }
        self.0.len() > count
    }

    /// Adds the lines of the class's database.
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

/// The group that `passwd` gives a user.
pub fn primary_group(passwd: &[u8], uid: u32) -> Option<u32> {
    lines(passwd).find_map(|fields| match fields[..] {
        [_, _, user, group, ..] if decimal(user) == Some(uid) => decimal(group),
        _ => None,
    })
}

/// The first fields of each line.
fn lines(text: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    text.split(|&byte| byte == b'\n').map(|line| line.split(|&byte| byte == b':').take(4).collect())
}
