//! The mapping behind guest RAM.
//!
//! Guest RAM is only ever accessed through volatile operations, and the guest can change it at any
//! moment, so no `madvise` or `mmap` on it can break Rust's memory model. Making sure that the
//! guest loses no data is the job of the [`Discarder`](crate::Discarder).

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, MlockFlags, ProtFlags, mlock_with};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap,
    MmapRegion,
};

use crate::file_runs::FileRuns;
use crate::hint::Hint;
use crate::pages::{BLOCK_PAGES, Block, PAGE_BYTES, Run};
use crate::region::{Kind, PROTECTION, Region, check_hugetlb_pool};
use crate::{BLOCK_SIZE, Backing, Error, Options, PAGE_SIZE, Page};

const BLOCK_BYTES: usize = BLOCK_PAGES * PAGE_BYTES;

/// A guest's RAM.
///
/// Its regions lie in one reservation of host address space, each at the offset of its guest
/// physical address. The base is 2 MiB aligned, so the guest's huge pages line up with the host's.
/// The rest of the reservation is `PROT_NONE`, which keeps the kernel from merging RAM with
/// neighbouring VMAs and mixing their counters in `smaps`.
pub struct GuestRam {
    options: Options,
    /// The host address of guest physical address 0.
    base: usize,
    regions: Vec<Region>,
    /// The pages that are mapped from a snapshot's memory file. Only a clone has any.
    pub(crate) file_runs: OnceLock<Mutex<FileRuns>>,
    memory: GuestMemoryMmap,
    readable: Readable,
    /// This must be the last field, so that it is dropped after the views of it in `memory` and
    /// `readable`.
    reservation: Reservation,
}

/// The regions of the RAM and of the pmem images together. A device may be using this list while an
/// image is added, so each addition makes a new list, and the old ones are kept.
#[derive(Default)]
struct Readable {
    regions: GuestMemoryMmap,
    newer: OnceLock<Box<Readable>>,
}

impl Readable {
    fn newest(&self) -> &Self {
        self.newer.get().map_or(self, |newer| newer.newest())
    }
}

/// The range of host address space that holds all of the RAM's regions.
struct Reservation {
    addresses: Range<usize>,
    /// The vm-memory regions that point into the range. They do not own their mappings.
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
    /// Maps RAM as one region from address 0. None of it is resident until it is touched.
    pub fn new(options: Options) -> Result<Self, Error> {
        Self::with_layout(options, std::iter::once(0..options.size))
    }

    /// Maps RAM as one region for each range of guest physical addresses. The ranges must ascend,
    /// start on block boundaries, and add up to the size in `options`.
    pub fn with_layout(
        options: Options,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Self, Error> {
        options.check()?;
        Self::map(options, ranges.into_iter().filter_map(whole_pages)).map_err(
            |cause| match options.backing {
                Backing::Hugetlb => Error::HugetlbPool { pages: options.size / BLOCK_SIZE, cause },
                _ => Error::Map { mib: options.size >> 20, cause },
            },
        )
    }

    fn map(options: Options, runs: impl Iterator<Item = Run>) -> io::Result<Self> {
        if options.backing == Backing::Hugetlb {
            check_hugetlb_pool(options.size)?;
        }
        let regions = runs
            .map(|pages| Ok(Region { pages, kind: Kind::new(options.backing, pages.bytes())? }));
        let regions: Vec<_> = regions.collect::<io::Result<_>>()?;
        // `MAP_FIXED` silently replaces existing mappings, so overlap is checked here and not left
        // to the caller.
        assert!(regions.is_sorted_by(|one, next| one.pages.end <= next.pages.start));
        let span = regions.last().map_or(0, |last| last.pages.end) * PAGE_BYTES;
        let reservation = Reservation::new(span + 2 * BLOCK_BYTES)?;

        let mut ram = Self {
            options,
            base: (reservation.addresses.start + 1).next_multiple_of(BLOCK_BYTES),
            regions,
            file_runs: OnceLock::new(),
            memory: GuestMemoryMmap::new(),
            readable: Readable::default(),
            reservation,
        };
        let views = ram.regions.iter().map(|region| ram.map_region(region));
        let views: Vec<_> = views.collect::<io::Result<_>>()?;
        ram.reservation.views = views.iter().map(|view| Arc::downgrade(&view.get_mmap())).collect();
        ram.memory = GuestMemoryMmap::from_regions(views).map_err(io::Error::other)?;
        ram.readable.regions = ram.memory.clone();
        Ok(ram)
    }

    /// Maps the first `bytes` of a file read-only, at a guest physical address outside RAM. Returns
    /// the addresses that it takes, which are a whole number of blocks.
    pub fn add_pmem(&self, file: &File, bytes: u64, address: u64) -> io::Result<Range<u64>> {
        let region = crate::pmem::map(file, bytes, GuestAddress(address))?;
        let end = address + region.len();
        let old = self.readable.newest();
        let regions = old.regions.insert_region(region).map_err(io::Error::other)?;
        let new = Box::new(Readable { regions, newer: OnceLock::new() });
        old.newer.set(new).map_err(|_| io::Error::other("another image was added meanwhile"))?;
        Ok(address..end)
    }

    fn map_region(&self, region: &Region) -> io::Result<GuestRegionMmap> {
        let (start, len) = self.host_range(region.pages);
        // SAFETY: this is a part of our own reservation, which nothing refers to yet.
        let flags = unsafe { region.kind.map(start, len) }?;
        // A core dump of the VMM should hold neither the guest's secrets nor gigabytes of its RAM.
        self.hint(region.pages, Hint::DontDump)?;
        if let Some(hint) = region.kind.page_size_hint() {
            // A kernel without transparent huge pages refuses either hint, and gives small pages.
            let _ = self.hint(region.pages, hint);
        }

        let protection = PROTECTION.bits().cast_signed();
        let flags = flags.bits().cast_signed();
        // SAFETY: the range was just mapped like this, and stays so for as long as the view lives.
        let view = unsafe { MmapRegion::build_raw(start.cast(), len, protection, flags) };
        let address = GuestAddress(crate::pages::bytes(region.pages.start));
        GuestRegionMmap::new(view.map_err(io::Error::other)?, address)
            .ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }

    /// The options that this RAM was created with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The RAM as vm-memory regions, for bounds-checked reads and writes.
    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    /// The RAM and the pmem regions together. Use this only for reading, because a write to pmem
    /// raises SIGSEGV.
    pub fn readable(&self) -> &GuestMemoryMmap {
        &self.readable.newest().regions
    }

    /// The read-only regions that [`Self::add_pmem`] has mapped.
    pub fn pmem(&self) -> impl Iterator<Item = &GuestRegionMmap> {
        self.readable().iter().filter(|region| !self.memory.address_in_range(region.start_addr()))
    }

    /// The host address of guest physical address 0.
    pub fn host_base(&self) -> usize {
        self.base
    }

    /// Gives the kernel advice about a run, without changing what the guest reads there.
    pub(crate) fn hint(&self, run: Run, hint: Hint) -> io::Result<()> {
        self.madvise(run, hint as i32)
    }

    /// Locks these guest addresses with `MLOCK_ONFAULT`, and returns the number of bytes locked.
    /// The range is rounded out to whole blocks, to keep their huge pages. Pages that the guest
    /// frees are still discarded.
    pub fn lock(&self, addresses: Range<u64>) -> io::Result<u64> {
        let block = |number| usize::try_from(number).unwrap_or(usize::MAX).min(self.blocks());
        let blocks = block(addresses.start / BLOCK_SIZE)..block(addresses.end.div_ceil(BLOCK_SIZE));
        self.runs_of(blocks).try_fold(0, |locked, run| {
            let (start, len) = self.host_range(run);
            // SAFETY: a run lies in guest RAM, and locking changes none of it.
            unsafe { mlock_with(start, len, MlockFlags::ONFAULT) }?;
            Ok(locked + run.bytes())
        })
    }

    /// Calls `madvise` with any advice, including advice that destroys the run's contents.
    pub(crate) fn madvise(&self, run: Run, advice: i32) -> io::Result<()> {
        let (start, len) = self.host_range(run);
        // SAFETY: a run lies in guest RAM, to which no Rust reference exists.
        match unsafe { libc::madvise(start, len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The page with this frame number, if that is RAM.
    pub fn page(&self, frame: u32) -> Option<Page> {
        let page = frame as usize;
        self.find_region(page).map(|_| Page(page))
    }

    /// The whole pages of RAM that lie within `len` bytes from `start`. A range that wraps around
    /// the address space has none.
    pub(crate) fn runs_within(&self, start: GuestAddress, len: u64) -> impl Iterator<Item = Run> {
        let run = start.0.checked_add(len).and_then(|end| whole_pages(start.0..end));
        self.regions.iter().filter_map(move |region| region.pages.intersect(run?))
    }

    /// The pages of RAM in a range of block numbers, as one run for each region.
    pub(crate) fn runs_of(&self, blocks: Range<usize>) -> impl Iterator<Item = Run> {
        self.runs_in(Run {
            start: Block(blocks.start).first_page(),
            end: Block(blocks.end).first_page(),
        })
    }

    /// The parts of `run` that are RAM, as one run for each region.
    pub(crate) fn runs_in(&self, run: Run) -> impl Iterator<Item = Run> {
        self.regions.iter().filter_map(move |region| region.pages.intersect(run))
    }

    /// Whether a block is RAM, and does not lie in a hole between regions or past the end.
    pub(crate) fn has_block(&self, block: Block) -> bool {
        self.runs_of(block.0..block.0 + 1).next().is_some()
    }

    /// The first block of RAM whose number is at least `first`.
    pub(crate) fn block_from(&self, first: usize) -> Option<Block> {
        self.runs_of(first..self.blocks()).next().map(|run| Page(run.start).block())
    }

    /// The pages of a block. The last block of RAM may have fewer than 512.
    pub(crate) fn block_run(&self, block: Block) -> Run {
        let start = block.first_page();
        Run { start, end: self.end_page().min(start + BLOCK_PAGES) }
    }

    /// One more than the last block's number.
    pub(crate) fn blocks(&self) -> usize {
        self.end_page().div_ceil(BLOCK_PAGES)
    }

    /// One more than the last page's number.
    pub(crate) fn end_page(&self) -> usize {
        self.regions.last().map_or(0, |last| last.pages.end)
    }

    pub(crate) fn find_region(&self, page: usize) -> Option<&Region> {
        self.regions.iter().find(|region| region.pages.pages().contains(&page))
    }

    /// Punches a run out of its backing files. The run may cross from one region into an adjacent
    /// one, and each region has a file of its own.
    pub(crate) fn punch_holes(&self, run: Run) -> io::Result<()> {
        let mut parts =
            self.regions.iter().filter_map(|region| Some((region, region.pages.intersect(run)?)));
        parts.try_for_each(|(region, part)| region.punch_hole(part))
    }

    /// The kind of memory that backs a block of RAM. No block spans two regions.
    pub(crate) fn kind(&self, block: Block) -> &Kind {
        if self.is_from_file(self.block_run(block)) {
            return &Kind::PrivateFile;
        }
        &self.find_region(block.first_page()).expect("the block is RAM").kind
    }

    /// The parts of `run` that are mapped from a snapshot's memory file.
    pub(crate) fn file_parts(&self, run: Run) -> Vec<Run> {
        let Some(runs) = self.file_runs.get() else { return Vec::new() };
        runs.lock().overlapping(run).filter_map(|other| other.intersect(run)).collect()
    }

    /// Whether any page of `run` is mapped from a snapshot's memory file.
    pub(crate) fn is_from_file(&self, run: Run) -> bool {
        self.file_runs.get().is_some_and(|runs| runs.lock().overlapping(run).next().is_some())
    }

    /// The host address of a run, and its length in bytes.
    pub(crate) fn host_range(&self, run: Run) -> (*mut c_void, usize) {
        let start = self.base + run.start * PAGE_BYTES;
        (std::ptr::with_exposed_provenance_mut(start), run.pages().len() * PAGE_BYTES)
    }
}

/// The pages that lie entirely within a range of guest physical addresses, if there are any.
fn whole_pages(bytes: Range<u64>) -> Option<Run> {
    let start = usize::try_from(bytes.start.div_ceil(PAGE_SIZE)).ok()?;
    let end = usize::try_from(bytes.end / PAGE_SIZE).ok()?;
    (start < end).then_some(Run { start, end })
}
