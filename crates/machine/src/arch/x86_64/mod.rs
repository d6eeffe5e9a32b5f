//! The x86-64 PC: its address layout, firmware tables, legacy devices, CPUID and boot protocol.

mod acpi;
mod boot;
mod cmdline;
mod cpuid;
mod i8042;
mod irqchip;
mod kernel;
mod layout;
mod mptable;
mod ports;
mod registers;
mod snapshot;
mod state;
mod vm;

pub(crate) use boot::{Loaded, load};
pub use cpuid::CpuFeature;
pub(crate) use irqchip::is_unmasked;
pub use layout::ram_ranges;
pub(crate) use layout::{VIRTIO_ADDRESSES, VIRTIO_IRQS, pmem_address};
pub(crate) use ports::Ports;
pub(crate) use snapshot::{CpuModel, PlatformState};
pub(crate) use state::StateAccess;
pub use state::VcpuState;
pub(crate) use vm::{Platform, RUNTIME_IOCTLS, announce_pause, explain_internal_error};
pub use vm::{has_hardware_support, is_nested};
