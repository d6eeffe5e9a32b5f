//! Debian's containerd in a lab host.

use crate::lab::Lab;

/// The modules that containerd needs, and those that join a guest to its pod's network.
pub const MODULES: [&str; 7] =
    ["overlay", "veth", "bridge", "tun", "sch_ingress", "cls_u32", "act_mirred"];

/// Gives a lab host containerd, `ctr`, and [`MODULES`] for it to load.
pub fn provide(lab: &mut Lab) {
    lab.root.add_modules(&MODULES);
    for program in ["usr/bin/containerd", "usr/bin/ctr"] {
        lab.root.add_packaged("docker", program);
    }
}
