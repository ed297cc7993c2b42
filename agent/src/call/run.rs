//! Drives one call through its attempts: admit, run, hedge, wait and repeat, inside the deadline.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fuseboard_core::retry::{self, Advice, Next};
use fuseboard_core::{Time, breaker};
use pin_project_lite::pin_project;

use super::attempt::{Attempt, Ended};
use super::held::{self, Cut, Cuts, Kind};
use super::timer::Timer;
use super::{Attempts, Classify, Failed};
use crate::guard::{Admission, GuardRef, Limit, Pass, Patience, Waiting};
use crate::{Error, Guard, Refusal};

/// What leads to the next attempt.
enum Stage {
    /// The call has not been polled. Its caller may have given it a deadline.
    New(Limit),
    /// It asks for admission at this time.
    Due(Time),
    Waiting(Box<Waiting>),
    /// Attempts run, and a hedge joins them at this time.
    Running {
        hedge_at: Time,
    },
}

pin_project! {
    // `F` and `E` follow from `A`. As associated types in a field, they would keep rustc from
    // proving that a task which awaits the call is `Send` whenever they hold a reference.
    #[project = Parts]
    pub(super) struct Run<'g, A, F, E> {
        guard: GuardRef<'g>,
        source: A,
        stage: Stage,
        #[pin]
        first: Attempt<F>,
        hedges: Vec<Pin<Box<Attempt<F>>>>,
        #[pin]
        timer: Timer,
        deadline: Cuts,
        attempts: u32,
        earlier_error: Option<E>,
        // The strictest advice of the attempts that have raced since the last wait.
        advice: Advice,
    }

    impl<A, F, E> PinnedDrop for Run<'_, A, F, E> {
        fn drop(this: Pin<&mut Self>) {
            this.project().end_all(breaker::Outcome::Abandoned);
        }
    }
}

type Finished<A> = Result<<A as Attempts>::Ok, Failed<<A as Attempts>::Err>>;

const OVER: Stage = Stage::Running { hedge_at: Time::NEVER };

impl<'g, A, F, E> Run<'g, A, F, E> {
    #[inline]
    pub(super) fn new(guard: GuardRef<'g>, source: A) -> Self {
        Self {
            guard,
            source,
            stage: Stage::New(Limit::NONE),
            first: Attempt::idle(),
            hedges: Vec::new(),
            timer: Timer::new(),
            deadline: Cuts::default(),
            attempts: 0,
            earlier_error: None,
            advice: Advice::None,
        }
    }

    pub(super) fn guard(&self) -> &Guard {
        &self.guard
    }

    pub(super) fn limit_to(&mut self, limit: Duration) {
        self.stage = Stage::New(Limit::new(Some(limit)));
    }

    pub(super) fn use_own_timers(&mut self) {
        self.timer.use_own_runtime();
    }
}

impl<A: Attempts> Run<'_, A, A::Future, A::Err> {
    #[inline]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        classifier: &mut impl Classify<A::Ok, A::Err>,
        cx: &mut Context<'_>,
    ) -> Poll<Finished<A>> {
        let mut this = self.project();
        loop {
            if let Err(refusal) = this.start_what_is_due(cx) {
                if let Some(span) = this.span(*this.attempts + 1) {
                    span.record("outcome", refusal.guard().as_str());
                }
                return Poll::Ready(this.finish(Err(refusal.into()), false));
            }
            let mut attempts =
                std::iter::once(this.first.as_mut()).chain(this.hedges.iter_mut().map(Pin::as_mut));
            match attempts.find_map(|attempt| attempt.poll(this.guard, &this.timer, classifier, cx))
            {
                Some(ended) => {
                    if let Some(finished) = this.after(ended) {
                        return Poll::Ready(finished);
                    }
                }
                None => {
                    let wake_at = this.wake_at();
                    ready!(this.timer.as_mut().poll_until(wake_at, || this.guard.now(), cx));
                }
            }
        }
    }
}

impl<A: Attempts> Parts<'_, '_, A, A::Future, A::Err> {
    #[inline]
    fn now(&self) -> Time {
        self.timer.correct(self.guard.now())
    }

    #[inline(always)]
    fn span(&self, attempt: u32) -> Option<tracing::Span> {
        A::TRACED.then(|| held::span(self.guard, attempt))?
    }

    fn wake_at(&self) -> Time {
        let stage = match &*self.stage {
            Stage::New(_) => Time::ZERO,
            Stage::Due(at) | Stage::Running { hedge_at: at } => *at,
            Stage::Waiting(waiting) => waiting.wake_at,
        };
        self.hedges
            .iter()
            .map(|hedge| hedge.wake_at())
            .fold(stage.min(self.first.wake_at()), Time::min)
    }

    /// Adds a limit of the policy's: enforced, or in shadow mode only counted.
    #[inline(always)]
    fn cuts(&self, outer: Cuts, limit: Limit, kind: Kind) -> Cuts {
        let cut = Cut::new(limit, kind, || self.now());
        if self.guard.is_shadow() {
            Cuts { shadowed: outer.shadowed.min(cut.at), ..outer }
        } else {
            Cuts { enforced: outer.enforced.sooner(cut), ..outer }
        }
    }

    #[inline(always)]
    fn start_what_is_due(&mut self, cx: &Context<'_>) -> Result<(), Refusal> {
        let first = match *self.stage {
            Stage::New(callers) => {
                let enforced = Cut::new(callers, Kind::Deadline, || self.now());
                let callers = Cuts { enforced, ..Cuts::default() };
                *self.deadline = self.cuts(callers, self.guard.timing().deadline(), Kind::Deadline);
                true
            }
            Stage::Due(at) if self.timer.has_reached(at) => false,
            Stage::Running { hedge_at } if self.timer.has_reached(hedge_at) => {
                self.hedge();
                return Ok(());
            }
            Stage::Waiting(_) => return self.resume(cx),
            Stage::Due(_) | Stage::Running { .. } => return Ok(()),
        };
        *self.stage = OVER;
        let patience = Patience { until: self.deadline.enforced.at, needs_thread: A::NEEDS_THREAD };
        let admission = self.guard.enter(patience)?;
        if first {
            self.guard.allowances().first_attempt(self.guard.clock());
        }
        match admission {
            Admission::In(pass) => self.start(pass),
            Admission::Waiting(waiting) => {
                *self.stage = Stage::Waiting(waiting);
                return self.resume(cx);
            }
        }
        Ok(())
    }

    /// Takes an attempt that waits for a limit as far as it can go.
    #[cold]
    fn resume(&mut self, cx: &Context<'_>) -> Result<(), Refusal> {
        if let Stage::Waiting(waiting) = std::mem::replace(self.stage, OVER) {
            let due = self.timer.has_reached(waiting.wake_at);
            match self.guard.resume(waiting, due, cx.waker())? {
                Admission::In(pass) => self.start(pass),
                Admission::Waiting(waiting) => *self.stage = Stage::Waiting(waiting),
            }
        }
        Ok(())
    }

    /// A hedge is an extra: it waits for no guard, and if it is denied the call just goes on.
    #[cold]
    fn hedge(&mut self) {
        *self.stage = OVER;
        let now = self.now();
        if now < self.deadline.enforced.at
            && self.source.can_repeat()
            && retry::hedge_after(&self.guard.rules(), *self.attempts).is_some()
            && let Some(pass) = self.guard.enter_hedge(A::NEEDS_THREAD, now)
        {
            self.start(pass);
        }
    }

    #[inline(always)]
    fn start(&mut self, pass: Pass) {
        *self.attempts += 1;
        let cuts = self.cuts(*self.deadline, self.guard.timing().timeout(), Kind::Timeout);
        if self.guard.timing().hedges()
            && let Some(after) = retry::hedge_after(&self.guard.rules(), *self.attempts)
            && self.source.can_repeat()
        {
            *self.stage = Stage::Running { hedge_at: self.now() + after };
        }
        let span = self.span(*self.attempts);
        let attempt = match self.first.is_running() {
            true => self.hedges.push_mut(Box::pin(Attempt::idle())).as_mut(),
            false => self.first.as_mut(),
        };
        attempt.start(self.source, self.guard, pass, cuts, span);
    }

    /// Finishes the call with an attempt's result, unless another attempt may do better.
    #[inline]
    fn after(
        &mut self,
        Ended { result, outcome, failed }: Ended<A::Ok, A::Err>,
    ) -> Option<Finished<A>> {
        let (true, breaker::Outcome::Error(class)) = (failed, outcome.for_breaker()) else {
            return Some(self.finish(result, false));
        };
        *self.advice = outcome.advice.max(*self.advice);
        self.hedges.retain(|hedge| hedge.is_running());
        if self.first.is_running() || !self.hedges.is_empty() {
            if outcome.advice != Advice::None {
                // A dependency that asks for patience gets no further hedges.
                *self.stage = OVER;
            }
        } else {
            let safe =
                if outcome.unsent { self.source.can_resend() } else { self.source.can_repeat() };
            let next = match safe {
                true => self.guard.next_attempt(
                    class,
                    std::mem::replace(self.advice, Advice::None),
                    *self.attempts,
                    self.deadline.enforced.at,
                ),
                false => Next::Stop,
            };
            let Next::Wait(wait) = next else {
                return Some(self.finish(result, next == Next::Exhausted));
            };
            *self.stage = Stage::Due(self.now() + wait);
        }
        if let Err(Error::Call(error)) = result {
            *self.earlier_error = Some(error);
        }
        None
    }

    #[inline]
    fn finish(&mut self, result: Result<A::Ok, Error<A::Err>>, exhausted: bool) -> Finished<A> {
        // A losing hedge counts as nothing, however slow it was.
        self.end_all(breaker::Outcome::Ignored);
        let (attempts, earlier_error) = (*self.attempts, self.earlier_error.take());
        result.map_err(|cause| Failed { cause, earlier_error, attempts, exhausted })
    }
}

impl<A, F, E> Parts<'_, '_, A, F, E> {
    #[inline]
    fn end_all(&mut self, outcome: breaker::Outcome<'_>) {
        if let Stage::Waiting(waiting) = std::mem::replace(self.stage, OVER) {
            self.guard.withdraw(*waiting);
        }
        self.first.as_mut().end(self.guard, outcome);
        while let Some(mut hedge) = self.hedges.pop() {
            hedge.as_mut().end(self.guard, outcome);
        }
    }
}
