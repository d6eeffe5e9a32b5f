//! A VM that is configured and started through Firecracker's API.
//!
//! Requests change a [`Setup`], and a [`Launcher`] boots it when the client asks.

mod launcher;
mod load;
mod metrics_file;
mod output;
mod setup;
mod validate;

pub use self::launcher::Launcher;
pub(crate) use self::metrics_file::MetricsFile;
pub use self::output::open_output;
pub use self::setup::Setup;

/// The error for a Firecracker feature that ebb does not support.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say what each is")]
pub enum Unsupported {
    #[error("ebb does not support vhost-user drives; give path_on_host in place of socket")]
    VhostUser,
    #[error(
        "ebb does not support memory hotplug; start the guest at its full size, since it costs only what it uses"
    )]
    MemoryHotplug,
    #[error("ebb does not support free page hinting; free page reporting is on by default")]
    Hinting,
    #[error("ebb does not support Diff snapshots; a Full one holds only live memory")]
    DiffSnapshots,
    #[error("ebb does not support the Uffd backend; use File, which is loaded on demand too")]
    Uffd,
    #[error("ebb does not support hugetlb for a clone; leave out huge_pages")]
    HugetlbClones,
    #[error("ebb does not support PCI or device hotplug; its devices are on virtio-mmio")]
    DeviceHotplug,
    #[error(
        "ebb does not support a custom seccomp filter; leave out --seccomp-filter to get its own"
    )]
    SeccompFilter,
}
