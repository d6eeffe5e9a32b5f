//! The parts of the OCI runtime configuration that ebb honours.
//!
//! These types have only those parts. So a field that they lack is one that ebb would ignore, and
//! [`parse`] refuses it, even if it is from a later version of the specification.

mod apparmor;
pub mod devices;
pub mod mounts;
pub mod namespaces;
mod process;
mod resources;
mod seccomp;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ebb_init::pod::Setting;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::process::Process;
pub use self::resources::Resources;

/// Why ebb refuses a field, by the start of its path.
const REASONS: [(&str, &str); 8] = [
    ("hooks", "a hook would run on the host, where the container is not"),
    ("linux.uidMappings", NO_USER_NAMESPACE),
    ("linux.gidMappings", NO_USER_NAMESPACE),
    ("process.selinuxLabel", NO_SELINUX),
    ("selinuxLabel", NO_SELINUX),
    ("linux.mountLabel", NO_SELINUX),
    ("linux.resources.blockIO", "a guest does not have the host's block devices"),
    ("linux.seccomp.listener", "a listener on the host cannot act for a process of the guest"),
];
const NO_SELINUX: &str = "the guest does not have the host's SELinux policy";
const NO_USER_NAMESPACE: &str = "the guest has users of its own, so leave hostUsers at its default";

/// A setting that ebb cannot honour.
#[derive(Debug, thiserror::Error)]
#[error("ebb does not support {setting}: {reason}")]
pub struct Unsupported {
    setting: String,
    reason: &'static str,
}

pub fn unsupported(setting: impl Into<String>, reason: &'static str) -> anyhow::Error {
    Unsupported { setting: setting.into(), reason }.into()
}

/// A bundle's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[serde(rename = "ociVersion")]
    _version: String,
    pub process: Process,
    pub root: Root,
    pub hostname: String,
    pub mounts: Vec<mounts::Mount>,
    annotations: BTreeMap<String, String>,
    pub linux: Linux,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Root {
    pub path: PathBuf,
    pub readonly: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Linux {
    pub cgroups_path: String,
    pub namespaces: Vec<namespaces::Namespace>,
    pub resources: Resources,
    pub devices: Vec<devices::Device>,
    pub seccomp: seccomp::Profile,
    pub rootfs_propagation: String,
    pub masked_paths: Vec<String>,
    pub readonly_paths: Vec<String>,
    sysctl: BTreeMap<String, String>,
}

/// The annotations with which containerd's CRI plugin tells a runtime of the pod.
#[derive(Default, Deserialize)]
pub struct Annotations {
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

impl Annotations {
    /// Reads them from a bundle, whatever else its configuration has.
    pub fn read(bundle: &Path) -> anyhow::Result<Self> {
        Ok(serde_json::from_slice(&read_config(bundle)?)?)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.annotations.get(&format!("io.kubernetes.cri.{name}")).map(String::as_str)
    }

    /// A value that is missing, or is no positive number, gives 0.
    pub fn number(&self, name: &str) -> u64 {
        self.get(name).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Whether the container is the one that holds a pod's namespaces.
    pub fn is_sandbox(&self) -> bool {
        self.get("container-type") == Some("sandbox")
    }

    /// Whether the container joins a pod that has a sandbox.
    pub fn is_member(&self) -> bool {
        self.get("container-type") == Some("container")
    }
}

fn read_config(bundle: &Path) -> anyhow::Result<Vec<u8>> {
    let path = bundle.join("config.json");
    std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))
}

impl Spec {
    pub fn read(bundle: &Path) -> anyhow::Result<(Self, Annotations)> {
        let mut spec: Self = parse(&read_config(bundle)?)?;
        let annotations = std::mem::take(&mut spec.annotations);
        Ok((spec, Annotations { annotations }))
    }
}

impl Linux {
    /// The sysctls, by their paths below `/proc/sys`.
    pub fn sysctls(&self) -> Vec<Setting> {
        // In a name with dots, a slash stands for a dot of the path, as in an interface's name.
        let path = |name: &str| match name.find(['.', '/']).map(|at| name.as_bytes()[at]) {
            Some(b'.') => {
                name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/")
            }
            _ => name.into(),
        };
        self.sysctl.iter().map(|(name, value)| (path(name), value.clone())).collect()
    }
}

/// Parses JSON, and refuses a field that `T` lacks, unless that asks for nothing.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    const INVALID: &str = "the container's configuration is not valid";
    let mut value = serde_json::from_slice(json).context(INVALID)?;
    remove_nulls(&mut value);
    let mut unknown = Vec::new();
    let parsed = serde_ignored::deserialize(&value, |path| unknown.push(path.to_string()));
    let parsed = parsed.context(INVALID)?;
    let is_set = |path: &&String| {
        !value.pointer(&format!("/{}", path.replace('.', "/"))).is_some_and(is_empty)
    };
    let Some(path) = unknown.iter().find(is_set) else { return Ok(parsed) };
    let known = REASONS.iter().find(|(start, _)| path.starts_with(start));
    let reason = known.map_or("it has no counterpart in a guest", |&(_, reason)| reason);
    Err(unsupported(format!("the setting {path:?}"), reason))
}

/// Go writes `null` for a list that is empty.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(fields) => fields.retain(|_, field| {
            remove_nulls(field);
            !field.is_null()
        }),
        _ => {}
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
        other => *other == 0 || *other == false || *other == "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_honoured_or_refused_by_name_unless_it_asks_for_nothing() {
        let refusal =
            |json: &str| parse::<Spec>(json.as_bytes()).err().map(|error| error.to_string());
        let harmless = r#"{"ociVersion": "1", "mounts": null, "hooks": {"prestart": []},
            "linux": {"resources": {"blockIO": {"weight": 0}, "memory": {"disableOOMKiller": false}}}}"#;
        assert_eq!(refusal(harmless), None);
        for (json, words) in [
            (
                r#"{"hooks": {"prestart": [{"path": "/a"}]}}"#,
                "\"hooks\": a hook would run on the host",
            ),
            (r#"{"linux": {"uidMappings": [{"size": 1}]}}"#, "hostUsers"),
            (r#"{"mounts": [{}, {"gidMappings": [{}]}]}"#, "\"mounts.1.gidMappings\""),
            (r#"{"process": {"user": {"new.field": 1}}}"#, "\"process.user.new.field\""),
        ] {
            assert!(refusal(json).unwrap().contains(words), "{:?}", refusal(json));
        }
    }

    #[test]
    fn a_sysctl_is_named_with_dots_or_with_slashes() {
        let json = br#"{"sysctl": {"net.ipv4.conf.eth0/1.forwarding": "1", "net/ipv4/conf/eth0.2/forwarding": "0"}}"#;
        let paths: Vec<_> =
            parse::<Linux>(json).unwrap().sysctls().into_iter().map(|(path, _)| path).collect();
        assert_eq!(paths, ["net/ipv4/conf/eth0.1/forwarding", "net/ipv4/conf/eth0.2/forwarding"]);
    }
}
