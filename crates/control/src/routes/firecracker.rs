//! The routes that Firecracker serves for a running guest.

use std::sync::Arc;

use axum::extract::State;
use axum::http::Uri;
use axum::routing::{get, patch, put};
use ebb_api::firecracker::*;
use ebb_machine::Machine;
use ebb_memory::PAGE_SIZE;
use ebb_stats::Tag;
use ebb_units::Size;
use serde_json::{Value, json};
use strum::VariantArray;

use super::{Route, check_id, version};
use crate::Vm;
use crate::config::describe::{self, mib};
use crate::firecracker::Lack;
use crate::http::{DONE, Done, Json, Refusal};

type Shared = State<Arc<Vm>>;

pub const CREATE_SNAPSHOT: &str = "/snapshot/create";
const NO_STATISTICS: &str =
    "statistics were turned off at the start, by a stats_polling_interval_s of 0";

pub fn routes() -> [Route; 12] {
    [
        (
            "GET",
            "/",
            get(async |State(vm): Shared| Json(describe::instance(&vm.config, vm.state()))),
        ),
        ("GET", "/version", get(version)),
        (
            "GET",
            "/machine-config",
            get(async |State(vm): Shared| Json(describe::machine_config(&vm.config))),
        ),
        (
            "GET",
            "/vm/config",
            get(async |State(vm): Shared| Json(describe::vm_config(&vm.current_config()))),
        ),
        ("PUT", "/actions", put(act)),
        ("PATCH", "/vm", patch(set_state)),
        (
            "GET|PATCH",
            "/balloon",
            get(async |State(vm): Shared| Json(describe::balloon(&vm.current_config())))
                .patch(set_balloon),
        ),
        ("GET|PATCH", "/balloon/statistics", get(statistics).patch(set_interval)),
        ("PUT", CREATE_SNAPSHOT, put(create_snapshot)),
        ("PATCH", "/drives/{id}", patch(update_drive)),
        ("PATCH", "/pmem/{id}", patch(update_pmem)),
        ("PATCH", "/network-interfaces/{id}", patch(update_interface)),
    ]
}

async fn act(State(vm): Shared, Json(action): Json<Action>) -> Done {
    match action.action_type {
        ActionType::InstanceStart => return Err(super::refusals::too_late("InstanceStart")),
        ActionType::SendCtrlAltDel => vm.press_ctrl_alt_del(),
        ActionType::FlushMetrics => vm.flush_metrics(),
    }
    DONE
}

async fn create_snapshot(State(vm): Shared, Json(request): Json<CreateSnapshot>) -> Done {
    if request.snapshot_type == Some(SnapshotType::Diff) {
        return Err(Refusal(Lack::DiffSnapshots.to_string()));
    }
    if !vm.may_use_any_file {
        return Err(Refusal(
            "a confined guest of `ebb run` cannot create files; use `ebb snapshot`".into(),
        ));
    }
    vm.in_turn(move |vm| vm.save_to_files(&request.snapshot_path, &request.mem_file_path)).await?;
    DONE
}

async fn update_drive(State(vm): Shared, uri: Uri, Json(update): Json<DriveUpdate>) -> Done {
    check_id(&uri, "drive_id", &update.drive_id)?;
    vm.in_turn(|vm| vm.update_drive(update)).await?;
    DONE
}

/// A read-only image has no I/O to limit.
async fn update_pmem(State(vm): Shared, uri: Uri, Json(update): Json<PmemUpdate>) -> Done {
    check_id(&uri, "id", &update.id)?;
    crate::vm::find_device(
        "pmem device",
        &update.id,
        vm.config.machine.pmem.iter().map(|image| &image.id),
    )?;
    DONE
}

async fn update_interface(
    State(vm): Shared,
    uri: Uri,
    Json(update): Json<InterfaceUpdate>,
) -> Done {
    check_id(&uri, "iface_id", &update.iface_id)?;
    vm.in_turn(move |vm| vm.update_interface(&update)).await?;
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
    vm.change(|settings| settings.balloon_target = bytes);
    DONE
}

async fn statistics(State(vm): Shared) -> Result<Json<Value>, Refusal> {
    if !vm.config.machine.balloon.statistics {
        return Err(Refusal(NO_STATISTICS.into()));
    }
    let figures = vm.blocking(Vm::statistics).await;
    let target = vm.machine.balloon.target();
    let actual = vm.machine.balloon.actual();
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
