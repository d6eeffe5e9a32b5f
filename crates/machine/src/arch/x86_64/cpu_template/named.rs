//! The static templates, which make a guest's CPU look like that of one of EC2's instance types.

use anyhow::ensure;
use strum::{Display, VariantArray};

use super::{BitChange, CpuTemplate, LeafChange};

/// One of Firecracker's static CPU templates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
pub enum StaticTemplate {
    /// Ivy Bridge.
    C3,
    /// Haswell.
    T2,
    /// T2, with the same vulnerabilities on Skylake as on Cascade Lake.
    T2S,
    /// T2 on Intel, with the instructions of T2A.
    T2CL,
    /// T2 on AMD, with the instructions of T2CL.
    T2A,
}

/// A host's CPU, as its name and the family, model and stepping in CPUID leaf 1.
type Model = (&'static str, u32);

const SKYLAKE: Model = ("Skylake", 0x5_0654);
const CASCADE_LAKE: Model = ("Cascade Lake", 0x5_0657);
const ICE_LAKE: Model = ("Ice Lake", 0x6_06a6);
const MILAN: Model = ("Milan", 0xa0_0f11);
const IVY_BRIDGE_SIGNATURE: u64 = 0x3_06e4;
const HASWELL_SIGNATURE: u64 = 0x3_06f2;
const SIGNATURE_BITS: u32 = 0x0fff_0fff;
const PROCESSOR_TYPE_BITS: u64 = 0x3000;

/// A register of CPUID, as its leaf, its subleaf, and its index from EAX to EDX.
type Register = (u32, u32, usize);

const SIGNATURE: Register = (1, 0, 0);
const BASIC_ECX: Register = (1, 0, 2);
const BASIC_EDX: Register = (1, 0, 3);
const STRUCTURED_EBX: Register = (7, 0, 1);
const STRUCTURED_ECX: Register = (7, 0, 2);
const STRUCTURED_EDX: Register = (7, 0, 3);
const XSAVE_COMPONENTS: Register = (0xd, 0, 0);
const XSAVE_VARIANTS: Register = (0xd, 1, 0);
const EXTENDED_ECX: Register = (0x8000_0001, 0, 2);
const EXTENDED_EDX: Register = (0x8000_0001, 0, 3);
const SIZES_EBX: Register = (0x8000_0008, 0, 1);
const ARCH_CAPABILITIES: u32 = 0x10a;

impl StaticTemplate {
    /// The template of this name.
    pub fn named(name: &str) -> Result<Self, String> {
        let found = Self::VARIANTS.iter().find(|template| template.to_string() == name);
        found.copied().ok_or_else(|| {
            format!("there is no CPU template {name:?}; use C3, T2, T2S, T2CL, T2A or None")
        })
    }

    /// Fails unless the template is meant for the CPU whose EAX of CPUID leaf 1 this is. On any
    /// other, it would not hide all that sets the CPU apart.
    pub(crate) fn check_host(self, eax: u32) -> anyhow::Result<()> {
        let models: &[Model] = match self {
            Self::C3 | Self::T2 => &[SKYLAKE, CASCADE_LAKE, ICE_LAKE],
            Self::T2S => &[SKYLAKE, CASCADE_LAKE],
            Self::T2CL => &[CASCADE_LAKE, ICE_LAKE],
            Self::T2A => &[MILAN],
        };
        ensure!(
            models.iter().any(|&(_, signature)| signature == eax & SIGNATURE_BITS),
            "the CPU template {self} is for {}, and this host has another CPU; leave cpu_template out",
            models.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(" or ")
        );
        Ok(())
    }
}

impl From<StaticTemplate> for CpuTemplate {
    fn from(name: StaticTemplate) -> Self {
        let mut template = Self { name: Some(name), ..Self::default() };
        template.hide_what_both_lack();
        match name {
            StaticTemplate::C3 => template.become_ivy_bridge(),
            _ => template.become_haswell(),
        }
        if matches!(name, StaticTemplate::T2CL | StaticTemplate::T2A) {
            // AMD's SSE4A, misaligned SSE, MMX extensions and fast FXSAVE.
            template.hide(EXTENDED_ECX, &[6, 7]);
            template.hide(EXTENDED_EDX, &[22, 25]);
        }
        match name {
            StaticTemplate::C3 | StaticTemplate::T2 => {}
            // What is true of both CPUs, so that a guest can move between them.
            StaticTemplate::T2S => template.change_capabilities(u64::MAX, 0x0c0a_0c4c),
            StaticTemplate::T2CL => {
                // AMD's copies of the bits for MMX and FXSR.
                template.hide(EXTENDED_EDX, &[23, 24]);
                // Only the bits about the host's vulnerabilities are left.
                template.change_capabilities(!0x1d0a_e1ff, 0);
            }
            StaticTemplate::T2A => {
                // SVM and CLZERO.
                template.hide(EXTENDED_ECX, &[2]);
                template.hide(SIZES_EBX, &[0]);
                // FXSAVE keeps the error pointers; IBRS is preferred, and works within a mode; no LMSLE.
                template.show(SIZES_EBX, &[2, 18, 19, 20]);
            }
        }
        template
    }
}

impl CpuTemplate {
    /// Hides what the guests of neither instance type have.
    fn hide_what_both_lack(&mut self) {
        // MONITOR, VMX, and the features for debugging, counting and thermal control.
        self.hide(BASIC_ECX, &[2, 3, 4, 5, 8, 10, 11, 14, 15]);
        self.hide(BASIC_EDX, &[18, 21, 22, 27, 29, 31]);
        // MCE and MTRR.
        self.show(BASIC_EDX, &[7, 12]);
        // SGX, TSX, RDT and MPX; RDSEED, ADX, CLFLUSHOPT, CLWB, tracing and SHA.
        self.hide(STRUCTURED_EBX, &[2, 4, 11, 12, 14, 15, 18, 19, 23, 24, 25, 29]);
        // UMIP, protection keys, 5-level paging, RDPID and SGX's launch control.
        self.hide(STRUCTURED_ECX, &[2, 3, 4, 16, 22, 30]);
        // AVX-512.
        self.hide(STRUCTURED_EBX, &[16, 17, 21, 26, 27, 28, 30, 31]);
        self.hide(STRUCTURED_ECX, &[1, 11, 14]);
        self.hide(STRUCTURED_EDX, &[2, 3]);
        // The state of MPX, AVX-512 and protection keys; XSAVEC, XGETBV 1 and XSAVES.
        self.hide(XSAVE_COMPONENTS, &[3, 4, 5, 6, 7, 9]);
        self.hide(XSAVE_VARIANTS, &[1, 2, 3]);
        // PREFETCHW, and pages of 1 GiB.
        self.hide(EXTENDED_ECX, &[8]);
        self.hide(EXTENDED_EDX, &[26]);
    }

    fn become_ivy_bridge(&mut self) {
        self.set_signature(IVY_BRIDGE_SIGNATURE);
        // FMA and MOVBE; BMI1, AVX2, BMI2 and INVPCID; LZCNT.
        self.hide(BASIC_ECX, &[12, 22]);
        self.hide(STRUCTURED_EBX, &[3, 5, 8, 10]);
        self.hide(EXTENDED_ECX, &[5]);
    }

    fn become_haswell(&mut self) {
        self.set_signature(HASWELL_SIGNATURE);
        // SMX, SpeedStep, DCA, and two bits that are no longer used.
        self.hide(BASIC_ECX, &[6, 7, 18]);
        self.hide(BASIC_EDX, &[30]);
        self.hide(STRUCTURED_EBX, &[22]);
        // Enhanced REP MOVSB.
        self.show(STRUCTURED_EBX, &[9]);
        // The vector instructions since Ice Lake, and fast short REP MOV; MONITORX; WBNOINVD.
        self.hide(STRUCTURED_ECX, &[6, 8, 9, 10, 12]);
        self.hide(STRUCTURED_EDX, &[4, 8]);
        self.hide(EXTENDED_ECX, &[29]);
        self.hide(SIZES_EBX, &[9]);
    }

    fn set_signature(&mut self, value: u64) {
        self.change(
            SIGNATURE,
            BitChange { mask: u64::from(SIGNATURE_BITS) | PROCESSOR_TYPE_BITS, value },
        );
    }

    fn change_capabilities(&mut self, mask: u64, value: u64) {
        self.msrs.push((ARCH_CAPABILITIES, BitChange { mask, value }));
    }

    fn hide(&mut self, register: Register, bits: &[u8]) {
        self.change(register, BitChange { mask: mask_of(bits), value: 0 });
    }

    fn show(&mut self, register: Register, bits: &[u8]) {
        self.change(register, BitChange { mask: mask_of(bits), value: mask_of(bits) });
    }

    fn change(&mut self, (leaf, subleaf, index): Register, change: BitChange) {
        let known = self.leaves.iter().position(|one| (one.leaf, one.subleaf) == (leaf, subleaf));
        let position = known.unwrap_or_else(|| {
            let flags = matches!(leaf, 7 | 0xd).into();
            self.leaves.push(LeafChange { leaf, subleaf, flags, registers: Default::default() });
            self.leaves.len() - 1
        });
        let register = &mut self.leaves[position].registers[index];
        *register = register.then(change);
    }
}

fn mask_of(bits: &[u8]) -> u64 {
    bits.iter().map(|bit| 1 << bit).sum()
}

#[cfg(test)]
mod tests {
    use super::StaticTemplate::*;
    use super::*;

    #[test]
    fn each_template_is_for_the_cpus_that_firecracker_allows() {
        let allowed = |eax| {
            let all = StaticTemplate::VARIANTS.iter().copied();
            all.filter(|template| template.check_host(eax).is_ok()).collect::<Vec<_>>()
        };
        assert_eq!(allowed(0x5_0654), [C3, T2, T2S]);
        assert_eq!(allowed(0x5_0657), [C3, T2, T2S, T2CL]);
        assert_eq!(allowed(0x6_06a6), [C3, T2, T2CL]);
        assert_eq!(allowed(0xa0_0f11), [T2A]);
        // Sapphire Rapids and Genoa.
        assert_eq!([allowed(0x8_06f8), allowed(0xa1_0f11)], [[]; 2]);
    }

    /// The figures are the bits that Firecracker 1.17 leaves of a register that has all of them.
    #[test]
    fn each_template_leaves_the_bits_that_firecracker_does() {
        let registers = [
            SIGNATURE,
            BASIC_ECX,
            BASIC_EDX,
            STRUCTURED_EBX,
            STRUCTURED_ECX,
            STRUCTURED_EDX,
            XSAVE_COMPONENTS,
            XSAVE_VARIANTS,
            EXTENDED_ECX,
            EXTENDED_EDX,
            SIZES_EBX,
        ];
        for (name, expected) in [
            (
                C3,
                "f003c6e4 ffbf22c3 579bffff 5022c3 bfbeb7e1 fffffff3 fffffd07 fffffff1 fffffedf fbffffff ffffffff",
            ),
            (
                T2,
                "f003c6f2 fffb3203 179bffff 1027eb bfbea0a1 fffffee3 fffffd07 fffffff1 dffffeff fbffffff fffffdff",
            ),
            (
                T2S,
                "f003c6f2 fffb3203 179bffff 1027eb bfbea0a1 fffffee3 fffffd07 fffffff1 dffffeff fbffffff fffffdff c0a0c4c",
            ),
            (
                T2CL,
                "f003c6f2 fffb3203 179bffff 1027eb bfbea0a1 fffffee3 fffffd07 fffffff1 dffffe3f f83fffff fffffdff 1d0ae1ff",
            ),
            (
                T2A,
                "f003c6f2 fffb3203 179bffff 1027eb bfbea0a1 fffffee3 fffffd07 fffffff1 dffffe3b f9bfffff fffffdfe",
            ),
        ] {
            let template = CpuTemplate::from(name);
            let left = |(leaf, subleaf, index): Register| {
                let found =
                    template.leaves.iter().find(|one| (one.leaf, one.subleaf) == (leaf, subleaf));
                found
                    .map_or(BitChange::default(), |one| one.registers[index])
                    .apply(u32::MAX.into())
            };
            let capabilities = template.msrs.iter().map(|(_, change)| change.apply(u64::MAX));
            let found = registers.map(left).into_iter().chain(capabilities);
            assert_eq!(
                found.map(|bits| format!("{bits:x}")).collect::<Vec<_>>().join(" "),
                expected,
                "{name}"
            );
        }
    }
}
