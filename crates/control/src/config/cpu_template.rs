//! Reading a custom CPU template from Firecracker's JSON.

use anyhow::{Context, bail, ensure};
use ebb_api::firecracker::{CpuConfig, LeafModifier, MsrModifier};
use ebb_machine::arch::{BitChange, CpuTemplate, LeafChange};
use serde_json::Value;

use super::read_text;
use crate::json;

/// Converts the body of `PUT /cpu-config`.
pub fn custom(config: CpuConfig) -> anyhow::Result<CpuTemplate> {
    let mut capabilities = Vec::new();
    for text in config.kvm_capabilities.unwrap_or_default() {
        let number = text.strip_prefix('!').unwrap_or(&text).parse::<u32>();
        let number =
            number.with_context(|| format!("the KVM capability {text:?} is not a number"))?;
        // A `!` drops one of Firecracker's own checks, which ebb does not make.
        capabilities.extend((!text.starts_with('!')).then_some(number));
    }
    let msr = |one: &MsrModifier| Ok((number(&one.addr)?, bit_change(&one.bitmap, u64::BITS)?));
    Ok(CpuTemplate {
        name: None,
        leaves: config.cpuid_modifiers.iter().flatten().map(leaf).collect::<anyhow::Result<_>>()?,
        msrs: config.msr_modifiers.iter().flatten().map(msr).collect::<anyhow::Result<_>>()?,
        capabilities,
    })
}

/// Converts the `cpu-config` of a config file, which is a template or the path of one.
pub fn of_section(section: &Value) -> anyhow::Result<CpuTemplate> {
    let parse = |text: String| custom(json::parse(text.as_bytes())?);
    match section {
        Value::String(path) => read_text(path.as_ref())
            .and_then(parse)
            .with_context(|| format!("cannot use the cpu-config {path:?}")),
        template => parse(template.to_string()).context("cpu-config"),
    }
}

fn leaf(given: &LeafModifier) -> anyhow::Result<LeafChange> {
    let mut registers = [BitChange::default(); 4];
    for modifier in &given.modifiers {
        let register = &mut registers[modifier.register as usize];
        *register = register.then(bit_change(&modifier.bitmap, u32::BITS)?);
    }
    Ok(LeafChange {
        leaf: number(&given.leaf)?,
        subleaf: number(&given.subleaf)?,
        flags: given.flags,
        registers,
    })
}

fn number(text: &str) -> anyhow::Result<u32> {
    let number = match text.split_at_checked(2) {
        Some(("0x", digits)) => u32::from_str_radix(digits, 16).ok(),
        Some(("0b", digits)) => u32::from_str_radix(digits, 2).ok(),
        _ => None,
    };
    number.with_context(|| format!("{text:?} is not a number of 32 bits that starts with 0x or 0b"))
}

/// Parses a bitmap such as `0b1x_x0`, in which an `x` leaves its bit as it is.
fn bit_change(bitmap: &str, width: u32) -> anyhow::Result<BitChange> {
    let digits = bitmap.strip_prefix("0b").unwrap_or(bitmap).chars().filter(|&digit| digit != '_');
    let mut change = BitChange::default();
    for (bit, digit) in (0..).zip(digits.rev()) {
        ensure!(bit < width, "the bitmap {bitmap:?} has more than {width} bits");
        if !matches!(digit, '0' | '1' | 'x') {
            bail!("the bitmap {bitmap:?} has a {digit:?}; use 0, 1, x and _");
        }
        change.mask |= u64::from(digit != 'x') << bit;
        change.value |= u64::from(digit == '1') << bit;
    }
    Ok(change)
}
