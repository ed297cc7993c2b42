//! Core's [`machine::Call`] for a host, which knows each attempt by its number.
//!
//! The host polls a call until that says to run an attempt, runs it, and reports how it ended. It does so
//! again until a report says that the call is done, and then it closes the call.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use fuseboard_core::Time;
use fuseboard_core::bulkhead::Slot;
use fuseboard_core::guard::{self as machine, AttemptReport};

use super::notices;
use super::stop::Stop;
use crate::call::attempt::{AttemptState, Upload, describe};
use crate::clock::Clock;
use crate::layer::foreign::{Body, Request, TIMER_SLACK};
use crate::{Guard, GuardKind, Key, Outcome, Priority, Timeout, runtime};

/// The longest sleep of a queued call. A slot that a new policy frees wakes it only when a host thread
/// next takes the wake-ups.
const QUEUE_POLL: Duration = Duration::from_millis(100);
/// How often, in real time, a call looks at a manual clock that it cannot move itself.
const MANUAL_POLL: Duration = Duration::from_millis(2);

/// What a call is made with.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub repeatable: bool,
    pub priority: Option<Priority>,
    pub time_left: Option<Duration>,
    pub key: Option<Key>,
    pub cost: Option<u32>,
    /// Its attempts run on threads of their own, and may go on after the call has ended.
    pub needs_thread: bool,
    /// Its caller may stop waiting, so each attempt is timed to judge that.
    pub cancellable: bool,
}

/// What a host does next.
#[derive(Clone, Debug)]
pub enum Step {
    /// Start the attempt of this number, beside any that run.
    Run(u32),
    /// Poll again after this time, or when an attempt has ended.
    Wait(Option<Duration>),
    /// Poll again after this time, or when [`take_woken`](super::take_woken) gives this ticket. Whoever
    /// has only now learnt the ticket must poll once more before it sleeps.
    Queued(Duration, u64),
    /// The call has ended.
    Stopped(Box<Stop>),
}

/// What a host does with a running attempt that it can cut short.
#[derive(Clone, Debug)]
pub enum Check {
    /// Check again after this time, if there is one.
    Wait(Option<Duration>),
    /// Cut it short, and then report it as [`Failure::TimedOut`](super::Failure::TimedOut).
    Expired,
}

/// What an attempt's end means.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The attempt's result is the call's.
    pub is_done: bool,
    /// The limit that it had passed when it failed.
    pub timeout: Option<Stop>,
    /// What it counted as, in the words of a trace.
    pub counted_as: String,
}

#[derive(Debug, Default)]
pub(super) struct Running {
    number: u32,
    pub(super) state: AttemptState,
    expired: Option<Box<(Timeout, machine::Outcome<'static>)>>,
}

/// One call. Dropping it closes it.
pub struct Call {
    pub(super) guard: Guard,
    machine: machine::Call,
    repeatable: bool,
    cancellable: bool,
    /// What [`Self::begin`] found, until the first poll.
    first_step: Option<Step>,
    /// How many attempts the host has been told to run.
    started: u32,
    first: Running,
    hedges: Vec<Running>,
    /// The bulkhead's slots of attempts on threads of their own.
    slots: Vec<(u32, Slot)>,
    ticket: Option<(u64, Waker)>,
    is_done: bool,
    /// It has panicked, and decides nothing more.
    is_broken: bool,
    pub(super) exchange: Option<Box<Exchange>>,
}

/// What a call of an HTTP or gRPC library has beyond any other.
pub(super) struct Exchange {
    pub(super) request: Request,
    pub(super) priority: Option<Priority>,
    /// Its body comes from its caller while it is sent.
    pub(super) has_upload: bool,
    pub(super) body: Option<Body>,
}

impl Call {
    /// A call that has yet to [begin](Self::begin).
    #[inline]
    pub fn new(guard: Guard) -> Self {
        Self {
            guard,
            machine: machine::Call::new(false),
            repeatable: false,
            cancellable: false,
            first_step: None,
            started: 0,
            first: Running::default(),
            hedges: Vec::new(),
            slots: Vec::new(),
            ticket: None,
            is_done: true,
            is_broken: false,
            exchange: None,
        }
    }

    /// Begins a call that is new or closed. True says that it is *plain*: its first attempt may run now,
    /// with no limit and no hedge. The host may then run that without a poll, and if it works, end the
    /// call with [`Self::succeed`]. Otherwise it goes on as usual, from the first poll.
    #[inline(always)]
    pub fn begin(&mut self, options: &Options) -> bool {
        (self.repeatable, self.cancellable) = (options.repeatable, options.cancellable);
        (self.is_done, self.is_broken, self.started) = (false, false, 0);
        self.contain(
            #[inline(always)]
            |call| {
                runtime::restart_if_forked();
                call.machine = machine::Call::new(options.needs_thread);
                call.machine.inherit(options.priority, options.time_left);
                call.machine.set_cost(options.cost.unwrap_or(1));
                if let Some(key) = &options.key {
                    call.machine.set_key(key.clone());
                }
                let step = call.step();
                let is_plain = matches!(step, Step::Run(_))
                    && call.machine.wake_at().min(call.first.state.attempt.wake_at())
                        == Time::NEVER;
                call.first_step = Some(step);
                is_plain
            },
        )
        .unwrap_or(false)
    }

    /// Ends a plain call whose attempt has worked.
    #[inline(always)]
    pub fn succeed(&mut self) {
        (self.is_done, self.first.number) = (true, 0);
        self.contain(
            #[inline(always)]
            |call| call.first.state.end(&call.guard, machine::Outcome::Success),
        );
    }

    /// Takes the call as far as it can go.
    pub fn poll(&mut self) -> Step {
        let polled = self.first_step.take().or_else(|| {
            self.contain(|call| {
                call.machine.handle_timeout(call.guard.now());
                call.step()
            })
        });
        // A broken call runs once more, unless an attempt already runs.
        polled.unwrap_or_else(|| match std::mem::replace(&mut self.first.number, u32::MAX) {
            0 => Step::Run(u32::MAX),
            _ => Step::Wait(None),
        })
    }

    /// Whether a further attempt may start while one runs.
    pub fn may_hedge(&self) -> bool {
        self.repeatable && self.guard.core().rules().hedge.is_some()
    }

    /// The time until an attempt is cut short, if it has a limit.
    pub fn time_left(&mut self, number: u32) -> Option<Duration> {
        let ends_at =
            self.body_ends_at().or_else(|| Some(self.running(number)?.state.attempt.ends_at()))?;
        (ends_at != Time::NEVER).then(|| ends_at.since(self.guard.now()))
    }

    /// Says whether to cut a running attempt short, or the body of its response.
    pub fn check(&mut self, number: u32) -> Check {
        let checked = self.contain(|call| {
            let (guard, now) = (call.guard.clone(), call.guard.now());
            let (is_expired, wake_at) = match call.body_ends_at() {
                Some(ends_at) => (ends_at <= now, ends_at),
                None => call
                    .running(number)
                    .map(|it| (it.expire(&guard, now), it.state.attempt.wake_at()))?,
            };
            Some(if is_expired { Check::Expired } else { Check::Wait(call.time_until(wake_at)) })
        });
        checked.flatten().unwrap_or(Check::Wait(None))
    }

    /// Ends an attempt. One that has passed its limit counts as a timeout. If it has worked all the
    /// same, its result stands.
    pub fn report(&mut self, number: u32, outcome: &Outcome) -> Report {
        let report = self.contain(|call| call.end_attempt(number, outcome)).flatten();
        let report = report.unwrap_or(Report { is_done: true, ..Report::default() });
        self.is_done |= report.is_done;
        report
    }

    /// Makes the bulkhead's slot of an attempt outlast it, until [`Self::release_slot`].
    pub fn keep_slot(&mut self, number: u32) {
        let slot = self.running(number).map(|it| it.state.attempt.take_slot());
        self.slots.extend(slot.map(|slot| (number, slot)));
    }

    /// Says that the work of an attempt has really ended.
    pub fn release_slot(&mut self, number: u32, succeeded: bool) {
        self.contain(|call| {
            for (_, slot) in call.slots.extract_if(.., |(its, _)| *its == number) {
                call.guard.core().release_slot(slot, succeeded, call.guard.clock());
            }
        });
    }

    /// Gives back all that the call holds, but for a response's body and the slots that are kept.
    /// Attempts that still run were abandoned, or have lost a race if the call is done.
    #[inline]
    pub fn close(&mut self) {
        let outcome =
            if self.is_done { machine::Outcome::Ignored } else { machine::Outcome::Abandoned };
        (self.is_done, self.is_broken, self.first_step) = (true, false, None);
        self.contain(|call| {
            call.machine.cancel(call.guard.core(), call.guard.clock());
            for running in std::iter::once(&mut call.first).chain(&mut call.hedges) {
                running.state.end(&call.guard, outcome);
                (running.number, running.expired) = (0, None);
            }
        });
        self.hedges.clear();
    }

    /// Panics inside the call, as a bug would.
    #[cfg(debug_assertions)]
    pub fn panic_for_a_test(&mut self) {
        self.contain(|_| panic!("a test asked for this panic"));
    }

    /// Runs `work`, unless the call is broken. A panic breaks it.
    #[inline(always)]
    pub(super) fn contain<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> Option<R> {
        if self.is_broken {
            return None;
        }
        let result = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || work(self),
        ));
        result.map_err(|_| self.break_down()).ok()
    }

    #[cold]
    fn break_down(&mut self) {
        self.is_broken = true;
        tracing::error!(
            resource = self.guard.name(),
            "the guard panicked, so a call runs unguarded"
        );
    }

    fn body_ends_at(&self) -> Option<Time> {
        self.exchange.as_ref()?.body.as_ref().map(Body::ends_at)
    }

    pub(super) fn running(&mut self, number: u32) -> Option<&mut Running> {
        let mut all = std::iter::once(&mut self.first).chain(&mut self.hedges);
        // An idle slot has the number 0.
        all.find(|running| number != 0 && running.number == number)
    }

    #[inline(always)]
    fn step(&mut self) -> Step {
        let (guard, repeatable) = (&self.guard, self.repeatable);
        let waker = self.ticket.as_ref().map_or(Waker::noop(), |(_, waker)| waker);
        let mut hedge = None;
        let next = match self.first.number {
            0 => &mut self.first.state.attempt,
            _ => hedge.insert(machine::Attempt::default()),
        };
        let step = self.machine.poll_into(next, guard.core(), || repeatable, waker, guard.clock());
        guard.publish_events();
        match step {
            machine::Step::Run(()) => Step::Run(self.start(hedge)),
            machine::Step::Wait(until) => self.wait(until),
            machine::Step::Refused(refusal) => self.refuse(refusal),
        }
    }

    /// Starts this hedge, or else the attempt in the first place.
    #[inline(always)]
    fn start(&mut self, hedge: Option<machine::Attempt>) -> u32 {
        let running = match hedge {
            None => &mut self.first,
            Some(attempt) => {
                let state = AttemptState::new(attempt);
                self.hedges.push_mut(Running { state, ..Running::default() })
            }
        };
        self.started += 1;
        let is_timed = self.cancellable || running.state.attempt.wake_at() != Time::NEVER;
        if is_timed {
            running.state.check_timeout(&self.guard, Time::ZERO);
        }
        if self.exchange.as_ref().is_some_and(|it| it.has_upload) {
            running.state.upload = Some(Arc::new(Upload::unseen(&self.guard)));
        }
        // Last, so that a panic above leaves no attempt that seems to run.
        running.number = self.started;
        running.number
    }

    #[cold]
    fn refuse(&self, refusal: machine::Refusal) -> Step {
        let (resource, (limit, deadline)) = (self.guard.shared_name(), self.machine.passed_limit());
        Step::Stopped(Box::new(match refusal.by {
            GuardKind::Timeout => Timeout { resource, limit, deadline }.into(),
            _ => self.guard.refusal(refusal).into(),
        }))
    }

    #[cold]
    fn wait(&mut self, until: Time) -> Step {
        let is_running = self.first.number != 0 || !self.hedges.is_empty();
        match self.guard.clock() {
            _ if self.machine.is_queued() => {
                let (ticket, _) = self.ticket.get_or_insert_with(notices::new_ticket);
                let ticket = *ticket;
                Step::Queued(self.time_until(until).unwrap_or(QUEUE_POLL).min(QUEUE_POLL), ticket)
            }
            Clock::Manual(now) if !is_running && until != Time::NEVER => {
                now.fetch_max(until.as_nanos(), Relaxed);
                Step::Wait(Some(Duration::ZERO))
            }
            _ => Step::Wait(self.time_until(until)),
        }
    }

    /// How long to sleep before looking whether `at` has come.
    fn time_until(&self, at: Time) -> Option<Duration> {
        (at != Time::NEVER).then(|| match self.guard.clock() {
            Clock::Manual(_) => MANUAL_POLL,
            clock => at.since(clock.now()),
        })
    }

    fn end_attempt(&mut self, number: u32, own: &Outcome) -> Option<Report> {
        let (guard, now) = (self.guard.clone(), self.guard.now());
        let has_failed =
            matches!(own.as_core(), machine::Outcome::Error(_) | machine::Outcome::Abandoned);
        // A client that was told of the limit may enforce it a moment early.
        let reached = if has_failed && self.exchange.is_some() { now + TIMER_SLACK } else { now };
        let mut running = std::mem::take(self.running(number)?);
        self.hedges.retain(|hedge| hedge.number != 0);
        running.state.settle(&guard, own.cost);
        if own.as_core() != machine::Outcome::Ignored {
            running.expire(&guard, reached);
        }
        let (timeout, outcome) = match running.expired.map(|it| *it) {
            Some((timeout, outcome)) if has_failed => (Some(timeout.into()), outcome),
            Some((_, late @ machine::Outcome::Error(_))) => (None, late),
            _ => (None, own.as_core()),
        };
        let counted_as = running.state.finish(&guard, outcome);
        self.machine.handle_timeout(now);
        let report = AttemptReport { outcome, advice: own.advice };
        let may_retry = || has_failed && (self.repeatable || own.unsent);
        let end = self.machine.report_finished(
            guard.core(),
            counted_as,
            report,
            may_retry,
            guard.clock(),
        );
        guard.publish_events();
        let counted_as = counted_as.map_or("success", |it| describe(outcome, it)).to_owned();
        Some(Report { is_done: end.is_some() || own.is_success(), timeout, counted_as })
    }
}

impl Running {
    /// Notes whether it has passed its limit by the time that has been `reached`.
    pub(super) fn expire(&mut self, guard: &Guard, reached: Time) -> bool {
        if self.expired.is_none() {
            self.expired = self.state.check_timeout(guard, reached).map(Box::new);
        }
        self.expired.is_some()
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if !self.is_done || self.first.number != 0 || !self.hedges.is_empty() {
            self.close();
        }
        while let Some(&(number, _)) = self.slots.last().filter(|_| !self.is_broken) {
            self.release_slot(number, false);
        }
        if self.exchange.is_some() {
            self.contain(|call| call.exchange = None);
        }
    }
}
