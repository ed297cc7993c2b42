//! The dashboard: the files under `web/`, and the JSON that they ask for.
//!
//! Each change is a call of a gRPC service, so the page can do nothing that the API
//! cannot. The JSON is the page's own, and no contract.

mod agents;
mod alerts;
mod assets;
mod changes;
mod instances;
mod listing;
mod resource;
mod resources;
mod view;

use std::sync::Arc;

use axum::extract::State;
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use http::header;
use tonic::Status;

use crate::access::Caller;
use crate::namespace::Directory;
use crate::request::{self, Scope};

/// Nothing from elsewhere, nothing inline, no string parsed as markup, and no frame around it.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

/// The namespace that the query names, and who asks.
type Api = Extension<Scope>;
type Answer = Result<Json<serde_json::Value>, Refusal>;

pub(crate) fn router(directory: Arc<Directory>) -> Router {
    assets::router()
        .route("/api/namespaces", get(namespaces))
        .route("/api/warnings", get(warnings))
        .route("/api/resources", get(resources::list))
        .route("/api/resource", get(resource::explain))
        .route("/api/agents", get(agents::list))
        .route("/api/alerts", get(alerts::list))
        .route("/api/instances", get(instances::list))
        .route("/api/override", post(changes::set_override))
        .route("/api/force", post(changes::force))
        .route("/api/reset", post(changes::reset))
        .route_layer(map_response(add_security_headers))
        .with_state(directory)
}

async fn namespaces(directory: State<Arc<Directory>>, caller: Extension<Arc<Caller>>) -> Answer {
    Ok(Json(directory.names().await?.into_iter().filter(|name| caller.may_enter(name)).collect()))
}

async fn warnings(directory: State<Arc<Directory>>, api: Api) -> Answer {
    Ok(Json(crate::states::warnings(&*directory.coordinator, &api.namespace).into()))
}

async fn add_security_headers(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}

/// A service's error, as plain text for the page to show.
struct Refusal(Status);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (request::http_status(&self.0), self.0.message().to_owned()).into_response()
    }
}
