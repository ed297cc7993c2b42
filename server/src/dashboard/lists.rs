//! The lists of agents, incidents and instances, each with those that need attention first.

use std::future::ready;
use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use fuseboard_core::Time;
use fuseboard_core::registry::{Instance, Status};
use fuseboard_proto::v1::alerts_server::Alerts;
use fuseboard_proto::v1::incident::Tally;
use fuseboard_proto::v1::{
    AgentInfo, Incident, ListAgentsRequest, ListAlertsRequest, ReceiverStatus,
};
use serde_json::{Value, json};

use super::listing::{ListQuery, ROWS, all_pages};
use super::{Answer, Api, view};
use crate::grpc::AlertsService;

pub(super) async fn agents(api: Api, query: Query<ListQuery>) -> Answer {
    let (mut all, revision) = all_pages(|page_token| {
        let request = ListAgentsRequest { page_token, ..Default::default() };
        let page = api.namespace.with_state(|state, _| state.agent_list().page(&request));
        ready(Ok((page.agents, page.revision, page.next_page_token)))
    })
    .await?;
    all.sort_by_key(|agent| {
        (agent.refused.is_none(), agent.unknown_keys.is_empty(), agent.revision)
    });
    let behind = all
        .iter()
        .filter(|agent| {
            agent.revision < revision || agent.refused.is_some() || !agent.unknown_keys.is_empty()
        })
        .count();
    let connected = all.iter().filter(|agent| agent.connected_at.is_some()).count();
    let shown = query.page(all, ROWS, |agent| format!("{} {}", agent.service, agent.instance));
    Ok(Json(
        json!({"list": shown.map(agent), "connected": connected, "behind": behind, "revision": revision}),
    ))
}

fn agent(agent: AgentInfo) -> Value {
    json!({
        "service": agent.service,
        "instance": agent.instance,
        "version": agent.version,
        "revision": agent.revision,
        "refused": agent.refused.map(|ack| json!({"revision": ack.revision, "reason": ack.refusal})),
        "unknown_keys": agent.unknown_keys,
        "resources": agent.resources,
        "age": view::age(agent.connected_at),
    })
}

pub(super) async fn alerts(api: Api, query: Query<ListQuery>) -> Answer {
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

pub(super) async fn instances(api: Api, query: Query<ListQuery>) -> Answer {
    // Pages of `Registry.List` would copy every instance's metadata each second, to show 50.
    let (mut all, absent, health, now) = api.namespace.with_state(|state, now| {
        let all: Vec<_> = state.registry.table.instances("", None).cloned().collect();
        let absent: Vec<_> = state.registry.table.absent("", None).cloned().collect();
        (all, absent, state.registry.table.health(), now)
    });
    let services = all.chunk_by(|a, b| a.key().service() == b.key().service()).count();
    let up = all.iter().filter(|it| it.status() == Status::Up).count();
    let doubtful = all.iter().filter(|it| it.stale || it.suspect).count();
    all.sort_by_cached_key(|it| {
        (!it.stale, !it.suspect, it.status() == Status::Up, it.status_override.is_none())
    });
    all.extend(absent);
    Ok(Json(json!({
        "list": query.page(all, ROWS, search_text).map(|it| row(&it, now)),
        "services": services,
        "up": up,
        "not_up": health.instances - up,
        "doubtful": doubtful,
        "preservation": view::preservation(health),
    })))
}

fn search_text(instance: &Arc<Instance>) -> String {
    let own = &instance.registration;
    let mark = |word, applies| if applies { word } else { "" };
    [
        own.key.service(),
        own.key.id(),
        &own.authority(),
        &own.zone,
        instance.status().as_str(),
        mark("stale", instance.stale),
        mark("suspect", instance.suspect),
        mark("absent", instance.removed),
        mark("overridden", instance.status_override.is_some()),
    ]
    .join(" ")
}

fn row(instance: &Instance, now: Time) -> Value {
    let own = &instance.registration;
    json!({
        "service": own.key.service(),
        "id": own.key.id(),
        "status": instance.status().as_str(),
        "reported": own.status.as_str(),
        "override": instance.status_override.as_ref().map(|it| json!({
            "status": it.status.as_str(),
            "who": it.who,
            "message": it.message,
        })),
        "suspect": instance.suspect,
        "stale": instance.stale,
        "kept_for": instance.override_until.map(|until| until.since(now).as_secs()),
        "address": own.authority(),
        "zone": own.zone,
        "metadata": own.metadata,
        "age": now.since(instance.registered_at).as_secs(),
    })
}
