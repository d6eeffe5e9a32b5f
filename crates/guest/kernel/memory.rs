//! Mapping all of RAM, and giving what the kernel does not use to the allocator.

use core::ops::Range;

use ebb_guest::Pages;
use ebb_guest_driver::{Frame, PAGE_SIZE, metadata_bytes};

use crate::boot::BootInfo;

const GIB: u64 = 1 << 30;
/// The GiB that the page tables in `ring0.s` map already.
const GIB_MAPPED_AT_BOOT: u64 = 4;
/// The flags of an entry that points to a page table: present, writable and user.
const TABLE: u64 = 0x7;
/// The flags of a 2 MiB page: the same, and also accessed and dirty.
const HUGE_PAGE: u64 = 0xe7;

type PageTable = [u64; 512];

/// Unused RAM, lowest first. Entries that are not needed are empty.
pub type Ram = [Range<Frame>; 4];

unsafe extern "C" {
    static mut pml4: PageTable;
    safe static image_end: [u8; 0];
}

/// Extends the identity map over all of RAM, and returns what is left after the image and the
/// tables.
pub fn map(boot: &BootInfo) -> Ram {
    let frame = |address| Frame::containing(address).expect("RAM ends below 16 TiB");
    let first_unused = (&raw const image_end) as u64;
    let unused = boot.ram().map(|range| range.start.max(first_unused)..range.end);
    let unused =
        unused.map(|range| frame(range.start.next_multiple_of(PAGE_SIZE as u64))..frame(range.end));
    let mut unused = unused.filter(|frames| !frames.is_empty());
    let mut ram: Ram = core::array::from_fn(|_| unused.next().unwrap_or_default());

    let end = ram.iter().map(|frames| frames.end.address()).max().unwrap_or(0);
    let mut new_table = || take(&mut ram[0], PAGE_SIZE).as_mut_ptr().cast::<PageTable>();
    for gib in GIB_MAPPED_AT_BOOT..end.div_ceil(GIB) {
        let [pml4_index, pdpt_index] =
            [gib / 512, gib % 512].map(|index| usize::try_from(index).expect("an index"));
        // SAFETY: the new tables are unused RAM, and only entries that are not present are changed.
        unsafe {
            let pml4_entry = &raw mut pml4[pml4_index];
            if pml4_entry.read_volatile() == 0 {
                let table = new_table();
                table.write([0; 512]);
                pml4_entry.write_volatile(table as u64 | TABLE);
            }
            let directory = new_table();
            directory.write(core::array::from_fn(|index| {
                (gib * GIB + ((index as u64) << 21)) | HUGE_PAGE
            }));
            let pdpt = (pml4_entry.read_volatile() & !0xfff) as *mut PageTable;
            (&raw mut (*pdpt)[pdpt_index]).write_volatile(directory as u64 | TABLE);
        }
    }
    ram
}

/// Adds RAM to the allocator. The metadata of each range is taken from the start of that range.
pub fn add_to_allocator(ram: Ram, pages: &Pages<'static>) {
    for mut frames in ram {
        let needed = metadata_bytes(frames.clone());
        if frames.end.address() - frames.start.address() > 2 * needed as u64 {
            let metadata = take(&mut frames, needed);
            pages.add_region(frames, metadata).expect("the memory map's ranges do not overlap");
        }
    }
}

/// Permanently reserves whole pages from the start of a range of unused RAM.
fn take(frames: &mut Range<Frame>, bytes: usize) -> &'static mut [u8] {
    let start = frames.start.address();
    let end = Frame::containing(start + bytes.next_multiple_of(PAGE_SIZE) as u64);
    frames.start = end.filter(|&end| end <= frames.end).expect("RAM holds the kernel's own tables");
    // SAFETY: the pages are mapped RAM, and were just removed from the only range that held them.
    unsafe { core::slice::from_raw_parts_mut(start as *mut u8, bytes) }
}
