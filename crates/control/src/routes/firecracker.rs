//! The routes that Firecracker serves for a running guest.

use std::path::Path;
use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, patch, put};
use ebb_api::firecracker::*;
use ebb_memory::{Backing, PAGE_SIZE};
use ebb_stats::Tag;
use ebb_units::Size;
use serde_json::{Value, json};
use strum::VariantArray;

use super::Route;
use crate::Vm;
use crate::http::{DONE, Done, Json, Refusal};
use ebb_machine::Machine;
use ebb_machine::{Boot, Root};

type Shared = State<Arc<Vm>>;

const NO_STATISTICS: &str =
    "statistics were turned off at the start, by a stats_polling_interval_s of 0";

pub fn routes() -> [Route; 8] {
    [
        ("GET", "/", get(instance)),
        ("GET", "/version", get(async || Json(json!({ "firecracker_version": VERSION })))),
        ("GET", "/machine-config", get(async |State(vm): Shared| Json(machine_config(&vm)))),
        ("GET", "/vm/config", get(async |State(vm): Shared| Json(vm_config(&vm)))),
        ("PUT", "/actions", put(act)),
        ("PATCH", "/vm", patch(set_state)),
        (
            "GET|PATCH",
            "/balloon",
            get(async |State(vm): Shared| Json(balloon(&vm))).patch(set_balloon),
        ),
        ("GET|PATCH", "/balloon/statistics", get(statistics).patch(set_interval)),
    ]
}

async fn instance(State(vm): Shared) -> Json<Value> {
    let (id, version) = (vm.config.name.to_string(), env!("CARGO_PKG_VERSION"));
    Json(json!({ "app_name": "ebb", "id": id, "state": vm.state(), "vmm_version": version }))
}

fn mib(bytes: u64) -> Option<u32> {
    (bytes >> 20).try_into().ok()
}

fn machine_config(vm: &Vm) -> MachineConfig {
    MachineConfig {
        vcpu_count: Some(vm.config.machine.cpus),
        mem_size_mib: mib(vm.config.machine.memory.size),
        huge_pages: Some(match vm.config.machine.memory.backing {
            Backing::Thp => HugePages::Transparent,
            Backing::Small | Backing::Memfd => HugePages::None,
            Backing::Hugetlb => HugePages::Hugetlb,
        }),
        smt: Some(false),
        track_dirty_pages: Some(false),
        ..MachineConfig::default()
    }
}

fn balloon(vm: &Vm) -> Balloon {
    let offer = vm.config.machine.balloon;
    Balloon {
        amount_mib: mib(vm.operator_target()),
        deflate_on_oom: Some(offer.deflate_on_oom),
        // Clients read 0 as "statistics are off", so on-demand statistics are reported as an interval of 1.
        stats_polling_interval_s: Some(vm.statistics_interval().unwrap_or(offer.statistics.into())),
        free_page_hinting: Some(false),
        free_page_reporting: Some(offer.reporting),
        ..Balloon::default()
    }
}

fn vm_config(vm: &Vm) -> VmConfig {
    let config = &vm.config.machine;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let drives = config.disks.iter().enumerate().map(|(index, disk)| {
        let root = match &config.root {
            Some(Root::Disk { partuuid }) if index == 0 => Some(partuuid),
            _ => None,
        };
        Drive {
            drive_id: Some(disk.id.clone()),
            path_on_host: Some(text(&disk.path)),
            is_root_device: Some(root.is_some()),
            is_read_only: Some(disk.is_read_only),
            partuuid: root.cloned().flatten(),
            cache_type: Some(if disk.offers_flush {
                CacheType::Writeback
            } else {
                CacheType::Unsafe
            }),
            io_engine: Some(IoEngine::Sync),
            discard: (!disk.offers_discard).then_some(false),
            blk_size: disk.block_size,
            topology: disk.topology.map(|topology| Topology {
                physical_block_exp: Some(topology.physical_block_exp),
                alignment_offset: Some(topology.alignment_offset),
                min_io_size: Some(topology.min_io_size),
                opt_io_size: Some(topology.opt_io_size),
                ..Topology::default()
            }),
            ..Drive::default()
        }
    });
    let pmem = config.pmem.iter().enumerate().map(|(index, image)| Pmem {
        id: Some(image.id.clone()),
        path_on_host: Some(text(&image.path)),
        root_device: Some(index == 0 && config.root == Some(Root::Pmem)),
        read_only: Some(true),
        ..Pmem::default()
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
        machine_config: Some(machine_config(vm)),
        balloon: Some(balloon(vm)),
        drives: Some(drives.collect()),
        pmem: (!config.pmem.is_empty()).then(|| pmem.collect()),
        network_interfaces: Some(interfaces.collect()),
        ..VmConfig::default()
    }
}

async fn act(State(vm): Shared, Json(action): Json<Action>) -> Done {
    match action.action_type {
        ActionType::SendCtrlAltDel => vm.machine.press_ctrl_alt_del(),
    }
    DONE
}

async fn set_state(State(vm): Shared, Json(update): Json<VmUpdate>) -> Done {
    vm.transition(if update.state == StateChange::Paused {
        Machine::pause
    } else {
        Machine::resume
    })
    .await;
    DONE
}

async fn set_balloon(State(vm): Shared, Json(update): Json<BalloonUpdate>) -> Done {
    let bytes = vm.check_target(Size::mib(update.amount_mib.into()).0)?;
    vm.change(|settings| settings.targets.operator = bytes);
    DONE
}

async fn statistics(State(vm): Shared) -> Result<Json<Value>, Refusal> {
    if !vm.config.machine.balloon.statistics {
        return Err(Refusal(NO_STATISTICS.into()));
    }
    let figures = vm.blocking(Vm::statistics).await;
    let (target, actual) = (vm.machine.balloon.target(), vm.machine.balloon.actual());
    let mut reply = json!({
        "target_pages": target / PAGE_SIZE,
        "actual_pages": actual / PAGE_SIZE,
        "target_mib": mib(target),
        "actual_mib": mib(actual),
    });
    for &tag in Tag::VARIANTS {
        // Clients parse these as `i64`, and would fail on a larger value.
        reply[<&str>::from(tag)] =
            figures.and_then(|figures| i64::try_from(figures.get(tag)?).ok()).into();
    }
    Ok(Json(reply))
}

async fn set_interval(State(vm): Shared, Json(update): Json<StatisticsUpdate>) -> Done {
    match (vm.config.machine.balloon.statistics, update.stats_polling_interval_s) {
        (false, 0) => {}
        (false, _) => return Err(Refusal(NO_STATISTICS.into())),
        (true, 0) => {
            return Err(Refusal(
                "statistics cannot be turned off once the guest has started".into(),
            ));
        }
        (true, seconds) => vm.change(|settings| settings.statistics_interval = Some(seconds)),
    }
    DONE
}
