//! The routes on which root's service tells a user about that user's guests. None of them changes
//! anything, and each has the guests under the names that their user gave them.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::routing::get;
use ebb_api::{Explanation, GuestOverview, Overview, Status};
use ebb_control::http::{ApiError, Json};
use ebb_host::{Manager, RegisteredGuest, Service};

#[derive(Clone)]
struct User {
    uid: u32,
    service: Arc<Service>,
    manager: Arc<Manager>,
}

impl User {
    fn guests(&self) -> impl Iterator<Item = Arc<RegisteredGuest>> {
        self.manager.registered().into_iter().filter(|guest| guest.uid == self.uid)
    }
}

/// The routes for the user with this ID.
pub fn api(uid: u32, service: &Arc<Service>, manager: &Arc<Manager>) -> Router {
    Router::new()
        .route("/ebb/v1/host", get(overview))
        .route("/ebb/v1/guests/{name}/decisions", get(decisions))
        .with_state(User { uid, service: Arc::clone(service), manager: Arc::clone(manager) })
}

async fn overview(State(user): State<User>) -> Json<Overview> {
    let own_names: BTreeMap<_, _> =
        user.guests().map(|guest| (guest.name().to_string(), guest.own_name.to_string())).collect();
    let as_own = |guest: GuestOverview| {
        let name = own_names.get(&guest.name)?;
        let status = guest.status.map(|status| Status { name: name.clone(), ..status });
        Some(GuestOverview { name: name.clone(), status, uid: None, ..guest })
    };
    let host = Overview::from(user.service.report());
    Json(Overview { guests: host.guests.into_iter().filter_map(as_own).collect(), ..host })
}

async fn decisions(
    State(user): State<User>,
    Path(name): Path<String>,
) -> Result<Json<Explanation>, ApiError> {
    let guests: Vec<_> = user.guests().filter(|guest| guest.own_name.to_string() == name).collect();
    let explanation = match &guests[..] {
        [] => None,
        [guest] => user
            .service
            .explain(guest.name())
            .map(|one| Explanation { granted: guest.cut_to(), ..one }),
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
