//! The types that describe a guest of another VMM, which `ebb host --manage` manages.

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

/// A VMM other than ebb. It converts to and from its name in `--manage`, and displays as its proper
/// name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum VmmKind {
    /// QEMU, through libvirt.
    Libvirt,
    /// QEMU, through QMP.
    Qemu,
    /// Firecracker.
    Firecracker,
    /// Cloud Hypervisor.
    CloudHypervisor,
}

impl std::fmt::Display for VmmKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Libvirt => "libvirt",
            Self::Qemu => "QEMU",
            Self::Firecracker => "Firecracker",
            Self::CloudHypervisor => "Cloud Hypervisor",
        })
    }
}

/// The part of a [`Status`](crate::Status) that only a guest of another VMM has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Managed {
    /// The VMM that runs the guest.
    pub vmm: VmmKind,
    /// Whether the guest is being migrated or saved.
    pub migrating: bool,
    /// Whether the guest's RAM is locked, on hugetlb pages, or pinned for a device.
    pub pinned: bool,
    /// Whether the operator has overridden a lease on the balloon within the last minute.
    pub balloon_overridden: bool,
    /// The settings that the guest lacks.
    pub missing: Vec<Missing>,
}

/// A setting that a guest lacks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Missing {
    /// What is missing, and what follows from that.
    pub effect: String,
    /// How to add the setting.
    pub remedy: String,
}
