//! One running attempt: its permits, its time limits, and how it ends.

use std::time::Duration;

use super::admission::Permits;
use super::usual_time::EndedBy;
use super::{Guard, Outcome, PROBE_ANSWER_TIME};
use crate::bulkhead::Slot;
use crate::link::GuardKind;
use crate::mechanism::{Completion, Mechanism};
use crate::policy::Classification;
use crate::retry::TIMEOUT;
use crate::time::nanos;
use crate::{Clock, Key, State, Time};

/// A running attempt: what it holds, and when it is cut short. It may outlive its [`Call`](super::Call), as a
/// response's body does. The default holds nothing, and has no limit.
#[derive(Debug)]
pub struct Attempt {
    pub(super) permits: Option<Permits>,
    pub(super) limits: TimeLimits,
    pub(super) key: Option<Key>,
}

/// The limit that an attempt has passed.
#[derive(Clone, Copy, Debug)]
pub struct Expired {
    /// Its length.
    pub limit: Duration,
    /// True for the call's deadline, and false for the attempt's timeout.
    pub is_deadline: bool,
    /// What to end the attempt with: a `timeout`, or [`Outcome::Abandoned`].
    pub outcome: Outcome<'static>,
}

impl Default for Attempt {
    #[inline]
    fn default() -> Self {
        Self { permits: None, limits: TimeLimits::NONE, key: None }
    }
}

impl Attempt {
    /// When it is cut short.
    #[inline]
    pub fn ends_at(&self) -> Time {
        self.limits.ends_at
    }

    /// Whether [`Self::ends_at`] is the caller's own deadline, and not a limit of the policy's.
    pub fn ends_by_caller(&self) -> bool {
        self.limits.kind == Kind::Caller
    }

    /// When to call [`Self::handle_timeout`].
    #[inline]
    pub fn wake_at(&self) -> Time {
        self.limits.ends_at.min(self.limits.shadow_ends_at)
    }

    /// Says whether to cut the attempt short, now that the driver's timer has `reached` this time.
    /// A limit in shadow mode is only recorded, and the attempt runs on.
    ///
    /// Call it whenever the attempt is found still running, which also has the attempt timed.
    #[inline]
    pub fn handle_timeout(
        &mut self,
        guard: &Guard,
        reached: Time,
        clock: &impl Clock,
    ) -> Option<Expired> {
        if self.started().is_none() {
            self.time_from(clock.now());
        }
        if self.limits.shadow_ends_at <= reached {
            self.limits.shadow_ends_at = Time::NEVER;
            guard.stats.add_refusal(GuardKind::Timeout, true, clock);
            if self.expire(guard, guard.policy_limit(), reached) != Outcome::Abandoned {
                guard.time_out_in_shadow(self.permits.as_mut(), clock);
            }
        }
        let TimeLimits { ends_at, length, kind, .. } = self.limits;
        (ends_at <= reached).then(|| Expired {
            limit: Duration::from_nanos(length),
            is_deadline: kind != Kind::Timeout,
            outcome: match kind {
                Kind::Caller => Outcome::Abandoned,
                Kind::Timeout | Kind::Deadline => self.expire(guard, length, reached),
            },
        })
    }

    /// The outcome of an attempt that has passed a limit of the policy's.
    #[cold]
    fn expire(&self, guard: &Guard, length: u64, now: Time) -> Outcome<'static> {
        let waited = self.started().map_or(0, |started| nanos(now.since(started)));
        match guard.usual_time.add_unanswered(waited, EndedBy::Policy(length), now) {
            true => Outcome::Error(TIMEOUT),
            false => Outcome::Abandoned,
        }
    }

    #[inline]
    fn started(&self) -> Option<Time> {
        self.permits.as_ref()?.sample.started()
    }

    /// Leaves the time before `at` out of an attempt that is about to end without an answer, since
    /// until then the dependency was waiting for the caller.
    pub fn time_from(&mut self, at: Time) {
        if let Some(permits) = &mut self.permits {
            permits.time_from(at);
        }
    }

    /// When to call [`Self::handle_answering`], for an attempt whose response begins `now` and may
    /// never end. It is [`Time::NEVER`] if the attempt's own limit comes in time to judge a probe.
    pub fn answering_at(&self, guard: &Guard, now: Time) -> Time {
        let hung_at = match (&self.permits, guard.rules().breaker) {
            (Some(permits), _) if permits.throttle.is_held() => Time::NEVER,
            (Some(_), Some(breaker)) => self.started().unwrap_or(now) + breaker.probe_timeout,
            _ => return Time::NEVER,
        };
        match self.wake_at() < hung_at {
            true => Time::NEVER,
            false => now + PROBE_ANSWER_TIME.min(hung_at.since(now) / 2),
        }
    }

    /// Notes that the response is still open and has not failed. A probe has then succeeded, and
    /// so has an attempt under a throttle, which would take an endless stream for a queue. The attempt
    /// keeps its other permits, and any other attempt is judged at its end.
    pub fn handle_answering(&mut self, guard: &Guard, clock: &impl Clock) {
        if let Some(permits) = &mut self.permits
            && (permits.throttle.is_held() || guard.state(clock.now()) == State::HalfOpen)
        {
            let (counts_as, is_throttled) = (Classification::Success, permits.throttle.is_held());
            let end = Completion {
                counts_as,
                slow: false,
                timed_out: false,
                at: None,
                took: 0,
                is_throttled,
            };
            guard.stats.add_early_success();
            guard.mechanisms.breaker.release(std::mem::take(&mut permits.breaker), end, clock);
            guard.mechanisms.throttle.release(std::mem::take(&mut permits.throttle), end, clock);
        }
    }

    /// Charges it its real cost, unless it has been recorded.
    pub fn settle(&mut self, guard: &Guard, cost: u32, clock: &impl Clock) {
        if let Some(permits) = &mut self.permits {
            guard.settle(permits, cost, self.key.as_ref(), clock);
        }
    }

    /// Records `outcome` and gives everything back, unless that has been done.
    #[inline(always)]
    pub fn finish(
        &mut self,
        guard: &Guard,
        outcome: Outcome<'_>,
        clock: &impl Clock,
    ) -> Option<Classification> {
        match outcome {
            Outcome::Success => Some(guard.finish(self.permits.take()?, Outcome::Success, clock)),
            _ => self.finish_otherwise(guard, outcome, clock),
        }
    }

    /// Kept apart, so that only the code for a success is inlined.
    #[inline(never)]
    fn finish_otherwise(
        &mut self,
        guard: &Guard,
        outcome: Outcome<'_>,
        clock: &impl Clock,
    ) -> Option<Classification> {
        self.permits.take().map(|permits| guard.finish(permits, outcome, clock))
    }

    /// Whether it has yet to be recorded.
    #[inline]
    pub fn is_unfinished(&self) -> bool {
        self.permits.is_some()
    }

    /// The bulkhead's slot, for work that cannot be cancelled. [`Guard::release_slot`] frees it.
    pub fn take_slot(&mut self) -> Slot {
        self.permits.as_mut().map(|it| std::mem::take(&mut it.bulkhead)).unwrap_or_default()
    }

    /// Its enforced limit alone, if it has one, for the body of a response that is already judged.
    pub fn only_limit(&self) -> Option<Self> {
        let limits = TimeLimits { shadow_ends_at: Time::NEVER, ..self.limits };
        (limits.ends_at != Time::NEVER).then_some(Self { permits: None, limits, key: None })
    }
}

impl Permits {
    /// As [`Attempt::time_from`].
    pub(crate) fn time_from(&mut self, at: Time) {
        self.sample = self.sample.start_from(at);
    }
}

/// The soonest of the limits that are enforced, and the soonest that shadow mode only counts.
#[derive(Clone, Copy, Debug)]
pub(super) struct TimeLimits {
    pub(super) ends_at: Time,
    /// The length of the enforced one, in nanoseconds.
    pub(super) length: u64,
    kind: Kind,
    shadow_ends_at: Time,
}

/// It fills a word, since a struct with padding is copied in slow, overlapping pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Kind {
    Timeout,
    Deadline,
    /// The caller's own deadline.
    Caller,
}

impl TimeLimits {
    pub(super) const NONE: Self =
        Self { ends_at: Time::NEVER, length: 0, kind: Kind::Timeout, shadow_ends_at: Time::NEVER };

    /// Adds a limit that starts now. A `length` of `u64::MAX` is none, and reads no clock.
    #[inline(always)]
    pub(super) fn and(
        self,
        length: u64,
        kind: Kind,
        shadow: bool,
        now: impl FnOnce() -> Time,
    ) -> Self {
        if length == u64::MAX {
            return self;
        }
        match Time::from_nanos(now().as_nanos().saturating_add(length)) {
            at if shadow => Self { shadow_ends_at: self.shadow_ends_at.min(at), ..self },
            ends_at if ends_at < self.ends_at => Self { ends_at, length, kind, ..self },
            _ => self,
        }
    }
}
