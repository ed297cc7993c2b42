//! The `States` service: what the breakers are doing, and an operator's forces and resets.

mod events;
mod explain;
mod forces;
mod log;
mod reasons;
mod status;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use events::Action;
pub(crate) use forces::ForceRecords;
use fuseboard_core::name;
use fuseboard_proto::v1;
use fuseboard_proto::v1::force_request::End;
use fuseboard_proto::v1::states_server::States;
use futures_util::stream::BoxStream;
pub(crate) use log::EventLog;
use prost::Message;
use tonic::{Request, Response, Status};
pub(crate) use watch::Watchers;

use crate::namespace::{Coordinator, Namespace};
use crate::request::{self, fill_page, scoped};
use crate::store::StoreHealth;
use crate::stream_limit::StreamLimit;

const MAX_WATCHERS: usize = 1_000;
const MAX_TRENDS: usize = 100;
const LONGEST_FORCE: Duration = Duration::from_hours(366 * 24);

pub(crate) struct StatesService {
    watch_streams: StreamLimit,
}

impl StatesService {
    pub(crate) fn new() -> Self {
        Self { watch_streams: StreamLimit::new(MAX_WATCHERS, "watchers") }
    }
}

#[tonic::async_trait]
impl States for StatesService {
    type WatchStream = BoxStream<'static, Result<v1::WatchResponse, Status>>;

    async fn list(
        &self,
        request: Request<v1::ListStatesRequest>,
    ) -> Result<Response<v1::ListStatesResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let prefix = request::name_or("resource", &request.resource, name::ALL)?;
        let page = scope.namespace.with_state(|state, now| {
            let names = state.fleet.names(prefix).into_iter();
            let mut names = names.filter(|name| **name > *request.page_token).peekable();
            let mut resources = Vec::new();
            let more = fill_page(&mut names, request.page_size, |name| {
                resources.push_mut(state.status(&name, now)).encoded_len()
            });
            let last = resources.last().filter(|_| more);
            v1::ListStatesResponse {
                next_page_token: last.map(|last| last.name.clone()).unwrap_or_default(),
                revision: state.published.revision.number(),
                resources,
            }
        });
        Ok(Response::new(page))
    }

    async fn watch(
        &self,
        request: Request<v1::WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (scope, request) = scoped(request)?;
        let prefix = request::name_or("resource", &request.resource, name::ALL)?;
        let permit = self.watch_streams.take()?;
        Ok(Response::new(watch::stream(scope.namespace, prefix, permit)))
    }

    async fn explain(
        &self,
        request: Request<v1::ExplainRequest>,
    ) -> Result<Response<v1::ExplainResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let resource = request::name("resource", &request.resource)?;
        Ok(Response::new(scope.namespace.with_state(|state, now| state.explain(resource, now))))
    }

    async fn events(
        &self,
        request: Request<v1::EventsRequest>,
    ) -> Result<Response<v1::EventsResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let prefix = request::name_or("resource", &request.resource, name::ALL)?;
        let before = match request.page_token.as_str() {
            "" => u64::MAX,
            token => token.parse().map_err(|_| {
                Status::invalid_argument("page_token: it is not from a page of events")
            })?,
        };
        let page = scope.namespace.with_state(|state, _| {
            let (mut events, mut last) = (Vec::new(), 0);
            let more = fill_page(
                &mut state.events.newest(prefix, before).peekable(),
                request.page_size,
                |(number, event)| {
                    last = *number;
                    events.push_mut(event.clone()).encoded_len()
                },
            );
            v1::EventsResponse {
                events,
                next_page_token: if more { last.to_string() } else { String::new() },
            }
        });
        Ok(Response::new(page))
    }

    async fn trends(
        &self,
        request: Request<v1::TrendsRequest>,
    ) -> Result<Response<v1::TrendsResponse>, Status> {
        let (scope, v1::TrendsRequest { resources, .. }) = scoped(request)?;
        if resources.len() > MAX_TRENDS {
            return Err(Status::invalid_argument(format!("resources: at most {MAX_TRENDS} names")));
        }
        let trends = scope.namespace.with_state(|state, now| {
            let each = |name: &String| Ok(state.trend(request::name("resources", name)?, now));
            resources.iter().map(each).collect::<Result<_, Status>>()
        })?;
        Ok(Response::new(v1::TrendsResponse { trends }))
    }

    async fn warnings(
        &self,
        request: Request<v1::WarningsRequest>,
    ) -> Result<Response<v1::WarningsResponse>, Status> {
        let coordinator = request.extensions().get::<Arc<dyn Coordinator>>().cloned();
        let (coordinator, (scope, _)) =
            (coordinator.ok_or_else(request::unchecked)?, scoped(request)?);
        Ok(Response::new(v1::WarningsResponse {
            warnings: warnings(&*coordinator, &scope.namespace),
        }))
    }

    async fn force(
        &self,
        request: Request<v1::ForceRequest>,
    ) -> Result<Response<v1::ForceResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let resource = request::name("resource", &request.resource)?.to_owned();
        let author = scope.author(&request.who, &request.message)?;
        let state = request.state().forced().ok_or_else(|| {
            Status::invalid_argument("state: it must be STATE_FORCED_OPEN or STATE_DISABLED")
        })?;
        let lasts = lasts(request.end)?;
        let status = forces::force(scope.namespace, resource, state, lasts, author).await?;
        Ok(Response::new(v1::ForceResponse { status: Some(status) }))
    }

    async fn reset(
        &self,
        request: Request<v1::ResetRequest>,
    ) -> Result<Response<v1::ResetResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let resource = request::name("resource", &request.resource)?.to_owned();
        let author = scope.author(&request.who, &request.message)?;
        let status = forces::reset(scope.namespace, resource, author).await?;
        Ok(Response::new(v1::ResetResponse { status: Some(status) }))
    }
}

/// What is wrong with the store, and with agents that do not obey it.
pub(crate) fn warnings(coordinator: &dyn Coordinator, namespace: &Arc<Namespace>) -> Vec<String> {
    let StoreHealth { write_failure, not_compacted } = coordinator.health();
    let agents = namespace.with_state(|state, _| state.agent_warnings());
    write_failure.into_iter().chain(agents).chain(not_compacted).collect()
}

/// How long a force lasts. `None` is until a reset.
fn lasts(end: Option<End>) -> Result<Option<Duration>, Status> {
    match end {
        Some(End::Forever(true)) => Ok(None),
        Some(End::Duration(wire)) => match fuseboard_proto::convert::from_duration(wire) {
            Some(lasts) if !lasts.is_zero() && lasts <= LONGEST_FORCE => Ok(Some(lasts)),
            _ => {
                Err(Status::invalid_argument("duration: it must be above zero, and at most a year"))
            }
        },
        Some(End::Forever(false)) | None => {
            Err(Status::invalid_argument("a force needs a `duration`, or `forever: true`"))
        }
    }
}
