//! The routes that Firecracker serves before the boot.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, put};
use ebb_api::firecracker::{Action, ActionType, Drive, LoadSnapshot, NetworkInterface, Pmem};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc, oneshot};

use super::refusals::{too_early, too_late};
use super::{Route, check_id, version};
use crate::Config;
use crate::config::describe;
use crate::firecracker::Setup;
use crate::http::{DONE, Done, Json, Refusal, discard_body};

/// An `InstanceStart`, or a request to load a snapshot.
pub struct StartRequest {
    pub snapshot: Option<LoadSnapshot>,
    pub reply: oneshot::Sender<Result<(), Refusal>>,
}

/// The state of an API socket that is opened before the boot.
pub struct Stage {
    /// It is locked during the boot, and `None` afterwards.
    pub setup: Mutex<Option<Setup>>,
    pub starts: mpsc::Sender<StartRequest>,
    /// The routes of the booted VM, which then take over.
    pub booted: OnceLock<Router>,
    /// A signal has come. It ends Firecracker at once, so a client expects its next request to fail.
    pub is_ending: Arc<AtomicBool>,
}

type Shared = State<Arc<Stage>>;

impl Stage {
    /// Clients keep one connection open across the boot, so the routes are chosen for each request.
    pub fn router(self: Arc<Self>) -> Router {
        let before = super::router(routes(), &super::after_boot(), too_early, Arc::clone(&self));
        Router::new().fallback(async move |request: Request| {
            drop(self.setup.lock().await);
            if self.is_ending.load(SeqCst) {
                discard_body(request).await;
                return Ok(Refusal("the VMM is shutting down".into()).into_response());
            }
            let router = self.booted.get().unwrap_or(&before).clone();
            TowerToHyperService::new(router).call(request).await
        })
    }

    async fn with<T>(
        &self,
        act: impl FnOnce(&mut Setup) -> anyhow::Result<T>,
    ) -> Result<T, Refusal> {
        Ok(act(self.setup.lock().await.as_mut().ok_or_else(|| too_late("that request"))?)?)
    }
}

fn show<T: Serialize + 'static>(describe: fn(&Config) -> T) -> MethodRouter<Arc<Stage>> {
    get(async move |State(stage): Shared| -> Response {
        stage.with(|setup| Ok(Json(describe(&setup.config()?)))).await.into_response()
    })
}

async fn change<T>(stage: &Stage, body: T, apply: fn(&mut Setup, T) -> anyhow::Result<()>) -> Done {
    stage.with(|setup| apply(setup, body)).await?;
    DONE
}

fn set<T: DeserializeOwned + Send + 'static>(
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> MethodRouter<Arc<Stage>> {
    put(async move |State(stage): Shared, Json(body): Json<T>| change(&stage, body, apply).await)
}

/// Like [`set`], for a device whose `field` must repeat the end of the path.
fn set_by_id<T: DeserializeOwned + Send + 'static>(
    field: &'static str,
    id: fn(&T) -> &Option<String>,
    apply: fn(&mut Setup, T) -> anyhow::Result<()>,
) -> MethodRouter<Arc<Stage>> {
    put(async move |State(stage): Shared, uri: Uri, Json(body): Json<T>| {
        id(&body).iter().try_for_each(|id| check_id(&uri, field, id))?;
        change(&stage, body, apply).await
    })
}

pub fn routes() -> Vec<Route<Stage>> {
    let update = async |State(stage): Shared, Json(body)| {
        change(&stage, body, Setup::update_machine_config).await
    };
    vec![
        ("GET", "/", show(|config| describe::instance(config, "Not started"))),
        ("GET", "/version", get(version)),
        ("GET", "/vm/config", show(describe::vm_config)),
        (
            "GET|PUT|PATCH",
            "/machine-config",
            show(describe::machine_config).merge(set(Setup::set_machine_config)).patch(update),
        ),
        ("PUT", "/boot-source", set(Setup::set_boot_source)),
        ("GET|PUT", "/balloon", show(describe::balloon).merge(set(Setup::set_balloon))),
        ("PUT", "/drives/{id}", set_by_id("drive_id", |it: &Drive| &it.drive_id, Setup::set_drive)),
        ("PUT", "/pmem/{id}", set_by_id("id", |it: &Pmem| &it.id, Setup::set_pmem)),
        (
            "PUT",
            "/network-interfaces/{id}",
            set_by_id("iface_id", |it: &NetworkInterface| &it.iface_id, Setup::set_interface),
        ),
        ("PUT", "/vsock", set(Setup::set_vsock)),
        ("PUT", "/entropy", set(Setup::set_entropy)),
        ("PUT", "/serial", set(Setup::set_serial)),
        ("PUT", "/logger", set(Setup::set_logger)),
        ("PUT", "/metrics", set(Setup::set_metrics)),
        ("PUT", "/actions", put(act)),
        (
            "PUT",
            "/snapshot/load",
            put(async |State(stage): Shared, Json(body)| start(&stage, Some(body)).await),
        ),
    ]
}

async fn act(State(stage): Shared, Json(action): Json<Action>) -> Done {
    if action.action_type != ActionType::InstanceStart {
        return Err(too_early(&format!("{:?}", action.action_type)));
    }
    start(&stage, None).await
}

async fn start(stage: &Stage, snapshot: Option<LoadSnapshot>) -> Done {
    let (reply, outcome) = oneshot::channel();
    // Once the guest has started, this drops the request.
    let _ = stage.starts.send(StartRequest { snapshot, reply }).await;
    outcome.await.map_err(|_| too_late("that request"))??;
    DONE
}
