//! Copying a tree of files as a sequence of items. The host and the init both use this for
//! `ebb cp`, so that it needs no program of the image.

mod item;
mod reader;
mod writer;

use alloc::format;
use alloc::string::String;

pub use self::item::{Error, Header, Item};
pub use self::reader::Reader;
pub use self::writer::{Keep, Writer};

/// The deepest nesting of folders. Each level holds a descriptor.
const MAX_DEPTH: usize = 256;

/// The name that a copy of `source` gets inside an existing folder. It is `None` if the path stands
/// for a folder's contents, as `dir/.` does.
pub fn name_of(source: &[u8]) -> Option<&[u8]> {
    let name = source.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
    name.filter(|name| is_plain_name(name))
}

/// Whether `name` can only stand for an entry of the folder that it is looked up in.
fn is_plain_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

/// Quotes bytes for a message. They are truncated, since a path or an argument can be longer than
/// the limit on a message.
pub fn quoted(bytes: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]))
}
