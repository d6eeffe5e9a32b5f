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
use crate::confine::Reach;
use crate::firecracker::Unsupported;
use crate::http::{ApiError, EmptyReply, Json, NO_CONTENT};

type Shared = State<Arc<Vm>>;

pub const CREATE_SNAPSHOT: &str = "/snapshot/create";
const NO_STATISTICS: &str =
    "statistics were turned off at the start, by a stats_polling_interval_s of 0";

pub fn routes() -> [Route; 13] {
    [
        Route::new("GET", "/", get(instance)),
        Route::new("GET", "/version", get(version)),
        Route::new("GET", "/machine-config", get(machine_config)),
        Route::new("GET", "/vm/config", get(vm_config)),
        Route::new("PUT", "/actions", put(perform_action)),
        Route::new("PATCH", "/vm", patch(set_state)),
        Route::new("GET|PATCH", "/balloon", get(balloon).patch(set_balloon)),
        Route::new("GET|PATCH", "/balloon/statistics", get(statistics).patch(set_interval)),
        super::mmds::route(|vm: &Vm| &vm.machine.metadata),
        Route::new("PUT", CREATE_SNAPSHOT, put(create_snapshot)),
        Route::new("PATCH", "/drives/{id}", patch(update_drive)),
        Route::new("PATCH", "/pmem/{id}", patch(update_pmem)),
        Route::new("PATCH", "/network-interfaces/{id}", patch(update_interface)),
    ]
}

async fn instance(State(vm): Shared) -> Json<Value> {
    Json(describe::instance(&vm.config, vm.state()))
}

async fn machine_config(State(vm): Shared) -> Json<MachineConfig> {
    Json(describe::machine_config(&vm.config))
}

async fn vm_config(State(vm): Shared) -> Json<VmConfig> {
    Json(describe::vm_config(&vm.current_config()))
}

async fn balloon(State(vm): Shared) -> Json<Balloon> {
    Json(describe::balloon(&vm.current_config()))
}

async fn perform_action(State(vm): Shared, Json(action): Json<Action>) -> EmptyReply {
    match action.action_type {
        ActionType::InstanceStart => return Err(super::errors::too_late("InstanceStart")),
        ActionType::SendCtrlAltDel => vm.press_ctrl_alt_del(),
        ActionType::FlushMetrics => vm.flush_metrics(),
    }
    NO_CONTENT
}

async fn create_snapshot(State(vm): Shared, Json(request): Json<CreateSnapshot>) -> EmptyReply {
    if request.snapshot_type == Some(SnapshotType::Diff) {
        return Err(ApiError(Unsupported::DiffSnapshots.to_string()));
    }
    if matches!(vm.reach, Reach::OwnFiles) {
        return Err(ApiError(
            "a confined guest of `ebb run` cannot create files; use `ebb snapshot`".into(),
        ));
    }
    let save = move |vm: &Vm| {
        let outcome = vm.save_to_files(&request.snapshot_path, &request.mem_file_path);
        outcome.map_err(|error| vm.reach.explain(error))
    };
    vm.run_exclusive(save).await?;
    NO_CONTENT
}

async fn update_drive(State(vm): Shared, uri: Uri, Json(update): Json<DriveUpdate>) -> EmptyReply {
    check_id(&uri, "drive_id", &update.drive_id)?;
    vm.run_exclusive(|vm| vm.update_drive(update)).await?;
    NO_CONTENT
}

/// Only validates the request, since a read-only image has no I/O to limit.
async fn update_pmem(State(vm): Shared, uri: Uri, Json(update): Json<PmemUpdate>) -> EmptyReply {
    check_id(&uri, "id", &update.id)?;
    crate::vm::find_device(
        "pmem device",
        &update.id,
        vm.config.machine.pmem.iter().map(|image| &image.id),
    )?;
    NO_CONTENT
}

async fn update_interface(
    State(vm): Shared,
    uri: Uri,
    Json(update): Json<InterfaceUpdate>,
) -> EmptyReply {
    check_id(&uri, "iface_id", &update.iface_id)?;
    vm.run_exclusive(move |vm| vm.update_interface(&update)).await?;
    NO_CONTENT
}

async fn set_state(State(vm): Shared, Json(update): Json<VmUpdate>) -> EmptyReply {
    let change = if update.state == StateChange::Paused { Machine::pause } else { Machine::resume };
    vm.change_run_state(change).await;
    NO_CONTENT
}

async fn set_balloon(State(vm): Shared, Json(update): Json<BalloonUpdate>) -> EmptyReply {
    let bytes = vm.check_balloon_target(Size::mib(update.amount_mib.into()).0)?;
    vm.change_settings(|settings| settings.balloon_target = bytes);
    NO_CONTENT
}

async fn statistics(State(vm): Shared) -> Result<Json<Value>, ApiError> {
    if !vm.config.machine.balloon.statistics {
        return Err(ApiError(NO_STATISTICS.into()));
    }
    let stats = vm.blocking(Vm::statistics).await;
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
            stats.and_then(|stats| i64::try_from(stats.get(tag)?).ok()).into();
    }
    Ok(Json(reply))
}

async fn set_interval(State(vm): Shared, Json(update): Json<StatisticsUpdate>) -> EmptyReply {
    match (vm.config.machine.balloon.statistics, update.stats_polling_interval_s) {
        (false, 0) => {}
        (false, _) => return Err(ApiError(NO_STATISTICS.into())),
        (true, 0) => {
            return Err(ApiError(
                "statistics cannot be turned off once the guest has started".into(),
            ));
        }
        (true, seconds) => {
            vm.change_settings(|settings| settings.statistics_interval = Some(seconds))
        }
    }
    NO_CONTENT
}
