//! What a C library would provide: the entry point, a heap, and the panic handler. The init has no
//! C library because a static glibc would cost every guest nearly 1 MiB.

use alloc::vec::Vec;
use core::ffi::{CStr, c_char};

use buddy_system_allocator::LockedHeap;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

/// The size of the heap's mapping. Only the pages that are touched use memory.
const HEAP_BYTES: usize = 64 << 20;

#[global_allocator]
static HEAP: LockedHeap<28> = LockedHeap::empty();

core::arch::global_asm!(
    ".global _start",
    "_start: movq %rsp, %rdi",
    "andq $-16, %rsp",
    "call {start}",
    include_str!("../../guest/kernel/builtins.s"),
    start = sym start,
    options(att_syntax),
);

/// `stack` is as the kernel has set it up: the number of arguments, and then a pointer to each.
extern "C" fn start(stack: *const usize) -> ! {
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
    // SAFETY: the kernel has put that many pointers there, to strings that are never changed.
    let arguments: Vec<_> = unsafe {
        let pointers = core::slice::from_raw_parts(stack.add(1).cast::<*const c_char>(), *stack);
        pointers.iter().map(|&pointer| CStr::from_ptr(pointer).to_bytes()).collect()
    };
    crate::main(&arguments)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    crate::io::log(info.message().as_str().unwrap_or("a panic"));
    crate::process::exit(1)
}
