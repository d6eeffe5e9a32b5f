//! The routes on which root's service tells a user about that user's guests. None of them changes
//! anything, and each has the guests under the names that their user gave them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{Path, State};
use axum::routing::get;
use ebb_api::{Explanation, GuestOverview, Overview, Status};
use ebb_control::http::{ApiError, Json};
use ebb_host::{Manager, RegisteredGuest, Service};
use parking_lot::Mutex;

/// What all users' connections share.
pub struct Users {
    service: Arc<Service>,
    manager: Arc<Manager>,
    /// The last overview, and when it was made. Making one measures every guest, which no user may
    /// keep the service busy with.
    overview: Mutex<Option<(Instant, Arc<Overview>)>>,
}

#[derive(Clone)]
struct User {
    uid: u32,
    shared: Arc<Users>,
}

impl Users {
    pub fn new(service: &Arc<Service>, manager: &Arc<Manager>) -> Arc<Self> {
        Arc::new(Self {
            service: Arc::clone(service),
            manager: Arc::clone(manager),
            overview: Mutex::default(),
        })
    }

    /// The routes for the user with this ID.
    pub fn api(self: &Arc<Self>, uid: u32) -> Router {
        Router::new()
            .route("/ebb/v1/host", get(overview))
            .route("/ebb/v1/guests/{name}/decisions", get(decisions))
            .with_state(User { uid, shared: Arc::clone(self) })
    }

    fn overview(&self) -> Arc<Overview> {
        let mut last = self.overview.lock();
        last.take_if(|(made, _)| made.elapsed() >= Service::TICK);
        Arc::clone(
            &last.get_or_insert_with(|| (Instant::now(), Arc::new(self.service.report().into()))).1,
        )
    }
}

impl User {
    fn guests(&self) -> impl Iterator<Item = Arc<RegisteredGuest>> {
        self.shared.manager.registered().into_iter().filter(|guest| guest.uid == self.uid)
    }
}

async fn overview(State(user): State<User>) -> Json<Overview> {
    let own_names: BTreeMap<_, _> =
        user.guests().map(|guest| (guest.name().to_string(), guest.own_name.to_string())).collect();
    let as_own = |guest: &GuestOverview| {
        let name = own_names.get(&guest.name)?;
        let status = guest.status.clone().map(|status| Status { name: name.clone(), ..status });
        Some(GuestOverview { name: name.clone(), status, uid: None, ..guest.clone() })
    };
    let host = user.shared.overview();
    Json(Overview { guests: host.guests.iter().filter_map(as_own).collect(), ..*host })
}

async fn decisions(
    State(user): State<User>,
    Path(name): Path<String>,
) -> Result<Json<Explanation>, ApiError> {
    let guests: Vec<_> = user.guests().filter(|guest| guest.own_name.to_string() == name).collect();
    let explanation = match &guests[..] {
        [] => None,
        [guest] => guest.explain(&user.shared.service),
        _ => {
            return Err(ApiError(format!(
                "this user has several guests named {name:?}; give each its own name"
            )));
        }
    };
    let unknown = || {
        format!(
            "root's `ebb host` watches no guest of this user's named {name:?}; try again in a few seconds"
        )
    };
    explanation.map(Json).ok_or_else(|| ApiError(unknown()))
}
