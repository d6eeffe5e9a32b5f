//! Writing the fields of an on-disk structure.

/// Concatenates the little-endian bytes of integers into a `Vec<u8>`. The type of each expression
/// sets the width of its field.
macro_rules! little_endian {
    ($($field:expr),* $(,)?) => { [$(&$field.to_le_bytes()[..]),*].concat() };
}
pub(crate) use little_endian;
