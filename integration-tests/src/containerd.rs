//! containerd in a lab host: Debian's, or the one in the folder `$EBB_TEST_CONTAINERD`.

use std::path::Path;

use crate::lab::Lab;

/// The modules that containerd needs, and those that join a guest to its pod's network.
pub const MODULES: [&str; 7] =
    ["overlay", "veth", "bridge", "tun", "sch_ingress", "cls_u32", "act_mirred"];

/// Gives a lab host containerd, `ctr`, runc's shim, and [`MODULES`] for it to load.
pub fn provide(lab: &mut Lab) {
    lab.root.add_modules(&MODULES);
    for name in ["containerd", "ctr", "containerd-shim-runc-v2"] {
        let path = format!("usr/bin/{name}");
        match std::env::var_os("EBB_TEST_CONTAINERD") {
            Some(folder) => {
                lab.root.add_program(&format!("/{path}"), &Path::new(&folder).join(name))
            }
            None => lab.root.add_packaged("docker", &path),
        }
    }
}
