//! The file in which a user's processes remember what they have verified.
//!
//! The file is a hash table of fixed size, in which a new entry replaces whatever is in its slot,
//! so it never needs pruning. It needs no lock either, because a torn or damaged entry fails its
//! own check.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use twox_hash::XxHash3_128;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SLOTS: u64 = 1 << 15;
const SLOT_BYTES: u64 = 64;
const CHECK_BYTES: usize = 16;

fn offset_of(key: &[u8]) -> u64 {
    let slot = XxHash3_128::oneshot(key) % u128::from(SLOTS);
    u64::try_from(slot).expect("there are few slots") * SLOT_BYTES
}

/// The hash that an entry stores in place of its key. It covers the value too, to detect damage.
fn check_of(key: &[u8], value: &[u8]) -> [u8; CHECK_BYTES] {
    XxHash3_128::oneshot(&[key, value].concat()).to_le_bytes()
}

/// Returns the value for `key`, or `None` if its entry is missing, replaced or damaged.
pub fn get<V: FromBytes + IntoBytes + Immutable>(path: &Path, key: &[u8]) -> Option<V> {
    let file = File::open(path).ok()?;
    let mut check = [0; CHECK_BYTES];
    let mut value = <V as FromZeros>::new_zeroed();
    file.read_exact_at(&mut check, offset_of(key)).ok()?;
    file.read_exact_at(value.as_mut_bytes(), offset_of(key) + CHECK_BYTES as u64).ok()?;
    (check == check_of(key, value.as_bytes())).then_some(value)
}

pub fn put<V: IntoBytes + Immutable>(path: &Path, key: &[u8], value: &V) -> io::Result<()> {
    const { assert!((CHECK_BYTES + size_of::<V>()) as u64 <= SLOT_BYTES) };
    let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    let entry = [&check_of(key, value.as_bytes()), value.as_bytes()].concat();
    file.write_all_at(&entry, offset_of(key))
}
