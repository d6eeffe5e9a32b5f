//! Reading Firecracker's configuration file, and naming what ebb cannot honour in it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::firecracker::{CacheType, HugePages, IoEngine, Unknown, VmConfig};
use serde_json::Value;

use crate::cli::RunArgs;

const MAX_BYTES: u64 = 1 << 20;
const SECTIONS: [&str; 6] =
    ["boot-source", "machine-config", "balloon", "drives", "network-interfaces", "entropy"];

/// What `args` overrides is not held against the file.
pub fn read(path: &Path, args: &RunArgs) -> anyhow::Result<VmConfig> {
    let read = || {
        let mut bytes = Vec::new();
        let outcome =
            File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let length = outcome.map_err(|error| anyhow!("{error}; check the path"))?;
        ensure!(
            length as u64 <= MAX_BYTES,
            "it is over the limit of 1 MiB; give --config-file Firecracker's JSON"
        );
        let config = crate::json::parse(decode(bytes)?.as_bytes())?;
        review(&config, args)?;
        Ok(config)
    };
    read().with_context(|| format!("cannot use the config file {path:?}"))
}

/// Windows saves text with a byte-order mark, and PowerShell as UTF-16.
fn decode(bytes: Vec<u8>) -> anyhow::Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    Ok(text
        .context("it is not Unicode text; save it as UTF-8")?
        .trim_start_matches('\u{feff}')
        .to_owned())
}

/// Whether a setting asks for anything. For "off", tools write null, false, 0, an empty string, list or
/// object, or a token bucket of size 0.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => items.iter().any(is_set),
        Value::Object(fields) => {
            fields.get("size") != Some(&0.into()) && fields.values().any(is_set)
        }
    }
}

/// Each object that is in use, as the start of a key's path, with its unknown keys.
fn unknown_keys<'c>(config: &'c VmConfig, args: &RunArgs) -> Vec<(String, &'c Unknown)> {
    let sections = [
        ("", Some(&config.unknown)),
        (
            "boot-source.",
            config.boot_source.as_ref().filter(|_| args.workload.is_none()).map(|it| &it.unknown),
        ),
        ("machine-config.", config.machine_config.as_ref().map(|it| &it.unknown)),
        ("balloon.", config.balloon.as_ref().map(|it| &it.unknown)),
        ("entropy.", config.entropy.as_ref().map(|it| &it.unknown)),
    ];
    let mut objects: Vec<_> =
        sections.into_iter().filter_map(|(path, keys)| Some((path.into(), keys?))).collect();
    for (index, drive) in
        config.drives.iter().filter(|_| args.disk.is_empty()).flatten().enumerate()
    {
        objects.push((format!("drives[{index}]."), &drive.unknown));
        objects.extend(
            drive.topology.as_ref().map(|it| (format!("drives[{index}].topology."), &it.unknown)),
        );
    }
    let interfaces = config.network_interfaces.iter().filter(|_| args.net.is_empty()).flatten();
    objects.extend(
        interfaces
            .enumerate()
            .map(|(index, it)| (format!("network-interfaces[{index}]."), &it.unknown)),
    );
    objects
}

/// JSON has no comments, so people write them as keys.
fn is_comment(key: &str, value: &Value) -> bool {
    value.is_string()
        && (key.starts_with(['_', '$', '#', '/']) || ["comment", "description"].contains(&key))
}

/// A hint for a key that is one of `known` but for its case, hyphens or underscores.
fn spelling_hint(key: &str, known: &[&str]) -> String {
    let letters = |key: &str| key.replace(['-', '_'], "").to_ascii_lowercase();
    let meant = known.iter().find(|known| letters(known) == letters(key));
    meant.map_or(String::new(), |known| format!(" (did you mean {known}?)"))
}

/// Refuses settings that the guest or its neighbours would miss, and warns of the rest.
fn review(config: &VmConfig, args: &RunArgs) -> anyhow::Result<()> {
    let mut refused = Vec::new();
    let mut refuse =
        |name: &str, is_stated: bool| refused.extend(is_stated.then(|| name.to_owned()));
    let has = |setting: &Option<Value>| setting.as_ref().is_some_and(is_set);
    let warn =
        |is_stated: bool, note: &str| is_stated.then(|| tracing::warn!("config file: {note}"));

    refuse("cpu-config", has(&config.cpu_config));
    refuse("memory-hotplug", has(&config.memory_hotplug));
    refuse("mmds-config", has(&config.mmds_config));
    refuse("pmem", has(&config.pmem));
    refuse("vsock", has(&config.vsock));
    refuse(
        "entropy.rate_limiter",
        config.entropy.as_ref().is_some_and(|entropy| has(&entropy.rate_limiter)),
    );
    warn(has(&config.logger), "logger is ignored; logs go to standard error, filtered by RUST_LOG");
    warn(
        has(&config.metrics),
        "metrics is ignored; use --metrics-addr, or GET /metrics on the socket",
    );

    if let Some(machine) = &config.machine_config {
        refuse(
            "machine-config.cpu_template",
            machine.cpu_template.as_ref().is_some_and(|name| name != "None"),
        );
        warn(
            machine.smt == Some(true),
            "machine-config.smt is ignored; each vCPU is a core of its own",
        );
        warn(
            machine.track_dirty_pages == Some(true),
            "machine-config.track_dirty_pages is ignored; ebb takes no snapshots",
        );
        let is_small = machine.huge_pages == Some(HugePages::None) && args.backing.is_none();
        warn(
            is_small,
            "machine-config.huge_pages \"None\" makes returned memory slow to reuse; \"Transparent\" or --backing thp is faster",
        );
    }
    if let Some(balloon) = &config.balloon {
        let is_unsafe_to_trim =
            balloon.deflate_on_oom == Some(false) || balloon.stats_polling_interval_s == Some(0);
        warn(
            is_unsafe_to_trim,
            "balloon has deflate_on_oom or statistics turned off, so `ebb trim` will refuse this guest",
        );
        warn(
            balloon.free_page_hinting == Some(true),
            "balloon.free_page_hinting is ignored; ebb offers free page reporting instead",
        );
        warn(
            balloon.free_page_reporting == Some(false),
            "balloon.free_page_reporting is false, so what the guest frees stays with it",
        );
    }
    for (index, drive) in
        config.drives.iter().filter(|_| args.disk.is_empty()).flatten().enumerate()
    {
        refuse(&format!("drives[{index}].rate_limiter"), has(&drive.rate_limiter));
        refuse(&format!("drives[{index}].socket"), has(&drive.socket));
        warn(
            drive.io_engine == Some(IoEngine::Async),
            &format!("drives[{index}].io_engine \"Async\" is ignored; each disk has a thread"),
        );
        let can_lose =
            drive.cache_type == Some(CacheType::Unsafe) && drive.is_read_only != Some(true);
        warn(
            can_lose,
            &format!(
                "drives[{index}].cache_type \"Unsafe\" loses writes if the host crashes; \"Writeback\" does not"
            ),
        );
    }
    for (index, interface) in
        config.network_interfaces.iter().filter(|_| args.net.is_empty()).flatten().enumerate()
    {
        refuse(
            &format!("network-interfaces[{index}].rx_rate_limiter"),
            has(&interface.rx_rate_limiter),
        );
        refuse(
            &format!("network-interfaces[{index}].tx_rate_limiter"),
            has(&interface.tx_rate_limiter),
        );
    }
    for (path, keys) in unknown_keys(config, args) {
        for (key, value) in keys {
            let hint = spelling_hint(key, if path.is_empty() { &SECTIONS } else { &[] });
            let name = format!("the unknown key {path}{}{hint}", key.escape_debug());
            let asks = is_set(value) && !is_comment(key, value);
            refuse(&name, asks);
            warn(!asks, &format!("{name} asks for nothing, and is ignored"));
        }
    }
    if !refused.is_empty() {
        bail!(
            "ebb cannot honour {}; remove {} to run without",
            refused.join(", "),
            if refused.len() == 1 { "it" } else { "them" }
        );
    }
    Ok(())
}
