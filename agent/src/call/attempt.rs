//! A running attempt's permits, time limits and span. A response's body can take them over.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fuseboard_core::Time;
use fuseboard_core::guard::{Attempt, Expired, Outcome};
use fuseboard_core::policy::Classification;
use fuseboard_core::protocol::own_class;
use fuseboard_core::retry::TIMEOUT;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

use crate::{Guard, Timeout};

/// Its owner must [`end`](Self::end) it, also when dropped. No other crate can name it.
#[derive(Debug, Default)]
pub struct AttemptState {
    pub(crate) attempt: Attempt,
    pub(super) span: Option<Span>,
    /// Set if the request has a body that its caller supplies while it is sent.
    pub(crate) upload: Option<Arc<Upload>>,
}

/// Until when a request's body last kept the dependency waiting, on its guard's clock.
#[derive(Debug, Default)]
pub(crate) struct Upload {
    stalled_until: AtomicU64,
    /// The guard's mark of the attempt's start, if the layer cannot see the body.
    unseen_since: Option<u64>,
}

impl Upload {
    /// That of an attempt which starts now, with a body that may be stalled at any time.
    #[cfg(feature = "http")]
    pub(crate) fn unseen(guard: &Guard) -> Self {
        let unseen_since = Some(guard.core().mark_successes());
        Self { stalled_until: Time::NEVER.as_nanos().into(), unseen_since }
    }

    /// [`Time::NEVER`] while it is stalled.
    pub(crate) fn stalled_until(&self) -> Time {
        Time::from_nanos(self.stalled_until.load(Relaxed))
    }

    #[cfg(feature = "http")]
    pub(crate) fn set_stalled_until(&self, until: Time) {
        self.stalled_until.store(until.as_nanos(), Relaxed);
    }
}

impl AttemptState {
    pub(crate) fn new(attempt: Attempt) -> Self {
        Self { attempt, span: None, upload: None }
    }

    /// The time limit alone, for the body of a response that has already been judged.
    #[cfg(feature = "http")]
    pub(crate) fn only_limit(&self) -> Option<Self> {
        self.attempt.only_limit().map(Self::new)
    }

    /// The timeout and what to end the attempt with, if the timer has `reached` it.
    pub(crate) fn check_timeout(
        &mut self,
        guard: &Guard,
        reached: Time,
    ) -> Option<(Timeout, Outcome<'static>)> {
        if self.attempt.wake_at() <= reached && !self.is_unseen_hang(guard) {
            self.leave_out_stalls(|| guard.now().max(reached));
        }
        let expired = self.attempt.handle_timeout(guard.core(), reached, guard.clock());
        // Shadow mode may have recorded a timeout, and lets the attempt run on.
        guard.publish_events();
        let Expired { limit, is_deadline, outcome } = expired?;
        Some((Timeout { resource: guard.shared_name(), limit, deadline: is_deadline }, outcome))
    }

    /// Whether its upload cannot be seen, and no other call says that the dependency works.
    fn is_unseen_hang(&self, guard: &Guard) -> bool {
        let since = self.upload.as_ref().and_then(|upload| upload.unseen_since);
        since.is_some_and(|mark| guard.core().is_silent_since(mark))
    }

    /// The dependency's time starts when it has the whole request.
    #[inline]
    fn leave_out_stalls(&mut self, now: impl FnOnce() -> Time) {
        if let Some(upload) = &self.upload {
            self.attempt.time_from(upload.stalled_until().min(now()));
        }
    }

    /// Charges it its real cost, if that is known.
    #[inline]
    pub(crate) fn settle(&mut self, guard: &Guard, cost: Option<u32>) {
        if let Some(cost) = cost {
            self.attempt.settle(guard.core(), cost, guard.clock());
        }
    }

    /// Records `outcome` and gives everything back, unless that has been done.
    #[inline]
    pub(crate) fn end(&mut self, guard: &Guard, outcome: Outcome<'_>) {
        self.finish(guard, outcome);
        guard.publish_events();
    }

    /// Like [`Self::end`], but leaves the events to its caller, and says what the attempt counted as.
    #[inline(always)]
    pub(crate) fn finish(&mut self, guard: &Guard, outcome: Outcome<'_>) -> Option<Classification> {
        if matches!(outcome, Outcome::Abandoned) {
            self.leave_out_stalls(|| guard.now());
        }
        let counted_as = self.attempt.finish(guard.core(), outcome, guard.clock())?;
        if self.span.is_some() {
            self.end_span(outcome, counted_as);
        }
        Some(counted_as)
    }

    fn end_span(&mut self, outcome: Outcome<'_>, counted_as: Classification) {
        let text = describe(outcome, counted_as);
        self.span.take().inspect(|span| _ = span.record("outcome", text));
    }
}

/// What a trace says that an attempt counted as.
pub(crate) fn describe(outcome: Outcome<'_>, counted_as: Classification) -> &str {
    match (counted_as, outcome) {
        (Classification::Success, _) => "success",
        (Classification::Failure, Outcome::Error(class)) => own_class(class),
        (Classification::Failure, _) => TIMEOUT,
        (Classification::Ignored, Outcome::Abandoned) => "abandoned",
        (Classification::Ignored, _) => "ignored",
    }
}

/// The span of one attempt by a layer.
#[inline(always)]
pub(super) fn span(guard: &Guard, attempt: u32) -> Option<Span> {
    if Level::INFO <= LevelFilter::current() { new_span(guard, attempt) } else { None }
}

fn new_span(guard: &Guard, attempt: u32) -> Option<Span> {
    let outcome = tracing::field::Empty;
    let span = tracing::info_span!("fuseboard.attempt", resource = guard.name(), attempt, outcome);
    (!span.is_none()).then_some(span)
}
