//! What a guest of another VMM lacks, and the setting that would fix it, for `ebb doctor`.

use ebb_api::{Missing, VmmKind};

use super::client::Reading;

/// Why none of a guest's RAM can be taken from it.
#[derive(Clone, Copy)]
pub(super) enum Pinned {
    Passthrough,
    Locked,
    Hugetlb,
}

const LIBVIRT_BALLOON: &str =
    "<memballoon model='virtio' autodeflate='on' freePageReporting='on'/>";
const QEMU_BALLOON: &str = "-device virtio-balloon,deflate-on-oom=on,free-page-reporting=on";
const FIRECRACKER_BALLOON: &str = r#""balloon": {"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 10, "free_page_reporting": true}"#;
const CLOUD_HYPERVISOR_BALLOON: &str = "--balloon size=0,deflate_on_oom=on,free_page_reporting=on";

/// The names that the VMMs have for one of a balloon's settings.
struct Setting {
    libvirt: &'static str,
    qemu: &'static str,
    /// The name in Firecracker and in Cloud Hypervisor.
    others: &'static str,
}

const REPORTING: Setting = Setting {
    libvirt: "freePageReporting",
    qemu: "free-page-reporting",
    others: "free_page_reporting",
};
const DEFLATE_ON_OOM: Setting =
    Setting { libvirt: "autodeflate", qemu: "deflate-on-oom", others: "deflate_on_oom" };

/// The remedy for a guest that has no balloon.
fn add_balloon(vmm: VmmKind) -> String {
    match vmm {
        // A domain without a balloon has this element too, with the model `none`.
        VmmKind::Libvirt => {
            format!("replace the <memballoon> in its XML with {LIBVIRT_BALLOON}, and start it anew")
        }
        VmmKind::Qemu => format!(
            "start it with {QEMU_BALLOON}; in Proxmox VE, remove `balloon: 0` from its configuration instead"
        ),
        VmmKind::Firecracker => format!("start it with {FIRECRACKER_BALLOON}"),
        VmmKind::CloudHypervisor => format!("start it with {CLOUD_HYPERVISOR_BALLOON}"),
    }
}

/// The remedy for a balloon that lacks a setting. It must change the balloon that the guest has,
/// because no VMM starts with two.
fn turn_on(vmm: VmmKind, Setting { libvirt, qemu, others }: Setting) -> String {
    match vmm {
        VmmKind::Libvirt => {
            format!("set {libvirt}='on' on the <memballoon> in its XML, and start it anew")
        }
        // Proxmox VE writes the balloon's `-device` itself, and only lets a user add arguments.
        VmmKind::Qemu => format!(
            "set {qemu}=on on its balloon, and start it anew; in Proxmox VE, add `-global virtio-balloon-device.{qemu}=on` to `args:` in its configuration"
        ),
        VmmKind::Firecracker => format!(r#"set "{others}": true in its balloon, and boot it anew"#),
        VmmKind::CloudHypervisor => format!("set {others}=on in its --balloon, and start it anew"),
    }
}

/// Lists what a guest lacks, each with its effect and its remedy.
pub(super) fn missing(
    vmm: VmmKind,
    reading: &Reading,
    pinned: Option<Pinned>,
    has_own_cgroup: bool,
) -> Vec<Missing> {
    let mut missing = Vec::new();
    let mut add = |effect: &str, remedy: &str| {
        missing.push(Missing { effect: effect.into(), remedy: remedy.into() })
    };
    match reading.balloon {
        None => add(
            "it has no balloon, so it reports no free memory and is not trimmed",
            &add_balloon(vmm),
        ),
        Some(balloon) => {
            let offered = balloon.offered;
            if !offered.reporting {
                add(
                    "free page reporting is off, so the host keeps what it frees",
                    &turn_on(vmm, REPORTING),
                );
            }
            if !offered.deflate_on_oom && vmm != VmmKind::CloudHypervisor {
                add(
                    "its balloon does not deflate on OOM, so it is not trimmed",
                    &turn_on(vmm, DEFLATE_ON_OOM),
                );
            }
            if offered.deflate_on_oom && !balloon.in_use().deflate_on_oom {
                add(
                    "its balloon driver does not deflate on OOM, as on Windows, so it is not trimmed",
                    "no setting changes that, so give the host swap, to which its idle memory then goes",
                );
            }
            let effect = "its balloon has no statistics, so it is not trimmed";
            match (balloon.statistics_period, vmm) {
                (None, VmmKind::CloudHypervisor) => add(
                    effect,
                    "Cloud Hypervisor has none, so give the host swap, to which its cache then goes",
                ),
                (None, VmmKind::Libvirt) => add(
                    "it has a memory device that is no DIMM, so it is not trimmed",
                    "remove that <memory> device from its XML",
                ),
                (None, _) => add(
                    effect,
                    r#"set "stats_polling_interval_s": 10 in its balloon, and boot it anew"#,
                ),
                (Some(_), _) if balloon.statistics.is_none() => add(
                    "it has given no statistics, so it is not trimmed",
                    "run `modprobe virtio_balloon` in the guest",
                ),
                (Some(_), _) => {}
            }
        }
    }
    match (pinned, vmm) {
        (None, _) => {}
        (Some(Pinned::Passthrough), _) => add(
            "a device is passed through to it, so none of its memory can be taken",
            "remove the device, or set `exclude = true` for it in the config file",
        ),
        (Some(Pinned::Locked), _) => add(
            "its memory is locked, so none can be taken",
            if vmm == VmmKind::Libvirt {
                "remove <locked/> from its XML, and start it anew"
            } else {
                "start it without locking its memory, which in QEMU is -overcommit mem-lock=off"
            },
        ),
        (Some(Pinned::Hugetlb), _) => add(
            "its memory is on hugetlb pages, so none can be taken",
            "start it on ordinary or transparent huge pages",
        ),
    }
    if !has_own_cgroup {
        let remedy = match vmm {
            VmmKind::Libvirt => {
                "use qemu:///system, with \"memory\" among the cgroup_controllers of /etc/libvirt/qemu.conf"
            }
            VmmKind::Firecracker => {
                "start it with `systemd-run --scope`, or give the jailer --cgroup-version 2 --cgroup memory.max=max"
            }
            _ => "start it with `systemd-run --scope`, or from a systemd unit of its own",
        };
        add("it shares its cgroup, so it is not offloaded or protected", remedy);
    }
    missing
}
