//! Starts and configures a VMM through Firecracker's API. The VMM is `ebb firecracker` or
//! Firecracker itself.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::api::Api;
use crate::eventually;
use crate::lab::{COMMAND_LINE, Kernel};
use crate::linux::INITRAMFS;
use crate::process::Running;

/// Starts a VMM with its API on `socket`, and waits until that answers.
pub fn start(vmm: &mut Command, socket: &Path) -> (Running, Api) {
    let vmm = Running::start(vmm.arg("--api-sock").arg(socket));
    let api = Api(socket.into());
    eventually(
        "the API",
        || std::os::unix::net::UnixStream::connect(socket).is_ok(),
        |&is_up| is_up,
    );
    (vmm, api)
}

/// The `boot-source` of the built-in guest, whose image is at `image`.
pub fn built_in(image: &Path, workload: &str) -> Value {
    json!({ "kernel_image_path": image, "boot_args": format!("ebb.workload={workload}") })
}

/// The `boot-source` of Debian's kernel in a lab host.
pub fn linux() -> Value {
    json!({ "kernel_image_path": Kernel::Cloud.path(), "initrd_path": INITRAMFS, "boot_args": COMMAND_LINE })
}

/// Sends `InstanceStart`, which must succeed.
#[track_caller]
pub fn boot(api: &Api) {
    api.change("PUT", "/actions", json!({ "action_type": "InstanceStart" }));
}
