//! One running attempt: its future, and what it holds.

use std::pin::Pin;
use std::task::{Context, Poll};

use fuseboard_core::policy::Judgement;
use fuseboard_core::retry::TIMEOUT;
use fuseboard_core::{Time, breaker};
use pin_project_lite::pin_project;
use tracing::Span;

use super::Classify;
use super::held::{Cuts, Held};
use super::source::{Attempts, Start};
use super::timer::Timer;
use crate::guard::Pass;
use crate::{Error, Guard, Outcome};

/// How an attempt ended. It has been recorded, and has given back what it held.
pub(super) struct Ended<T, E> {
    pub(super) result: Result<T, Error<E>>,
    pub(super) outcome: Outcome,
    pub(super) failed: bool,
}

pin_project! {
    pub(super) struct Attempt<F> {
        #[pin]
        future: Option<F>,
        held: Held,
    }
}

impl<F> Attempt<F> {
    pub(super) fn idle() -> Self {
        Self { future: None, held: Held::default() }
    }

    pub(super) fn is_running(&self) -> bool {
        self.future.is_some()
    }

    pub(super) fn wake_at(&self) -> Time {
        if self.is_running() { self.held.wake_at() } else { Time::NEVER }
    }

    #[inline(always)]
    pub(super) fn start(
        self: Pin<&mut Self>,
        source: &mut impl Attempts<Future = F>,
        guard: &Guard,
        pass: Pass,
        cuts: Cuts,
        span: Option<Span>,
    ) {
        let mut this = self.project();
        // It is stored first, so that a panic in the caller's closure cannot lose it.
        let pass = this.held.pass.insert(pass);
        this.held.cuts = cuts;
        if span.is_some() {
            this.held.span = span;
        }
        this.future.set(source.start(Start {
            guard,
            slot: &mut pass.slot,
            ends: cuts.enforced.at,
        }));
    }

    /// Drops the future, and records `outcome` if nothing has been recorded yet.
    #[inline]
    pub(super) fn end(
        self: Pin<&mut Self>,
        guard: &Guard,
        outcome: breaker::Outcome<'_>,
    ) -> Option<Judgement> {
        let mut this = self.project();
        let judgement = this.held.end(guard, outcome);
        this.future.set(None);
        judgement
    }
}

impl<F: Future<Output = Result<T, E>>, T, E> Attempt<F> {
    #[inline]
    pub(super) fn poll(
        mut self: Pin<&mut Self>,
        guard: &Guard,
        timer: &Timer,
        classifier: &mut impl Classify<T, E>,
        cx: &mut Context<'_>,
    ) -> Option<Ended<T, E>> {
        let this = self.as_mut().project();
        let future = this.future.as_pin_mut()?;
        let polled = {
            let _inside = this.held.span.as_ref().map(Span::enter);
            future.poll(cx)
        };
        let (outcome, result) = match polled {
            Poll::Ready(mut result) => {
                classifier.hand_over(&mut result, guard, this.held);
                (classifier.classify(&result), result.map_err(Error::Call))
            }
            Poll::Pending => {
                let timeout = this.held.cut(guard, timer)?;
                (Outcome::failure(TIMEOUT), Err(Error::Timeout(timeout)))
            }
        };
        let failed = self.end(guard, outcome.for_breaker()) == Some(Judgement::Failure);
        Some(Ended { result, outcome, failed })
    }
}
