//! What the loader tells the kernel: the command line and the memory map.

use core::ffi::CStr;
use core::ops::Range;

/// The type of a memory map entry that is usable RAM.
const RAM: u32 = 1;

pub struct BootInfo {
    command_line: &'static str,
    /// The address of the memory map.
    map: usize,
    entries: usize,
    /// The size of an entry in the map. In both protocols, an entry starts with an address, a size
    /// and a type.
    entry_bytes: usize,
}

/// # Safety
///
/// The loader must have put a `T` at `address`.
unsafe fn read<T>(address: usize) -> T {
    // SAFETY: the caller guarantees that a `T` is there, and low memory is mapped.
    unsafe { (address as *const T).read_unaligned() }
}

/// Reads a C string. A null pointer or invalid UTF-8 gives an empty string.
///
/// # Safety
///
/// Unless `address` is 0, it must point to a NUL-terminated string that is never overwritten.
unsafe fn read_string(address: usize) -> &'static str {
    // SAFETY: the caller guarantees that such a string is there.
    let text = if address == 0 { c"" } else { unsafe { CStr::from_ptr(address as *const _) } };
    text.to_str().unwrap_or_default()
}

impl BootInfo {
    /// # Safety
    ///
    /// `data` must be the address of PVH's start info or of Linux's zero page, as `is_pvh` says,
    /// and what it points to must never be overwritten.
    pub unsafe fn new(is_pvh: bool, data: usize) -> Self {
        // SAFETY: these are the fields' offsets in the two protocols, and the string is
        // NUL-terminated.
        unsafe {
            if is_pvh {
                Self {
                    command_line: read_string(read(data + 24)),
                    map: read(data + 40),
                    entries: read::<u32>(data + 48) as usize,
                    entry_bytes: 24,
                }
            } else {
                Self {
                    command_line: read_string(read::<u32>(data + 0x228) as usize),
                    map: data + 0x2d0,
                    entries: read::<u8>(data + 0x1e8).into(),
                    entry_bytes: 20,
                }
            }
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
            let start: u64 = unsafe { read(entry) };
            // SAFETY: the size is in the same entry.
            let size: u64 = unsafe { read(entry + 8) };
            // SAFETY: the type is in the same entry.
            let kind: u32 = unsafe { read(entry + 16) };
            (kind == RAM).then_some(start..start + size)
        })
    }
}
