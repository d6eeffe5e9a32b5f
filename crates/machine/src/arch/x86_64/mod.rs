//! The x86-64 PC: its address layout, firmware tables, legacy devices, CPUID and boot protocol.

mod acpi;
mod boot;
mod cmdline;
mod cpu_template;
mod cpuid;
mod i8042;
mod irqchip;
mod kernel;
mod kvm_bytes;
mod layout;
mod mptable;
mod msrs;
mod pdptrs;
mod ports;
mod registers;
mod shadow_stack;
mod snapshot;
mod state_access;
mod tsc;
mod vcpu_state;
mod vm;

pub(crate) use boot::{LoadedKernel, load};
pub use cpu_template::{BitChange, CpuTemplate, LeafChange, StaticTemplate};
pub use cpuid::CpuFeature;
pub use i8042::Keys;
pub(crate) use irqchip::is_unmasked;
pub use layout::ram_ranges;
pub(crate) use layout::{VIRTIO_ADDRESSES, VIRTIO_IRQS, pmem_address};
pub(crate) use ports::Ports;
pub(crate) use snapshot::{CpuModel, restore_platform, save_platform, skip_time};
pub(crate) use state_access::StateAccess;
pub(crate) use tsc::SharedTsc;
pub use vcpu_state::VcpuState;
pub(crate) use vm::{Platform, RUNTIME_IOCTLS, announce_pause, explain_internal_error};
pub use vm::{has_hardware_support, is_nested};

/// Converts the return value of a raw `ioctl`, for requests that `kvm-ioctls` does not wrap on x86.
fn ioctl_result(status: libc::c_int) -> std::io::Result<()> {
    if status < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}
