//! A KVM virtual machine: RAM, devices, vCPUs, and a kernel to boot. The command line and the HTTP
//! API are in other crates.
//!
//! [`Machine::build`] maps the RAM and opens the devices. [`Unbooted::boot`] loads the kernel and
//! creates the vCPUs, and [`Machine::resume`] starts them.

mod allocator;
pub mod arch;
mod boot_files;
mod bus;
mod code_lock;
mod config;
pub mod devices;
mod exit;
mod hugetlb_wait;
mod kvm;
mod machine;
mod vcpu;

pub use boot_files::BootFiles;
pub use code_lock::CodeLock;
pub use config::{
    Boot, Disk, Interface, MAX_CPUS, MAX_DEVICES, Mac, MachineConfig, Mmds, PmemImage, RateLimit,
    Root, TokenBucket, Topology, Vsock, Workload,
};
pub use exit::Exit;
pub use hugetlb_wait::retry_bus_errors;
pub use kvm::{HOTPLUG_IOCTLS, KvmError, RUNTIME_IOCTLS, cpu_identity, probe_kvm};
pub use machine::{Backends, Machine, SnapshotSource, Source, Unbooted};
pub use vcpu::TASK_LIMIT_REMEDY;

/// The ELF image of the built-in guest, which `build.rs` makes.
pub const BUILT_IN_GUEST: &[u8] = include_bytes!(env!("EBB_EMBEDDED"));
