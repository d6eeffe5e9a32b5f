//! The errors for Firecracker's requests that come at the wrong time, or ask for an unsupported
//! feature.

use axum::http::Method;

use crate::firecracker::Unsupported;
use crate::http::ApiError;

/// The error for a request that needs a booted VM. Some clients look for the words "not supported
/// before starting".
pub fn too_early(request: &str) -> ApiError {
    ApiError(format!(
        "{request} is not supported before starting the microVM; send InstanceStart first"
    ))
}

/// The error for a request that is valid only before the boot. Some clients look for the words "not
/// supported after starting".
pub fn too_late(request: &str) -> ApiError {
    ApiError(format!("{request} is not supported after starting the microVM"))
}

/// The error for a Firecracker route that ebb does not support, or `None` for any other route.
pub fn unsupported(method: &Method, path: &str) -> Option<ApiError> {
    let feature = match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["hotplug", "memory"] => Unsupported::MemoryHotplug,
        ["balloon", "hinting", ..] => Unsupported::Hinting,
        ["drives" | "pmem" | "network-interfaces", _] if method == Method::DELETE => {
            Unsupported::DeviceHotplug
        }
        _ => return None,
    };
    Some(ApiError(feature.to_string()))
}
