//! The list of resources, worst first.

use axum::Json;
use axum::extract::Query;
use fuseboard_core::fleet::Concern;
use fuseboard_proto::v1::states_server::States;
use fuseboard_proto::v1::{ListStatesRequest, TrendsRequest};
use serde_json::json;

use super::listing::{ListQuery, ROWS, all_pages};
use super::{Answer, Api, view};
use crate::states::StatesService;

pub(super) async fn list(api: Api, query: Query<ListQuery>) -> Answer {
    let (states, api) = (&StatesService::new(), &api);
    let (mut all, revision) = all_pages(|page_token| async move {
        let request = ListStatesRequest { page_token, ..Default::default() };
        let page = states.list(api.request(request)).await?.into_inner();
        let ranked = page.resources.into_iter().map(|status| (status.concern(), status));
        Ok((ranked.collect(), page.revision, page.next_page_token))
    })
    .await?;
    all.sort_by_key(|(concern, _)| *concern);
    let not_closed = all.partition_point(|(concern, _)| *concern <= Concern::Forced);
    let troubled = all.partition_point(|(concern, _)| *concern != Concern::Calm) - not_closed;

    let shown = query.page(all, ROWS, |(_, status)| status.name.clone());
    let resources = shown.rows.iter().map(|(_, status)| status.name.clone()).collect();
    let request = TrendsRequest { resources, ..Default::default() };
    let mut trends = states.trends(api.request(request)).await?.into_inner().trends.into_iter();
    let list = shown.map(|(_, status)| view::resource(&status, &trends.next().unwrap_or_default()));
    let health = api.namespace.with_state(|state, _| state.registry.health());
    Ok(Json(json!({
        "list": list,
        "not_closed": not_closed,
        "troubled": troubled,
        "revision": revision,
        "preservation": view::preservation(health),
    })))
}
