//! The routes that Firecracker serves before the boot.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, put};
use ebb_api::firecracker::{Action, ActionType, Drive, LoadSnapshot, NetworkInterface, Pmem};
use ebb_network::mmds::Store;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc, oneshot};

use super::errors::{too_early, too_late};
use super::{Route, check_id, version};
use crate::Config;
use crate::config::describe;
use crate::firecracker::Setup;
use crate::http::{ApiError, EmptyReply, Json, NO_CONTENT, discard_body};

/// An `InstanceStart`, or a request to load a snapshot.
pub struct StartRequest {
    pub snapshot: Option<LoadSnapshot>,
    pub reply: oneshot::Sender<Result<(), ApiError>>,
}

/// The state of an API socket that is opened before the boot.
pub struct PreBootApi {
    /// The settings so far. They are locked during the boot, and are `None` after it.
    pub setup: Mutex<Option<Setup>>,
    /// The data of MMDS.
    pub metadata: Store,
    /// Passes start requests to the [`Launcher`](crate::firecracker::Launcher).
    pub starts: mpsc::Sender<StartRequest>,
    /// The router of the booted VM, which serves every request once it is set.
    pub booted: OnceLock<Router>,
    /// Whether a termination signal has arrived. Such a signal ends Firecracker at once, so a
    /// client expects its next request to fail.
    pub is_ending: Arc<AtomicBool>,
}

type Shared = State<Arc<PreBootApi>>;

impl PreBootApi {
    /// Makes the router for the API socket. Clients keep one connection open across the boot, so it
    /// chooses between the pre-boot and the post-boot routes for each request.
    pub fn router(self: Arc<Self>) -> Router {
        let before = super::router(routes(), &super::after_boot(), too_early, Arc::clone(&self));
        Router::new().fallback(async move |request: Request| {
            // Wait for any boot that is in progress.
            drop(self.setup.lock().await);
            if self.is_ending.load(SeqCst) {
                discard_body(request).await;
                return Ok(ApiError("the VMM is shutting down".into()).into_response());
            }
            let router = self.booted.get().unwrap_or(&before).clone();
            TowerToHyperService::new(router).call(request).await
        })
    }

    /// Calls `action` on the settings, or fails if the VM has been booted.
    async fn with_setup<T>(
        &self,
        action: impl FnOnce(&mut Setup) -> anyhow::Result<T>,
    ) -> Result<T, ApiError> {
        let mut setup = self.setup.lock().await;
        let setup = setup.as_mut().ok_or_else(|| too_late("that request"))?;
        Ok(action(setup)?)
    }
}

/// Makes a `GET` handler that replies with a part of the configuration.
fn show<T: Serialize + 'static>(describe: fn(&Config) -> T) -> MethodRouter<Arc<PreBootApi>> {
    get(async move |State(api): Shared| -> Response {
        api.with_setup(|setup| Ok(Json(describe(&setup.config()?)))).await.into_response()
    })
}

async fn change<T>(
    api: &PreBootApi,
    body: T,
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> EmptyReply {
    api.with_setup(|setup| apply(setup, body)).await?;
    NO_CONTENT
}

/// Makes a `PUT` handler that passes its body to `apply`.
fn set<T: DeserializeOwned + Send + 'static>(
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> MethodRouter<Arc<PreBootApi>> {
    put(async move |State(api): Shared, Json(body): Json<T>| change(&api, body, apply).await)
}

/// Like [`set`], for a device whose `field` must repeat the end of the path.
fn set_by_id<T: DeserializeOwned + Send + 'static>(
    field: &'static str,
    id: fn(&T) -> &Option<String>,
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> MethodRouter<Arc<PreBootApi>> {
    put(async move |State(api): Shared, uri: Uri, Json(body): Json<T>| {
        if let Some(id) = id(&body) {
            check_id(&uri, field, id)?;
        }
        change(&api, body, apply).await
    })
}

pub fn routes() -> Vec<Route<PreBootApi>> {
    let update = async |State(api): Shared, Json(body)| {
        change(&api, body, Setup::update_machine_config).await
    };
    vec![
        Route::new("GET", "/", show(|config| describe::instance(config, "Not started"))),
        Route::new("GET", "/version", get(version)),
        Route::new("GET", "/vm/config", show(describe::vm_config)),
        Route::new(
            "GET|PUT|PATCH",
            "/machine-config",
            show(describe::machine_config).merge(set(Setup::set_machine_config)).patch(update),
        ),
        Route::new("PUT", "/boot-source", set(Setup::set_boot_source)),
        Route::new("GET|PUT", "/balloon", show(describe::balloon).merge(set(Setup::set_balloon))),
        Route::new(
            "PUT",
            "/drives/{id}",
            set_by_id("drive_id", |it: &Drive| &it.drive_id, Setup::set_drive),
        ),
        Route::new("PUT", "/pmem/{id}", set_by_id("id", |it: &Pmem| &it.id, Setup::set_pmem)),
        Route::new(
            "PUT",
            "/network-interfaces/{id}",
            set_by_id("iface_id", |it: &NetworkInterface| &it.iface_id, Setup::set_interface),
        ),
        Route::new("PUT", "/cpu-config", set(Setup::set_cpu_config)),
        Route::new("PUT", "/mmds/config", set(Setup::set_mmds_config)),
        super::mmds::route(|api: &PreBootApi| &api.metadata),
        Route::new("PUT", "/vsock", set(Setup::set_vsock)),
        Route::new("PUT", "/entropy", set(Setup::set_entropy)),
        Route::new("PUT", "/serial", set(Setup::set_serial)),
        Route::new("PUT", "/logger", set(Setup::set_logger)),
        Route::new("PUT", "/metrics", set(Setup::set_metrics)),
        Route::new("PUT", "/actions", put(perform_action)),
        Route::new(
            "PUT",
            "/snapshot/load",
            put(async |State(api): Shared, Json(body)| start(&api, Some(body)).await),
        ),
    ]
}

async fn perform_action(State(api): Shared, Json(action): Json<Action>) -> EmptyReply {
    if action.action_type != ActionType::InstanceStart {
        return Err(too_early(&format!("{:?}", action.action_type)));
    }
    start(&api, None).await
}

/// Asks the launcher to boot the VM or to load `snapshot`, and waits for the result.
async fn start(api: &PreBootApi, snapshot: Option<LoadSnapshot>) -> EmptyReply {
    let (reply, outcome) = oneshot::channel();
    // Once the guest has started, the launcher is gone. The request is then dropped with its
    // `reply`, which gives the error below.
    let _ = api.starts.send(StartRequest { snapshot, reply }).await;
    outcome.await.map_err(|_| too_late("that request"))??;
    NO_CONTENT
}
