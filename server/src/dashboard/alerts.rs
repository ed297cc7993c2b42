//! The incidents under way, and how the receivers fare.

use axum::Json;
use axum::extract::Query;
use fuseboard_proto::v1::alerts_server::Alerts;
use fuseboard_proto::v1::incident::Tally;
use fuseboard_proto::v1::{Incident, ListAlertsRequest, ReceiverStatus};
use serde_json::{Value, json};

use super::listing::{ListQuery, ROWS, all_pages};
use super::{Answer, Api, view};
use crate::alerts::AlertsService;

pub(super) async fn list(api: Api, query: Query<ListQuery>) -> Answer {
    let api = &api;
    let (mut all, (rules, receivers)) = all_pages(|page_token| async move {
        let request = ListAlertsRequest { page_token, ..Default::default() };
        let page = AlertsService.list(api.request(request)).await?.into_inner();
        Ok((page.incidents, (page.rules, page.receivers), page.next_page_token))
    })
    .await?;
    all.sort_by_key(|incident| incident.recovering);
    let firing = all.partition_point(|incident| !incident.recovering);
    let shown = query.page(all, ROWS, |one| format!("{} {}", one.rule, one.resource));
    Ok(Json(json!({
        "list": shown.map(incident),
        "firing": firing,
        "rules": rules,
        "receivers": receivers.iter().map(receiver).collect::<Value>(),
    })))
}

fn incident(incident: Incident) -> Value {
    let pairs = |all: &[Tally]| all.iter().map(|t| json!([t.name, t.errors])).collect::<Value>();
    json!({
        "rule": incident.rule,
        "resource": incident.resource,
        "condition": incident.condition,
        "age": view::age(incident.since),
        "recovering": incident.recovering,
        "notify": incident.notify,
        "errors": incident.errors,
        "classes": pairs(&incident.classes),
        "services": pairs(&incident.services),
    })
}

fn receiver(receiver: &ReceiverStatus) -> Value {
    json!({
        "name": receiver.name,
        "kind": receiver.kind,
        "pending": receiver.pending,
        "dropped": receiver.dropped,
        "last_error": receiver.last_error,
    })
}
