//! A response body that holds its attempt's permits and timeout, and records the attempt at its end.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use fuseboard_core::Time;
use fuseboard_core::breaker::Outcome;
use fuseboard_core::protocol::TRANSPORT;
use fuseboard_core::retry::TIMEOUT;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::BoxError;
use super::client::mark_upstream_refusal;
use super::request_body::ReplayBody;
use super::settings::Settings;
use crate::call::held::Held;
use crate::call::timer::Timer;
use crate::{Guard, Timeout};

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
        guard: Guard,
        held: Held,
        settings: Arc<Settings>,
        request: ReplayBody,
        // Since when the reader has waited for the dependency, and not the other way round.
        waiting_since: Time,
        #[pin]
        timer: Timer,
    }

    impl PinnedDrop for PendingAttempt {
        fn drop(this: Pin<&mut Self>) {
            // Many callers want only an HTTP response's head, and that was good.
            let outcome = if this.settings.grpc { Outcome::Abandoned } else { Outcome::Success };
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

    pub(super) fn hold(
        &mut self,
        guard: Guard,
        held: Held,
        settings: Arc<Settings>,
        request: ReplayBody,
    ) {
        self.attempt = Some(Box::pin(PendingAttempt {
            guard,
            held,
            settings,
            request,
            waiting_since: Time::NEVER,
            timer: Timer::new(),
        }));
    }
}

impl PendingAttempt {
    fn end(self: Pin<&mut Self>, outcome: Outcome<'_>) {
        let this = self.project();
        let upload_failed = matches!(outcome, Outcome::Error(_)) && this.request.has_failed();
        this.held.end(this.guard, if upload_failed { Outcome::Ignored } else { outcome });
    }

    fn end_with(self: Pin<&mut Self>, trailers: Option<&HeaderMap>) {
        match (self.settings.grpc, trailers) {
            (false, _) => self.end(Outcome::Success),
            (true, None) => self.end(Outcome::Error(TRANSPORT)),
            (true, Some(trailers)) => {
                let outcome = self.settings.classify_grpc(trailers);
                self.end(outcome.for_breaker());
            }
        }
    }

    fn track_waiting(self: Pin<&mut Self>, waits: bool) {
        let this = self.project();
        *this.waiting_since =
            if waits { this.guard.now().min(*this.waiting_since) } else { Time::NEVER };
    }

    fn poll_timeout(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Timeout> {
        let mut this = self.project();
        loop {
            ready!(this.timer.as_mut().poll_until(this.held.wake_at(), || this.guard.now(), cx));
            if let Some(timeout) = this.held.cut(this.guard, &this.timer) {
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
                let dependency_stalled = attempt.waiting_since < attempt.held.wake_at();
                attempt.as_mut().end(if dependency_stalled {
                    Outcome::Error(TIMEOUT)
                } else {
                    Outcome::Ignored
                });
                attempt.request.abort();
                let last = match attempt.settings.grpc {
                    true => Ok(Frame::trailers(status_headers(&tonic::Status::deadline_exceeded(
                        timeout.to_string(),
                    )))),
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

fn status_headers(status: &tonic::Status) -> HeaderMap {
    let mut headers = HeaderMap::new();
    // Only a message that percent-encoding could not make a header of would fail, and none is.
    let _ = status.add_header(&mut headers);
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
