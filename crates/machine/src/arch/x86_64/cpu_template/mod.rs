//! Firecracker's CPU templates: changes to a guest's CPUID and MSRs, with which guests on different
//! CPUs can look alike.

mod named;

use anyhow::{Context, ensure};
use ebb_snapshot::format;
use kvm_bindings::kvm_cpuid_entry2 as Leaf;
use kvm_ioctls::{Kvm, VcpuFd};

pub use self::named::StaticTemplate;
use super::msrs;

/// The changes. The default makes none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuTemplate {
    /// The static template that these are, if any.
    pub name: Option<StaticTemplate>,
    /// The changes to CPUID.
    pub leaves: Vec<LeafChange>,
    /// The changes to MSRs, by their index.
    pub msrs: Vec<(u32, BitChange)>,
    /// The capabilities that KVM must have.
    pub capabilities: Vec<u32>,
}

/// A change to one leaf of CPUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeafChange {
    /// The leaf's number.
    pub leaf: u32,
    /// The subleaf's number.
    pub subleaf: u32,
    /// KVM's flags for the leaf. 1 means that it has subleaves.
    pub flags: u32,
    /// The changes to EAX, EBX, ECX and EDX.
    pub registers: [BitChange; 4],
}

/// A change to some bits of a register.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BitChange {
    /// The bits that are replaced.
    pub mask: u64,
    /// What they are replaced with. Its other bits are 0.
    pub value: u64,
}

impl BitChange {
    fn apply(self, register: u64) -> u64 {
        register & !self.mask | self.value
    }

    /// The change that has the effect of this one followed by `later`.
    pub fn then(self, later: Self) -> Self {
        Self { mask: self.mask | later.mask, value: later.apply(self.value) }
    }
}

impl CpuTemplate {
    /// Fails if KVM lacks a capability that the template asks for.
    pub(super) fn check_capabilities(&self, kvm: &Kvm) -> anyhow::Result<()> {
        for &capability in &self.capabilities {
            ensure!(
                kvm.check_extension_raw(capability.into()) > 0,
                "this host's KVM lacks the capability {capability}, which the CPU template needs"
            );
        }
        Ok(())
    }

    /// Changes a CPUID table, which must have each leaf that the template names.
    pub(super) fn apply_to_cpuid(&self, table: &mut [Leaf]) -> anyhow::Result<()> {
        for &LeafChange { leaf, subleaf, flags, registers } in &self.leaves {
            let entry = table.iter_mut().find(|one| (one.function, one.index) == (leaf, subleaf));
            let entry = entry.with_context(|| {
                format!("the CPU template changes CPUID leaf {leaf:#x}, subleaf {subleaf:#x}, which this host's KVM lacks")
            })?;
            entry.flags = flags;
            let Leaf { eax, ebx, ecx, edx, .. } = entry;
            for (register, change) in [eax, ebx, ecx, edx].into_iter().zip(registers) {
                *register = change.apply((*register).into()).try_into()?;
            }
        }
        Ok(())
    }

    /// Changes the MSRs of a vCPU whose CPUID has been set.
    pub(super) fn apply_to_msrs(&self, vcpu: &VcpuFd) -> anyhow::Result<()> {
        for &(index, change) in &self.msrs {
            let found = msrs::read(vcpu, index)?.with_context(|| {
                format!("the CPU template changes MSR {index:#x}, which this host's KVM lacks")
            })?;
            msrs::write(vcpu, index, change.apply(found))
                .context("cannot apply the CPU template")?;
        }
        Ok(())
    }

    pub(crate) fn to_saved(&self) -> format::CpuTemplate {
        let bits = |BitChange { mask, value }| [mask, value];
        let leaf = |one: &LeafChange| ([one.leaf, one.subleaf, one.flags], one.registers.map(bits));
        format::CpuTemplate {
            name: self.name.map(|name| name.to_string()),
            leaves: self.leaves.iter().map(leaf).collect(),
            msrs: self.msrs.iter().map(|&(index, change)| (index, bits(change))).collect(),
            capabilities: self.capabilities.clone(),
        }
    }

    pub(crate) fn from_saved(saved: format::CpuTemplate) -> Result<Self, String> {
        let bits = |[mask, value]: [u64; 2]| BitChange { mask, value };
        let leaf = |([leaf, subleaf, flags], registers): ([u32; 3], [_; 4])| LeafChange {
            leaf,
            subleaf,
            flags,
            registers: registers.map(bits),
        };
        Ok(Self {
            name: saved.name.as_deref().map(StaticTemplate::named).transpose()?,
            leaves: saved.leaves.into_iter().map(leaf).collect(),
            msrs: saved.msrs.into_iter().map(|(index, change)| (index, bits(change))).collect(),
            capabilities: saved.capabilities,
        })
    }
}
