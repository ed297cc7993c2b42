//! A response body that holds its attempt's permits and timeout, and records the attempt at its end.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use fuseboard_core::Time;
use fuseboard_core::guard::Outcome;
use fuseboard_core::protocol::TRANSPORT;
use fuseboard_core::retry::TIMEOUT;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

use super::context::RequestContext;
use super::protocol::mark_upstream_refusal;
use crate::Timeout;
use crate::call::attempt::AttemptState;
use crate::call::timer::Timer;

pin_project! {
    /// The body of a guarded response. Until it ends or is dropped, the call keeps its bulkhead slot
    /// and its timeout runs.
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // The text of a response that a layer made itself.
        local: Option<Bytes>,
        attempt: Option<Pin<Box<PendingAttempt>>>,
    }
}

pin_project! {
    struct PendingAttempt {
        request: Arc<RequestContext>,
        state: AttemptState,
        // When the reader began to wait for the next frame, or `NEVER` if it is not waiting.
        waiting_since: Time,
        #[pin]
        timer: Timer,
    }

    impl PinnedDrop for PendingAttempt {
        fn drop(this: Pin<&mut Self>) {
            // Many callers drop an HTTP body unread, and its head was a success.
            let outcome = if this.request.settings.grpc { Outcome::Abandoned } else { Outcome::Success };
            this.end(outcome);
        }
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(inner: B) -> Self {
        Self { inner: Some(inner), local: None, attempt: None }
    }

    pub(super) fn local(text: String) -> Self {
        Self { inner: None, local: (!text.is_empty()).then(|| text.into()), attempt: None }
    }

    /// Takes over an attempt whose response's head has arrived.
    pub(super) fn hold(&mut self, request: Arc<RequestContext>, state: AttemptState) {
        let (waiting_since, timer) = (Time::NEVER, Timer::new());
        self.attempt = Some(Box::pin(PendingAttempt { request, state, waiting_since, timer }));
    }
}

impl PendingAttempt {
    fn end(self: Pin<&mut Self>, outcome: Outcome<'_>) {
        let this = self.project();
        let upload_failed = matches!(outcome, Outcome::Error(_)) && this.request.body.has_failed();
        this.state.end(&this.request.guard, if upload_failed { Outcome::Ignored } else { outcome });
    }

    fn end_with(self: Pin<&mut Self>, trailers: Option<&HeaderMap>) {
        match (self.request.settings.grpc, trailers) {
            (false, _) => self.end(Outcome::Success),
            (true, None) => self.end(Outcome::Error(TRANSPORT)),
            (true, Some(trailers)) => {
                let outcome = self.request.settings.classify_grpc(trailers);
                self.end(outcome.as_core());
            }
        }
    }

    fn track_waiting(self: Pin<&mut Self>, waits: bool) {
        let this = self.project();
        *this.waiting_since =
            if waits { this.request.guard.now().min(*this.waiting_since) } else { Time::NEVER };
    }

    fn poll_timeout(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Timeout> {
        let mut this = self.project();
        let guard = &this.request.guard;
        loop {
            ready!(this.timer.as_mut().poll_until(
                this.state.attempt.wake_at(),
                || guard.now(),
                cx
            ));
            if let Some(timeout) = this.state.check_timeout(guard, &this.timer) {
                return Poll::Ready(timeout);
            }
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut this = self.project();
        let Some(mut inner) = this.inner.as_mut().as_pin_mut() else {
            return Poll::Ready(this.local.take().map(|text| Ok(Frame::data(text))));
        };
        let mut polled = inner.as_mut().poll_frame(cx).map_err(Into::into);
        if let Poll::Ready(Some(Ok(frame))) = &mut polled
            && let Some(trailers) = frame.trailers_mut()
        {
            mark_upstream_refusal(trailers);
        }
        let Some(mut attempt) = this.attempt.as_mut().map(Pin::as_mut) else { return polled };
        attempt.as_mut().track_waiting(polled.is_pending());
        match &polled {
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !inner.is_end_stream() => {
                return polled;
            }
            Poll::Ready(Some(Ok(frame))) => attempt.end_with(frame.trailers_ref()),
            Poll::Ready(None) => attempt.end_with(None),
            Poll::Ready(Some(Err(_))) => attempt.end(Outcome::Error(TRANSPORT)),
            Poll::Pending => {
                let timeout = ready!(attempt.as_mut().poll_timeout(cx));
                // A reader that polls only after the timeout is slow itself, so that is not counted.
                let stalled = attempt.waiting_since < attempt.state.attempt.wake_at();
                let outcome = if stalled { Outcome::Error(TIMEOUT) } else { Outcome::Ignored };
                attempt.as_mut().end(outcome);
                attempt.request.body.abort();
                let last = match attempt.request.settings.grpc {
                    true => Ok(Frame::trailers(timeout_trailers(&timeout))),
                    false => Err(timeout.into()),
                };
                this.inner.set(None);
                *this.attempt = None;
                return Poll::Ready(Some(last));
            }
        }
        *this.attempt = None;
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.local.is_none(), Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let local =
            || SizeHint::with_exact(self.local.as_ref().map_or(0, |text| text.len() as u64));
        self.inner.as_ref().map_or_else(local, Body::size_hint)
    }
}

fn timeout_trailers(timeout: &Timeout) -> HeaderMap {
    let mut headers = HeaderMap::new();
    // This cannot fail, since the message is percent-encoded.
    let _ = tonic::Status::deadline_exceeded(timeout.to_string()).add_header(&mut headers);
    headers
}

/// An empty body, which tonic's generated clients and interceptors ask for.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::local(String::new())
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
