//! Converting a machine's configuration to and from the types that snapshots store.

use ebb_balloon::OfferedFeatures;
use ebb_memory::{Advice, Backing, Options};
use ebb_network::mmds;
use ebb_snapshot::Fingerprint;
use ebb_snapshot::format::{self, DeviceId};

use super::{
    Boot, Disk, Interface, Mac, MachineConfig, Mmds, PmemImage, RateLimit, Root, TokenBucket,
    Topology, Vsock,
};
use crate::arch::{CpuFeature, CpuTemplate};

impl MachineConfig {
    /// The configuration as a snapshot stores it. `fingerprint` identifies a device's open image.
    pub(crate) fn to_saved(
        &self,
        fingerprint: impl Fn(&DeviceId) -> anyhow::Result<Fingerprint>,
    ) -> anyhow::Result<format::Config> {
        let image = |device, path: &std::path::Path| {
            let fingerprint = fingerprint(&device)?;
            anyhow::Ok(format::Image { path: path.into(), fingerprint, contents: None })
        };
        let disk = |disk: &Disk| Ok(disk.to_saved(image(DeviceId::disk(&disk.id), &disk.path)?));
        let pmem = |pmem: &PmemImage| {
            let image = image(DeviceId::pmem(&pmem.id), &pmem.path)?;
            Ok(format::Pmem { id: pmem.id.clone(), image })
        };
        let OfferedFeatures { reporting, statistics, deflate_on_oom } = self.balloon;
        Ok(format::Config {
            boot: match self.boot.clone() {
                Boot::BuiltIn(workload) => format::Boot::BuiltIn(workload.text),
                Boot::Kernel { kernel, initrd, command_line } => {
                    format::Boot::Kernel { kernel, initrd, command_line }
                }
            },
            memory: save_memory(self.memory),
            cpus: self.cpus,
            has_smt: self.has_smt,
            cpu_features: self.cpu_features.iter().map(save_cpu_feature).collect(),
            cpu_template: self.cpu_template.to_saved(),
            balloon: format::BalloonFeatures { reporting, statistics, deflate_on_oom },
            locks_code: self.locks_code,
            disks: self.disks.iter().map(disk).collect::<anyhow::Result<_>>()?,
            pmem: self.pmem.iter().map(pmem).collect::<anyhow::Result<_>>()?,
            root: self.root.clone().map(|root| match root {
                Root::Disk { partuuid } => format::Root::Disk { partuuid },
                Root::Pmem => format::Root::Pmem,
            }),
            interfaces: self.interfaces.iter().map(Interface::to_saved).collect(),
            mmds: self.mmds.clone().map(Mmds::into_saved),
            vsock: self.vsock.clone().map(|Vsock { cid, path }| format::Vsock { cid, path }),
            entropy_limit: self.entropy_limit.to_saved(),
        })
    }

    /// The configuration that a snapshot has stored. The caller must [`Self::check`] it.
    pub fn from_saved(saved: &format::Config) -> Result<Self, String> {
        let saved = saved.clone();
        let pmem = |pmem: format::Pmem| PmemImage { id: pmem.id, path: pmem.image.path };
        let format::BalloonFeatures { reporting, statistics, deflate_on_oom } = saved.balloon;
        Ok(Self {
            boot: match saved.boot {
                format::Boot::BuiltIn(workload) => Boot::BuiltIn(workload.parse()?),
                format::Boot::Kernel { kernel, initrd, command_line } => {
                    Boot::Kernel { kernel, initrd, command_line }
                }
            },
            memory: restore_memory(saved.memory),
            cpus: saved.cpus,
            has_smt: saved.has_smt,
            cpu_features: saved.cpu_features.iter().map(restore_cpu_feature).collect(),
            cpu_template: CpuTemplate::from_saved(saved.cpu_template)?,
            balloon: OfferedFeatures { reporting, statistics, deflate_on_oom },
            locks_code: saved.locks_code,
            disks: saved.disks.into_iter().map(Disk::from_saved).collect(),
            pmem: saved.pmem.into_iter().map(pmem).collect(),
            root: saved.root.map(|root| match root {
                format::Root::Disk { partuuid } => Root::Disk { partuuid },
                format::Root::Pmem => Root::Pmem,
            }),
            interfaces: saved.interfaces.into_iter().map(Interface::from_saved).collect(),
            mmds: saved.mmds.map(Mmds::from_saved),
            vsock: saved.vsock.map(|format::Vsock { cid, path }| Vsock { cid, path }),
            volumes: Vec::new(),
            entropy_limit: RateLimit::from_saved(saved.entropy_limit),
            lists_empty_slots: false,
        })
    }
}

fn save_memory(options: Options) -> format::Memory {
    let backing = match options.backing {
        Backing::Thp => format::Backing::Thp,
        Backing::Small => format::Backing::Small,
        Backing::Memfd => format::Backing::Memfd,
        Backing::Hugetlb => format::Backing::Hugetlb,
    };
    let advice = match options.advice {
        Advice::Auto => format::Advice::Auto,
        Advice::DontNeed => format::Advice::DontNeed,
        Advice::Free => format::Advice::Free,
    };
    format::Memory { size: options.size, backing, advice, fault_around: options.fault_around }
}

fn restore_memory(saved: format::Memory) -> Options {
    let backing = match saved.backing {
        format::Backing::Thp => Backing::Thp,
        format::Backing::Small => Backing::Small,
        format::Backing::Memfd => Backing::Memfd,
        format::Backing::Hugetlb => Backing::Hugetlb,
    };
    let advice = match saved.advice {
        format::Advice::Auto => Advice::Auto,
        format::Advice::DontNeed => Advice::DontNeed,
        format::Advice::Free => Advice::Free,
    };
    Options { size: saved.size, backing, advice, fault_around: saved.fault_around }
}

fn save_cpu_feature(feature: &CpuFeature) -> format::CpuFeature {
    match feature {
        CpuFeature::Nested => format::CpuFeature::Nested,
        CpuFeature::Pmu => format::CpuFeature::Pmu,
        CpuFeature::Waitpkg => format::CpuFeature::Waitpkg,
        CpuFeature::Amx => format::CpuFeature::Amx,
    }
}

fn restore_cpu_feature(saved: &format::CpuFeature) -> CpuFeature {
    match saved {
        format::CpuFeature::Nested => CpuFeature::Nested,
        format::CpuFeature::Pmu => CpuFeature::Pmu,
        format::CpuFeature::Waitpkg => CpuFeature::Waitpkg,
        format::CpuFeature::Amx => CpuFeature::Amx,
    }
}

impl Disk {
    fn to_saved(&self, image: format::Image) -> format::Disk {
        format::Disk {
            id: self.id.clone(),
            image,
            is_read_only: self.is_read_only,
            is_direct: self.is_direct,
            offers_flush: self.offers_flush,
            offers_discard: self.offers_discard,
            block_size: self.block_size,
            topology: self.topology.map(|topology| format::Topology {
                physical_block_exp: topology.physical_block_exp,
                alignment_offset: topology.alignment_offset,
                min_io_size: topology.min_io_size,
                opt_io_size: topology.opt_io_size,
            }),
            rate_limit: self.rate_limit.to_saved(),
        }
    }

    fn from_saved(saved: format::Disk) -> Self {
        Self {
            id: saved.id,
            path: saved.image.path,
            base: None,
            is_read_only: saved.is_read_only,
            is_direct: saved.is_direct,
            offers_flush: saved.offers_flush,
            offers_discard: saved.offers_discard,
            block_size: saved.block_size,
            topology: saved.topology.map(|topology| Topology {
                physical_block_exp: topology.physical_block_exp,
                alignment_offset: topology.alignment_offset,
                min_io_size: topology.min_io_size,
                opt_io_size: topology.opt_io_size,
            }),
            rate_limit: RateLimit::from_saved(saved.rate_limit),
        }
    }
}

impl Interface {
    fn to_saved(&self) -> format::Interface {
        format::Interface {
            id: self.id.clone(),
            tap: self.tap.clone(),
            mac: self.mac.0,
            mtu: self.mtu,
            rx_limit: self.rx_limit.to_saved(),
            tx_limit: self.tx_limit.to_saved(),
        }
    }

    fn from_saved(saved: format::Interface) -> Self {
        Self {
            id: saved.id,
            tap: saved.tap,
            mac: Mac(saved.mac),
            mtu: saved.mtu,
            receive_buffers: None,
            rx_limit: RateLimit::from_saved(saved.rx_limit),
            tx_limit: RateLimit::from_saved(saved.tx_limit),
        }
    }
}

impl Mmds {
    fn into_saved(self) -> format::Mmds {
        let mmds::Settings { address, requires_token, is_always_text } = self.settings;
        format::Mmds { address, requires_token, is_always_text, interfaces: self.interfaces }
    }

    fn from_saved(saved: format::Mmds) -> Self {
        let format::Mmds { address, requires_token, is_always_text, interfaces } = saved;
        Self { settings: mmds::Settings { address, requires_token, is_always_text }, interfaces }
    }
}

impl RateLimit {
    fn to_saved(self) -> format::RateLimit {
        let bucket = |TokenBucket { size, one_time_burst, refill_time }| format::TokenBucket {
            size,
            one_time_burst,
            refill_time,
        };
        format::RateLimit { bytes: self.bytes.map(bucket), requests: self.requests.map(bucket) }
    }

    fn from_saved(saved: format::RateLimit) -> Self {
        let bucket = |format::TokenBucket { size, one_time_burst, refill_time }| TokenBucket {
            size,
            one_time_burst,
            refill_time,
        };
        Self { bytes: saved.bytes.map(bucket), requests: saved.requests.map(bucket) }
    }
}
