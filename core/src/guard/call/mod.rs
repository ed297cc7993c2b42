//! One call through its attempts: admission, waits, hedges and retries, inside the deadline.

mod in_drill;

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use in_drill::InDrill;

use super::admission::{Admission, Needs, Permits, Refusal, Waiting};
use super::attempt::{Attempt, Kind, TimeLimits};
use super::{Guard, Outcome};
use crate::link::GuardKind;
use crate::mechanism::{Charge, Refused};
use crate::policy::Classification;
use crate::retry::{self, Advice, Failure, Next, TIMEOUT};
use crate::time::nanos;
use crate::{Clock, Key, Priority, Time};

/// One call. Its driver calls [`Self::poll`] until that says to wait, and again after each of these:
///
/// - the waker is woken
/// - the time to wait for has come, and the driver has called [`Self::handle_timeout`]
/// - an attempt has ended, and [`Self::report`] has not said that the call is done
///
/// However the call ends, the driver then finishes any attempts that still run, and calls
/// [`Self::cancel`].
#[derive(Debug)]
pub struct Call {
    phase: Phase,
    deadline: TimeLimits,
    /// The latest time that the driver's timer has reached. Its clock and the guard's may differ a
    /// little, and the timer is believed.
    reached: Time,
    /// The strictest advice of the attempts that have raced since the last wait.
    advice: Advice,
    attempts: u32,
    running: u32,
    needs_thread: bool,
    priority: Option<Priority>,
    key: Option<Key>,
    cost: u32,
    drill: Option<Box<InDrill>>,
}

#[derive(Debug)]
enum Phase {
    /// It has not been polled. Its caller may have given it a deadline, in nanoseconds.
    New {
        deadline: u64,
    },
    /// The next attempt asks for admission at this time.
    Backoff {
        until: Time,
    },
    Waiting(Box<Waiting>),
    Running {
        hedge_at: Time,
    },
}

const NOTHING_PLANNED: Phase = Phase::Running { hedge_at: Time::NEVER };

/// The refusal of an attempt that nobody would wait for. No mechanism or counter hears of it.
const NO_TIME_LEFT: Refusal = Refusal { by: GuardKind::Timeout, refused: Refused::FOR_NOW };

/// What a driver does next.
#[derive(Debug)]
pub enum Step<A = Attempt> {
    /// Start this attempt, beside any that run.
    Run(A),
    /// Wait until this time, which may be [`Time::NEVER`].
    Wait(Time),
    /// The call ends with this refusal. One by [`GuardKind::Timeout`] says that its deadline has passed.
    Refused(Refusal),
}

/// What a driver knows of an attempt that has ended.
#[derive(Clone, Copy, Debug)]
pub struct AttemptReport<'a> {
    /// How it ended.
    pub outcome: Outcome<'a>,
    /// What the dependency or the classifier said about retrying.
    pub advice: Advice,
}

impl Call {
    /// A call that has not asked for anything yet. With `needs_thread`, each attempt blocks a thread.
    #[inline]
    pub fn new(needs_thread: bool) -> Self {
        Self {
            phase: Phase::New { deadline: u64::MAX },
            deadline: TimeLimits::NONE,
            reached: Time::ZERO,
            advice: Advice::None,
            attempts: 0,
            running: 0,
            needs_thread,
            priority: None,
            key: None,
            cost: 1,
            drill: None,
        }
    }

    /// Gives it the caller's own deadline, from the first poll on. That holds in shadow mode too.
    pub fn set_deadline(&mut self, limit: Duration) {
        if let Phase::New { deadline } = &mut self.phase {
            *deadline = nanos(limit);
        }
    }

    /// Gives it a priority, in place of the policy's.
    pub fn set_priority(&mut self, priority: Priority) {
        self.priority = Some(priority);
    }

    /// Says whose limit its attempts count against.
    pub fn set_key(&mut self, key: Key) {
        self.key = Some(key);
    }

    /// Says how many tokens each of its attempts takes.
    pub fn set_cost(&mut self, cost: u32) {
        self.cost = cost;
    }

    /// Takes what the request that it serves has passed on, before the first poll. Its own priority
    /// comes first, and the shorter time holds.
    #[inline]
    pub fn inherit(&mut self, priority: Option<Priority>, time_left: Option<Duration>) {
        self.priority = self.priority.or(priority);
        if let (Phase::New { deadline }, Some(left)) = (&mut self.phase, time_left) {
            *deadline = nanos(left).min(*deadline);
        }
    }

    /// Whether it has yet to be polled.
    #[inline]
    pub fn is_new(&self) -> bool {
        matches!(self.phase, Phase::New { .. })
    }

    /// Whether it waits for a bulkhead's slot, and so for its waker.
    pub fn is_queued(&self) -> bool {
        matches!(&self.phase, Phase::Waiting(waiting) if waiting.kind == GuardKind::Bulkhead)
    }

    /// For a call that was refused for want of time: the limit that it passed, and whether that is its deadline.
    pub fn passed_limit(&self) -> (Duration, bool) {
        let expired = self.drill.as_ref().and_then(|drill| drill.expired);
        expired.map_or((Duration::from_nanos(self.deadline.length), true), |it| {
            (it.limit, it.is_deadline)
        })
    }

    /// For a call that was refused: whether that ended the last attempt that its policy allows.
    pub fn is_exhausted(&self) -> bool {
        self.drill.as_ref().is_some_and(|drill| drill.end == Some(Next::Exhausted))
    }

    /// How many attempts have started.
    #[inline]
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// When to poll again, after [`Step::Run`]. It saves asking at once.
    #[inline]
    pub fn wake_at(&self) -> Time {
        match self.phase {
            Phase::Running { hedge_at } => hedge_at.min(self.delayed_until()),
            _ => Time::ZERO,
        }
    }

    /// Notes that the driver's timer has reached `at`.
    pub fn handle_timeout(&mut self, at: Time) {
        self.reached = self.reached.max(at);
    }

    /// Takes the call as far as it can go. `is_repeatable` is asked only for a hedge.
    #[inline(always)]
    pub fn poll(
        &mut self,
        guard: &Guard,
        is_repeatable: impl Fn() -> bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Step {
        let mut next = Attempt::default();
        match self.poll_into(&mut next, guard, is_repeatable, waker, clock) {
            Step::Run(()) => Step::Run(next),
            Step::Wait(until) => Step::Wait(until),
            Step::Refused(refusal) => Step::Refused(refusal),
        }
    }

    /// Like [`Self::poll`], but writes the attempt over `next`, which must be finished. Moving an
    /// attempt that was just made costs more than admitting it.
    #[inline(always)]
    pub fn poll_into(
        &mut self,
        next: &mut Attempt,
        guard: &Guard,
        is_repeatable: impl Fn() -> bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Step<()> {
        if guard.drills.is_on() || self.drill.is_some() {
            return self.poll_in_drill(next, guard, &is_repeatable, waker, clock);
        }
        self.advance(next, guard, is_repeatable, waker, clock)
    }

    #[inline(always)]
    fn advance(
        &mut self,
        next: &mut Attempt,
        guard: &Guard,
        is_repeatable: impl Fn() -> bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Step<()> {
        let admission = match self.phase {
            Phase::New { deadline: 0 } => return Step::Refused(NO_TIME_LEFT),
            Phase::New { deadline } => {
                let own = TimeLimits::NONE.and(deadline, Kind::Caller, false, || self.now(clock));
                self.deadline = self.limit(guard, own, Kind::Deadline, clock);
                let admission = self.admit(next, guard, clock);
                if !matches!(admission, Admission::Refused(_)) {
                    guard.budget.deposit(clock);
                }
                admission
            }
            Phase::Backoff { until: at } | Phase::Running { hedge_at: at } if at > self.reached => {
                return Step::Wait(at);
            }
            _ => match self.go_on(next, guard, &is_repeatable, clock) {
                Some(admission) => admission,
                None => return Step::Wait(Time::NEVER),
            },
        };
        match admission {
            Admission::Admitted => self.start(next, guard, is_repeatable, clock),
            Admission::Refused(refusal) => Step::Refused(refusal),
            Admission::Waiting(waiting) => {
                self.wait(next, guard, waiting, is_repeatable, waker, clock)
            }
        }
    }

    /// Ends an attempt. Unless another may do better the call is done, and this says why.
    /// `may_retry` is asked only after a failure.
    #[inline(always)]
    pub fn report(
        &mut self,
        guard: &Guard,
        attempt: &mut Attempt,
        report: AttemptReport<'_>,
        may_retry: impl FnOnce() -> bool,
        clock: &impl Clock,
    ) -> Option<Next> {
        let counted_as = attempt.finish(guard, report.outcome, clock);
        self.report_finished(guard, counted_as, report, may_retry, clock)
    }

    /// Like [`Self::report`], for a driver that has called [`Attempt::finish`] and got `counted_as`.
    #[inline(always)]
    pub fn report_finished(
        &mut self,
        guard: &Guard,
        counted_as: Option<Classification>,
        AttemptReport { outcome, advice }: AttemptReport<'_>,
        may_retry: impl FnOnce() -> bool,
        clock: &impl Clock,
    ) -> Option<Next> {
        self.running -= 1;
        match (counted_as, outcome) {
            (Some(Classification::Failure), Outcome::Error(class)) => {
                self.after_failure(guard, class, advice, may_retry(), clock)
            }
            // A client's own timer ended it, and it has been judged a timeout.
            (Some(Classification::Failure), Outcome::Abandoned)
                if self.now(clock) < self.deadline.ends_at =>
            {
                self.after_failure(guard, TIMEOUT, advice, may_retry(), clock)
            }
            // The dependency shed one of the attempts that race, and may yet answer another.
            (Some(Classification::Ignored), _) if advice == Advice::Never && self.running > 0 => {
                (self.advice, self.phase) = (advice, NOTHING_PLANNED);
                guard.stats.add_superseded(0, 1);
                None
            }
            _ => {
                if self.running > 0 {
                    guard.stats.add_superseded(0, self.running.into());
                    self.end_delayed(guard, Outcome::Ignored, clock);
                }
                Some(Next::Stop)
            }
        }
    }

    /// Gives back what a waiting attempt holds, and plans no further one.
    #[inline]
    pub fn cancel(&mut self, guard: &Guard, clock: &impl Clock) {
        if let Phase::Waiting(waiting) = std::mem::replace(&mut self.phase, NOTHING_PLANNED) {
            guard.mechanisms.give_back(waiting.permits, clock);
        }
        if self.drill.is_some() {
            self.end_delayed(guard, Outcome::Abandoned, clock);
        }
    }

    /// Whether it holds and plans nothing, so that [`Self::cancel`] has nothing to do.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Running { hedge_at: Time::NEVER }) && self.drill.is_none()
    }

    #[inline]
    fn now(&self, clock: &impl Clock) -> Time {
        clock.now().max(self.reached)
    }

    fn has_time_left(&self, clock: &impl Clock) -> bool {
        self.deadline.ends_at == Time::NEVER || self.now(clock) < self.deadline.ends_at
    }

    /// Adds the policy's deadline or timeout to the `outer` limits.
    #[inline(always)]
    fn limit(
        &self,
        guard: &Guard,
        outer: TimeLimits,
        kind: Kind,
        clock: &impl Clock,
    ) -> TimeLimits {
        let length = if kind == Kind::Deadline { &guard.deadline } else { &guard.timeout };
        outer.and(length.load(Relaxed), kind, guard.shadow.load(Relaxed), || self.now(clock))
    }

    #[inline(always)]
    fn admit(&mut self, next: &mut Attempt, guard: &Guard, clock: &impl Clock) -> Admission {
        self.phase = NOTHING_PLANNED;
        guard.admit(&mut next.permits, self.deadline.ends_at, self.needs(), clock)
    }

    #[inline(always)]
    fn needs(&self) -> Needs<'_> {
        let charge = Charge { key: self.key.as_ref().map_or(&[], Key::as_bytes), cost: self.cost };
        let is_retry = self.attempts > 0;
        Needs { thread: self.needs_thread, priority: self.priority, is_retry, charge }
    }

    /// Admits a retry or a hedge whose time has come, or hands back an attempt that waits.
    #[cold]
    fn go_on(
        &mut self,
        next: &mut Attempt,
        guard: &Guard,
        is_repeatable: &impl Fn() -> bool,
        clock: &impl Clock,
    ) -> Option<Admission> {
        match std::mem::replace(&mut self.phase, NOTHING_PLANNED) {
            Phase::Waiting(waiting) => Some(Admission::Waiting(waiting)),
            // A hedge is an extra: it waits for nothing, and if it is denied the call just goes on.
            Phase::Running { .. } => {
                retry::hedge_after(&guard.rules(), self.attempts)
                    .filter(|_| self.has_time_left(clock) && is_repeatable())?;
                next.permits = Some(guard.admit_hedge(self.needs(), clock)?);
                Some(Admission::Admitted)
            }
            // A timer may fire late.
            _ if !self.has_time_left(clock) => Some(Admission::Refused(NO_TIME_LEFT)),
            Phase::New { .. } | Phase::Backoff { .. } => Some(self.admit(next, guard, clock)),
        }
    }

    #[cold]
    fn wait(
        &mut self,
        next: &mut Attempt,
        guard: &Guard,
        waiting: Box<Waiting>,
        is_repeatable: impl Fn() -> bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Step<()> {
        let due = waiting.until <= self.reached;
        match guard.resume(&mut next.permits, waiting, self.needs().charge, due, waker, clock) {
            Admission::Admitted if !self.has_time_left(clock) => {
                guard.mechanisms.give_back(next.permits.take().unwrap_or_default(), clock);
                Step::Refused(NO_TIME_LEFT)
            }
            Admission::Admitted => self.start(next, guard, is_repeatable, clock),
            Admission::Refused(refusal) => Step::Refused(refusal),
            Admission::Waiting(waiting) => {
                let until = waiting.until;
                self.phase = Phase::Waiting(waiting);
                Step::Wait(until)
            }
        }
    }

    #[inline(always)]
    fn start(
        &mut self,
        next: &mut Attempt,
        guard: &Guard,
        is_repeatable: impl Fn() -> bool,
        clock: &impl Clock,
    ) -> Step<()> {
        self.attempts += 1;
        self.running += 1;
        if guard.hedges.load(Relaxed)
            && let Some(after) = retry::hedge_after(&guard.rules(), self.attempts)
            && is_repeatable()
        {
            self.phase = Phase::Running { hedge_at: self.now(clock) + after };
        }
        next.limits = self.limit(guard, self.deadline, Kind::Timeout, clock);
        next.key.clone_from(&self.key);
        Step::Run(())
    }

    #[cold]
    fn after_failure(
        &mut self,
        guard: &Guard,
        class: &str,
        advice: Advice,
        may_retry: bool,
        clock: &impl Clock,
    ) -> Option<Next> {
        self.advice = self.advice.max(advice);
        if self.running > 0 {
            // A dependency that asks for a delay gets no further hedges.
            if advice != Advice::None {
                self.phase = NOTHING_PLANNED;
            }
            guard.stats.add_superseded(1, 0);
            return None;
        }
        if !may_retry {
            return Some(Next::Stop);
        }
        let (now, ends_at) = (self.now(clock), self.deadline.ends_at);
        let failure = Failure {
            class,
            advice: std::mem::replace(&mut self.advice, Advice::None),
            attempts: self.attempts,
            time_left: (ends_at != Time::NEVER).then(|| ends_at.since(now)),
        };
        match guard.next_attempt(failure, clock.now()) {
            Next::Wait(wait) => self.phase = Phase::Backoff { until: now + wait },
            end => return Some(end),
        }
        guard.stats.add_superseded(1, 0);
        None
    }
}

impl Guard {
    /// Like [`Self::try_acquire_as`], for a caller that may have no time left.
    #[inline(always)]
    pub fn try_acquire_within(
        &self,
        priority: Option<Priority>,
        time_left: Option<Duration>,
        charge: Charge<'_>,
        clock: &impl Clock,
    ) -> Result<Permits, Refusal> {
        if time_left == Some(Duration::ZERO) {
            return Err(NO_TIME_LEFT);
        }
        self.try_acquire_as(priority, charge, clock)
    }
}
