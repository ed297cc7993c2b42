//! Eureka's REST API, served from the registry: its routes and its error responses.

mod body;
mod cache;
mod changes;
mod download;
mod incoming;
mod lists;
mod outgoing;
mod path;
mod record;
mod xml;

use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};
use body::Encoding;
use cache::Cache;
use changes::{StatusCall, Target};
use fuseboard_core::registry::service_name;
use http::{StatusCode, Version, header};
use lists::View;
pub(crate) use path::split;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::grpc::Scope;
use crate::request;

pub(crate) fn router() -> Router {
    let handler = any(async |cache: State<Arc<Cache>>, scope: Extension<Scope>, request| {
        ([(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], answer(&cache, &scope, request).await)
    });
    Router::new()
        .route("/eureka/", handler.clone())
        .route("/eureka/{*rest}", handler)
        .with_state(Arc::default())
}

async fn answer(cache: &Arc<Cache>, scope: &Scope, request: Request) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let (_, route) = split(head.uri.path()).ok_or(Refusal::NoRoute)?;
    let namespace = &scope.namespace;
    let route: Vec<_> = route.iter().map(|segment| &**segment).collect();
    let Query(query) = Query::<Vec<(String, String)>>::try_from_uri(&head.uri)
        .map_err(|why| Refusal::Invalid(why.body_text()))?;
    let parameter = |name| query.iter().find(|(key, _)| key == name).map(|(_, value)| &**value);
    let target = |app, id| Target::new(scope, app, id);
    let (value, dirty) = (parameter("value"), parameter("lastDirtyTimestamp"));
    let encoding = Encoding::accepted(&head.headers);
    let list = async |view| {
        let document = cache.get(Arc::clone(namespace), view, encoding).await?;
        let document = document.ok_or(Refusal::Unknown)?;
        // An HTTP/2 connection carries other calls too, so there only the stream ends.
        let disconnect = head.extensions.get::<CancellationToken>().cloned();
        let disconnect = disconnect.filter(|_| head.version < Version::HTTP_2);
        let length = [(header::CONTENT_LENGTH, document.len())];
        Ok((length, encoding.response(download::body(document, disconnect))).into_response())
    };
    let one = |app, id| {
        let found = namespace.with_state(|state, _| {
            lists::find(&state.registry.table, namespace.context.clock, app, id)
        });
        Ok(encoding.response(encoding.encode(&found.ok_or(Refusal::Unknown)?)?.into()))
    };

    match (head.method.as_str(), &route[..]) {
        ("GET" | "HEAD", ["apps"]) => return list(View::All).await,
        ("GET" | "HEAD", ["apps", "delta"]) => return list(View::Delta).await,
        ("GET" | "HEAD", ["apps", app]) => return list(View::App(service_name(app))).await,
        ("GET" | "HEAD", ["vips", vip]) => return list(View::Vip(service_name(vip))).await,
        ("GET" | "HEAD", ["svips", vip]) => return list(View::Svip(service_name(vip))).await,
        ("GET" | "HEAD", ["apps", app, id]) => return one(app, id),
        ("GET" | "HEAD", ["instances", id]) => return one("", id),
        ("POST", ["apps", app]) => {
            let sent = incoming::read(app, &body::read(&head.headers, body).await?)?;
            changes::register(scope, sent)?;
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        ("PUT", ["apps", app, id]) => target(app, id)?.renew(dirty)?,
        ("DELETE", ["apps", app, id]) => target(app, id)?.cancel()?,
        ("PUT", ["apps", app, id, "metadata"]) => target(app, id)?.add_metadata(&query)?,
        ("PUT", ["apps", app, id, "status"]) => {
            target(app, id)?.change_status(StatusCall::put(value)?, dirty).await?;
        }
        ("DELETE", ["apps", app, id, "status"]) => {
            target(app, id)?.change_status(StatusCall::delete(value)?, dirty).await?;
        }
        _ => return Err(Refusal::NoRoute),
    }
    Ok(StatusCode::OK.into_response())
}

/// Why a request failed.
#[derive(Debug)]
enum Refusal {
    NoRoute,
    /// There is no such instance or application, or the client must register again.
    Unknown,
    Invalid(String),
    Conflict(&'static str),
    TooLarge,
    Other(Status),
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Other(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, why) = match self {
            // Spring's client reads whatever body a heartbeat's answer has as an instance.
            Self::Unknown => return StatusCode::NOT_FOUND.into_response(),
            Self::NoRoute => {
                let why = "The Eureka API has no such route. Its list is at GET /eureka/apps.";
                (StatusCode::NOT_FOUND, why.to_owned())
            }
            Self::Invalid(why) => (StatusCode::BAD_REQUEST, why),
            Self::Conflict(why) => (StatusCode::CONFLICT, why.to_owned()),
            Self::TooLarge => {
                let why = format!("a registration's body is at most {} bytes", body::MAX_BYTES);
                (StatusCode::PAYLOAD_TOO_LARGE, why)
            }
            Self::Other(status) if status.code() == Code::NotFound => {
                return Self::Unknown.into_response();
            }
            Self::Other(status) => (request::http_status(&status), status.message().to_owned()),
        };
        (status, why + "\n").into_response()
    }
}
