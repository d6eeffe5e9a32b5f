//! Snapshots store each of KVM's structures as its bytes.

use anyhow::anyhow;
use ebb_snapshot::format::KvmBytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub fn to_bytes(structure: &(impl IntoBytes + Immutable)) -> KvmBytes {
    structure.as_bytes().into()
}

pub fn list_to_bytes(structures: &[impl IntoBytes + Immutable]) -> Vec<KvmBytes> {
    structures.iter().map(to_bytes).collect()
}

pub fn from_bytes<T: FromBytes>(bytes: &[u8]) -> anyhow::Result<T> {
    T::read_from_bytes(bytes).map_err(|_| {
        anyhow!("one of KVM's structures has {} bytes in place of {}", bytes.len(), size_of::<T>())
    })
}

pub fn list_from_bytes<T: FromBytes>(list: &[KvmBytes]) -> anyhow::Result<Vec<T>> {
    list.iter().map(|bytes| from_bytes(bytes)).collect()
}
