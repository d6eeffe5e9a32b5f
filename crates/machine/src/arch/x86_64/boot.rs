//! The Linux 64-bit boot protocol: the kernel, the initrd, the command line and the zero page.

use std::fs::File;
use std::io::Cursor;
use std::ops::Range;

use anyhow::{Context, ensure};
use ebb_memory::PAGE_SIZE;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::kernel::{Image, Kernel, check_fit};
use super::{acpi, cmdline, layout, mptable};
use crate::allocator::DeviceSlot;
use crate::{BUILT_IN_GUEST, Boot, BootFiles, MachineConfig};

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const UNKNOWN_LOADER: u8 = 0xff;
/// The most that fits at [`layout::COMMAND_LINE`], even if the kernel's `cmdline_size` is larger.
const MAX_COMMAND_LINE: u32 = 0xffff;

/// The code at the reset vector: `mov al, 0xfe; out 0x64, al; hlt`, which resets the machine
/// through the i8042. On a hardware-reduced ACPI machine, Linux reboots by jumping to the
/// firmware's reset vector, unless `reboot=` says otherwise.
const RESET_CODE: [u8; 5] = [0xb0, 0xfe, 0xe6, 0x64, 0xf4];

/// A kernel that has been loaded into guest RAM.
pub struct LoadedKernel {
    /// The guest physical address of the 64-bit entry point.
    pub entry: u64,
    /// Whether the image was a bzImage. An ELF image may or may not be Linux.
    pub is_linux: bool,
    /// The guest physical range of the kernel text, or `None` if KASLR randomizes it.
    pub text: Option<Range<u64>>,
}

/// Writes the kernel, its initrd, its command line and the firmware tables into RAM.
pub fn load(
    memory: &GuestMemoryMmap,
    config: &MachineConfig,
    files: BootFiles,
    slots: &[DeviceSlot],
) -> anyhow::Result<LoadedKernel> {
    acpi::write(memory, config.cpus, slots)?;
    mptable::write(memory, config.cpus)?;
    // ebb's own parameters go first. The user's then override them, and the user's words after a
    // `--` are the only ones that go to init.
    let devices =
        slots.iter().map(|slot| format!("virtio_mmio.device=4K@{:#x}:{} ", slot.address, slot.irq));
    let own_parameters: String = devices.chain([config.root_arguments()]).collect();
    match &config.boot {
        Boot::BuiltIn(workload) => {
            let command_line = format!("{}{}", ebb_guest::COMMAND_LINE_KEY, workload.text);
            let kernel = Kernel::inspect(Cursor::new(BUILT_IN_GUEST))?;
            load_kernel(memory, kernel, None, &own_parameters, &command_line)
        }
        Boot::Kernel { kernel: path, command_line, .. } => {
            let command_line = cmdline::sanitize(command_line);
            Kernel::inspect(files.kernel.context("the kernel has not been opened")?)
                .and_then(|kernel| {
                    load_kernel(memory, kernel, files.initrd, &own_parameters, &command_line)
                })
                .with_context(|| format!("cannot boot {path:?}"))
        }
    }
}

fn load_kernel(
    memory: &GuestMemoryMmap,
    mut kernel: Kernel<impl Image>,
    initrd: Option<File>,
    own_parameters: &str,
    command_line: &str,
) -> anyhow::Result<LoadedKernel> {
    let mut params = boot_params {
        hdr: kernel.header,
        acpi_rsdp_addr: layout::ACPI_TABLES,
        ..Default::default()
    };
    params.hdr.type_of_loader = UNKNOWN_LOADER;

    let full_line = [own_parameters, command_line].concat();
    let limit = params.hdr.cmdline_size.min(MAX_COMMAND_LINE) as usize;
    let room = limit.saturating_sub(own_parameters.len());
    ensure!(
        full_line.len() <= limit,
        "the command line has {} bytes, and this kernel has room for {room} beside the list of devices; shorten it",
        command_line.len(),
    );
    ensure!(!command_line.contains('\0'), "the command line has a NUL character; remove it");

    let low_ram_end = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    if let Some(mut initrd) = initrd {
        let length = initrd.metadata()?.len();
        let space = length.next_multiple_of(PAGE_SIZE);
        check_fit("the kernel and its initrd", kernel.end.saturating_add(space), low_ram_end)?;
        // The initrd goes as high in low RAM as the kernel accepts.
        let top =
            low_ram_end.min(u64::from(params.hdr.initrd_addr_max) + 1) / PAGE_SIZE * PAGE_SIZE;
        let start = top.checked_sub(space).filter(|&start| start >= kernel.end);
        let start =
            start.context("the initrd is larger than this kernel accepts; use a disk instead")?;
        params.hdr.ramdisk_image = start.try_into()?;
        params.hdr.ramdisk_size = length.try_into()?;
        memory
            .read_exact_volatile_from(GuestAddress(start), &mut initrd, length.try_into()?)
            .context("cannot read the initrd")?;
    } else {
        check_fit("the kernel", kernel.end, low_ram_end)?;
    }
    kernel.load(memory)?;
    memory.write_slice(&RESET_CODE, GuestAddress(layout::RESET_VECTOR))?;

    // New RAM is zeroed, which supplies the NUL terminator.
    memory.write_slice(full_line.as_bytes(), GuestAddress(layout::COMMAND_LINE))?;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE.try_into()?;
    write_e820_map(memory, &mut params);
    memory.write_obj(params, GuestAddress(layout::ZERO_PAGE))?;
    let is_linux = kernel.is_bzimage();
    let has_fixed_address =
        !is_linux || command_line.split_whitespace().any(|word| word == "nokaslr");
    Ok(LoadedKernel {
        entry: kernel.entry,
        is_linux,
        text: has_fixed_address.then_some(kernel.text),
    })
}

/// Fills in the zero page's E820 memory map.
fn write_e820_map(memory: &GuestMemoryMmap, params: &mut boot_params) {
    let ram = memory.iter().map(|region| {
        let start = region.start_addr().0;
        (start.max(layout::FIRMWARE.end)..start + region.len(), E820_RAM)
    });
    let map = [(0..layout::FIRMWARE.start, E820_RAM), (layout::FIRMWARE, E820_RESERVED)];
    for (range, kind) in map.into_iter().chain(ram) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: kind };
        params.e820_entries += 1;
    }
}
