//! The state that a vCPU starts in.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{layout, msrs};

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MSR_MTRR_DEFAULT: u32 = 0x2ff;
const MTRR_ON_WRITE_BACK: u64 = 1 << 11 | 6;

const CR0_PROTECTED_PAGED: u64 = 0x8000_0011;
pub const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE_ACTIVE: u64 = 0x500;

/// The boot protocol wants flat code at selector 0x10 and flat data at 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

/// Sets the MSRs that firmware would have set on every CPU.
pub fn set_firmware_state(vcpu: &VcpuFd) -> anyhow::Result<()> {
    msrs::write(vcpu, MSR_MTRR_DEFAULT, MTRR_ON_WRITE_BACK)?;
    msrs::write(vcpu, MSR_MISC_ENABLE, FAST_STRINGS)
}

/// Puts the first CPU in long mode at `entry`, with the first 4 GiB identity-mapped.
pub fn enter_kernel(vcpu: &VcpuFd, memory: &GuestMemoryMmap, entry: u64) -> anyhow::Result<()> {
    let write = |address, words: Vec<u64>| {
        let bytes: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        memory.write_slice(&bytes, GuestAddress(address))
    };
    let table = |number: u64| layout::PAGE_TABLES + number * 0x1000;
    let writable = 0x3;
    let huge = 0x80;
    // One PML4 entry points to the PDPT, whose four entries point to four consecutive page
    // directories. Those map 4 GiB in 2 MiB pages.
    write(table(0), vec![table(1) | writable])?;
    write(table(1), (2..6).map(|number| table(number) | writable).collect())?;
    write(table(2), (0..2048).map(|number| number << 21 | writable | huge).collect())?;
    write(layout::GDT, GDT.to_vec())?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut special = vcpu.get_sregs()?;
    special.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    special.ds = data;
    special.es = data;
    special.fs = data;
    special.gs = data;
    special.ss = data;
    special.gdt = kvm_dtable {
        base: layout::GDT,
        limit: (size_of_val(&GDT) - 1).try_into()?,
        ..Default::default()
    };
    special.idt = kvm_dtable::default();
    special.cr0 = CR0_PROTECTED_PAGED;
    special.cr3 = table(0);
    special.cr4 = CR4_PAE;
    special.efer = EFER_LONG_MODE_ACTIVE;
    vcpu.set_sregs(&special)?;

    let general = kvm_regs {
        rip: entry,
        rsi: layout::ZERO_PAGE,
        rsp: layout::BOOT_STACK_TOP,
        rflags: 2,
        ..Default::default()
    };
    Ok(vcpu.set_regs(&general)?)
}
