//! Firecracker's JSON: the bodies of the routes that ebb shares with it, and its configuration
//! file.
//!
//! The field names are Firecracker's. Fields of type `Value` are settings that ebb does not
//! support, or that only `ebb firecracker` does. `null` is the same as an omitted
//! field.

#![expect(missing_docs, reason = "Firecracker's API description documents each field")]

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// The keys of an object that ebb does not know, with their values.
pub type Unknown = serde_json::Map<String, Value>;

/// The Firecracker release whose API these types follow.
pub const VERSION: &str = "1.17.0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Running,
    Paused,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    pub fault_message: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VmUpdate {
    pub state: StateChange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StateChange {
    Paused,
    Resumed,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub action_type: ActionType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ActionType {
    InstanceStart,
    SendCtrlAltDel,
    FlushMetrics,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BalloonUpdate {
    pub amount_mib: u32,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatisticsUpdate {
    pub stats_polling_interval_s: u16,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveUpdate {
    pub drive_id: String,
    pub path_on_host: Option<String>,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PmemUpdate {
    pub id: String,
    pub rate_limiter: Option<RateLimiter>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InterfaceUpdate {
    pub iface_id: String,
    pub rx_rate_limiter: Option<RateLimiter>,
    pub tx_rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct RateLimiter {
    pub bandwidth: Option<TokenBucket>,
    pub ops: Option<TokenBucket>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct TokenBucket {
    pub size: u64,
    pub one_time_burst: Option<u64>,
    /// In milliseconds.
    pub refill_time: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct Vsock {
    pub vsock_id: Option<String>,
    pub guest_cid: u32,
    pub uds_path: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct MmdsConfig {
    pub version: Option<MmdsVersion>,
    pub network_interfaces: Vec<String>,
    pub ipv4_address: Option<Ipv4Addr>,
    pub imds_compat: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MmdsVersion {
    V1,
    V2,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct CpuConfig {
    pub kvm_capabilities: Option<Vec<String>>,
    pub cpuid_modifiers: Option<Vec<LeafModifier>>,
    pub msr_modifiers: Option<Vec<MsrModifier>>,
}

#[derive(Debug, Deserialize)]
pub struct LeafModifier {
    pub leaf: String,
    pub subleaf: String,
    pub flags: u32,
    pub modifiers: Vec<RegisterModifier>,
}

#[derive(Debug, Deserialize)]
pub struct RegisterModifier {
    pub register: CpuidRegister,
    pub bitmap: String,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuidRegister {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

#[derive(Debug, Deserialize)]
pub struct MsrModifier {
    pub addr: String,
    pub bitmap: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateSnapshot {
    pub snapshot_type: Option<SnapshotType>,
    pub snapshot_path: PathBuf,
    pub mem_file_path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum SnapshotType {
    Full,
    Diff,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoadSnapshot {
    pub snapshot_path: PathBuf,
    pub mem_file_path: Option<PathBuf>,
    pub mem_backend: Option<MemoryBackend>,
    pub resume_vm: Option<bool>,
    pub network_overrides: Option<Vec<NetworkOverride>>,
    pub vsock_override: Option<VsockOverride>,
    pub clock_realtime: Option<bool>,
    pub huge_pages: Option<ClonePages>,
    pub track_dirty_pages: Option<bool>,
    pub enable_diff_snapshots: Option<bool>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    pub backend_type: BackendType,
    pub backend_path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum BackendType {
    File,
    Uffd,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkOverride {
    pub iface_id: String,
    pub host_dev_name: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VsockOverride {
    pub uds_path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum ClonePages {
    Snapshot,
    None,
    Transparent,
    #[serde(rename = "2M")]
    Hugetlb,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Serial {
    pub serial_out_path: Option<PathBuf>,
    pub rate_limiter: Option<TokenBucket>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct Logger {
    pub log_path: Option<PathBuf>,
    pub level: Option<String>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
    pub module: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Metrics {
    pub metrics_path: PathBuf,
    pub emit_id: Option<bool>,
    pub properties: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", expecting = "a JSON object")]
pub struct VmConfig {
    pub boot_source: Option<BootSource>,
    pub machine_config: Option<MachineConfig>,
    pub balloon: Option<Balloon>,
    pub drives: Option<Vec<Drive>>,
    pub network_interfaces: Option<Vec<NetworkInterface>>,
    pub entropy: Option<Entropy>,
    /// A [`CpuConfig`], or the path of a file that has one.
    pub cpu_config: Option<Value>,
    pub logger: Option<Value>,
    pub metrics: Option<Value>,
    pub memory_hotplug: Option<Value>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub mmds_config: Option<MmdsConfig>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub pmem: Option<Vec<Pmem>>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub vsock: Option<Vsock>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct BootSource {
    pub kernel_image_path: Option<String>,
    pub initrd_path: Option<String>,
    pub boot_args: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct MachineConfig {
    pub vcpu_count: Option<u8>,
    pub mem_size_mib: Option<u32>,
    pub huge_pages: Option<HugePages>,
    /// Config files for Firecracker before 1.0 call this `ht_enabled`.
    #[serde(alias = "ht_enabled")]
    pub smt: Option<bool>,
    pub track_dirty_pages: Option<bool>,
    pub cpu_template: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HugePages {
    None,
    Transparent,
    #[serde(rename = "2M")]
    Hugetlb,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Balloon {
    pub amount_mib: Option<u32>,
    pub deflate_on_oom: Option<bool>,
    pub stats_polling_interval_s: Option<u16>,
    pub free_page_hinting: Option<bool>,
    pub free_page_reporting: Option<bool>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Drive {
    pub drive_id: Option<String>,
    pub path_on_host: Option<String>,
    pub is_root_device: Option<bool>,
    pub is_read_only: Option<bool>,
    pub partuuid: Option<String>,
    pub cache_type: Option<CacheType>,
    pub io_engine: Option<IoEngine>,
    pub discard: Option<bool>,
    pub blk_size: Option<u32>,
    pub topology: Option<Topology>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub rate_limiter: Option<RateLimiter>,
    pub socket: Option<Value>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Pmem {
    pub id: Option<String>,
    pub path_on_host: Option<String>,
    pub root_device: Option<bool>,
    pub read_only: Option<bool>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub rate_limiter: Option<RateLimiter>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Deserialises a `T`. A value that tools write to disable the setting becomes `None`; see
/// [`is_set`].
fn or_disabled<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    input: D,
) -> Result<Option<T>, D::Error> {
    let value = Value::deserialize(input)?;
    match Option::<T>::deserialize(&value) {
        Err(_) if !is_set(&value) => Ok(None),
        outcome => outcome.map_err(serde::de::Error::custom),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Topology {
    pub physical_block_exp: Option<u8>,
    pub alignment_offset: Option<u8>,
    pub min_io_size: Option<u16>,
    pub opt_io_size: Option<u32>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheType {
    Unsafe,
    Writeback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IoEngine {
    Sync,
    Async,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct NetworkInterface {
    pub iface_id: Option<String>,
    pub host_dev_name: Option<String>,
    pub guest_mac: Option<String>,
    pub mtu: Option<u16>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub rx_rate_limiter: Option<RateLimiter>,
    #[serde(default, deserialize_with = "or_disabled")]
    pub tx_rate_limiter: Option<RateLimiter>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Entropy {
    #[serde(default, deserialize_with = "or_disabled")]
    pub rate_limiter: Option<RateLimiter>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

const TOKEN_BUCKET_KEYS: [&str; 3] = ["size", "refill_time", "one_time_burst"];

/// Whether a setting is enabled. To disable one, tools write null, false, 0, an empty string, list
/// or object, or a token bucket of size 0.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => items.iter().any(is_set),
        Value::Object(fields) => {
            let is_bucket = fields.keys().all(|key| TOKEN_BUCKET_KEYS.contains(&key.as_str()));
            !(is_bucket && fields.get("size") == Some(&0.into())) && fields.values().any(is_set)
        }
    }
}
