//! One attempt's way past the mechanisms: their order, waiting for them, and what a refusal gives back.
//!
//! Each mechanism is enforced or in shadow mode by itself. One in shadow mode neither refuses nor
//! delays, and changes nothing for those that are enforced.

use std::mem::{replace, take};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::task::Waker;

use super::stats::Sample;
use super::{Guard, Outcome};
use crate::breaker::CircuitBreaker;
use crate::bulkhead::Bulkhead;
use crate::key_limit::KeyLimiter;
use crate::link::{GuardKind, INJECTED};
use crate::mechanism::{Charge, Completion, Grant, Mechanism, Refused, Request};
use crate::policy::{Classification, Resolved};
use crate::rate_limit::RateLimiter;
use crate::retry::TIMEOUT;
use crate::throttle::Throttle;
use crate::time::nanos;
use crate::{Clock, Priority, Time};

/// Writes each step of admission for a list of mechanisms, with no dynamic dispatch.
macro_rules! mechanisms {
    ($($name:ident: $mechanism:ty,)+) => {
        #[derive(Debug)]
        pub(super) struct Mechanisms {
            $(pub(super) $name: $mechanism,)+
            /// A bit for each [`GuardKind`] that is in shadow mode.
            shadowed: AtomicU8,
            /// A limiter has something that the server should hear at once.
            pub(super) report_soon: AtomicBool,
        }

        /// All that a running attempt holds.
        #[derive(Debug, Default)]
        #[must_use = "permits stay taken until they are given to `Guard::finish`"]
        pub struct Permits {
            $(pub(super) $name: <$mechanism as Mechanism>::Permit,)+
            pub(super) sample: Sample,
        }

        impl Mechanisms {
            pub(super) fn new(threads: usize, seed: u64) -> Self {
                let (shadowed, report_soon) = Default::default();
                Self { $($name: Mechanism::new(threads, seed),)+ shadowed, report_soon }
            }

            pub(super) fn configure(&self, rules: &Resolved, now: Time) {
                let shadowed = 0 $(| u8::from(rules.is_shadowed(<$mechanism>::KIND))
                    << <$mechanism>::KIND as u8)+;
                // While the rules change, a mechanism acts only if both the old and the new say so.
                self.shadowed.fetch_or(shadowed, Relaxed);
                $(self.$name.configure(rules, now);)+
                self.shadowed.store(shadowed, Relaxed);
            }

            /// Asks each mechanism in turn, or only those that come `after` one, until one stops it.
            #[inline(always)]
            fn acquire(
                &self,
                permits: &mut Permits,
                mut after: Option<GuardKind>,
                entry: &mut Entry,
                charge: Charge<'_>,
                clock: &impl Clock,
            ) -> Result<(), Stop> {
                $(let kind = <$mechanism>::KIND;
                if after.take_if(|after| *after == kind).is_none()
                    && after.is_none()
                    && let Some(request) = entry.request(kind, charge, &self.report_soon)
                {
                    match self.$name.acquire(request, clock) {
                        Ok(Grant { permit, wait_until }) => {
                            permits.$name = permit;
                            wait_until.map_or(Ok(()), |until| Err(Stop::Wait(kind, until)))?;
                        }
                        Err(refused) => entry.refuse(&self.$name, refused)?,
                    }
                })+
                Ok(())
            }

            /// Takes a waiting attempt on from where it stopped, and then checks all its permits.
            fn resume(
                &self,
                Waiting { permits, kind, until, entry }: &mut Waiting,
                charge: Charge<'_>,
                due: bool,
                waker: &Waker,
                clock: &impl Clock,
            ) -> Result<(), Stop> {
                $(if *kind == <$mechanism>::KIND {
                    match self.$name.poll_ready(&mut permits.$name, due, waker, clock) {
                        Ok(true) => {}
                        Ok(false) => return Err(Stop::Wait(*kind, *until)),
                        Err(refused) => entry.refuse(&self.$name, refused)?,
                    }
                })+
                self.acquire(permits, Some(*kind), entry, charge, clock)?;
                $(self.$name.revalidate(&mut permits.$name, clock)
                    .or_else(|refused| entry.refuse(&self.$name, refused))?;)+
                Ok(())
            }

            /// Takes back the permits of the mechanisms that are in shadow mode.
            #[inline(always)]
            fn give_back_shadowed(&self, permits: &mut Permits, entry: Entry, clock: &impl Clock) {
                $(if entry.is_shadowed(<$mechanism>::KIND) {
                    self.$name.give_back(take(&mut permits.$name), clock);
                })+
            }

            /// Takes back all that an attempt which never ran was given.
            #[inline(always)]
            pub(super) fn give_back(&self, permits: Permits, clock: &impl Clock) {
                $(self.$name.give_back(permits.$name, clock);)+
            }

            /// The outer mechanisms hear first, so that a waiter does not start on a slot which was
            /// freed by the failure that opens the breaker.
            #[inline(always)]
            pub(super) fn release(&self, permits: Permits, end: Completion, clock: &impl Clock) {
                $(self.$name.release(permits.$name, end, clock);)+
            }
        }
    };
}

// The order in which an attempt meets them. A new mechanism is one more line here.
mechanisms! {
    breaker: CircuitBreaker,
    throttle: Throttle,
    key_limit: KeyLimiter,
    rate_limit: RateLimiter,
    bulkhead: Bulkhead,
}

/// What the mechanisms need to know of an attempt.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Needs<'a> {
    /// It will block a thread of its own.
    pub(super) thread: bool,
    /// `None` is the policy's.
    pub(super) priority: Option<Priority>,
    /// It is a retry or a hedge.
    pub(super) is_retry: bool,
    pub(super) charge: Charge<'a>,
}

/// What an attempt asks of the mechanisms, and what those in shadow mode have made of it.
#[derive(Clone, Copy, Debug)]
struct Entry {
    start_by: Time,
    needs_thread: bool,
    priority: Priority,
    is_retry: bool,
    /// As in [`Mechanisms`].
    shadowed: u8,
    /// The first mechanism in shadow mode that refused it.
    would_refuse: Option<GuardKind>,
}

impl Entry {
    #[inline(always)]
    fn is_shadowed(self, kind: GuardKind) -> bool {
        self.shadowed >> kind as u8 & 1 == 1
    }

    /// `None` for a mechanism in shadow mode that the attempt would not have reached.
    #[inline(always)]
    fn request<'a>(
        self,
        kind: GuardKind,
        charge: Charge<'a>,
        report_soon: &'a AtomicBool,
    ) -> Option<Request<'a>> {
        let Self { start_by, needs_thread, priority, is_retry, .. } = self;
        let shadow = self.is_shadowed(kind);
        (self.would_refuse.is_none() || !shadow).then_some(Request {
            start_by,
            shadow,
            needs_thread,
            priority,
            is_retry,
            charge,
            report_soon,
        })
    }

    /// Stops the attempt, or in shadow mode only notes the refusal.
    #[inline(always)]
    fn refuse<M: Mechanism>(&mut self, mechanism: &M, refused: Refused) -> Result<(), Stop> {
        if !self.is_shadowed(M::KIND) || mechanism.is_forced() {
            return Err(Stop::Refuse(M::kind_of(refused), refused));
        }
        self.would_refuse.get_or_insert(M::kind_of(refused));
        Ok(())
    }
}

/// Why an attempt did not get past a mechanism.
#[derive(Clone, Copy)]
enum Stop {
    Wait(GuardKind, Time),
    Refuse(GuardKind, Refused),
}

/// Which mechanism refused an attempt, and when to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The mechanism.
    pub by: GuardKind,
    /// Its advice.
    pub refused: Refused,
}

impl Refusal {
    /// What a caller gets for an attempt that a drill failed.
    pub(super) const INJECTED: Self = Self { by: GuardKind::Injected, refused: Refused::FOR_NOW };
}

/// An attempt that waits for one mechanism, with the permits that it has so far.
#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) permits: Permits,
    pub(super) kind: GuardKind,
    pub(super) until: Time,
    entry: Entry,
}

pub(super) enum Admission {
    /// Its permits are in the place that was given for them.
    Admitted,
    /// Boxed, so that the calls which need not wait have less to carry.
    Waiting(Box<Waiting>),
    Refused(Refusal),
}

impl Guard {
    /// Admits one attempt now or not at all.
    #[inline(always)]
    pub fn try_acquire(&self, clock: &impl Clock) -> Result<Permits, Refusal> {
        self.try_acquire_as(None, Charge::default(), clock)
    }

    /// The same, with a key and a cost, and at a priority. `None` is the policy's.
    #[inline(always)]
    pub fn try_acquire_as(
        &self,
        priority: Option<Priority>,
        charge: Charge<'_>,
        clock: &impl Clock,
    ) -> Result<Permits, Refusal> {
        let needs = Needs { priority, charge, ..Needs::default() };
        let (mut permits, mut entry) = (Permits::default(), self.entry(Time::ZERO, needs, clock));
        let refusal =
            match self.mechanisms.acquire(&mut permits, None, &mut entry, needs.charge, clock) {
                Ok(()) => {
                    self.start(&mut permits, entry, clock);
                    if self.drills.is_on() && self.drill_fails(clock) {
                        self.finish(permits, Outcome::Error(INJECTED), clock);
                        return Err(Refusal::INJECTED);
                    }
                    return Ok(permits);
                }
                Err(Stop::Refuse(by, refused)) => Refusal { by, refused },
                Err(Stop::Wait(by, _)) => Refusal { by, refused: Refused::FOR_NOW },
            };
        Err(self.refuse(permits, refusal, clock))
    }

    /// A permit never waits, so no drill delays it.
    #[cold]
    fn drill_fails(&self, clock: &impl Clock) -> bool {
        self.drills.draw(clock.now()).fails
    }

    /// Admits a hedge now or not at all. Its call goes on either way, so a refusal is not counted.
    /// The budget pays last, and so only for a hedge that runs.
    pub(super) fn admit_hedge(&self, needs: Needs<'_>, clock: &impl Clock) -> Option<Permits> {
        let (mut permits, mut entry) = (Permits::default(), self.entry(Time::ZERO, needs, clock));
        if self.mechanisms.acquire(&mut permits, None, &mut entry, needs.charge, clock).is_ok()
            && self.budget.withdraw(clock.now())
        {
            self.start(&mut permits, entry, clock);
            return Some(permits);
        }
        self.mechanisms.give_back(permits, clock);
        None
    }

    /// Admits an attempt, and writes its permits straight into `place`.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        place: &mut Option<Permits>,
        start_by: Time,
        needs: Needs<'_>,
        clock: &impl Clock,
    ) -> Admission {
        let mut entry = self.entry(start_by, needs, clock);
        let permits = place.insert(Permits::default());
        match self.mechanisms.acquire(permits, None, &mut entry, needs.charge, clock) {
            Ok(()) => {
                self.start(permits, entry, clock);
                Admission::Admitted
            }
            Err(stop) => self.stop(place.take().unwrap_or_default(), stop, entry, clock),
        }
    }

    /// Takes a waiting attempt as far as it can go. `due` says that its wait is over.
    pub(super) fn resume(
        &self,
        place: &mut Option<Permits>,
        mut waiting: Box<Waiting>,
        charge: Charge<'_>,
        due: bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Admission {
        // The policy may have changed meanwhile.
        waiting.entry.shadowed = self.mechanisms.shadowed.load(Relaxed);
        match self.mechanisms.resume(&mut waiting, charge, due, waker, clock) {
            Err(Stop::Wait(kind, _)) if kind == waiting.kind => Admission::Waiting(waiting),
            // It has moved on to a later mechanism, which does not know its waker yet.
            Err(Stop::Wait(kind, until)) => {
                (waiting.kind, waiting.until) = (kind, until);
                self.resume(place, waiting, charge, false, waker, clock)
            }
            Err(stop) => self.stop(waiting.permits, stop, waiting.entry, clock),
            Ok(()) => {
                self.start(place.insert(waiting.permits), waiting.entry, clock);
                Admission::Admitted
            }
        }
    }

    /// Charges a running attempt its real cost. The difference is given back or owed. No
    /// attempt costs more than a whole limit, so that one wrong figure cannot stop all calls for long.
    pub fn settle(
        &self,
        permits: &mut Permits,
        cost: u32,
        key: Option<&crate::Key>,
        clock: &impl Clock,
    ) {
        let Mechanisms { key_limit, rate_limit, report_soon, .. } = &self.mechanisms;
        self.stats.add_cost(cost, true, clock);
        key_limit.settle(&mut permits.key_limit, cost, key, report_soon, clock);
        let cost = self.rules().rate_limit.map_or(cost, |it| cost.min(it.limit));
        rate_limit.settle(&mut permits.rate_limit, cost, report_soon, clock);
    }

    /// Tells the mechanisms, which are all in shadow mode, that an attempt has timed out. The attempt
    /// runs on without permits, and metrics and alerts count it by its own result.
    #[cold]
    pub(super) fn time_out_in_shadow(&self, permits: Option<&mut Permits>, clock: &impl Clock) {
        let Some(permits) = permits else { return };
        let (sample, now) = (permits.sample, clock.now());
        // Its real cost may yet be settled.
        let (key_limit, rate_limit) = (take(&mut permits.key_limit), take(&mut permits.rate_limit));
        let held =
            replace(permits, Permits { sample, key_limit, rate_limit, ..Permits::default() });
        let class = self.rules().failures.classify(TIMEOUT);
        let took = sample.started().map_or(0, |started| nanos(now.since(started)));
        let slow = class != Classification::Ignored && took > self.slow_call.load(Relaxed);
        // The breaker also counts successes for the report, and this attempt is yet to be counted.
        let counts_as =
            if class == Classification::Success { Classification::Ignored } else { class };
        let is_throttled = held.throttle.is_held();
        let end =
            Completion { counts_as, slow, timed_out: true, at: Some(now), took, is_throttled };
        self.mechanisms.release(held, end, clock);
    }

    #[inline(always)]
    fn entry(&self, start_by: Time, needs: Needs<'_>, clock: &impl Clock) -> Entry {
        self.stats.add_cost(needs.charge.cost, false, clock);
        let shadowed = self.mechanisms.shadowed.load(Relaxed);
        let Needs { thread: needs_thread, priority, is_retry, .. } = needs;
        let priority = priority.unwrap_or_else(|| self.priority());
        Entry { start_by, needs_thread, priority, is_retry, shadowed, would_refuse: None }
    }

    #[inline(always)]
    fn stop(&self, permits: Permits, stop: Stop, entry: Entry, clock: &impl Clock) -> Admission {
        match stop {
            Stop::Wait(kind, until) => {
                Admission::Waiting(Box::new(Waiting { permits, kind, until, entry }))
            }
            Stop::Refuse(by, refused) => {
                Admission::Refused(self.refuse(permits, Refusal { by, refused }, clock))
            }
        }
    }

    #[inline(always)]
    fn start(&self, permits: &mut Permits, entry: Entry, clock: &impl Clock) {
        // Shadow mode counts the refusal. For the mechanisms in that mode the attempt never ran.
        if let Some(by) = entry.would_refuse {
            self.stats.add_refusal(by, true, clock);
            self.mechanisms.give_back_shadowed(permits, entry, clock);
        }
        let must_time = self.slow_call.load(Relaxed) != u64::MAX || permits.throttle.is_timed();
        permits.sample = self.stats.sample(must_time, clock);
    }

    /// Counts a refusal, and gives everything back.
    #[inline(always)]
    fn refuse(&self, permits: Permits, refusal: Refusal, clock: &impl Clock) -> Refusal {
        self.stats.add_refusal(refusal.by, false, clock);
        self.mechanisms.give_back(permits, clock);
        refusal
    }
}
