//! Parking a Firecracker guest that was restored from a file. This process stands in for its VMM.

use std::io::Write;

use ebb_integration_tests::MIB;
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use procfs::process::Process;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::recorded::Replay;

const BLOCK: usize = 2 << 20;
const BLOCKS: usize = 48;

/// The sum of a field of `smaps` over the mappings of `ram`.
fn total(ram: &[u8], field: &str) -> u64 {
    let addresses = ram.as_ptr() as u64..ram.as_ptr_range().end as u64;
    let mappings = Process::myself().unwrap().smaps().unwrap().into_iter();
    let of_ram = mappings.filter(|mapping| addresses.contains(&mapping.address.0));
    of_ram.map(|mapping| mapping.extension.map[field]).sum()
}

/// This needs swap, so it is a step of a test in the lab host.
pub(super) fn park_and_wake() {
    let mut snapshot = tempfile::tempfile().unwrap();
    snapshot.write_all(&vec![1; BLOCKS * BLOCK]).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an address that is not in use.
    let start = unsafe {
        mmap(std::ptr::null_mut(), BLOCKS * BLOCK, access, MapFlags::PRIVATE, &snapshot, 0)
    }
    .unwrap();
    // The guest has given up every third block, over which Firecracker maps anonymous memory.
    for block in (1..BLOCKS).step_by(3) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the block is within the mapping above, to which nothing refers yet.
        unsafe { mmap_anonymous(start.byte_add(block * BLOCK), BLOCK, access, flags) }.unwrap();
    }
    // SAFETY: all of this range is mapped for reading and writing, and is used only through this slice.
    let ram = unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), BLOCKS * BLOCK) };
    // The guest has since written to the anonymous blocks and to half of the file's, and has only
    // read the others.
    ram.chunks_mut(3 * BLOCK).for_each(|blocks| blocks[..2 * BLOCK].fill(2));
    let is_intact = |ram: &[u8]| {
        let expected = |offset: usize| if offset / BLOCK % 3 == 2 { 1 } else { 2 };
        (0..ram.len()).step_by(4096).all(|offset| ram[offset] == expected(offset))
    };
    assert!(is_intact(ram));

    // A replayed balloon would never finish a trim. Turning deflate-on-OOM off makes the park skip
    // the trim.
    let recording = include_str!("firecracker.json")
        .replace(r#""deflate_on_oom": true"#, r#""deflate_on_oom": false"#);
    let (_replay, _service) = Replay::start("firecracker", &recording);
    output_of(&mut ebb("park job-1"));
    assert!(total(ram, "Swap") >= 60 * MIB, "{} bytes are in swap", total(ram, "Swap"));
    let of_file = total(ram, "Rss") - total(ram, "Anonymous");
    assert_eq!(of_file, 32 * MIB, "the file's own pages stay, for other guests");

    // A wake maps the pages that were copied from the file, and leaves the others in the swap cache.
    output_of(&mut ebb("wake job-1"));
    assert!(total(ram, "Anonymous") >= 32 * MIB, "{} bytes are back", total(ram, "Anonymous"));
    assert!(is_intact(ram));
    // SAFETY: the slice is not used again.
    unsafe { munmap(start, BLOCKS * BLOCK) }.unwrap();
}
