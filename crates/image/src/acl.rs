//! POSIX ACLs: reading their text and binary forms, and writing the binary one, which is what Linux
//! stores.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

use crate::accounts::Class;
use crate::little_endian::little_endian;
use crate::text::{decimal, quoted};

const XATTR_VERSION: u32 = 2;
/// The ID that the binary form has in entries without a qualifier (`ACL_UNDEFINED_ID`).
const NO_ID: u32 = u32::MAX;

/// The tags of the binary form. Linux wants the entries in this order.
const USER_OBJ: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP_OBJ: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

#[derive(Clone, Copy, PartialEq)]
pub enum AclType {
    Access,
    /// The ACL that new files in a folder inherit.
    Default,
}

impl AclType {
    pub const ALL: [Self; 2] = [Self::Access, Self::Default];

    pub fn xattr_name(self) -> &'static [u8] {
        match self {
            Self::Access => b"system.posix_acl_access",
            Self::Default => b"system.posix_acl_default",
        }
    }

    pub fn pax_key(self) -> &'static str {
        match self {
            Self::Access => "SCHILY.acl.access",
            Self::Default => "SCHILY.acl.default",
        }
    }
}

/// The user or group that an entry applies to.
#[derive(Clone)]
enum Qualifier {
    Id(u32),
    /// A name cannot be resolved until the whole image has been read.
    Name(Vec<u8>),
}

#[derive(Clone)]
struct Entry {
    tag: u16,
    qualifier: Qualifier,
    permissions: u16,
}

impl Entry {
    /// Parses `TAG:QUALIFIER:PERMISSIONS`. bsdtar and star append `:ID` if the qualifier is a name.
    fn from_text(text: &[u8]) -> Option<Self> {
        let text = text.strip_prefix(b"default:").unwrap_or(text);
        let fields: Vec<_> = text.splitn(5, |&byte| byte == b':').map(<[u8]>::trim_ascii).collect();
        match fields[..] {
            [tag @ (b"mask" | b"m" | b"other" | b"o"), letters] => {
                Self::from_fields(tag, b"", letters, None)
            }
            [tag, name, letters] => Self::from_fields(tag, name, letters, None),
            [tag, name, letters, id] => Self::from_fields(tag, name, letters, Some(id)),
            _ => None,
        }
    }

    fn from_fields(tag: &[u8], name: &[u8], letters: &[u8], id: Option<&[u8]>) -> Option<Self> {
        let tag = match (tag, name) {
            (b"user" | b"u", []) => USER_OBJ,
            (b"user" | b"u", _) => USER,
            (b"group" | b"g", []) => GROUP_OBJ,
            (b"group" | b"g", _) => GROUP,
            (b"mask" | b"m", []) => MASK,
            (b"other" | b"o", []) => OTHER,
            _ => return None,
        };
        let qualifier = if name.is_empty() {
            Qualifier::Id(NO_ID)
        } else if id.is_some() || name.iter().all(u8::is_ascii_digit) {
            Qualifier::Id(decimal(id.unwrap_or(name)).filter(|&id| id != NO_ID)?)
        } else {
            Qualifier::Name(unescaped(name))
        };
        let permissions = letters.iter().try_fold(0, |bits, letter| match letter {
            b'r' => Some(bits | 4),
            b'w' => Some(bits | 2),
            b'x' => Some(bits | 1),
            b'-' => Some(bits),
            _ => None,
        })?;
        Some(Self { tag, qualifier, permissions })
    }

    fn from_binary(bytes: &[u8; 8]) -> Option<Self> {
        let tag = u16::from_le_bytes([bytes[0], bytes[1]]);
        let permissions = u16::from_le_bytes([bytes[2], bytes[3]]);
        let id = match tag {
            USER | GROUP => {
                Some(u32::from_le_bytes(*bytes.last_chunk()?)).filter(|&id| id != NO_ID)?
            }
            USER_OBJ | GROUP_OBJ | MASK | OTHER => NO_ID,
            _ => return None,
        };
        (permissions <= 7).then_some(Self { tag, qualifier: Qualifier::Id(id), permissions })
    }

    /// The class of the entry's qualifier, or `None` if its tag takes no qualifier.
    fn class(&self) -> Option<Class> {
        match self.tag {
            USER => Some(Class::User),
            GROUP => Some(Class::Group),
            _ => None,
        }
    }
}

/// Undoes libacl's escaping of a name. libacl doubles a backslash, and writes a space or a
/// separator as `\` and three octal digits.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut name = Vec::new();
    loop {
        let (byte, rest) = match text {
            [] => return name,
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        name.push(byte);
        text = rest;
    }
}

#[derive(Clone)]
pub struct Acl {
    pub acl_type: AclType,
    entries: Vec<Entry>,
}

impl Acl {
    /// Parses the text form. GNU tar ends each entry with a newline, perhaps after a comment, and
    /// bsdtar puts commas between entries.
    pub fn from_text(acl_type: AclType, text: &[u8]) -> anyhow::Result<Option<Self>> {
        let entries = text
            .split(|&byte| byte == b'\n')
            .map(|line| &line[..memchr::memchr(b'#', line).unwrap_or(line.len())])
            .flat_map(|line| line.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
            .filter(|entry| !entry.is_empty())
            .map(|entry| {
                Entry::from_text(entry)
                    .with_context(|| format!("its ACL has the invalid entry {}", quoted(entry)))
            });
        Self::checked(acl_type, entries.collect::<anyhow::Result<_>>()?)
    }

    pub fn from_binary(acl_type: AclType, bytes: &[u8]) -> anyhow::Result<Option<Self>> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let body = bytes.strip_prefix(&XATTR_VERSION.to_le_bytes());
        let entries = match body.map(<[u8]>::as_chunks) {
            Some((entries, [])) => entries.iter().map(Entry::from_binary).collect(),
            _ => None,
        };
        Self::checked(acl_type, entries.context("its ACL is damaged")?)
    }

    /// Checks that the required entries are present. An ACL with no entries is the same as no ACL.
    fn checked(acl_type: AclType, entries: Vec<Entry>) -> anyhow::Result<Option<Self>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let count = |tag| entries.iter().filter(|entry| entry.tag == tag).count();
        let least_masks = usize::from(count(USER) + count(GROUP) > 0);
        ensure!(
            [USER_OBJ, GROUP_OBJ, OTHER].map(count) == [1; 3]
                && (least_masks..=1).contains(&count(MASK)),
            "its ACL needs one entry each for the owner, the group and others, and one mask if it names anyone"
        );
        Ok(Some(Self { acl_type, entries }))
    }

    /// An estimate of the ACL's memory, for the limit on an image's metadata.
    pub fn bytes(&self) -> usize {
        let name_bytes = |entry: &Entry| match &entry.qualifier {
            Qualifier::Name(name) => 32 + name.len(),
            Qualifier::Id(_) => 0,
        };
        128 + self
            .entries
            .iter()
            .map(|entry| 2 * size_of::<Entry>() + name_bytes(entry))
            .sum::<usize>()
    }

    fn permissions(&self, tag: u16) -> Option<u32> {
        self.entries.iter().find(|entry| entry.tag == tag).map(|entry| entry.permissions.into())
    }

    /// The permission bits of a file that has this access ACL. If there is a mask, it takes the
    /// place of the group's bits.
    pub fn mode(&self) -> u32 {
        let group = self.permissions(MASK).or(self.permissions(GROUP_OBJ));
        [self.permissions(USER_OBJ), group, self.permissions(OTHER)]
            .iter()
            .fold(0, |mode, bits| mode << 3 | bits.unwrap_or(0))
    }

    /// Whether the ACL is equivalent to the file's mode. Linux does not store such an ACL.
    pub fn is_minimal(&self) -> bool {
        self.acl_type == AclType::Access && self.permissions(MASK).is_none()
    }

    pub fn map_ids(&mut self, map: &impl Fn(Class, u32) -> u32) {
        for entry in &mut self.entries {
            if let (Some(class), Qualifier::Id(id)) = (entry.class(), &mut entry.qualifier) {
                *id = map(class, *id);
            }
        }
    }

    /// Encodes the ACL as the value of its extended attribute. `look_up` resolves a name to an ID.
    pub fn to_binary(
        &self,
        mut look_up: impl FnMut(Class, &[u8]) -> anyhow::Result<u32>,
    ) -> anyhow::Result<Vec<u8>> {
        let mut sorted = BTreeMap::new();
        for entry in &self.entries {
            let id = match (&entry.qualifier, entry.class()) {
                (Qualifier::Name(name), Some(class)) => look_up(class, name)?,
                (Qualifier::Name(_), None) => NO_ID,
                (Qualifier::Id(id), _) => *id,
            };
            // Two names may resolve to one ID, which then gets only what both entries allow.
            *sorted.entry((entry.tag, id)).or_insert(entry.permissions) &= entry.permissions;
        }
        let entries = sorted.iter().flat_map(|((tag, id), bits)| little_endian![tag, bits, id]);
        Ok(XATTR_VERSION.to_le_bytes().into_iter().chain(entries).collect())
    }
}
