//! DMA memory and address translation for drivers that run in the device's own process.
//!
//! `Hal`'s functions take no `self`, but one process may hold several machines. An existing
//! buffer's machine is found from its address. A new allocation goes to the machine whose transport
//! this thread used last, which is correct because a driver always uses the transport just before
//! it allocates a queue.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use ebb_guest_driver::{Frame, PAGE_SIZE};
use ebb_memory::GuestRam;
use parking_lot::Mutex;
use virtio_drivers::{BufferDirection, PhysAddr};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

static POOLS: Mutex<Vec<Weak<DmaPool>>> = Mutex::new(Vec::new());

thread_local! {
    static CURRENT: RefCell<Weak<DmaPool>> = const { RefCell::new(Weak::new()) };
}

/// The memory for a machine's virtqueues, which is the first 2 MiB of its RAM.
pub(crate) struct DmaPool {
    ram: Arc<GuestRam>,
    taken: Mutex<[bool; Self::END.0 as usize]>,
}

impl DmaPool {
    pub const END: Frame = Frame(512);

    pub fn new(ram: Arc<GuestRam>) -> Arc<Self> {
        // Page 0 is reserved, because a driver treats physical address 0 as a failed allocation.
        let pool = Arc::new(Self { ram, taken: Mutex::new(std::array::from_fn(|page| page == 0)) });
        let mut pools = POOLS.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&pool));
        pool
    }

    /// Makes this the pool that the calling thread's next DMA allocations come from.
    pub fn make_current(self: &Arc<Self>) {
        CURRENT.set(Arc::downgrade(self));
    }

    /// The machine that `pointer` is in, and its physical address there.
    fn locate(pointer: NonNull<u8>) -> Option<(Arc<Self>, PhysAddr)> {
        POOLS.lock().iter().filter_map(Weak::upgrade).find_map(|pool| {
            let address = pointer.addr().get().checked_sub(pool.ram.host_base())? as u64;
            pool.ram.memory().address_in_range(GuestAddress(address)).then_some((pool, address))
        })
    }

    fn allocate(&self, pages: usize) -> Option<(PhysAddr, NonNull<u8>)> {
        let mut taken = self.taken.lock();
        let first = taken.windows(pages).position(|window| !window.contains(&true))?;
        taken[first..first + pages].fill(true);
        let memory = self.ram.memory();
        let address = GuestAddress((first * PAGE_SIZE) as u64);
        memory.write_slice(&vec![0; pages * PAGE_SIZE], address).ok()?;
        Some((address.0, NonNull::new(memory.get_host_address(address).ok()?)?))
    }
}

/// virtio-drivers' `Hal` for a [`Machine`](crate::Machine). Every buffer must lie in its RAM.
pub struct Hal;

// SAFETY: `dma_alloc` returns zeroed pages that nothing else is given until they are returned, in
// RAM that the transport keeps mapped. `share` translates and never copies.
unsafe impl virtio_drivers::Hal for Hal {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let pool = CURRENT.with_borrow(Weak::upgrade);
        pool.and_then(|pool| pool.allocate(pages)).unwrap_or((0, NonNull::dangling()))
    }

    unsafe fn dma_dealloc(_: PhysAddr, start: NonNull<u8>, pages: usize) -> i32 {
        if let Some((pool, _)) = DmaPool::locate(start) {
            let first = (start.addr().get() - pool.ram.host_base()) / PAGE_SIZE;
            pool.taken.lock()[first..first + pages].fill(false);
        }
        0
    }

    unsafe fn mmio_phys_to_virt(_: PhysAddr, _: usize) -> NonNull<u8> {
        unreachable!("only PCI transports map registers")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        DmaPool::locate(buffer.cast()).expect("every buffer lies in a machine's RAM").1
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
