//! Drives core's [`machine::Call`] as a future: it runs the attempts, and keeps the one timer.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use fuseboard_core::Time;
use fuseboard_core::guard::{self as machine, AttemptReport, Step};
use fuseboard_core::retry::Next;
use pin_project_lite::pin_project;

use super::attempt::{self, AttemptState};
use super::fallback::Failed;
use super::outcome::{Classify, Outcome};
use super::source::{Attempts, GuardRef};
use super::timer::Timer;
use crate::{CallContext, Error, Guard, GuardKind, Timeout, runtime};

pin_project! {
    // `F` and `E` follow from `A`. As associated types in a field, they would keep rustc from
    // proving that a task which awaits the call is `Send` whenever they hold a reference.
    #[project = Parts]
    pub(super) struct Driver<'g, A, F, E> {
        pub(super) guard: GuardRef<'g>,
        pub(super) call: machine::Call,
        source: A,
        #[pin]
        first: Running<F>,
        hedges: Vec<Pin<Box<Running<F>>>>,
        #[pin]
        pub(super) timer: Timer,
        earlier_error: Option<E>,
    }

    impl<A, F, E> PinnedDrop for Driver<'_, A, F, E> {
        fn drop(this: Pin<&mut Self>) {
            this.project().end_all(machine::Outcome::Abandoned);
        }
    }
}

pin_project! {
    /// The place of one attempt. It is empty while `future` is `None`.
    struct Running<F> {
        #[pin]
        future: Option<F>,
        state: AttemptState,
    }
}

type Finished<A> = Result<<A as Attempts>::Ok, Failed<<A as Attempts>::Err>>;

impl<'g, A: Attempts> Driver<'g, A, A::Future, A::Err> {
    #[inline]
    pub(super) fn new(guard: GuardRef<'g>, source: A) -> Self {
        let (call, first) = (machine::Call::new(A::NEEDS_THREAD), Running::empty());
        Self {
            guard,
            call,
            source,
            first,
            hedges: Vec::new(),
            timer: Timer::new(),
            earlier_error: None,
        }
    }

    #[inline]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        classifier: &mut impl Classify<A::Ok, A::Err>,
        cx: &mut Context<'_>,
    ) -> Poll<Finished<A>> {
        let mut this = self.project();
        if this.call.is_new() {
            runtime::restart_if_forked();
            let context = CallContext::current();
            this.call.inherit(context.priority(), context.time_left());
        }
        loop {
            let step = match this.first.future.is_none() {
                true => this.poll_first(cx),
                false => this.poll_beside_first(cx),
            };
            let mut wake_at = match step {
                Step::Run(()) => this.call.wake_at(),
                Step::Wait(until) => until,
                Step::Refused(refusal) => {
                    let error = this.refuse(refusal);
                    let end = if this.call.is_exhausted() { Next::Exhausted } else { Next::Stop };
                    return Poll::Ready(this.finish(Err(error), end));
                }
            };
            this.guard.publish_events();
            let mut shared = Shared {
                guard: this.guard,
                call: this.call,
                source: this.source,
                reached: this.timer.reached(),
                wake_at: &mut wake_at,
            };
            let ended = match this.first.as_mut().poll(&mut shared, classifier, cx) {
                Some((result, Some(end))) => return Poll::Ready(this.finish(result, end)),
                None if !this.hedges.is_empty() => shared.poll_hedges(this.hedges, classifier, cx),
                ended => ended,
            };
            match ended {
                Some((result, Some(end))) => return Poll::Ready(this.finish(result, end)),
                Some((result, None)) => {
                    this.hedges.retain(|hedge| hedge.future.is_some());
                    if let Err(Error::Call(error)) = result {
                        *this.earlier_error = Some(error);
                    }
                }
                None => {
                    ready!(this.timer.as_mut().poll_until(wake_at, || this.guard.now(), cx));
                    this.call.handle_timeout(wake_at);
                }
            }
        }
    }
}

impl<A: Attempts> Parts<'_, '_, A, A::Future, A::Err> {
    /// Polls the call while the first place is free, and starts any attempt there.
    #[inline(always)]
    fn poll_first(&mut self, cx: &Context<'_>) -> Step<()> {
        let (guard, repeatable) = (&**self.guard, || self.source.can_repeat());
        let next = &mut self.first.as_mut().project().state.attempt;
        let step = self.call.poll_into(next, guard.core(), repeatable, cx.waker(), guard.clock());
        if let Step::Run(()) = step {
            self.first.as_mut().start(guard, self.source, self.call.attempts());
        }
        step
    }

    /// Polls the call while the first place is taken, and starts any attempt as a hedge.
    #[inline(never)]
    fn poll_beside_first(&mut self, cx: &Context<'_>) -> Step<()> {
        let (guard, repeatable) = (&**self.guard, || self.source.can_repeat());
        let mut next = machine::Attempt::default();
        let step =
            self.call.poll_into(&mut next, guard.core(), repeatable, cx.waker(), guard.clock());
        if let Step::Run(()) = step {
            let hedge = Box::pin(Running { future: None, state: AttemptState::new(next) });
            self.hedges.push_mut(hedge).as_mut().start(guard, self.source, self.call.attempts());
        }
        step
    }

    #[inline(always)]
    fn refuse(&self, refusal: machine::Refusal) -> Error<A::Err> {
        let is_late = refusal.by == GuardKind::Timeout;
        if let Some(span) = span::<A>(self.guard, self.call.attempts() + 1) {
            span.record("outcome", if is_late { "no_time_left" } else { refusal.by.as_str() });
        }
        if is_late {
            let (resource, (limit, deadline)) =
                (self.guard.shared_name(), self.call.passed_limit());
            return Error::Timeout(Timeout { resource, limit, deadline });
        }
        self.guard.refusal(refusal).into()
    }

    #[inline(always)]
    fn finish(&mut self, result: Result<A::Ok, Error<A::Err>>, end: Next) -> Finished<A> {
        // A losing hedge counts as nothing, however slow it was.
        self.end_all(machine::Outcome::Ignored);
        self.guard.publish_events();
        let (attempts, earlier_error) = (self.call.attempts(), self.earlier_error.take());
        result.map_err(|cause| Failed {
            cause,
            earlier_error,
            attempts,
            exhausted: end == Next::Exhausted,
        })
    }
}

impl<A, F, E> Parts<'_, '_, A, F, E> {
    #[inline(always)]
    fn end_all(&mut self, outcome: machine::Outcome<'_>) {
        let is_running = self.first.future.is_some() || self.first.state.attempt.is_unfinished();
        if is_running || !self.hedges.is_empty() || !self.call.is_at_rest() {
            self.end_the_rest(outcome);
        }
    }

    #[cold]
    fn end_the_rest(&mut self, outcome: machine::Outcome<'_>) {
        self.call.cancel(self.guard.core(), self.guard.clock());
        self.first.as_mut().end(self.guard, outcome);
        while let Some(mut hedge) = self.hedges.pop() {
            hedge.as_mut().end(self.guard, outcome);
        }
    }
}

#[inline(always)]
fn span<A: Attempts>(guard: &Guard, number: u32) -> Option<tracing::Span> {
    A::TRACED.then(|| attempt::span(guard, number))?
}

/// An attempt's result and, unless another attempt may do better, why the call is done.
type Ended<A> = (Result<<A as Attempts>::Ok, Error<<A as Attempts>::Err>>, Option<Next>);

/// What the attempts of a call share while they are polled.
struct Shared<'a, A> {
    guard: &'a Guard,
    call: &'a mut machine::Call,
    source: &'a A,
    /// The time that the timer has reached.
    reached: Time,
    /// Each attempt that still runs brings this forward to its own limit.
    wake_at: &'a mut Time,
}

impl<A: Attempts> Shared<'_, A> {
    #[cold]
    fn poll_hedges(
        &mut self,
        hedges: &mut [Pin<Box<Running<A::Future>>>],
        classifier: &mut impl Classify<A::Ok, A::Err>,
        cx: &mut Context<'_>,
    ) -> Option<Ended<A>> {
        hedges.iter_mut().find_map(|hedge| hedge.as_mut().poll(self, classifier, cx))
    }

    /// Cuts a pending attempt short if it has passed its limit.
    #[inline(never)]
    fn check_timeout(&mut self, state: &mut AttemptState) -> Option<Ended<A>> {
        let Some((timeout, outcome)) = state.check_timeout(self.guard, self.reached) else {
            *self.wake_at = state.attempt.wake_at().min(*self.wake_at);
            return None;
        };
        Some((Err(Error::Timeout(timeout)), self.report(state, &Outcome::from_core(outcome))))
    }

    #[inline(always)]
    fn report(&mut self, state: &mut AttemptState, outcome: &Outcome) -> Option<Next> {
        let may_retry = || match outcome.unsent {
            true => self.source.can_resend(),
            false => self.source.can_repeat(),
        };
        let report = AttemptReport { outcome: outcome.as_core(), advice: outcome.advice };
        let counted_as = state.finish(self.guard, report.outcome);
        let (core, clock) = (self.guard.core(), self.guard.clock());
        self.call.report_finished(core, counted_as, report, may_retry, clock)
    }
}

impl<F> Running<F> {
    #[inline]
    fn empty() -> Self {
        Self { future: None, state: AttemptState::default() }
    }

    /// Starts the attempt that its state holds, so a panic in the caller's closure loses no permit.
    #[inline(always)]
    fn start<A: Attempts<Future = F>>(
        self: Pin<&mut Self>,
        guard: &Guard,
        source: &mut A,
        number: u32,
    ) {
        let mut this = self.project();
        if let Some(span) = span::<A>(guard, number) {
            this.state.span = Some(span);
        }
        this.future.set(source.start(guard, this.state));
    }

    fn end(self: Pin<&mut Self>, guard: &Guard, outcome: machine::Outcome<'_>) {
        let mut this = self.project();
        this.state.end(guard, outcome);
        this.future.set(None);
    }

    /// Reports the attempt to its call, once it has ended or has been cut short.
    #[inline(always)]
    fn poll<A: Attempts<Future = F>>(
        self: Pin<&mut Self>,
        shared: &mut Shared<'_, A>,
        classifier: &mut impl Classify<A::Ok, A::Err>,
        cx: &mut Context<'_>,
    ) -> Option<Ended<A>>
    where
        F: Future<Output = Result<A::Ok, A::Err>>,
    {
        let mut this = self.project();
        let future = this.future.as_mut().as_pin_mut()?;
        let polled = {
            let _inside = this.state.span.as_ref().map(tracing::Span::enter);
            future.poll(cx)
        };
        let Poll::Ready(mut result) = polled else {
            return shared.check_timeout(this.state).inspect(|_| this.future.set(None));
        };
        classifier.hand_over(&mut result, shared.guard, this.state);
        let outcome = classifier.classify(&result);
        this.state.settle(shared.guard, outcome.cost);
        let end = shared.report(this.state, &outcome);
        this.future.set(None);
        Some((result.map_err(Error::Call), end))
    }
}
