//! The mapping behind guest RAM.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::advise::Hint;
use crate::pages::{BLOCK_PAGES, Block, PAGE_BYTES, Run};
use crate::{BLOCK_SIZE, Backing, Error, Options, PAGE_SIZE, Page};

/// RAM stops here, to leave room for devices below 4 GiB.
pub const LOW_RAM_END: u64 = 3 << 30;
/// The rest of RAM starts here.
pub const HIGH_RAM_START: u64 = 4 << 30;

const BLOCK_BYTES: usize = BLOCK_PAGES * PAGE_BYTES;

/// A guest's RAM.
///
/// It lies in one reservation at its guest physical addresses, from a 2 MiB boundary, so a guest's
/// huge page is also one of the host's. The rest of the reservation is inaccessible, which keeps the
/// kernel from merging RAM with other mappings and so mixing up their figures.
pub struct GuestRam {
    options: Options,
    base: usize,
    regions: Vec<Run>,
    memory: GuestMemoryMmap,
    file: Option<OwnedFd>,
    /// Dropped after `memory`.
    reservation: Reservation,
}

struct Reservation {
    addresses: Range<usize>,
    views: Vec<Weak<MmapRegion>>,
}

impl Reservation {
    fn new(len: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::empty(), flags) }?;
        let start = start.expose_provenance();
        Ok(Self { addresses: start..start + len, views: Vec::new() })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // A clone of the `GuestMemoryMmap` may outlive us, and then the mapping must too.
        if self.views.iter().all(|view| view.strong_count() == 0) {
            // SAFETY: the range is ours, and no view of it is left.
            let _ =
                unsafe { mm::munmap(self.addresses.start as *mut c_void, self.addresses.len()) };
        }
    }
}

impl GuestRam {
    /// Maps RAM. None of it is resident until it is touched.
    pub fn new(options: Options) -> Result<Self, Error> {
        options.check()?;
        Self::map(options).map_err(|cause| match options.backing {
            Backing::Hugetlb => Error::HugetlbPool { pages: options.size / BLOCK_SIZE, cause },
            _ => Error::Map { mib: options.size >> 20, cause },
        })
    }

    fn map(options: Options) -> io::Result<Self> {
        let low = options.size.min(LOW_RAM_END);
        let regions = [0..low, HIGH_RAM_START..HIGH_RAM_START + options.size - low];
        let regions: Vec<_> = regions.into_iter().filter_map(whole_pages).collect();
        let span = regions.last().map_or(0, |last| last.end) * PAGE_BYTES;
        let reservation = Reservation::new(span + 2 * BLOCK_BYTES)?;

        if options.backing == Backing::Hugetlb {
            check_pool(options.size)?;
        }
        let is_shared = !options.backing.is_private();
        let file = is_shared.then(|| memory_file(options.backing, span as u64)).transpose()?;

        let mut ram = Self {
            options,
            base: (reservation.addresses.start + 1).next_multiple_of(BLOCK_BYTES),
            regions,
            memory: GuestMemoryMmap::new(),
            file,
            reservation,
        };
        let views = ram.regions.iter().map(|&region| ram.map_region(region));
        let views: Vec<_> = views.collect::<io::Result<_>>()?;
        ram.reservation.views = views.iter().map(|view| Arc::downgrade(&view.get_mmap())).collect();
        ram.memory = GuestMemoryMmap::from_regions(views).map_err(io::Error::other)?;
        Ok(ram)
    }

    fn map_region(&self, region: Run) -> io::Result<GuestRegionMmap> {
        let (start, len) = self.host_range(region);
        let address = crate::pages::bytes(region.start);
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // A file is mapped shared: a private mapping of it would pay for each written page twice.
        let sharing = if self.file.is_some() { MapFlags::SHARED } else { MapFlags::PRIVATE };
        // Nothing is reserved, since hugetlb keeps the reservation of a page that was never touched
        // even when the guest gives that page up.
        let flags = sharing | MapFlags::NORESERVE;
        // SAFETY: this replaces a part of our own reservation, which nothing refers to yet.
        unsafe {
            match &self.file {
                Some(file) => {
                    mm::mmap(start, len, protection, flags | MapFlags::FIXED, file, address)
                }
                None => mm::mmap_anonymous(start, len, protection, flags | MapFlags::FIXED),
            }
        }?;

        // A guest's secrets, and gigabytes of them, do not belong in the monitor's core dump.
        self.hint(region, Hint::DontDump)?;
        // A kernel without transparent huge pages refuses either hint, and gives small pages.
        let _ = match self.options.backing {
            Backing::Thp => self.hint(region, Hint::HugePages),
            Backing::Small | Backing::Memfd => self.hint(region, Hint::NoHugePages),
            Backing::Hugetlb => Ok(()),
        };

        let (protection, flags) = (protection.bits().cast_signed(), flags.bits().cast_signed());
        // SAFETY: the range was just mapped like this, and stays so for as long as the view lives.
        let view = unsafe { MmapRegion::build_raw(start.cast(), len, protection, flags) };
        GuestRegionMmap::new(view.map_err(io::Error::other)?, GuestAddress(address))
            .ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Checked access to the contents.
    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    /// The host address of guest physical address 0.
    pub fn host_base(&self) -> usize {
        self.base
    }

    /// The page with this frame number, if that is RAM.
    pub fn page(&self, frame: u32) -> Option<Page> {
        let page = frame as usize;
        self.regions.iter().any(|region| region.pages().contains(&page)).then_some(Page(page))
    }

    /// The whole pages of RAM among these bytes. A range that wraps has none.
    pub(crate) fn runs_within(&self, start: GuestAddress, len: u64) -> impl Iterator<Item = Run> {
        let run = start.0.checked_add(len).and_then(|end| whole_pages(start.0..end));
        self.regions.iter().filter_map(move |region| region.intersect(run?))
    }

    /// The pages of RAM in some blocks.
    pub(crate) fn runs_of(&self, blocks: Range<usize>) -> impl Iterator<Item = Run> {
        let run =
            Run { start: Block(blocks.start).first_page(), end: Block(blocks.end).first_page() };
        self.regions.iter().filter_map(move |region| region.intersect(run))
    }

    pub(crate) fn has_block(&self, block: Block) -> bool {
        self.runs_of(block.0..block.0 + 1).next().is_some()
    }

    pub(crate) fn block_run(&self, block: Block) -> Run {
        let start = block.first_page();
        Run { start, end: self.end_page().min(start + BLOCK_PAGES) }
    }

    /// One more than the last block's number.
    pub(crate) fn blocks(&self) -> usize {
        self.end_page().div_ceil(BLOCK_PAGES)
    }

    pub(crate) fn end_page(&self) -> usize {
        self.regions.last().map_or(0, |last| last.end)
    }

    pub(crate) fn file(&self) -> Option<&OwnedFd> {
        self.file.as_ref()
    }

    pub(crate) fn host_range(&self, run: Run) -> (*mut c_void, usize) {
        let start = self.base + run.start * PAGE_BYTES;
        (std::ptr::with_exposed_provenance_mut(start), run.pages().len() * PAGE_BYTES)
    }
}

fn memory_file(backing: Backing, len: u64) -> io::Result<OwnedFd> {
    let mut flags = MemfdFlags::CLOEXEC;
    flags.set(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, backing == Backing::Hugetlb);
    let file = memfd_create("ebb-guest-ram", flags)?;
    ftruncate(&file, len)?;
    Ok(file)
}

/// Fails unless the hugetlb pool could supply `size` bytes just now.
fn check_pool(size: u64) -> io::Result<()> {
    let (file, len) =
        (memory_file(Backing::Hugetlb, size)?, size.try_into().map_err(io::Error::other)?);
    // SAFETY: the kernel picks the address, and the mapping is gone again before anything uses it.
    unsafe {
        let start =
            mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
        Ok(mm::munmap(start, len)?)
    }
}

fn whole_pages(bytes: Range<u64>) -> Option<Run> {
    let start = usize::try_from(bytes.start.div_ceil(PAGE_SIZE)).ok()?;
    let end = usize::try_from(bytes.end / PAGE_SIZE).ok()?;
    (start < end).then_some(Run { start, end })
}
