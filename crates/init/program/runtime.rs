//! What a C library would provide: the entry point, a heap, and the panic handler. The init has no
//! C library because a static glibc would cost every guest nearly 1 MiB.

use buddy_system_allocator::LockedHeap;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

/// The size of the heap's mapping. Only the pages that are touched use memory.
const HEAP_BYTES: usize = 64 << 20;

#[global_allocator]
static HEAP: LockedHeap<28> = LockedHeap::empty();

core::arch::global_asm!(
    ".global _start",
    "_start: andq $-16, %rsp",
    "call {start}",
    include_str!("../../guest/kernel/builtins.s"),
    start = sym start,
    options(att_syntax),
);

extern "C" fn start() -> ! {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the mapping is new and is never unmapped, so the heap is its only user.
    unsafe {
        let Ok(heap) = mmap_anonymous(core::ptr::null_mut(), HEAP_BYTES, access, flags) else {
            crate::process::exit(1)
        };
        let _ = madvise(heap, HEAP_BYTES, Advice::LinuxNoHugepage);
        HEAP.lock().init(heap as usize, HEAP_BYTES);
    }
    crate::main()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    crate::io::log(info.message().as_str().unwrap_or("a panic"));
    crate::process::exit(1)
}
