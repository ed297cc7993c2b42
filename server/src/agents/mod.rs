//! The `Agents` service.
//!
//! It is routed by hand because the generated server would encode every update anew for each
//! agent, and keep a buffer of that size on each stream.

mod gap;
mod inbound;
mod list;
mod outbound;
mod refusing;
mod roster;

use axum::body::Body;
use axum::extract::Request;
use axum::routing::post;
use axum::{Extension, Router};
pub(crate) use list::list;
pub(crate) use refusing::Refusing;
pub(crate) use roster::AgentSessions;
use tonic::Status;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use crate::request::{Scope, scoped};

pub(crate) fn router() -> Router {
    let attach = |Extension(scope): Extension<Scope>, body: Body| async move {
        let accepted = inbound::accept(scope, body).await;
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
