//! Replies to Firecracker's requests that come in the wrong state, or ask for what ebb lacks.

use axum::http::Method;

use crate::firecracker::Lack;
use crate::http::Refusal;

// Some clients look for the words "not supported before starting" and "not supported after starting".

pub fn too_early(request: &str) -> Refusal {
    Refusal(format!(
        "{request} is not supported before starting the microVM; send InstanceStart first"
    ))
}

pub fn too_late(request: &str) -> Refusal {
    Refusal(format!("{request} is not supported after starting the microVM"))
}

pub fn unsupported(method: &Method, path: &str) -> Option<Refusal> {
    let lack = match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["mmds", ..] => Lack::Mmds,
        ["cpu-config"] => Lack::CpuTemplates,
        ["hotplug", "memory"] => Lack::MemoryHotplug,
        ["balloon", "hinting", ..] => Lack::Hinting,
        ["drives" | "pmem" | "network-interfaces", _] if method == Method::DELETE => {
            Lack::DeviceHotplug
        }
        _ => return None,
    };
    Some(Refusal(lack.to_string()))
}
