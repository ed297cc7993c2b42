//! Forces, resets and overrides.

use axum::Json;
use fuseboard_proto::v1::force_request::End;
use fuseboard_proto::v1::registry_server::Registry;
use fuseboard_proto::v1::states_server::States;
use fuseboard_proto::v1::{ForceRequest, InstanceStatus, ResetRequest, SetOverrideRequest, State};
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Api};
use crate::grpc::{RegistryService, StatesService};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Change {
    resource: String,
    who: String,
    message: String,
}

#[derive(Deserialize)]
pub(super) struct Force {
    #[serde(flatten)]
    change: Change,
    state: Forced,
    seconds: Option<i64>,
    forever: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Forced {
    Open,
    Disabled,
}

pub(super) async fn force(api: Api, Json(force): Json<Force>) -> Answer {
    let Change { resource, who, message } = force.change;
    let state = match force.state {
        Forced::Open => State::ForcedOpen,
        Forced::Disabled => State::Disabled,
    };
    let lasts = force.seconds.map(|seconds| prost_types::Duration { seconds, nanos: 0 });
    let end = lasts.map(End::Duration).or(force.forever.map(End::Forever));
    let request =
        ForceRequest { resource, who, message, state: state.into(), end, ..Default::default() };
    StatesService::new().force(api.request(request)).await?;
    Ok(Json(json!({})))
}

pub(super) async fn reset(api: Api, Json(change): Json<Change>) -> Answer {
    let Change { resource, who, message } = change;
    let request = ResetRequest { resource, who, message, ..Default::default() };
    StatesService::new().reset(api.request(request)).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
pub(super) struct Override {
    #[serde(flatten)]
    change: Change,
    service: String,
    id: String,
    /// Without one, the override is cleared.
    status: Option<Overridden>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Overridden {
    OutOfService,
    Down,
    Up,
}

pub(super) async fn set_override(api: Api, Json(query): Json<Override>) -> Answer {
    let Override { change: Change { who, message, .. }, service, id, status } = query;
    let status = status.map(|status| match status {
        Overridden::OutOfService => InstanceStatus::OutOfService,
        Overridden::Down => InstanceStatus::Down,
        Overridden::Up => InstanceStatus::Up,
    });
    let change = Some(status.into());
    let request = SetOverrideRequest { service, id, change, who, message, ..Default::default() };
    RegistryService::new().set_override(api.request(request)).await?;
    Ok(Json(json!({})))
}
