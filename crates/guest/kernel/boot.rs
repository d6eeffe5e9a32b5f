//! What the loader tells the kernel: the command line and the memory map.

use core::ffi::CStr;
use core::ops::Range;

const RAM: u32 = 1;

pub struct BootInfo {
    command_line: &'static str,
    map: usize,
    entries: usize,
    /// Both protocols' entries start with an address, a size and a type.
    entry_bytes: usize,
}

/// # Safety
///
/// The loader must have put a `T` there.
unsafe fn read<T>(address: usize) -> T {
    // SAFETY: the caller guarantees that a `T` is there, and low memory is mapped.
    unsafe { (address as *const T).read_unaligned() }
}

impl BootInfo {
    /// # Safety
    ///
    /// `data` must be the address of PVH's start info or of Linux's zero page, as `is_pvh` says, and
    /// what it points to must never be overwritten.
    pub unsafe fn new(is_pvh: bool, data: usize) -> Self {
        // SAFETY: these are the fields' offsets in the two protocols, and the string is NUL-terminated.
        unsafe {
            let (text, map, entries, entry_bytes) = if is_pvh {
                (read(data + 24), read(data + 40), read::<u32>(data + 48) as usize, 24)
            } else {
                (
                    read::<u32>(data + 0x228) as usize,
                    data + 0x2d0,
                    read::<u8>(data + 0x1e8).into(),
                    20,
                )
            };
            let text = if text == 0 { c"" } else { CStr::from_ptr(text as *const _) };
            Self { command_line: text.to_str().unwrap_or_default(), map, entries, entry_bytes }
        }
    }

    /// What follows `key` in each word of the command line that starts with it.
    pub fn values(&self, key: &'static str) -> impl Iterator<Item = &'static str> {
        self.command_line.split_ascii_whitespace().filter_map(move |word| word.strip_prefix(key))
    }

    pub fn ram(&self) -> impl Iterator<Item = Range<u64>> {
        (0..self.entries).filter_map(|index| {
            let entry = self.map + index * self.entry_bytes;
            // SAFETY: the caller of `new` guarantees this many entries here.
            let (start, size, kind): (u64, u64, u32) =
                unsafe { (read(entry), read(entry + 8), read(entry + 16)) };
            (kind == RAM).then_some(start..start + size)
        })
    }
}
