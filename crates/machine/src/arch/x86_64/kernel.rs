//! Recognising a kernel, and loading it into guest RAM.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{anyhow, bail, ensure};
use ebb_units::Size;
use linux_loader::bootparam::setup_header;
use linux_loader::elf::{self, Elf64_Ehdr, Elf64_Phdr};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{ByteValued, GuestAddress, GuestMemoryMmap, ReadVolatile};

use super::layout;

const SETUP_HEADER_OFFSET: u64 = 0x1f1;
const SETUP_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
/// The first boot protocol that says whether there is a 64-bit entry point.
const PROTOCOL_2_12: u16 = 0x020c;
const ENTRY_64_OFFSET: u64 = 0x200;

const DAMAGED: &str = "it is cut short or damaged; fetch or build it again";

pub trait Image: Read + ReadVolatile + Seek {}

impl<T: Read + ReadVolatile + Seek> Image for T {}

/// A kernel that has been inspected, but not yet loaded.
pub struct Kernel<I> {
    image: I,
    /// The load address of a bzImage. An ELF image has its own, in its program headers.
    bzimage_at: Option<GuestAddress>,
    pub header: setup_header,
    pub entry: u64,
    /// The end of the guest physical memory that the kernel needs in order to start.
    pub end: u64,
    /// The range of the kernel text. Without KASLR, a bzImage decompresses itself within this
    /// range.
    pub text: Range<u64>,
}

fn read_at<T: ByteValued + Default>(image: &mut impl Image, offset: u64) -> Option<T> {
    let mut value = T::default();
    image.seek(SeekFrom::Start(offset)).ok()?;
    image.read_exact(value.as_mut_slice()).ok().map(|()| value)
}

impl<I: Image> Kernel<I> {
    /// Recognises an ELF image or a bzImage, and validates its headers.
    pub fn inspect(mut image: I) -> anyhow::Result<Self> {
        let setup = read_at::<setup_header>(&mut image, SETUP_HEADER_OFFSET);
        match (read_at::<Elf64_Ehdr>(&mut image, 0), setup) {
            (Some(header), _) if header.e_ident.starts_with(b"\x7fELF") => {
                Self::elf(image, &header)
            }
            (_, Some(header)) if header.header == SETUP_MAGIC => Self::bzimage(image, header),
            _ => {
                bail!(
                    "it is neither ELF nor a bzImage; give --kernel an x86-64 vmlinuz, or a vmlinux that is plain or compressed with gzip, xz or zstd"
                )
            }
        }
    }

    fn elf(mut image: I, header: &Elf64_Ehdr) -> anyhow::Result<Self> {
        let is_x86_64 =
            header.e_ident[elf::EI_CLASS] == elf::ELFCLASS64 && header.e_machine == elf::EM_X86_64;
        ensure!(is_x86_64, "it is built for another CPU; give --kernel an x86-64 kernel");
        let offsets = (0..u64::from(header.e_phnum)).map(|n| n * size_of::<Elf64_Phdr>() as u64);
        let segments =
            offsets.map(|offset| read_at(&mut image, header.e_phoff.checked_add(offset)?));
        let segments: Vec<Elf64_Phdr> = segments.collect::<Option<_>>().ok_or(anyhow!(DAMAGED))?;

        let is_user_program = segments.iter().any(|segment| segment.p_type == elf::PT_INTERP);
        let loaded = segments.iter().filter(|segment| segment.p_type == elf::PT_LOAD);
        let ranges: Vec<_> = loaded
            .clone()
            .map(|segment| {
                let size = segment.p_memsz.max(segment.p_filesz);
                segment.p_paddr..segment.p_paddr.saturating_add(size)
            })
            .collect();
        ensure!(
            !is_user_program
                && ranges.iter().all(|range| range.start >= layout::FIRMWARE.end)
                && ranges.iter().any(|range| range.contains(&header.e_entry)),
            "it is an ELF file but not a kernel, which loads and starts at physical addresses from 1 MiB; \
             give --kernel a vmlinux or vmlinuz"
        );
        // The text is the first executable segment. Later ones hold start-up code, which Linux
        // frees.
        let mut executable =
            loaded.zip(&ranges).filter(|(segment, _)| segment.p_flags & elf::PF_X != 0);
        Ok(Self {
            image,
            text: executable.next().map_or(0..0, |(_, range)| range.clone()),
            bzimage_at: None,
            // An ELF kernel has no setup header, so this stands in for one.
            header: setup_header {
                boot_flag: 0xaa55,
                header: SETUP_MAGIC,
                version: PROTOCOL_2_12,
                kernel_alignment: 16 << 20,
                cmdline_size: 2047,
                initrd_addr_max: 0x7fff_ffff,
                ..setup_header::default()
            },
            entry: header.e_entry,
            end: ranges.iter().map(|range| range.end).max().unwrap_or(0),
        })
    }

    fn bzimage(mut image: I, header: setup_header) -> anyhow::Result<Self> {
        let has_64_bit_entry = header.version >= PROTOCOL_2_12 && header.xloadflags & 1 != 0;
        ensure!(
            has_64_bit_entry,
            "it has no 64-bit entry point; give --kernel an x86-64 Linux, 3.8 or later"
        );
        let length = image.seek(SeekFrom::End(0))?;
        // `syssize` is in units of 16 bytes, rounded up, so the file may be up to 15 bytes shorter.
        let expected = (u64::from(header.setup_sects) + 1) * 512 + u64::from(header.syssize) * 16;
        ensure!(length + 16 > expected, DAMAGED);

        let start = header.pref_address.max(layout::FIRMWARE.end);
        let end = start.saturating_add(length.max(header.init_size.into()));
        Ok(Self {
            image,
            text: start..end,
            bzimage_at: Some(GuestAddress(start)),
            header,
            entry: start.saturating_add(ENTRY_64_OFFSET),
            end,
        })
    }

    /// Whether the image is a bzImage, and so certainly Linux.
    pub fn is_bzimage(&self) -> bool {
        self.bzimage_at.is_some()
    }

    /// Copies the kernel into guest RAM. The caller must have checked that RAM reaches
    /// [`Self::end`].
    pub fn load(&mut self, memory: &GuestMemoryMmap) -> anyhow::Result<()> {
        let loaded = match self.bzimage_at {
            Some(start) => BzImage::load(memory, Some(start), &mut self.image, None),
            // ebb does not use the PVH entry point. Giving an offset, even of 0, keeps the loader
            // from reading the PVH note.
            None => Elf::load(memory, Some(GuestAddress(0)), &mut self.image, None),
        };
        loaded.map(drop).map_err(|_| anyhow!(DAMAGED))
    }
}

/// Fails if RAM below the MMIO hole ends before `needed`.
pub fn check_fit(what: &str, needed: u64, low_ram_end: u64) -> anyhow::Result<()> {
    let mib = needed.div_ceil(Size::mib(1).0);
    ensure!(
        needed <= layout::DEVICE_HOLE.start,
        "{what} must fit below 3 GiB, but would end at {}",
        Size(needed)
    );
    ensure!(
        needed <= low_ram_end,
        "{} of memory is too little to load {what}; use --memory {mib}M at the very least",
        Size(low_ram_end),
    );
    Ok(())
}
