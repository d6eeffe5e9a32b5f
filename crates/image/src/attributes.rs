//! A file's metadata, and reading it from a tar entry.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode;

use crate::accounts::Class;
use crate::acl::{Acl, AclType};
use crate::entries::{Entry, Role};
use crate::header::number;
use crate::pax::Records;
use crate::text::{decimal, quoted};

const NANOSECONDS_PER_SECOND: u32 = 1_000_000_000;

/// Extended attributes, by name.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// A time since the Unix epoch. The nanoseconds count forwards, even from negative seconds.
#[derive(Clone, Copy, Default)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Default)]
pub struct Attributes {
    /// The permission bits, without the file's type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    /// The names and values of the extended attributes. The ACLs are added to these once the whole
    /// image has been read.
    pub extended: Vec<(Vec<u8>, Vec<u8>)>,
    pub acls: Vec<Acl>,
}

impl Attributes {
    pub fn of_entry(entry: &Entry, role: Role) -> anyhow::Result<Self> {
        let Entry { header, records, .. } = entry;
        let fields = header.as_old();
        ensure!(
            records.get("SCHILY.acl.ace").is_none(),
            "it has an NFSv4 ACL, which Linux cannot enforce here; make the archive with --no-acls"
        );
        let mut attributes = Self {
            mode: number::<u32>(&fields.mode, "mode")? & 0o7777,
            uid: records.number_or("uid", &fields.uid)?,
            gid: records.number_or("gid", &fields.gid)?,
            modified: modified(entry)?,
            ..Self::default()
        };
        ensure!(attributes.uid.max(attributes.gid) < u32::MAX, "its uid or gid is out of range");
        let xattrs = xattrs(records, role)?;
        // The binary form is preferred, because it has IDs where GNU tar's text has only names.
        for acl_type in AclType::ALL {
            if let Some(text) = records.get(acl_type.pax_key())
                && !xattrs.contains_key(acl_type.xattr_name())
            {
                attributes.add_acl(Acl::from_text(acl_type, text)?);
            }
        }
        attributes.with_xattrs(xattrs)
    }

    /// Sets the extended attributes, and parses those that hold ACLs.
    pub fn with_xattrs(mut self, mut xattrs: Xattrs) -> anyhow::Result<Self> {
        for acl_type in AclType::ALL {
            if let Some(value) = xattrs.remove(acl_type.xattr_name()) {
                self.add_acl(Acl::from_binary(acl_type, &value)?);
            }
        }
        self.extended = xattrs.into_iter().collect();
        Ok(self)
    }

    /// An access ACL overrides the mode, as it does in Linux. This matters for bsdtar, whose mode
    /// has the group's permissions where Linux has the mask.
    fn add_acl(&mut self, acl: Option<Acl>) {
        let Some(acl) = acl else { return };
        if acl.acl_type == AclType::Access {
            self.mode = self.mode & !0o777 | acl.mode();
        }
        if !acl.is_minimal() {
            self.acls.push(acl);
        }
    }

    /// An estimate of the heap memory of the attributes, for the limit on an image's metadata.
    pub fn bytes(&self) -> usize {
        let xattrs = self.extended.iter().map(|(name, value)| 64 + name.len() + value.len());
        xattrs.chain(self.acls.iter().map(Acl::bytes)).sum()
    }

    pub fn map_ids(&mut self, map: &impl Fn(Class, u32) -> u32) {
        self.uid = map(Class::User, self.uid);
        self.gid = map(Class::Group, self.gid);
        self.acls.iter_mut().for_each(|acl| acl.map_ids(map));
    }
}

fn modified(entry: &Entry) -> anyhow::Result<Time> {
    let field = &entry.header.as_old().mtime;
    let Some(text) = entry.records.get("mtime") else {
        return Ok(Time { seconds: number(field, "mtime")?, nanoseconds: 0 });
    };
    // bsdtar ends this field with a space, even after a number in base 256.
    let in_header = field.strip_suffix(b" ").and_then(|field| number(field, "mtime").ok());
    pax_time(text, in_header).with_context(|| format!("its mtime {} is not a time", quoted(text)))
}

/// Parses `[-]SECONDS[.FRACTION]`. Digits past the ninth of the fraction are dropped. `in_header`
/// is the time in the entry's ustar header.
fn pax_time(text: &[u8], in_header: Option<i64>) -> Option<Time> {
    let unsigned = text.strip_prefix(b"-");
    let mut parts = unsigned.unwrap_or(text).splitn(2, |&byte| byte == b'.');
    let whole: i64 = decimal(parts.next()?)?;
    let fraction = parts.next().unwrap_or_default();
    let digits: Vec<u8> = fraction.iter().chain(&[b'0'; 9]).take(9).copied().collect();
    let nanoseconds = decimal(&digits).filter(|_| fraction.iter().all(u8::is_ascii_digit))?;
    Some(if unsigned.is_none() {
        Time { seconds: whole, nanoseconds }
    } else if nanoseconds == 0 || (whole > 0 && in_header == Some(-whole)) {
        // In a negative time from bsdtar, the fraction counts forwards from the seconds. bsdtar is
        // recognised by its header, which repeats those seconds.
        Time { seconds: -whole, nanoseconds }
    } else {
        Time { seconds: -whole - 1, nanoseconds: NANOSECONDS_PER_SECOND - nanoseconds }
    })
}

fn xattrs(records: &Records, role: Role) -> anyhow::Result<Xattrs> {
    let mut xattrs = Xattrs::new();
    // bsdtar writes each attribute in both forms, under the same percent-encoded name.
    let encoded: BTreeSet<_> = records.under("LIBARCHIVE.xattr.").map(|(name, _)| name).collect();
    for (name, value) in records.under("SCHILY.xattr.").filter(|(name, _)| !encoded.contains(name))
    {
        // Container tools do not encode names.
        let name = if role == Role::Layer { name.into() } else { gnu_decoded(name) };
        xattrs.insert(name, value.into());
    }
    for (name, value) in records.under("LIBARCHIVE.xattr.") {
        let unpadded = value.strip_suffix(b"==").or(value.strip_suffix(b"=")).unwrap_or(value);
        let value = STANDARD_NO_PAD.decode(unpadded).ok().with_context(|| {
            format!("its extended attribute {} is not valid base64", quoted(name))
        })?;
        xattrs.insert(percent_decode(name).collect(), value);
    }
    Ok(xattrs)
}

/// Decodes the name of an extended attribute. GNU tar percent-encodes only `=` and `%`.
fn gnu_decoded(mut text: &[u8]) -> Vec<u8> {
    let mut name = Vec::new();
    loop {
        let (byte, rest) = match text {
            [] => return name,
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [byte, rest @ ..] => (*byte, rest),
        };
        name.push(byte);
        text = rest;
    }
}
