//! A client that spreads its requests over a service's instances.

mod channel;
mod in_flight;
mod picker;

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

#[cfg(feature = "grpc")]
pub use channel::GrpcChannel;
pub use channel::HttpChannel;
use fuseboard_core::Time;
use fuseboard_core::balance::Pick;
use http::header::CONTENT_TYPE;
use http::uri::{PathAndQuery, Scheme};
use http::{Request, Response, Uri};
pub(super) use in_flight::{AttemptContext, RequestContext};
use parking_lot::Mutex;
use tower::{Service, ServiceExt};

use self::in_flight::InFlight;
use self::picker::Picker;
use super::client::classify_error;
use super::{BoxError, BoxFuture};
use crate::registry::{Discovery, Instance};

/// For this long after a balancer is made, calls wait for the server's first list.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// HttpAttempts each request to one of a service's instances, whatever host its URI names, and puts that
/// [`Instance`] in the response's extensions. Clones share what they learn.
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
    picker: Mutex<Picker>,
    first_list_deadline: Time,
}

/// No instance of the service can take the call. A layer counts it as `connect`, and may retry it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{service}` has no instance to call: {why}")]
pub struct NoInstance {
    service: String,
    why: &'static str,
}

impl<S> Balanced<S> {
    fn new(discovery: &Discovery, client: S, speaks_tls: bool) -> Self {
        let shared = Shared {
            discovery: discovery.clone(),
            picker: Mutex::new(Picker::new(discovery.clone(), speaks_tls)),
            first_list_deadline: discovery.agent().table.now() + FIRST_LIST_TIMEOUT,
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
            let wait = self.first_list_deadline.since(self.discovery.agent().table.now());
            let _ = tokio::time::timeout(wait, self.discovery.ready()).await;
        }
        let attempt = request.extensions_mut().remove::<AttemptContext>();
        let pick = self.pick(attempt.as_ref()).ok_or_else(|| self.no_instance())?;
        let instance = pick.endpoint().instance().clone();
        let in_flight = InFlight { pick: Some(pick), attempt, discovery: &self.discovery };
        *request.uri_mut() = instance_uri(&instance, request.uri())?;
        let result = client.oneshot(request).await.map_err(Into::into);
        in_flight.judge(&result);
        let mut response = result?;
        response.extensions_mut().insert(instance);
        Ok(response)
    }

    fn pick(&self, attempt: Option<&AttemptContext>) -> Option<Pick> {
        let mut tried = attempt.map(|attempt| attempt.context.tried.lock());
        let now = self.discovery.agent().table.now();
        let pick = self.picker.lock().pick(tried.as_deref().map_or(&[], Vec::as_slice), now)?;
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
