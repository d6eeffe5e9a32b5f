//! Reading Firecracker's configuration file, and reporting the settings that ebb does not support.

use std::path::Path;

use anyhow::{Context, bail};
use ebb_api::firecracker::{CacheType, HugePages, IoEngine, Unknown, VmConfig, is_set};
use serde::Serialize;
use serde_json::Value;

use super::{ConfigBuilder, cpu_template, rate_limit, read_text};

/// Parses a Firecracker config file without its `ignored` sections, and passes the result to
/// `apply`. An error from either step names the file.
pub fn read_with<T>(
    path: &Path,
    ignored: &[&str],
    apply: impl FnOnce(VmConfig) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let read = || {
        let text = read_text(path)?;
        let mut sections: Unknown = crate::json::parse(text.as_bytes())?;
        let section_count = sections.len();
        sections.retain(|name, _| !ignored.contains(&name.as_str()));
        // Errors give a line and a column, which are the file's own only if its text is parsed. So
        // the JSON is serialized again only if a section was removed.
        let config = if sections.len() == section_count {
            crate::json::parse(text.as_bytes())?
        } else {
            crate::json::parse(&serde_json::to_vec(&sections)?)?
        };
        apply(config)
    };
    read().with_context(|| format!("cannot use the config file {path:?}"))
}

impl ConfigBuilder {
    /// Fills the unset fields from a config file. Disks, pmem images or interfaces that are already
    /// set replace the file's whole list, and a workload replaces the file's boot source.
    pub fn fill_from_file(self, path: &Path) -> anyhow::Result<Self> {
        let file = read(path, &self)?;
        let mut from_file = Self::default();
        from_file.set_boot_source(file.boot_source.unwrap_or_default());
        from_file.update_machine_config(&file.machine_config.unwrap_or_default())?;
        if let Some(section) = file.cpu_config.filter(is_set) {
            from_file.cpu_template = cpu_template::of_section(&section)?;
        }
        if let Some(mmds) = file.mmds_config {
            from_file.set_mmds(mmds);
        }
        if let Some(vsock) = file.vsock {
            from_file.set_vsock(vsock);
        }
        let cpus = self.cpus.or(from_file.cpus);
        if from_file.has_smt && cpus.is_some_and(|cpus| cpus > 1 && !cpus.is_multiple_of(2)) {
            tracing::warn!(
                "config file: machine-config.smt is ignored, since the number of vCPUs is odd"
            );
            from_file.has_smt = false;
        }
        from_file.set_balloon(&file.balloon.unwrap_or_default());
        for drive in file.drives.unwrap_or_default() {
            from_file.add_drive(drive)?;
        }
        for pmem in file.pmem.unwrap_or_default() {
            from_file.add_pmem(pmem)?;
        }
        for interface in file.network_interfaces.unwrap_or_default() {
            from_file.add_interface(interface)?;
        }
        Ok(Self {
            kernel: self.kernel.or(from_file.kernel),
            initrd: self.initrd.or(from_file.initrd),
            command_line: self.command_line.or(from_file.command_line),
            memory: self.memory.or(from_file.memory),
            backing: self.backing.or(from_file.backing),
            cpus,
            has_smt: from_file.has_smt,
            cpu_template: from_file.cpu_template,
            mmds: from_file.mmds,
            vsock: self.vsock.or(from_file.vsock),
            entropy_limit: rate_limit::new(file.entropy.and_then(|entropy| entropy.rate_limiter)),
            reporting: self.reporting.or(from_file.reporting),
            deflate_on_oom: self.deflate_on_oom.or(from_file.deflate_on_oom),
            statistics_interval: self.statistics_interval.or(from_file.statistics_interval),
            balloon_target: self.balloon_target.or(from_file.balloon_target),
            root: self.root.or(from_file.root),
            // `read` has dropped each list that the flags set, so one of each pair is empty.
            disks: [self.disks, from_file.disks].concat(),
            pmem: [self.pmem, from_file.pmem].concat(),
            interfaces: [self.interfaces, from_file.interfaces].concat(),
            ..self
        })
    }
}

/// Reads the config file of `ebb run`. Sections that `flags` overrides are dropped before
/// validation, so they cannot cause an error.
fn read(path: &Path, flags: &ConfigBuilder) -> anyhow::Result<VmConfig> {
    let overrides = [
        ("boot-source", flags.workload.is_some()),
        ("drives", !flags.disks.is_empty()),
        ("pmem", !flags.pmem.is_empty()),
        ("network-interfaces", !flags.interfaces.is_empty()),
        ("vsock", flags.vsock.is_some()),
    ];
    let ignored: Vec<_> = overrides
        .iter()
        .filter(|(_, is_overridden)| *is_overridden)
        .map(|(name, _)| *name)
        .collect();
    read_with(path, &ignored, |mut config| {
        // Some tools write a CID of 0 and an empty path to mean that there is no vsock device.
        config.vsock.take_if(|vsock| vsock.guest_cid == 0 && vsock.uds_path.is_empty());
        check_supported(&config, flags)?;
        Ok(config)
    })
}

/// A key that ebb does not know.
struct UnknownKey {
    /// The key's path, and the known key that was probably meant.
    description: String,
    /// Whether the key's value asks for something, so that ignoring it would be wrong.
    is_enabled: bool,
}

/// The unknown keys of one object. `path` is the prefix for their names, such as `balloon.`.
fn unknown_in<T: Default + Serialize>(
    path: &str,
    object: Option<&T>,
    unknown: fn(&T) -> &Unknown,
) -> Vec<UnknownKey> {
    // The default value serializes with every known key.
    let Ok(Value::Object(known)) = serde_json::to_value(T::default()) else { return Vec::new() };
    let normalize = |key: &str| key.replace(['-', '_'], "").to_ascii_lowercase();
    let keys = object.into_iter().flat_map(unknown).map(|(key, value)| {
        let meant = known.keys().find(|known| normalize(known) == normalize(key));
        let hint = meant.map_or(String::new(), |known| format!(" (did you mean {known}?)"));
        // JSON has no comments, so people write them as keys.
        let is_comment = value.is_string()
            && (key.starts_with(['_', '$', '#', '/'])
                || ["comment", "description"].contains(&key.as_str()));
        // Under a misspelt key, false or 0 may be meant to turn off a setting that is on by
        // default.
        let has_value = match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            other => !other.is_null(),
        };
        let asks_for_something = if meant.is_some() { has_value } else { is_set(value) };
        UnknownKey {
            description: format!("the unknown key {path}{}{hint}", key.escape_debug()),
            is_enabled: !is_comment && asks_for_something,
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

/// Rejects unsupported settings that affect the guest or other guests, and warns about the harmless
/// ones.
fn check_supported(config: &VmConfig, flags: &ConfigBuilder) -> anyhow::Result<()> {
    let mut refused = Vec::new();
    let mut refuse_if = |condition: bool, name: &str| {
        if condition {
            refused.push(name.to_owned());
        }
    };
    let warn_if = |condition: bool, note: &str| {
        if condition {
            tracing::warn!("config file: {note}");
        }
    };
    let has = |setting: &Option<Value>| setting.as_ref().is_some_and(is_set);

    refuse_if(has(&config.memory_hotplug), "memory-hotplug");
    warn_if(
        has(&config.logger),
        "logger is ignored; logs go to standard error, filtered by RUST_LOG",
    );
    warn_if(
        has(&config.metrics),
        "metrics is ignored; use --metrics-addr, or GET /metrics on the socket",
    );

    if let Some(machine) = &config.machine_config {
        warn_if(
            machine.track_dirty_pages == Some(true),
            "machine-config.track_dirty_pages is ignored; ebb takes no Diff snapshots",
        );
        let has_small_pages =
            machine.huge_pages == Some(HugePages::None) && flags.backing.is_none();
        warn_if(
            has_small_pages,
            "machine-config.huge_pages \"None\" makes returned memory slow to reuse; \"Transparent\" or --backing thp is faster",
        );
    }
    if let Some(balloon) = &config.balloon {
        let is_unsafe_to_trim =
            balloon.deflate_on_oom == Some(false) || balloon.stats_polling_interval_s == Some(0);
        warn_if(
            is_unsafe_to_trim,
            "balloon has deflate_on_oom or statistics turned off, so `ebb trim` will refuse this guest",
        );
        warn_if(
            balloon.free_page_hinting == Some(true),
            "balloon.free_page_hinting is ignored; ebb offers free page reporting instead",
        );
        warn_if(
            balloon.free_page_reporting == Some(false),
            "balloon.free_page_reporting is false, so what the guest frees stays with it",
        );
    }
    for (index, drive) in config.drives.iter().flatten().enumerate() {
        refuse_if(has(&drive.socket), &format!("drives[{index}].socket"));
        warn_if(
            drive.io_engine == Some(IoEngine::Async),
            &format!("drives[{index}].io_engine \"Async\" is ignored; each disk has a thread"),
        );
        let can_lose_writes =
            drive.cache_type == Some(CacheType::Unsafe) && drive.is_read_only != Some(true);
        warn_if(
            can_lose_writes,
            &format!(
                "drives[{index}].cache_type \"Unsafe\" loses writes if the host crashes; \"Writeback\" does not"
            ),
        );
    }
    for key in unknown_keys(config) {
        refuse_if(key.is_enabled, &key.description);
        warn_if(!key.is_enabled, &format!("{} asks for nothing, and is ignored", key.description));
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
