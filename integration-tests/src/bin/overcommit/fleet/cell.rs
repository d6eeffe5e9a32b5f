//! The cells of the fleet's table: who runs the guests, and in how much memory.

use std::fmt;
use std::path::Path;

use clap::ValueEnum;
use ebb_integration_tests::debian::{GUEST_MIB, Setup, Vmm};
use ebb_integration_tests::service::RECLAIM_IDLE;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Column {
    /// Guests with their own kernels, under ebb and `ebb host`
    Service,
    /// The same without `ebb host`
    NoService,
    /// `ebb run --image`, with `ebb host`
    Image,
    /// QEMU
    Qemu,
    /// Firecracker
    Firecracker,
    /// QEMU under `ebb host --manage`
    QemuManaged,
    /// Firecracker under `ebb host --manage`
    FirecrackerManaged,
    /// Guests with their own kernels, under `ebb host --reclaim-idle 30s`
    ReclaimIdle,
    /// Guests with their own kernels, which report single pages, under `ebb host`
    SinglePages,
    /// Clones of one guest of ebb that has run the job, which report single pages, with no service
    Clones,
}

/// The size of the host pages that back a peer's guests, and of the free blocks that the guests
/// report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pages {
    /// Transparent huge pages, reported in blocks of 2 MiB
    Huge,
    /// Pages of 4 KiB, each of which is reported
    Small,
}

impl Pages {
    /// The size with which the peers' jobs are faster in the lab host. Huge pages take fewer
    /// faults, and small ones less memory.
    pub fn best_at(overcommit: u32) -> Self {
        if overcommit <= 4 { Self::Huge } else { Self::Small }
    }
}

impl Column {
    pub fn title(self) -> &'static str {
        match self {
            Self::Service => "ebb host",
            Self::NoService => "ebb, no service",
            Self::Image => "ebb run --image",
            Self::Qemu => "QEMU",
            Self::Firecracker => "Firecracker",
            Self::QemuManaged => "QEMU, managed",
            Self::FirecrackerManaged => "Firecracker, managed",
            Self::ReclaimIdle => "ebb host --reclaim-idle",
            Self::SinglePages => "ebb host, single pages",
            Self::Clones => "ebb, clones",
        }
    }

    pub fn is_firecracker(self) -> bool {
        matches!(self, Self::Firecracker | Self::FirecrackerManaged)
    }

    pub fn is_peer(self) -> bool {
        self.is_firecracker() || matches!(self, Self::Qemu | Self::QemuManaged)
    }

    /// The columns whose jobs must not be faster than this one's.
    pub fn baselines(self) -> &'static [Self] {
        match self {
            Self::Service => &[Self::NoService, Self::Qemu, Self::Firecracker],
            Self::QemuManaged => &[Self::Qemu],
            Self::FirecrackerManaged => &[Self::Firecracker],
            _ => &[],
        }
    }

    /// The flags of `ebb host`, or `None` if the column has no service.
    fn service(self) -> Option<&'static str> {
        match self {
            Self::Service
            | Self::Image
            | Self::SinglePages
            | Self::QemuManaged
            | Self::FirecrackerManaged => Some(""),
            Self::ReclaimIdle => Some(RECLAIM_IDLE),
            Self::NoService | Self::Qemu | Self::Firecracker | Self::Clones => None,
        }
    }
}

/// One configuration that is measured: a column at a level of overcommit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cell {
    /// The guests' memory over the host's. At 1 the host has room for all.
    pub overcommit: u32,
    pub column: Column,
    /// The page size of a peer's guests. ebb's columns have `None`.
    pub pages: Option<Pages>,
}

impl Cell {
    /// The cell that the others are compared with.
    pub const REFERENCE: Self = Self { overcommit: 1, column: Column::NoService, pages: None };

    /// The memory that the guests have to fit in, unless there is room for all.
    pub fn limit_mib(self, guests: usize) -> Option<u64> {
        (self.overcommit > 1).then(|| guests as u64 * GUEST_MIB / u64::from(self.overcommit))
    }

    /// Returns the cell's VMM and settings. For Firecracker's columns, `firecracker` must be its
    /// binary.
    pub fn setup(self, firecracker: Option<&Path>) -> Setup {
        let vmm = match self.column {
            Column::Service
            | Column::NoService
            | Column::ReclaimIdle
            | Column::SinglePages
            | Column::Clones => Vmm::Ebb,
            Column::Image => Vmm::EbbImage,
            Column::Qemu | Column::QemuManaged => Vmm::Qemu,
            Column::Firecracker | Column::FirecrackerManaged => {
                Vmm::Firecracker(firecracker.expect("the flags have been checked").into())
            }
        };
        let reports_single_pages = matches!(self.column, Column::SinglePages | Column::Clones)
            || self.pages == Some(Pages::Small);
        Setup { vmm, reports_single_pages, service: self.column.service().map(Into::into) }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}× {}", self.overcommit, self.column.title())?;
        self.pages.map_or(Ok(()), |pages| write!(f, ", {} pages", crate::name(pages)))
    }
}
