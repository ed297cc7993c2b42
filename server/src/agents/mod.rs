//! The `Agents` service.
//!
//! It is routed by hand because the generated server would encode every update anew for each
//! agent, and keep a buffer of that size on each stream.

mod gap;
mod inbound;
mod outbound;
mod roster;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::routing::post;
use axum::{Extension, Router};
use fuseboard_proto::v1::{AgentInfo, ListAgentsRequest, ListAgentsResponse};
use prost::Message;
pub(crate) use roster::Roster;
use tonic::Status;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use crate::namespace::Namespace;
use crate::request::{Scope, fill_page, scoped};

pub(crate) fn router() -> Router {
    let attach = |Extension(scope): Extension<Scope>, body: Body| async move {
        let accepted = inbound::accept(scope.namespace, body).await;
        accepted.map_or_else(Status::into_http, outbound::Outbound::into_response)
    };
    let list = |request: Request| async move {
        let service = tower::service_fn(async |request| {
            let (scope, request) = scoped(request)?;
            Ok(tonic::Response::new(list(&scope.namespace, &request)))
        });
        Grpc::new(ProstCodec::default()).unary(service, request).await
    };
    Router::new()
        .route("/fuseboard.v1.Agents/Attach", post(attach))
        .route("/fuseboard.v1.Agents/List", post(list))
}

pub(crate) fn list(namespace: &Arc<Namespace>, request: &ListAgentsRequest) -> ListAgentsResponse {
    let (revision, mut agents) = namespace.step(|live, _| {
        let described = live.roster.agents().map(|(id, info)| {
            let resources = live.fleet.named_by(id) as u32;
            (id, AgentInfo { resources, ..info.clone() })
        });
        (live.published.revision.number(), described.collect::<Vec<_>>())
    });
    // A tab sorts before all that a name can hold.
    let key = |(id, agent): &(fuseboard_core::fleet::AgentId, AgentInfo)| {
        format!("{}\t{}\t{:020}", agent.service, agent.instance, id.0)
    };
    agents.retain(|agent| key(agent) > request.page_token);
    agents.sort_by_cached_key(key);

    let mut page = ListAgentsResponse { revision, ..ListAgentsResponse::default() };
    let more = fill_page(&mut agents.iter().peekable(), request.page_size, |(_, agent)| {
        page.agents.push(agent.clone());
        agent.encoded_len()
    });
    if more {
        page.next_page_token = key(&agents[page.agents.len() - 1]);
    }
    page
}
