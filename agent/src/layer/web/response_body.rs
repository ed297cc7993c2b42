//! A response body that holds its attempt's permits and timeout, and records the attempt at its end.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use fuseboard_core::Time;
use fuseboard_core::guard::Outcome;
use fuseboard_core::protocol::TRANSPORT;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tower::BoxError;

use super::context::{RequestContext, TIMER_SLACK};
use super::protocol::{
    CANCELLED, grpc_code, is_client_timeout, is_local_exhaustion, mark_upstream_refusal,
};
use crate::call::attempt::AttemptState;
use crate::call::timer::Timer;
use crate::{Timeout, runtime};

pin_project! {
    /// The body of a guarded response. The call keeps its bulkhead slot until the body ends, is
    /// dropped or passes its timeout.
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
        progress: Arc<Mutex<Progress>>,
        #[pin]
        timer: Timer,
        // Frees the bulkhead's slot at the timeout, even if nobody reads.
        watchdog: Option<JoinHandle<()>>,
    }

    impl PinnedDrop for PendingAttempt {
        fn drop(this: Pin<&mut Self>) {
            this.watchdog.iter().for_each(JoinHandle::abort);
            this.progress.lock().abandon();
        }
    }
}

/// What a body's reader shares with its watchdog.
struct Progress {
    request: Arc<RequestContext>,
    state: AttemptState,
    /// When the reader began to wait for the next frame, or `NEVER` if it is not waiting.
    waiting_since: Time,
    has_data: bool,
    /// An HTTP body that is meant to end: it has a stated length, or its client set it a timeout.
    is_finite: bool,
    /// When a probe has succeeded without having ended, or `NEVER`.
    answering_at: Time,
}

impl<B> ResponseBody<B> {
    pub(super) fn new(inner: B) -> Self {
        Self { inner: Some(inner), local: None, attempt: None }
    }

    pub(super) fn local(text: String) -> Self {
        Self { inner: None, local: (!text.is_empty()).then(|| text.into()), attempt: None }
    }

    /// Takes over an attempt whose response's head has arrived.
    pub(super) fn hold(&mut self, request: Arc<RequestContext>, state: AttemptState)
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let guard = &request.guard;
        let is_finite = !request.settings.grpc && self.size_hint().exact().is_some();
        let answering_at = state.attempt.answering_at(guard.core(), guard.now());
        let needs_watchdog = state.attempt.is_unfinished()
            && state.attempt.wake_at() != Time::NEVER
            && guard.core().rules().bulkhead.is_some();
        let progress = Progress {
            request,
            state,
            waiting_since: Time::NEVER,
            has_data: false,
            is_finite,
            answering_at,
        };
        let progress = Arc::new(Mutex::new(progress));
        let watchdog = needs_watchdog.then(|| spawn_watchdog(Arc::clone(&progress))).flatten();
        self.attempt = Some(Box::pin(PendingAttempt { progress, timer: Timer::new(), watchdog }));
    }
}

fn spawn_watchdog(progress: Arc<Mutex<Progress>>) -> Option<JoinHandle<()>> {
    let handle = Handle::try_current().map(Arc::new).or_else(|_| runtime::background()).ok()?;
    let kept_running = Arc::clone(&handle);
    Some(handle.spawn(async move {
        let (_kept_running, mut timer) = (kept_running, pin!(Timer::new()));
        poll_fn(|cx| progress.lock().poll_timeout(timer.as_mut(), cx)).await;
    }))
}

impl Progress {
    fn end(&mut self, outcome: Outcome<'_>) {
        let RequestContext { guard, body, deadline, .. } = &*self.request;
        let outcome = match outcome {
            Outcome::Error(_) if body.has_failed() => Outcome::Ignored,
            _ => outcome,
        };
        // A stream that is answering, or that has no deadline to miss, ends when its caller likes.
        let is_owed = self.is_finite || deadline.is_some() && !self.has_data;
        if outcome == Outcome::Abandoned && !is_owed {
            self.state.attempt.time_from(guard.now());
        }
        self.state.end(guard, outcome);
    }

    /// Whether the server may have enforced our `grpc-timeout`, just before our own timer fired.
    fn is_at_limit(&self) -> bool {
        let ends_at = self.state.attempt.ends_at();
        self.request.settings.grpc && self.request.guard.now() + TIMER_SLACK >= ends_at
    }

    fn end_with(&mut self, trailers: Option<&HeaderMap>) {
        match (self.request.settings.grpc, trailers) {
            (false, _) => self.end(Outcome::Success),
            (true, None) => self.end(Outcome::Error(TRANSPORT)),
            (true, Some(trailers)) => {
                let outcome = self.request.settings.classify_grpc(trailers);
                self.end(outcome.as_core());
            }
        }
    }

    fn abandon(&mut self) {
        let is_waiting = self.waiting_since != Time::NEVER;
        // Many callers drop an HTTP body unread, or leave a stream, and its head was a success.
        if !(self.request.settings.grpc || self.is_finite && is_waiting) {
            return self.end(Outcome::Success);
        }
        // A download that was arriving is judged by its last pause alone.
        if !is_waiting || self.has_data {
            self.state.attempt.time_from(self.waiting_since.min(self.request.guard.now()));
        }
        self.end(Outcome::Abandoned);
    }

    /// Notes that the response is still open at `now`.
    fn check_answering(&mut self, now: Time) {
        if self.answering_at <= now {
            self.answering_at = Time::NEVER;
            let guard = &self.request.guard;
            self.state.attempt.handle_answering(guard.core(), guard.clock());
            guard.publish_events();
        }
    }

    /// Ends the attempt when it passes its limit, unless that has been done.
    fn poll_timeout(&mut self, mut timer: Pin<&mut Timer>, cx: &mut Context<'_>) -> Poll<Timeout> {
        loop {
            let wake_at = self.state.attempt.wake_at().min(self.answering_at);
            ready!(timer.as_mut().poll_until(wake_at, || self.request.guard.now(), cx));
            self.check_answering(timer.reached());
            if let Some(timeout) = self.expire(timer.reached()) {
                return Poll::Ready(timeout);
            }
        }
    }

    /// Ends the attempt, if its limit has passed by the time that a timer has `reached`.
    fn expire(&mut self, reached: Time) -> Option<Timeout> {
        let (guard, limit) = (&self.request.guard, self.state.attempt.wake_at());
        // A reader that was not waiting at the limit is slow itself.
        if limit <= reached.min(self.waiting_since) {
            self.state.attempt.time_from(guard.now().max(reached));
        }
        let (timeout, outcome) = self.state.check_timeout(guard, reached)?;
        self.end(outcome);
        Some(timeout)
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
        let mut polled = inner.as_mut().poll_frame(cx).map_err(Into::<BoxError>::into);
        if let Poll::Ready(Some(Ok(frame))) = &mut polled
            && let Some(trailers) = frame.trailers_mut()
        {
            mark_upstream_refusal(trailers);
        }
        let Some(attempt) = this.attempt.as_mut().map(|it| it.as_mut().project()) else {
            return polled;
        };
        let mut progress = attempt.progress.lock();
        let (now, was_waiting) = (progress.request.guard.now(), progress.waiting_since);
        progress.waiting_since =
            if polled.is_pending() { now.min(was_waiting) } else { Time::NEVER };
        let gave_up = match &polled {
            Poll::Ready(Some(Ok(frame))) => frame.trailers_ref().is_some_and(is_cut_short),
            Poll::Ready(Some(Err(_))) => true,
            Poll::Ready(None) | Poll::Pending => false,
        };
        if gave_up && progress.is_at_limit() {
            let limit = progress.state.attempt.ends_at();
            progress.waiting_since = was_waiting;
            progress.expire(limit);
        }
        match &polled {
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !inner.is_end_stream() => {
                progress.has_data = true;
                progress.check_answering(now);
                return polled;
            }
            Poll::Ready(Some(Ok(frame))) => progress.end_with(frame.trailers_ref()),
            Poll::Ready(None) => progress.end_with(None),
            Poll::Ready(Some(Err(error))) if is_local_exhaustion(&**error) => {
                progress.end(Outcome::Ignored);
            }
            Poll::Ready(Some(Err(error))) if is_client_timeout(&**error) => {
                (progress.is_finite, progress.waiting_since) = (true, was_waiting.min(now));
                if was_waiting == Time::NEVER {
                    progress.state.attempt.time_from(now);
                }
                progress.abandon();
            }
            Poll::Ready(Some(Err(_))) => progress.end(Outcome::Error(TRANSPORT)),
            Poll::Pending => {
                let timeout = ready!(progress.poll_timeout(attempt.timer, cx));
                progress.request.body.abort();
                let last = match progress.request.settings.grpc {
                    true => Ok(Frame::trailers(timeout_trailers(&timeout))),
                    false => Err(timeout.into()),
                };
                drop(progress);
                this.inner.set(None);
                *this.attempt = None;
                return Poll::Ready(Some(last));
            }
        }
        drop(progress);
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

/// Whether a gRPC status is one with which a server enforces `grpc-timeout`.
pub(super) fn is_cut_short(status: &HeaderMap) -> bool {
    grpc_code(status)
        .is_some_and(|it| it == CANCELLED || it == tonic::Code::DeadlineExceeded as i32)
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
