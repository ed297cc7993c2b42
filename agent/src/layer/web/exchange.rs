//! One guarded request: its attempts, what each counts as, and the hand-over to the response body.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fuseboard_core::Time;
use http::{Request, Response};
use http_body::Body;
use tower::{Service, ServiceExt};

use super::BoxError;
use super::request_body::ReplayBody;
use super::response_body::ResponseBody;
use super::settings::Settings;
use crate::call::held::Held;
use crate::call::source::Start;
use crate::call::{Attempts, Call, Classify};
use crate::guard::GuardRef;
use crate::{Error, Guard, Outcome};

pub(super) type GuardedResult<R, E> = Result<Response<ResponseBody<R>>, Error<E>>;

/// Makes a guard's word a response, and passes the handler's own error on.
type ErrorResponder<E> = fn(Error<E>) -> Result<Response<String>, E>;

pub(super) struct Exchange {
    pub(super) settings: Arc<Settings>,
    pub(super) guard: Guard,
    /// Whether `send` can be called again.
    pub(super) may_retry: bool,
    pub(super) idempotent: bool,
    pub(super) body: ReplayBody,
    pub(super) deadline: Option<Duration>,
}

impl Exchange {
    /// An exchange that is sent once.
    pub(super) fn once(settings: &Arc<Settings>, guard: Guard) -> Self {
        let settings = Arc::clone(settings);
        Self {
            settings,
            guard,
            may_retry: false,
            idempotent: false,
            body: ReplayBody::default(),
            deadline: None,
        }
    }

    /// `send` makes an attempt that is cut short at the given time. An error comes with its outcome.
    pub(super) async fn run<M, F, R, E>(&self, send: M) -> GuardedResult<R, E>
    where
        M: FnMut(Time) -> Option<F>,
        F: Future<Output = Result<Response<ResponseBody<R>>, (E, Outcome)>>,
        R: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let call =
            Call::new(GuardRef::Borrowed(&self.guard), HttpAttempts { exchange: self, send });
        let call = call.classified_by(ResponseClassifier { exchange: self, head: None });
        let call = match self.deadline {
            Some(limit) => call.deadline(limit),
            None => call,
        };
        call.await.map_err(|error| error.map(|(error, _)| error))
    }
}

/// Guards a server's own handler, which gets the request untouched and once.
pub(super) fn serve<S, B, R>(
    settings: &Arc<Settings>,
    inner: S,
    request: Request<B>,
    respond: ErrorResponder<S::Error>,
) -> super::BoxFuture<Result<Response<ResponseBody<R>>, S::Error>>
where
    S: Service<Request<B>, Response = Response<R>, Future: Send, Error: Send> + Send + 'static,
    B: Send + 'static,
    R: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let exchange = Exchange::once(settings, settings.guard(request.method(), request.uri()));
    let mut attempt = Some(async move {
        let response =
            inner.oneshot(request).await.map_err(|error| (error, Outcome::failure("error")))?;
        Ok(response.map(ResponseBody::new))
    });
    Box::pin(async move {
        let result = exchange.run(move |_| attempt.take()).await;
        result.or_else(|error| Ok(respond(error)?.map(ResponseBody::local)))
    })
}

struct HttpAttempts<'a, M> {
    exchange: &'a Exchange,
    send: M,
}

impl<M: FnMut(Time) -> Option<F>, F: Future<Output = Result<T, E>>, T, E> Attempts
    for HttpAttempts<'_, M>
{
    type Ok = T;
    type Err = E;
    type Future = F;

    const TRACED: bool = true;

    fn can_repeat(&self) -> bool {
        self.exchange.idempotent && self.can_resend()
    }

    fn can_resend(&self) -> bool {
        self.exchange.may_retry && self.exchange.body.can_replay()
    }

    fn start(&mut self, start: Start<'_>) -> Option<F> {
        (self.send)(start.ends)
    }
}

struct ResponseClassifier<'a> {
    exchange: &'a Exchange,
    /// What the head of the response that is being judged says.
    head: Option<Outcome>,
}

impl<T, E> crate::sealed::Classify<T, E> for ResponseClassifier<'_> {}

impl<R, E> Classify<Response<ResponseBody<R>>, (E, Outcome)> for ResponseClassifier<'_>
where
    R: Body<Data = Bytes, Error: Into<BoxError>>,
{
    fn hand_over(
        &mut self,
        result: &mut Result<Response<ResponseBody<R>>, (E, Outcome)>,
        guard: &Guard,
        held: &mut Held,
    ) {
        let Exchange { settings, body, .. } = self.exchange;
        let Ok(response) = result else { return };
        self.head = settings.classify_head(response.status(), response.headers());
        let undecided = self.head.as_ref().is_none_or(|head| !settings.grpc && head.is_success());
        if !response.body().is_end_stream()
            && let Some(held) = if undecided { Some(std::mem::take(held)) } else { held.limit() }
        {
            response.body_mut().hold(guard.clone(), held, Arc::clone(settings), body.clone());
        }
    }

    fn classify(&mut self, result: &Result<Response<ResponseBody<R>>, (E, Outcome)>) -> Outcome {
        let outcome = match result {
            // Unless the body has taken the attempt over, a gRPC response has ended with no status.
            Ok(_) => {
                self.head.take().unwrap_or(Outcome::failure(fuseboard_core::protocol::TRANSPORT))
            }
            Err((_, outcome)) => outcome.clone(),
        };
        if !outcome.is_success() && self.exchange.body.has_failed() {
            Outcome::ignored()
        } else {
            outcome
        }
    }
}
