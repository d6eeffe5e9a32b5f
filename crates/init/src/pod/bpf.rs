//! Writing and loading the few lines of eBPF that a pod needs: a device filter in the guest, and
//! port forwarding on the host.

use alloc::vec::Vec;

use rustix::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use syscalls::{Sysno, syscall3};

/// The commands of `bpf(2)`.
const MAP_CREATE: usize = 0;
const MAP_UPDATE_ELEM: usize = 2;
const PROG_LOAD: usize = 5;
const PROG_ATTACH: usize = 8;
const LINK_CREATE: usize = 28;

const MAP_TYPE_SOCKMAP: u32 = 15;
/// A program type, and the place where such a program is attached.
const CGROUP_DEVICE: (u32, u32) = (15, 6);
const SK_LOOKUP: (u32, u32) = (30, 36);
/// With this flag, the filter of a cgroup below adds to the one that is attached.
const ALLOW_MULTI: u32 = 2;

/// The kernel's helper functions.
const MAP_LOOKUP_ELEM: i32 = 1;
const SK_RELEASE: i32 = 86;
const SK_ASSIGN: i32 = 124;

/// Linux's `bpf_insn`. Registers are given by number: 0 has the result, 1 to 5 the arguments, 6 to
/// 9 survive a call, and 10 is the frame pointer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

impl Instruction {
    /// Returns from the program.
    pub const EXIT: Self = Self::new(0x95, 0, 0, 0, 0);

    const fn new(code: u8, destination: u8, source: u8, offset: i16, value: i32) -> Self {
        Self { code, registers: source << 4 | destination, offset, value }
    }

    /// Sets a register.
    pub const fn set(register: u8, value: i32) -> Self {
        Self::new(0xb7, register, 0, 0, value)
    }

    /// Loads 32 bits from the program's context, which register 1 points to.
    pub const fn load_context(register: u8, offset: i16) -> Self {
        Self::new(0x61, register, 1, offset, 0)
    }

    /// Keeps only these bits of a register.
    pub const fn and(register: u8, mask: i32) -> Self {
        Self::new(0x57, register, 0, 0, mask)
    }

    /// Skips `count` instructions if the register has this value.
    pub const fn skip_if_equal(register: u8, value: i32, count: i16) -> Self {
        Self::new(0x15, register, 0, count, value)
    }

    /// Skips `count` instructions if the register has any other value.
    pub const fn skip_unless_equal(register: u8, value: i32, count: i16) -> Self {
        Self::new(0x55, register, 0, count, value)
    }

    const fn copy(destination: u8, source: u8) -> Self {
        Self::new(0xbf, destination, source, 0, 0)
    }

    const fn call(helper: i32) -> Self {
        Self::new(0x85, 0, 0, 0, helper)
    }
}

/// Has `program` decide which devices the processes of a cgroup may use, until that is removed.
pub fn filter_devices(cgroup: BorrowedFd<'_>, program: &[Instruction]) -> Result<()> {
    let program = load(CGROUP_DEVICE, program)?;
    let attributes = [number(&cgroup), number(&program), CGROUP_DEVICE.1, ALLOW_MULTI];
    // SAFETY: these attributes have no pointer.
    unsafe { call(PROG_ATTACH, &attributes) }.map(drop)
}

/// Sends each connection to any port of a network namespace to `listener`, for as long as the
/// returned descriptors are open.
pub fn catch_connections(
    namespace: BorrowedFd<'_>,
    listener: BorrowedFd<'_>,
) -> Result<[OwnedFd; 2]> {
    // SAFETY: the attributes are the type, the sizes of a key and a value, and the number of entries.
    let map = unsafe { create(MAP_CREATE, &[MAP_TYPE_SOCKMAP, 4, 4, 1]) }?;
    let key = 0u32;
    let value = number(&listener);
    let update = [[number(&map), 0], address(&raw const key), address(&raw const value)];
    // SAFETY: the call reads a key and a value of 4 bytes each, which outlive it.
    unsafe { call(MAP_UPDATE_ELEM, update.as_flattened()) }?;

    let program = [
        Instruction::copy(6, 1),
        // The key is a zero on the stack.
        Instruction::new(0x62, 10, 0, -4, 0),
        Instruction::copy(2, 10),
        Instruction::new(0x07, 2, 0, 0, -4),
        // This pair loads the address of the map.
        Instruction::new(0x18, 1, 1, 0, map.as_raw_fd()),
        Instruction::new(0, 0, 0, 0, 0),
        Instruction::call(MAP_LOOKUP_ELEM),
        Instruction::skip_if_equal(0, 0, 7),
        Instruction::copy(7, 0),
        Instruction::copy(1, 6),
        Instruction::copy(2, 7),
        Instruction::set(3, 0),
        // This fails for any other protocol than the listener's, whose lookup then goes on as usual.
        Instruction::call(SK_ASSIGN),
        Instruction::copy(1, 7),
        Instruction::call(SK_RELEASE),
        Instruction::set(0, 1),
        Instruction::EXIT,
    ];
    let program = load(SK_LOOKUP, &program)?;
    // SAFETY: these attributes have no pointer.
    let link =
        unsafe { create(LINK_CREATE, &[number(&program), number(&namespace), SK_LOOKUP.1]) }?;
    // Linux empties a map of sockets when its last descriptor is closed.
    Ok([map, link])
}

fn load((kind, place): (u32, u32), program: &[Instruction]) -> Result<OwnedFd> {
    /// The word of the attributes that is `expected_attach_type`.
    const PLACE: usize = 17;
    let count = program.len().try_into().or(Err(Errno::TOOBIG))?;
    let head = [[kind, count], address(program.as_ptr()), address(c"Apache-2.0".as_ptr())];
    let mut attributes = Vec::from(head.as_flattened());
    attributes.resize(PLACE, 0);
    attributes.push(place);
    // SAFETY: the call reads that many instructions and the licence, which outlive it.
    unsafe { create(PROG_LOAD, &attributes) }
}

fn number(file: &impl AsRawFd) -> u32 {
    file.as_raw_fd().cast_unsigned()
}

/// A pointer, as two words of the attributes.
#[expect(clippy::cast_possible_truncation, reason = "each word is one half")]
fn address<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance();
    [address as u32, (address >> 32) as u32]
}

/// # Safety
///
/// Each pointer among the attributes must lead to what the command reads there.
unsafe fn call(command: usize, attributes: &[u32]) -> Result<usize> {
    let start = attributes.as_ptr().expose_provenance();
    // SAFETY: the kernel reads no more than this size, and the caller vouches for the pointers.
    unsafe { syscall3(Sysno::bpf, command, start, size_of_val(attributes)) }
        .map_err(|error| Errno::from_raw_os_error(error.into_raw()))
}

/// # Safety
///
/// As for [`call`], and the command must be one that returns a new descriptor.
unsafe fn create(command: usize, attributes: &[u32]) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes.
    let number = unsafe { call(command, attributes) }?.try_into().or(Err(Errno::BADF))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}
