//! Sends a request through a tower client, as often as the policy and the request allow.

use std::error::Error;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fuseboard_core::Time;
use fuseboard_core::cause::causes;
use fuseboard_core::protocol::{CONNECT, TRANSPORT};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Body;
use tower::Service;

use super::balance::{AttemptContext, NoInstance, RequestContext};
use super::exchange::{Exchange, GuardedResult};
use super::request_body::ReplayBody;
use super::settings::{Settings, is_cancelled};
use super::{BoxError, BoxFuture, REFUSED, RequestBody, ResponseBody};
use crate::layer::ClientError;
use crate::{Guard, Outcome};

const GRPC_TIMEOUT: &str = "grpc-timeout";
/// Timers round to a millisecond, so another one that was set from `grpc-timeout` may fire first.
pub(super) const TIMER_SLACK: Duration = Duration::from_millis(3);

/// `wrap` gives the body the type that the client takes.
pub(super) fn send<S, B, W, R>(
    settings: &Arc<Settings>,
    client: S,
    request: Request<B>,
    wrap: fn(RequestBody) -> W,
) -> BoxFuture<GuardedResult<R, ClientError>>
where
    S: Service<Request<W>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    W: Send + 'static,
    R: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (head, body) = request.into_parts();
    let (grpc, guard) = (settings.grpc, settings.guard(&head.method, &head.uri));
    let rules = guard.rules();
    let may_retry = rules.retry.is_some() || rules.hedge.is_some();
    let idempotent = if grpc {
        rules.is_idempotent_grpc(head.uri.path())
    } else {
        rules.is_idempotent_http(head.method.as_str())
    };
    drop(rules);
    let body =
        ReplayBody::new(body, if may_retry && idempotent { settings.replay_limit } else { 0 });
    let deadline = head.headers.get(GRPC_TIMEOUT).filter(|_| grpc).and_then(read_timeout);
    let exchange = Exchange {
        may_retry,
        idempotent,
        body: body.clone(),
        deadline,
        ..Exchange::once(settings, guard.clone())
    };

    let context = RequestContext::new(settings, &guard, &body);
    let (mut next, mut attempts) = (Some((client, head)), 0);
    let send = move |ends| {
        let (client, mut head) = if may_retry { next.clone() } else { next.take() }?;
        if grpc && attempts > 0 {
            head.headers.insert("grpc-previous-rpc-attempts", attempts.into());
        }
        attempts += 1;
        head.extensions.insert(AttemptContext { context: Arc::clone(&context), ends });
        let request = Request::from_parts(head, wrap(body.reader(attempts)));
        let ends = (grpc && ends != Time::NEVER).then(|| (guard.clone(), ends));
        Some(attempt(client, request, ends, Into::into))
    };
    Box::pin(async move { exchange.run(send).await.map_err(|error| error.map(ClientError)) })
}

/// `ends` is the time to pass on as `grpc-timeout`, with the guard whose clock it is on.
async fn attempt<S: Service<Request<W>, Response = Response<R>>, W, R>(
    mut client: S,
    mut request: Request<W>,
    ends: Option<(Guard, Time)>,
    boxed: fn(S::Error) -> BoxError,
) -> Result<Response<ResponseBody<R>>, (BoxError, Outcome)> {
    let ready = poll_fn(|cx| client.poll_ready(cx).map_err(boxed)).await;
    ready.map_err(|error| (error, Outcome::failure(CONNECT).unsent()))?;
    let time_left = || ends.as_ref().map(|(guard, ends)| ends.since(guard.now()));
    if let Some(left) = time_left().and_then(write_timeout) {
        request.headers_mut().insert(GRPC_TIMEOUT, left);
    }
    let result = client.call(request).await.map_err(boxed);
    let gave_up = result.as_ref().ok().is_none_or(|response| is_cancelled(response.headers()));
    if gave_up && time_left().is_some_and(|left| left < TIMER_SLACK) {
        // It is our own timeout in another's words. Let the guard's timer say so.
        std::future::pending::<()>().await;
    }
    let mut response = result.map_err(|error| {
        let outcome = classify_error(&*error);
        (error, outcome)
    })?;
    mark_upstream_refusal(response.headers_mut());
    Ok(response.map(ResponseBody::new))
}

/// Keeps a guarded dependency's own refusal from passing for one of this process.
pub(super) fn mark_upstream_refusal(headers: &mut HeaderMap) {
    if let Some(guard) = headers.remove(REFUSED) {
        headers.insert("fuseboard-upstream-refused", guard);
    }
}

pub(super) fn classify_error(error: &(dyn Error + 'static)) -> Outcome {
    let never_sent = |error: &(dyn Error + 'static)| {
        error.is::<tonic::ConnectError>()
            || error.is::<NoInstance>()
            || error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect)
    };
    match causes(error).any(never_sent) {
        true => Outcome::failure(CONNECT).unsent(),
        false => Outcome::failure(TRANSPORT),
    }
}

const UNITS: [(char, u128); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];

/// At most eight digits and a unit, as gRPC's protocol over HTTP/2 has it.
fn read_timeout(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok().filter(|text| text.len() <= 9)?;
    let nanos = UNITS
        .iter()
        .find_map(|&(unit, nanos)| Some(text.strip_suffix(unit)?.parse::<u128>().ok()? * nanos))?;
    Some(Duration::from_nanos_u128(nanos))
}

fn write_timeout(time: Duration) -> Option<HeaderValue> {
    let mut counts = UNITS.iter().map(|&(unit, nanos)| (time.as_nanos() / nanos, unit));
    let (count, unit) = counts.find(|&(count, _)| count < 100_000_000)?;
    HeaderValue::try_from(format!("{count}{unit}")).ok()
}
