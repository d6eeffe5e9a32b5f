//! The routes that Firecracker serves for a running guest.

use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, patch, put};
use ebb_api::firecracker::*;
use ebb_balloon::Tag;
use ebb_memory::{Backing, PAGE_SIZE};
use ebb_units::Size;
use serde_json::{Value, json};

use super::http::{DONE, Done, Json, Refusal};
use super::{Guest, Route};
use crate::config::Boot;
use crate::machine::Machine;

type Shared = State<Arc<Guest>>;

const STATISTICS: [(&str, Tag); 16] = [
    ("swap_in", Tag::SwapIn),
    ("swap_out", Tag::SwapOut),
    ("major_faults", Tag::MajorFaults),
    ("minor_faults", Tag::MinorFaults),
    ("free_memory", Tag::FreeMemory),
    ("total_memory", Tag::TotalMemory),
    ("available_memory", Tag::AvailableMemory),
    ("disk_caches", Tag::DiskCaches),
    ("hugetlb_allocations", Tag::HugetlbAllocations),
    ("hugetlb_failures", Tag::HugetlbFailures),
    ("oom_kill", Tag::OomKills),
    ("alloc_stall", Tag::AllocationStalls),
    ("async_scan", Tag::AsyncScan),
    ("direct_scan", Tag::DirectScan),
    ("async_reclaim", Tag::AsyncReclaim),
    ("direct_reclaim", Tag::DirectReclaim),
];

const NO_STATISTICS: &str =
    "statistics were turned off at the start, by a stats_polling_interval_s of 0";

pub fn routes() -> [Route; 8] {
    [
        ("GET", "/", get(instance)),
        ("GET", "/version", get(async || Json(json!({ "firecracker_version": VERSION })))),
        ("GET", "/machine-config", get(async |State(guest): Shared| Json(machine_config(&guest)))),
        ("GET", "/vm/config", get(async |State(guest): Shared| Json(vm_config(&guest)))),
        ("PUT", "/actions", put(act)),
        ("PATCH", "/vm", patch(set_state)),
        (
            "GET|PATCH",
            "/balloon",
            get(async |State(guest): Shared| Json(balloon(&guest))).patch(set_balloon),
        ),
        ("GET|PATCH", "/balloon/statistics", get(statistics).patch(set_interval)),
    ]
}

async fn instance(State(guest): Shared) -> Json<Value> {
    let (id, version) = (guest.config.name.to_string(), env!("CARGO_PKG_VERSION"));
    Json(json!({ "app_name": "ebb", "id": id, "state": guest.state(), "vmm_version": version }))
}

fn mib(bytes: u64) -> Option<u32> {
    (bytes >> 20).try_into().ok()
}

fn machine_config(guest: &Guest) -> MachineConfig {
    MachineConfig {
        vcpu_count: Some(guest.config.cpus),
        mem_size_mib: mib(guest.config.memory.size),
        huge_pages: Some(match guest.config.memory.backing {
            Backing::Thp => HugePages::Transparent,
            Backing::Small | Backing::Memfd => HugePages::None,
            Backing::Hugetlb => HugePages::Hugetlb,
        }),
        smt: Some(false),
        track_dirty_pages: Some(false),
        ..MachineConfig::default()
    }
}

fn balloon(guest: &Guest) -> Balloon {
    let offer = guest.config.balloon;
    Balloon {
        amount_mib: mib(guest.operator_target()),
        deflate_on_oom: Some(offer.deflate_on_oom),
        // To a client 0 means that there are none, so those that are fetched on demand show as 1.
        stats_polling_interval_s: Some(
            guest.statistics_interval().unwrap_or(offer.statistics.into()),
        ),
        free_page_hinting: Some(false),
        free_page_reporting: Some(offer.reporting),
        ..Balloon::default()
    }
}

fn vm_config(guest: &Guest) -> VmConfig {
    let config = &guest.config;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let drives = config.disks.iter().enumerate().map(|(index, disk)| {
        let root = config.root.as_ref().filter(|_| index == 0);
        Drive {
            drive_id: Some(disk.id.clone()),
            path_on_host: Some(text(&disk.path)),
            is_root_device: Some(root.is_some()),
            is_read_only: Some(disk.is_read_only),
            partuuid: root.and_then(|root| root.partuuid.clone()),
            cache_type: Some(if disk.offers_flush {
                CacheType::Writeback
            } else {
                CacheType::Unsafe
            }),
            io_engine: Some(IoEngine::Sync),
            discard: (!disk.offers_discard).then_some(false),
            blk_size: disk.block_size,
            topology: disk.topology.clone(),
            ..Drive::default()
        }
    });
    let interfaces = config.interfaces.iter().map(|interface| NetworkInterface {
        iface_id: Some(interface.id.clone()),
        host_dev_name: Some(interface.tap.clone()),
        guest_mac: Some(interface.mac.to_string()),
        mtu: interface.mtu,
        ..NetworkInterface::default()
    });
    let boot_source = match &config.boot {
        Boot::BuiltIn(_) => None,
        Boot::Kernel { kernel, initrd, command_line } => Some(BootSource {
            kernel_image_path: Some(text(kernel)),
            initrd_path: initrd.as_deref().map(text),
            boot_args: Some(command_line.clone()),
            ..BootSource::default()
        }),
    };
    VmConfig {
        entropy: boot_source.is_some().then(Entropy::default),
        boot_source,
        machine_config: Some(machine_config(guest)),
        balloon: Some(balloon(guest)),
        drives: Some(drives.collect()),
        network_interfaces: Some(interfaces.collect()),
        ..VmConfig::default()
    }
}

async fn act(State(guest): Shared, Json(action): Json<Action>) -> Done {
    match action.action_type {
        ActionType::SendCtrlAltDel => guest.machine.press_ctrl_alt_del(),
    }
    DONE
}

async fn set_state(State(guest): Shared, Json(update): Json<VmUpdate>) -> Done {
    guest
        .transition(if update.state == StateChange::Paused {
            Machine::pause
        } else {
            Machine::resume
        })
        .await;
    DONE
}

async fn set_balloon(State(guest): Shared, Json(update): Json<BalloonUpdate>) -> Done {
    let bytes = guest.check_target(Size::mib(update.amount_mib.into()).0)?;
    guest.change(|settings| settings.targets.operator = bytes);
    DONE
}

async fn statistics(State(guest): Shared) -> Result<Json<Value>, Refusal> {
    if !guest.config.balloon.statistics {
        return Err(Refusal(NO_STATISTICS.into()));
    }
    let figures = guest.blocking(Guest::statistics).await;
    let (target, actual) = (guest.machine.balloon.target(), guest.machine.balloon.actual());
    let mut reply = json!({
        "target_pages": target / PAGE_SIZE,
        "actual_pages": actual / PAGE_SIZE,
        "target_mib": mib(target),
        "actual_mib": mib(actual),
    });
    for (name, tag) in STATISTICS {
        // Clients read these as signed, and would fail on a larger one.
        reply[name] = figures.and_then(|figures| i64::try_from(figures.get(tag)?).ok()).into();
    }
    Ok(Json(reply))
}

async fn set_interval(State(guest): Shared, Json(update): Json<StatisticsUpdate>) -> Done {
    match (guest.config.balloon.statistics, update.stats_polling_interval_s) {
        (false, 0) => {}
        (false, _) => return Err(Refusal(NO_STATISTICS.into())),
        (true, 0) => {
            return Err(Refusal(
                "statistics cannot be turned off once the guest has started".into(),
            ));
        }
        (true, seconds) => guest.change(|settings| settings.statistics_interval = Some(seconds)),
    }
    DONE
}
