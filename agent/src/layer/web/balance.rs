//! A client that spreads its requests over a service's instances. The core's [`Balancer`] picks
//! each one; this file keeps its list current and tells it how each attempt ended.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use fuseboard_core::Time;
use fuseboard_core::balance::{Balancer, Pick};
use fuseboard_core::guard::Outcome;
use fuseboard_core::policy::Classification;
use fuseboard_core::protocol::{grpc_class, http_class};
use fuseboard_core::retry::TIMEOUT;
use http::header::CONTENT_TYPE;
use http::uri::{PathAndQuery, Scheme};
use http::{Request, Response, Uri};
use parking_lot::Mutex;
use tower::{BoxError, Service, ServiceExt};

use super::BoxFuture;
use super::context::{AttemptContext, RequestContext, TIMER_SLACK};
use super::protocol::{NoInstance, classify_error, grpc_code};
use crate::registry::{Discovery, Instance};

/// For this long after a balancer is made, calls wait for the server's first list.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends each request to one of a service's instances, whatever host its URI names, and puts that
/// [`Instance`] in the response's extensions. Clones share load counts and ejections.
///
/// Under an `HttpLayer` or a `GrpcLayer`, a retry or a hedge goes to another instance, and the
/// layer's timeout and classes count against the instance too.
#[derive(Clone)]
pub struct Balanced<S> {
    client: S,
    shared: Arc<Shared>,
}

struct Shared {
    discovery: Discovery,
    speaks_tls: bool,
    /// With its own handle, which tracks whether the balancer has the latest list.
    balancer: Mutex<(Balancer, Discovery)>,
    first_list_deadline: Time,
}

impl<S> Balanced<S> {
    pub(super) fn new(discovery: &Discovery, client: S, speaks_tls: bool) -> Self {
        let mut updates = discovery.clone();
        updates.known.mark_changed();
        let shared = Shared {
            discovery: discovery.clone(),
            speaks_tls,
            balancer: Mutex::new((Balancer::new(fastrand::u64(..)), updates)),
            first_list_deadline: discovery.agent().state().guards.now() + FIRST_LIST_TIMEOUT,
        };
        Self { client, shared: Arc::new(shared) }
    }
}

impl Shared {
    async fn send<S, B, R>(
        &self,
        client: S,
        mut request: Request<B>,
    ) -> Result<Response<R>, BoxError>
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    {
        if self.discovery.known.borrow().is_none() {
            let wait = self.first_list_deadline.since(self.discovery.agent().state().guards.now());
            let _ = tokio::time::timeout(wait, self.discovery.ready()).await;
        }
        let attempt = request.extensions_mut().remove::<AttemptContext>();
        let pick = self.pick(attempt.as_ref()).ok_or_else(|| self.no_instance())?;
        let instance = pick.endpoint().instance().clone();
        let in_flight = InFlight { pick: Some(pick), attempt, discovery: &self.discovery };
        *request.uri_mut() = instance_uri(&instance, request.uri())?;
        let result = client.oneshot(request).await.map_err(Into::into);
        in_flight.finish(&result);
        let mut response = result?;
        response.extensions_mut().insert(instance);
        Ok(response)
    }

    fn pick(&self, attempt: Option<&AttemptContext>) -> Option<Pick> {
        let mut tried = attempt.map(|attempt| attempt.request.tried.lock());
        let now = self.discovery.agent().state().guards.now();
        let (balancer, updates) = &mut *self.balancer.lock();
        if updates.known.has_changed().unwrap_or(false) {
            let all = updates.known.borrow_and_update().clone().unwrap_or_default();
            let callable = all.iter().filter(|instance| self.speaks_tls || !instance.is_tls());
            balancer.set(callable, updates.agent().state().directory.zone.as_deref(), now);
        }
        let pick = balancer.pick(tried.as_deref().map_or(&[], Vec::as_slice), now)?;
        if let Some(tried) = &mut tried {
            tried.push(pick.endpoint().clone());
        }
        Some(pick)
    }

    fn no_instance(&self) -> NoInstance {
        let why = match self.discovery.known.borrow().as_deref() {
            None => "no Fuseboard server has listed it yet",
            Some([]) => "none is registered",
            Some(all) if all.iter().any(|it| it.takes_calls() && it.is_tls()) => {
                "those that are up speak TLS, and this channel does not"
            }
            Some(_) => "none is up with a port",
        };
        NoInstance { service: self.discovery.service().to_owned(), why }
    }
}

fn instance_uri(instance: &Instance, asked: &Uri) -> http::Result<Uri> {
    let scheme = if instance.is_tls() { Scheme::HTTPS } else { Scheme::HTTP };
    let target = asked.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    Uri::builder().scheme(scheme).authority(instance.authority()).path_and_query(target).build()
}

impl<S, B, R> Service<Request<B>> for Balanced<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = Response<R>;
    type Error = BoxError;
    type Future = BoxFuture<Result<Response<R>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let Self { client, shared } = self.clone();
        let kind = request.headers().get(CONTENT_TYPE);
        let grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        Box::pin(async move {
            // tonic reports its own kind of error as `UNAVAILABLE`, and any other as `UNKNOWN`.
            shared.send(client, request).await.map_err(|error| {
                if grpc && classify_error(&*error).unsent {
                    tonic::ConnectError(error).into()
                } else {
                    error
                }
            })
        })
    }
}

impl<S> fmt::Debug for Balanced<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let service = self.shared.discovery.service();
        f.debug_struct("Balanced").field("service", &service).finish_non_exhaustive()
    }
}

/// An attempt at an instance, until its response's head. Dropping it abandons it.
struct InFlight<'a> {
    pick: Option<Pick>,
    attempt: Option<AttemptContext>,
    discovery: &'a Discovery,
}

impl InFlight<'_> {
    fn finish<R>(mut self, result: &Result<Response<R>, BoxError>) {
        let outcome = match (result, &self.attempt) {
            (Err(error), _) => Some(classify_error(&**error)),
            (Ok(head), Some(attempt)) => {
                attempt.request.settings.classify_head(head.status(), head.headers())
            }
            (Ok(head), None) => match grpc_code(head.headers()) {
                Some(code) => grpc_class(code).map(crate::Outcome::failure),
                None => http_class(head.status().as_u16()).map(crate::Outcome::failure),
            },
        };
        self.end(outcome.as_ref().map_or(Outcome::Success, crate::Outcome::as_core));
    }

    fn end(&mut self, outcome: Outcome<'_>) {
        let Some(pick) = self.pick.take() else { return };
        let outcome =
            self.attempt.as_ref().map_or(outcome, |attempt| apply_policy(attempt, outcome));
        let instance = pick.endpoint().instance().clone();
        if pick.finish(outcome, self.discovery.agent().state().guards.now()) {
            let (service, instance) = (self.discovery.service(), instance.id());
            tracing::warn!(service, instance, "an instance is failing; calls prefer the others");
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.end(Outcome::Abandoned);
    }
}

/// What an outcome counts as under the layer's policy. An attempt that is dropped at its deadline
/// has timed out.
fn apply_policy<'a>(attempt: &AttemptContext, outcome: Outcome<'a>) -> Outcome<'a> {
    let RequestContext { guard, body, .. } = &*attempt.request;
    let class = match outcome {
        Outcome::Error(class) => class,
        Outcome::Ignored | Outcome::Abandoned if guard.now() + TIMER_SLACK >= attempt.ends => {
            TIMEOUT
        }
        _ => return outcome,
    };
    match guard.core().rules().failures.classify(class) {
        Classification::Success => Outcome::Success,
        Classification::Failure if !body.has_failed() => Outcome::Error(class),
        _ => Outcome::Ignored,
    }
}
