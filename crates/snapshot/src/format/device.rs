//! What identifies a virtio device in a snapshot, and the state that is the device's own.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Names one of a machine's virtio devices, such as `balloon` or `disk/rootfs`. Snapshots store it,
/// so the ID of a kind of device must never change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeviceId(String);

impl DeviceId {
    /// The ID of a kind of device of which a machine has at most one.
    pub fn only(kind: &str) -> Self {
        Self(kind.into())
    }

    /// The ID of the device of that kind which the user calls `name`.
    pub fn named(kind: &str, name: &str) -> Self {
        Self(format!("{kind}/{name}"))
    }

    /// The ID of a disk, and of its image.
    pub fn disk(name: &str) -> Self {
        Self::named("disk", name)
    }

    /// The ID of a pmem device, and of its image.
    pub fn pmem(name: &str) -> Self {
        Self::named("pmem", name)
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_debug().fmt(f)
    }
}

/// What a device saves beyond its transport, as JSON that only that device reads.
///
/// The device keeps a type for this purpose alone: an enum with a variant for each version of its
/// state. So a new device, or a new version of one, needs no new snapshot format.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceState(Box<RawValue>);

impl DeviceState {
    /// Encodes a device's state.
    pub fn encode(state: &impl Serialize) -> anyhow::Result<Self> {
        Ok(Self(serde_json::value::to_raw_value(state)?))
    }

    /// Decodes it again.
    pub fn decode<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        super::parse(self.0.get().as_bytes())
    }
}
