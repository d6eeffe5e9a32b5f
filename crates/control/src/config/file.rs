//! Reading Firecracker's configuration file, and reporting the settings that ebb does not support.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::firecracker::{CacheType, HugePages, IoEngine, Unknown, VmConfig, is_set};
use serde::Serialize;
use serde_json::Value;

use super::{ConfigBuilder, rate_limit};

const MAX_BYTES: u64 = 1 << 20;

/// The text of a config file of any kind.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let outcome =
        File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let length = outcome.map_err(|error| anyhow!("{error}; check the path"))?;
    ensure!(
        length as u64 <= MAX_BYTES,
        "it is over the limit of 1 MiB; check that it is the right file"
    );
    // `decode` honours a byte-order mark, which Windows writes before UTF-8 and PowerShell before UTF-16.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not Unicode text; save it as UTF-8");
    Ok(text.into_owned())
}

/// Reads the file, and passes all but its `ignored` sections to `take`. An error from either names the file.
pub fn read_with<T>(
    path: &Path,
    ignored: &[&str],
    take: impl FnOnce(VmConfig) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let read = || {
        let text = read_text(path)?;
        let mut sections: Unknown = crate::json::parse(text.as_bytes())?;
        // Rewriting the text loses the positions in its errors, so that is done only when it must be.
        match ignored.iter().filter_map(|&name| sections.remove(name)).count() {
            0 => take(crate::json::parse(text.as_bytes())?),
            _ => take(crate::json::parse(&serde_json::to_vec(&sections)?)?),
        }
    };
    read().with_context(|| format!("cannot use the config file {path:?}"))
}

impl ConfigBuilder {
    /// Fills the unset fields from a config file. Disks, pmem images or interfaces that are already set
    /// replace the file's whole list, and a workload replaces the file's boot source.
    pub fn fill_from_file(self, path: &Path) -> anyhow::Result<Self> {
        let file = read(path, &self)?;
        let mut base = Self::default();
        base.set_boot_source(file.boot_source.unwrap_or_default());
        base.update_machine_config(&file.machine_config.unwrap_or_default());
        file.vsock.into_iter().for_each(|vsock| base.set_vsock(vsock));
        let cpus = self.cpus.or(base.cpus);
        if base.has_smt && cpus.is_some_and(|cpus| cpus > 1 && !cpus.is_multiple_of(2)) {
            tracing::warn!(
                "config file: machine-config.smt is ignored, since the number of vCPUs is odd"
            );
            base.has_smt = false;
        }
        base.set_balloon(&file.balloon.unwrap_or_default());
        file.drives.into_iter().flatten().try_for_each(|drive| base.add_drive(drive))?;
        file.pmem.into_iter().flatten().try_for_each(|pmem| base.add_pmem(pmem))?;
        file.network_interfaces
            .into_iter()
            .flatten()
            .try_for_each(|interface| base.add_interface(interface))?;
        Ok(Self {
            kernel: self.kernel.or(base.kernel),
            initrd: self.initrd.or(base.initrd),
            command_line: self.command_line.or(base.command_line),
            memory: self.memory.or(base.memory),
            backing: self.backing.or(base.backing),
            cpus,
            has_smt: base.has_smt,
            vsock: self.vsock.or(base.vsock),
            entropy_limit: rate_limit::new(file.entropy.and_then(|entropy| entropy.rate_limiter)),
            reporting: self.reporting.or(base.reporting),
            deflate_on_oom: self.deflate_on_oom.or(base.deflate_on_oom),
            statistics_interval: self.statistics_interval.or(base.statistics_interval),
            balloon_target: self.balloon_target.or(base.balloon_target),
            root: self.root.or(base.root),
            disks: [self.disks, base.disks].concat(),
            pmem: [self.pmem, base.pmem].concat(),
            interfaces: [self.interfaces, base.interfaces].concat(),
            ..self
        })
    }
}

/// Reads the file of `ebb run`. Sections that `stated` overrides are dropped before validation, so they cannot
/// cause an error.
fn read(path: &Path, stated: &ConfigBuilder) -> anyhow::Result<VmConfig> {
    let overrides = [
        ("boot-source", stated.workload.is_some()),
        ("drives", !stated.disks.is_empty()),
        ("pmem", !stated.pmem.is_empty()),
        ("network-interfaces", !stated.interfaces.is_empty()),
        ("vsock", stated.vsock.is_some()),
    ];
    let ignored: Vec<_> =
        overrides.iter().filter(|(_, is_stated)| *is_stated).map(|(name, _)| *name).collect();
    read_with(path, &ignored, |mut config| {
        // Tools write a vsock of zeros and empty strings for none.
        config.vsock.take_if(|vsock| vsock.guest_cid == 0 && vsock.uds_path.is_empty());
        check_supported(&config, stated)?;
        Ok(config)
    })
}

/// A key that ebb does not know.
struct UnknownKey {
    /// Its path, and the key that was probably meant.
    description: String,
    is_enabled: bool,
}

/// The unknown keys of one object. `path` is the prefix for their names, such as `balloon.`.
fn unknown_in<T: Default + Serialize>(
    path: &str,
    object: Option<&T>,
    unknown: fn(&T) -> &Unknown,
) -> Vec<UnknownKey> {
    let Ok(Value::Object(known)) = serde_json::to_value(T::default()) else { return Vec::new() };
    let letters = |key: &str| key.replace(['-', '_'], "").to_ascii_lowercase();
    let keys = object.into_iter().flat_map(unknown).map(|(key, value)| {
        let meant = known.keys().find(|known| letters(known) == letters(key));
        let hint = meant.map_or(String::new(), |known| format!(" (did you mean {known}?)"));
        // JSON has no comments, so people write them as keys.
        let is_comment = value.is_string()
            && (key.starts_with(['_', '$', '#', '/'])
                || ["comment", "description"].contains(&key.as_str()));
        // Under a misspelt key, false or 0 may be meant to turn off a setting that is on by default.
        let is_stated = match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            other => !other.is_null(),
        };
        UnknownKey {
            description: format!("the unknown key {path}{}{hint}", key.escape_debug()),
            is_enabled: !is_comment && if meant.is_some() { is_stated } else { is_set(value) },
        }
    });
    keys.collect()
}

fn unknown_keys(config: &VmConfig) -> impl Iterator<Item = UnknownKey> {
    let mut keys = vec![
        unknown_in("", Some(config), |it| &it.unknown),
        unknown_in("boot-source.", config.boot_source.as_ref(), |it| &it.unknown),
        unknown_in("machine-config.", config.machine_config.as_ref(), |it| &it.unknown),
        unknown_in("balloon.", config.balloon.as_ref(), |it| &it.unknown),
        unknown_in("entropy.", config.entropy.as_ref(), |it| &it.unknown),
    ];
    for (index, drive) in config.drives.iter().flatten().enumerate() {
        keys.push(unknown_in(&format!("drives[{index}]."), Some(drive), |it| &it.unknown));
        keys.push(unknown_in(
            &format!("drives[{index}].topology."),
            drive.topology.as_ref(),
            |it| &it.unknown,
        ));
    }
    for (index, pmem) in config.pmem.iter().flatten().enumerate() {
        keys.push(unknown_in(&format!("pmem[{index}]."), Some(pmem), |it| &it.unknown));
    }
    for (index, interface) in config.network_interfaces.iter().flatten().enumerate() {
        keys.push(unknown_in(&format!("network-interfaces[{index}]."), Some(interface), |it| {
            &it.unknown
        }));
    }
    keys.into_iter().flatten()
}

/// Rejects unsupported settings that affect the guest or other guests, and warns about the harmless ones.
fn check_supported(config: &VmConfig, stated: &ConfigBuilder) -> anyhow::Result<()> {
    let mut refused = Vec::new();
    let mut refuse =
        |name: &str, is_stated: bool| refused.extend(is_stated.then(|| name.to_owned()));
    let has = |setting: &Option<Value>| setting.as_ref().is_some_and(is_set);
    let warn =
        |is_stated: bool, note: &str| is_stated.then(|| tracing::warn!("config file: {note}"));

    refuse("cpu-config", has(&config.cpu_config));
    refuse("memory-hotplug", has(&config.memory_hotplug));
    refuse("mmds-config", has(&config.mmds_config));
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
            machine.track_dirty_pages == Some(true),
            "machine-config.track_dirty_pages is ignored; ebb takes no Diff snapshots",
        );
        let is_small = machine.huge_pages == Some(HugePages::None) && stated.backing.is_none();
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
    for (index, drive) in config.drives.iter().flatten().enumerate() {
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
    for key in unknown_keys(config) {
        refuse(&key.description, key.is_enabled);
        warn(!key.is_enabled, &format!("{} asks for nothing, and is ignored", key.description));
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
