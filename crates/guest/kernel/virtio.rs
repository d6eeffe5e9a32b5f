//! Finding the devices, and DMA memory for the balloon's rings.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering};

use ebb_guest_driver::PAGE_SIZE;
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::{BufferDirection, Hal, PhysAddr};

use crate::boot::BootInfo;

/// The size of the virtio-mmio registers, with room for a balloon's configuration space.
const REGISTER_BYTES: usize = 0x200;
/// The size of the DMA pool. Its pages are never reused, which is enough because the driver starts
/// only once, and takes 11 pages.
const DMA_PAGES: usize = 16;

/// The devices in the `virtio_mmio.device=SIZE@0xADDRESS:IRQ` parameters, each with its IRQ.
pub fn devices(boot: &BootInfo) -> impl Iterator<Item = (MmioTransport<'static>, u32)> {
    boot.values("virtio_mmio.device=").filter_map(|device| {
        let (address, irq) = device.split_once("@0x")?.1.split_once(':')?;
        let registers = NonNull::new(usize::from_str_radix(address, 16).ok()? as *mut _)?;
        // SAFETY: the VMM declares registers at this address, and lists each device once.
        let transport = unsafe { MmioTransport::new(registers, REGISTER_BYTES) }.ok()?;
        Some((transport, irq.parse().ok()?))
    })
}

#[repr(C, align(4096))]
struct Pool([u8; DMA_PAGES * PAGE_SIZE]);

static mut POOL: Pool = Pool([0; _]);
static TAKEN: AtomicUsize = AtomicUsize::new(0);

pub struct IdentityHal;

// SAFETY: every address is its own physical address, and each page of the zeroed pool is given
// once.
unsafe impl Hal for IdentityHal {
    fn dma_alloc(pages: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        let first = TAKEN.fetch_add(pages, Ordering::Relaxed);
        match NonNull::new((&raw mut POOL).cast::<u8>().wrapping_add(first * PAGE_SIZE)) {
            Some(start) if first + pages <= DMA_PAGES => (start.as_ptr() as PhysAddr, start),
            _ => (0, NonNull::dangling()),
        }
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(address as *mut u8).expect("no device is at address 0")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        buffer.cast::<u8>().as_ptr() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
