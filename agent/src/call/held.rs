//! What a running attempt holds, and when it is cut short. A response's body can take it over.

use std::sync::Arc;

use fuseboard_core::Time;
use fuseboard_core::breaker::Outcome;
use fuseboard_core::link::GuardKind;
use fuseboard_core::policy::Judgement;
use fuseboard_core::retry::TIMEOUT;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span};

use super::timer::Timer;
use crate::guard::{Limit, Pass};
use crate::{Guard, Timeout};

/// A time limit, and when it runs out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub(super) at: Time,
    limit: Limit,
    kind: Kind,
}

/// It fills a word, since a struct with padding is copied in slow, overlapping pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Kind {
    Timeout,
    Deadline,
}

impl Cut {
    const NEVER: Self = Self { at: Time::NEVER, limit: Limit::NONE, kind: Kind::Timeout };

    #[inline(always)]
    pub(super) fn new(limit: Limit, kind: Kind, now: impl FnOnce() -> Time) -> Self {
        Self { at: limit.end(now), limit, kind }
    }

    #[inline]
    pub(super) fn sooner(self, other: Self) -> Self {
        if other.at < self.at { other } else { self }
    }
}

/// An attempt's time limits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cuts {
    pub(super) enforced: Cut,
    /// When shadow mode counts the attempt as cut short, and lets it run on.
    pub(super) shadowed: Time,
}

impl Default for Cuts {
    #[inline]
    fn default() -> Self {
        Self { enforced: Cut::NEVER, shadowed: Time::NEVER }
    }
}

/// Its owner must [`end`](Self::end) it, also when dropped. No other crate can name it.
#[derive(Debug, Default)]
pub struct Held {
    pub(super) pass: Option<Pass>,
    pub(super) cuts: Cuts,
    pub(super) span: Option<Span>,
}

impl Held {
    pub(crate) fn wake_at(&self) -> Time {
        self.cuts.enforced.at.min(self.cuts.shadowed)
    }

    /// The time limit alone, for the body of a response that has already been judged.
    #[cfg(feature = "http")]
    pub(crate) fn limit(&self) -> Option<Self> {
        let cuts = Cuts { shadowed: Time::NEVER, ..self.cuts };
        (cuts.enforced.at != Time::NEVER).then(|| Self { cuts, ..Self::default() })
    }

    /// The timeout, if the timer has reached it. In shadow mode it is only recorded.
    #[inline]
    pub(crate) fn cut(&mut self, guard: &Guard, timer: &Timer) -> Option<Timeout> {
        if timer.has_reached(self.cuts.shadowed) {
            self.cuts.shadowed = Time::NEVER;
            guard.circuit().count_refusal(GuardKind::Timeout, true, guard.clock());
            self.end(guard, Outcome::Error(TIMEOUT));
        }
        let Cut { at, limit, kind } = self.cuts.enforced;
        timer.has_reached(at).then(|| Timeout {
            resource: Arc::clone(guard.shared_name()),
            limit: limit.length(),
            deadline: kind == Kind::Deadline,
        })
    }

    /// Records `outcome` and gives everything back, unless that has been done.
    #[inline]
    pub(crate) fn end(&mut self, guard: &Guard, outcome: Outcome<'_>) -> Option<Judgement> {
        if self.span.is_some() {
            self.end_span(outcome);
        }
        self.pass.is_some().then(|| self.finish(guard, outcome))?
    }

    fn finish(&mut self, guard: &Guard, outcome: Outcome<'_>) -> Option<Judgement> {
        self.pass.take().map(|pass| guard.finish(pass, outcome))
    }

    fn end_span(&mut self, outcome: Outcome<'_>) {
        let told = match outcome {
            Outcome::Success => "success",
            Outcome::Error(class) => class,
            Outcome::Ignored => "ignored",
            Outcome::Abandoned => "abandoned",
        };
        if let Some(span) = self.span.take() {
            span.record("outcome", told);
        }
    }
}

/// The span of one attempt by a layer.
#[inline(always)]
pub(super) fn span(guard: &Guard, attempt: u32) -> Option<Span> {
    if Level::INFO <= LevelFilter::current() { new_span(guard, attempt) } else { None }
}

fn new_span(guard: &Guard, attempt: u32) -> Option<Span> {
    let span = tracing::info_span!(
        "fuseboard.attempt",
        resource = guard.name(),
        attempt,
        outcome = tracing::field::Empty
    );
    (!span.is_none()).then_some(span)
}
