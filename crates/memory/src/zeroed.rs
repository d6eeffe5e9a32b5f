//! Zero-filled tables that are resident only where they have been written.

use zerocopy::FromZeros;

/// Allocates `len` zeroed values without touching them, so a large guest starts no slower.
pub(crate) fn zeroed<T: FromZeros>(len: usize) -> Box<[T]> {
    T::new_vec_zeroed(len).expect("the table is tiny beside the RAM that was just mapped").into()
}
