//! What a guest of another VMM lacks, and the line that would give it that.

use ebb_api::{Missing, VmmKind};

use super::monitor::Reading;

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
    let balloon_line = match vmm {
        VmmKind::Libvirt => format!("put {LIBVIRT_BALLOON} in its XML, and start it anew"),
        VmmKind::Qemu => format!("start it with {QEMU_BALLOON}"),
        VmmKind::Firecracker => format!("start it with {FIRECRACKER_BALLOON}"),
        VmmKind::CloudHypervisor => format!("start it with {CLOUD_HYPERVISOR_BALLOON}"),
    };
    match reading.balloon {
        None => {
            add("it has no balloon, so it reports no free memory and is not trimmed", &balloon_line)
        }
        Some(balloon) => {
            if !balloon.has_reporting {
                add("free page reporting is off, so the host keeps what it frees", &balloon_line);
            }
            if !balloon.has_deflate_on_oom && vmm != VmmKind::CloudHypervisor {
                add("its balloon does not deflate on OOM, so it is not trimmed", &balloon_line);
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
                (None, _) => add(effect, &balloon_line),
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
