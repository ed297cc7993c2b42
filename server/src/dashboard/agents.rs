//! The list of agents, with those that lack the latest policies first.

use std::future::ready;

use axum::Json;
use axum::extract::Query;
use fuseboard_proto::v1::{AgentInfo, ListAgentsRequest};
use serde_json::{Value, json};

use super::listing::{ListQuery, ROWS, all_pages};
use super::{Answer, Api, view};

pub(super) async fn list(api: Api, query: Query<ListQuery>) -> Answer {
    let (mut all, revision) = all_pages(|page_token| {
        let request = ListAgentsRequest { page_token, ..Default::default() };
        let page = crate::agents::list(&api.namespace, &request);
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
