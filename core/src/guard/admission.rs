//! One attempt's way past the mechanisms: their order, waiting for them, and what a refusal gives back.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::Guard;
use super::stats::Sample;
use crate::breaker::CircuitBreaker;
use crate::bulkhead::Bulkhead;
use crate::link::GuardKind;
use crate::mechanism::{Completion, Grant, Mechanism, Refused, Request};
use crate::policy::Resolved;
use crate::rate_limit::RateLimiter;
use crate::{Clock, Time};

/// Writes each step of admission for a list of mechanisms, with no dynamic dispatch.
macro_rules! mechanisms {
    ($($name:ident: $mechanism:ty,)+) => {
        #[derive(Debug)]
        pub(super) struct Mechanisms {
            $(pub(super) $name: $mechanism,)+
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
                Self { $($name: Mechanism::new(threads, seed),)+ }
            }

            pub(super) fn configure(&self, rules: &Resolved, now: Time) {
                $(self.$name.configure(rules, now);)+
            }

            /// Asks each mechanism in turn, or only those that come `after` one, until one stops it.
            #[inline(always)]
            fn acquire(
                &self,
                permits: &mut Permits,
                mut after: Option<GuardKind>,
                request: Request,
                clock: &impl Clock,
            ) -> Result<(), Stop> {
                $(let kind = <$mechanism>::KIND;
                if after.take_if(|after| *after == kind).is_none() && after.is_none() {
                    let granted = self.$name.acquire(request, clock);
                    let Grant { permit, wait_until } = granted.map_err(|it| Stop::Refuse(kind, it))?;
                    permits.$name = permit;
                    wait_until.map_or(Ok(()), |until| Err(Stop::Wait(kind, until)))?;
                })+
                Ok(())
            }

            /// Takes a waiting attempt on from where it stopped, and then checks all its permits.
            fn resume(
                &self,
                Waiting { permits, kind, until, request }: &mut Waiting,
                due: bool,
                waker: &Waker,
                clock: &impl Clock,
            ) -> Result<(), Stop> {
                $(if *kind == <$mechanism>::KIND {
                    let ready = self.$name.poll_ready(&mut permits.$name, due, waker, clock);
                    if !ready.map_err(|it| Stop::Refuse(*kind, it))? {
                        return Err(Stop::Wait(*kind, *until));
                    }
                })+
                self.acquire(permits, Some(*kind), *request, clock)?;
                $(self.$name.revalidate(&mut permits.$name, clock)
                    .map_err(|it| Stop::Refuse(<$mechanism>::KIND, it))?;)+
                Ok(())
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
    rate_limit: RateLimiter,
    bulkhead: Bulkhead,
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

/// An attempt that waits for one mechanism, with the permits that it has so far.
#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) permits: Permits,
    kind: GuardKind,
    pub(super) until: Time,
    request: Request,
}

pub(super) enum Admission {
    Admitted(Permits),
    /// Boxed, so that the calls which need not wait have less to carry.
    Waiting(Box<Waiting>),
    Refused(Refusal),
}

impl Guard {
    /// Admits one attempt now or not at all.
    #[inline(always)]
    pub fn try_acquire(&self, clock: &impl Clock) -> Result<Permits, Refusal> {
        let (mut permits, request) = (Permits::default(), self.request(Time::ZERO, false));
        let refusal = match self.mechanisms.acquire(&mut permits, None, request, clock) {
            Ok(()) => return Ok(self.start(permits, clock)),
            Err(Stop::Refuse(by, refused)) => Refusal { by, refused },
            Err(Stop::Wait(by, _)) => Refusal { by, refused: Refused::FOR_NOW },
        };
        self.refuse(permits, refusal, request, clock)
    }

    /// Admits a hedge now or not at all. Its call goes on either way, so a refusal is not counted.
    /// The budget pays last, and so only for a hedge that runs.
    pub(super) fn admit_hedge(&self, needs_thread: bool, clock: &impl Clock) -> Option<Permits> {
        let (mut permits, request) = (Permits::default(), self.request(Time::ZERO, needs_thread));
        if self.mechanisms.acquire(&mut permits, None, request, clock).is_ok()
            && self.budget.withdraw(clock.now())
        {
            return Some(self.start(permits, clock));
        }
        self.mechanisms.give_back(permits, clock);
        None
    }

    #[inline(always)]
    pub(super) fn admit(
        &self,
        start_by: Time,
        needs_thread: bool,
        clock: &impl Clock,
    ) -> Admission {
        let (mut permits, request) = (Permits::default(), self.request(start_by, needs_thread));
        let result = self.mechanisms.acquire(&mut permits, None, request, clock);
        self.conclude(permits, result, request, clock)
    }

    /// Takes a waiting attempt as far as it can go. `due` says that its wait is over.
    pub(super) fn resume(
        &self,
        mut waiting: Box<Waiting>,
        due: bool,
        waker: &Waker,
        clock: &impl Clock,
    ) -> Admission {
        // The policy may have changed meanwhile.
        waiting.request.shadow = self.shadow.load(Relaxed);
        match self.mechanisms.resume(&mut waiting, due, waker, clock) {
            Err(Stop::Wait(kind, _)) if kind == waiting.kind => Admission::Waiting(waiting),
            // It has moved on to a later mechanism, which does not know its waker yet.
            Err(Stop::Wait(kind, until)) => {
                (waiting.kind, waiting.until) = (kind, until);
                self.resume(waiting, false, waker, clock)
            }
            result => self.conclude(waiting.permits, result, waiting.request, clock),
        }
    }

    #[inline(always)]
    fn request(&self, start_by: Time, needs_thread: bool) -> Request {
        Request { start_by, shadow: self.shadow.load(Relaxed), needs_thread }
    }

    #[inline(always)]
    fn conclude(
        &self,
        permits: Permits,
        result: Result<(), Stop>,
        request: Request,
        clock: &impl Clock,
    ) -> Admission {
        match result {
            Ok(()) => Admission::Admitted(self.start(permits, clock)),
            Err(Stop::Wait(kind, until)) => {
                Admission::Waiting(Box::new(Waiting { permits, kind, until, request }))
            }
            Err(Stop::Refuse(by, refused)) => self
                .refuse(permits, Refusal { by, refused }, request, clock)
                .map_or_else(Admission::Refused, Admission::Admitted),
        }
    }

    #[inline(always)]
    fn start(&self, permits: Permits, clock: &impl Clock) -> Permits {
        let must_time = self.slow_call.load(Relaxed) != u64::MAX;
        Permits { sample: self.stats.sample(must_time, clock), ..permits }
    }

    /// Gives everything back. In shadow mode the attempt runs all the same, and holds nothing.
    #[inline(always)]
    fn refuse(
        &self,
        permits: Permits,
        refusal: Refusal,
        Request { shadow, .. }: Request,
        clock: &impl Clock,
    ) -> Result<Permits, Refusal> {
        self.stats.add_refusal(refusal.by, shadow, clock);
        self.mechanisms.give_back(permits, clock);
        if shadow { Ok(self.start(Permits::default(), clock)) } else { Err(refusal) }
    }
}
