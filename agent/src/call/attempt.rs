//! A running attempt's permits, time limits and span. A response's body can take them over.

use fuseboard_core::guard::{Attempt, Expired, Outcome};
use fuseboard_core::retry::TIMEOUT;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

use super::timer::Timer;
use crate::{Guard, Timeout};

/// Its owner must [`end`](Self::end) it, also when dropped. No other crate can name it.
#[derive(Debug, Default)]
pub struct AttemptState {
    pub(crate) attempt: Attempt,
    pub(super) span: Option<Span>,
}

impl AttemptState {
    /// The time limit alone, for the body of a response that has already been judged.
    #[cfg(feature = "http")]
    pub(crate) fn only_limit(&self) -> Option<Self> {
        Some(Self { attempt: self.attempt.only_limit()?, span: None })
    }

    /// The timeout, if the timer has reached it.
    pub(crate) fn check_timeout(&mut self, guard: &Guard, timer: &Timer) -> Option<Timeout> {
        let was_unfinished = self.attempt.is_unfinished();
        let expired = self.attempt.handle_timeout(guard.core(), timer.reached(), guard.clock());
        // Shadow mode has recorded a timeout, and lets the attempt run on.
        if was_unfinished && !self.attempt.is_unfinished() {
            self.end(guard, Outcome::Error(TIMEOUT));
        }
        let Expired { limit, is_deadline } = expired?;
        Some(Timeout { resource: guard.shared_name(), limit, deadline: is_deadline })
    }

    /// Records `outcome` and gives everything back, unless that has been done.
    #[inline]
    pub(crate) fn end(&mut self, guard: &Guard, outcome: Outcome<'_>) {
        self.end_span(outcome);
        self.attempt.finish(guard.core(), outcome, guard.clock());
        guard.publish_events();
    }

    #[inline]
    pub(super) fn end_span(&mut self, outcome: Outcome<'_>) {
        if self.span.is_some() {
            self.record_outcome(outcome);
        }
    }

    fn record_outcome(&mut self, outcome: Outcome<'_>) {
        let text = match outcome {
            Outcome::Success => "success",
            Outcome::Error(class) => class,
            Outcome::Ignored => "ignored",
            Outcome::Abandoned => "abandoned",
        };
        self.span.take().inspect(|span| _ = span.record("outcome", text));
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
