//! The throttle of one resource in one agent: it admits what the dependency can serve, the most
//! important calls first.
//!
//! An attempt must pass three things: an outage (`outage.rs`), the level (`controller.rs`, here or
//! on the server), and the bound on calls in flight (`in_flight.rs`). `state.rs` decides under a
//! lock, and this file publishes the result in atomics, so that a healthy call costs one atomic
//! addition at its start and one at its end.

mod controller;
mod counters;
mod in_flight;
mod outage;
mod state;
mod symptoms;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

pub use controller::Findings;
pub(crate) use controller::{Control, Controller, Settings};
use counters::Counters;
use in_flight::InFlightLimit;
pub(crate) use outage::FailureRun;
use parking_lot::Mutex;
use state::{Outage, ThrottleState};
pub(crate) use symptoms::Sample;
pub use symptoms::Symptom;

use crate::link::{Admissions, GuardKind, Level, ThrottleReport, ThrottleVerdict};
use crate::mechanism::{Completion, Grant, Mechanism, Refused, Request};
use crate::policy::{Classification, Resolved};
use crate::sync::Striped;
use crate::{Clock, State, Tier, Time};

/// What a refusal in the fleet's outage advises. The fleet probes about this often.
const OUTAGE_RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Throttle {
    /// Whether the policy has a throttle.
    is_on: AtomicBool,
    has_news: AtomicBool,
    threads: usize,
    seed: u64,
    /// Most guards never have a throttle, and do not pay for one.
    shared: OnceLock<Box<Shared>>,
}

#[derive(Debug)]
struct Shared {
    /// An attempt is admitted unchecked unless its number has these bits clear. They are none
    /// while anything is refused, and more the busier the agent is.
    check_mask: AtomicU64,
    /// The bits of an `f64`.
    level: AtomicU64,
    due_at: AtomicU64,
    disabled_until: AtomicU64,
    is_open: AtomicBool,
    awaits_success: AtomicBool,
    counters: Striped<Counters>,
    in_flight: InFlightLimit,
    state: Mutex<(ThrottleState, News)>,
}

/// What the rest of the guard has to know of the throttle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct News {
    pub(crate) state: State,
    pub(crate) by_fleet: bool,
    /// Whether this agent's own calls all fail.
    pub(crate) own_outage: bool,
    pub(crate) shadow: bool,
    pub(crate) report_soon: bool,
}

/// An attempt's tier and two flags, in one word. The default is that of an attempt which no
/// throttle counts.
#[derive(Debug, Default)]
pub(crate) struct Permit(u64);

impl Permit {
    const TIER: u64 = 3;
    const HELD: u64 = 4;
    const TIMED: u64 = 8;

    /// Whether the throttle needs the attempt's latency.
    #[inline(always)]
    pub(crate) fn is_timed(&self) -> bool {
        self.0 & Self::TIMED != 0
    }

    #[inline(always)]
    pub(crate) fn is_held(&self) -> bool {
        self.0 != 0
    }
}

impl Mechanism for Throttle {
    const KIND: GuardKind = GuardKind::Throttle;
    type Permit = Permit;

    fn new(threads: usize, seed: u64) -> Self {
        Self { is_on: false.into(), has_news: false.into(), threads, seed, shared: OnceLock::new() }
    }

    fn configure(&self, rules: &Resolved, now: Time) {
        if rules.throttle.is_some() {
            self.shared.get_or_init(|| Box::new(Shared::new(self.threads)));
        }
        self.update(now, |state, counters| state.configure(rules, counters));
    }

    #[inline(always)]
    fn acquire(&self, request: Request<'_>, clock: &impl Clock) -> Result<Grant<Permit>, Refused> {
        let Some(shared) = self.is_on.load(Relaxed).then(|| self.shared.get()).flatten() else {
            return Ok(Grant::now(Permit::default()));
        };
        let tier = Tier::of(request.priority, request.is_retry);
        let admitted = &shared.counters.get(clock.thread()).admitted[tier as usize];
        let mut permit = Permit(Permit::HELD | tier as u64);
        if admitted.load(Relaxed) & shared.check_mask.load(Relaxed) == 0
            || shared.in_flight.is_over()
        {
            if !self.check(shared, tier, clock)? {
                return Ok(Grant::now(Permit::default()));
            }
            permit.0 |= Permit::TIMED;
        }
        admitted.fetch_add(1, Relaxed);
        Ok(Grant::now(permit))
    }

    /// Only an outage knows when to try again, and it is reported as an open breaker.
    #[inline(always)]
    fn kind_of(refused: Refused) -> GuardKind {
        if refused == Refused::FOR_NOW { Self::KIND } else { GuardKind::Breaker }
    }

    /// An attempt that another mechanism refuses is no demand on the dependency.
    #[inline(always)]
    fn give_back(&self, permit: Permit, clock: &impl Clock) {
        if permit.is_held()
            && let Some(shared) = self.shared.get()
        {
            let tier = (permit.0 & Permit::TIER) as usize;
            shared.counters.get(clock.thread()).admitted[tier].fetch_sub(1, Relaxed);
        }
    }

    #[inline(always)]
    fn release(&self, permit: Permit, end: Completion, clock: &impl Clock) {
        let Some(shared) = permit.is_held().then(|| self.shared.get()).flatten() else { return };
        let counters = shared.counters.get(clock.thread());
        if end.counts_as == Classification::Success {
            counters.successes.fetch_add(1, Relaxed);
            if end.at.is_none() && !shared.awaits_success.load(Relaxed) {
                return;
            }
        }
        self.record(shared, end.counts_as, end.at.map(|_| end.took), clock);
    }
}

impl Throttle {
    /// Refuses an attempt, or says whether to count it.
    #[inline(never)]
    fn check(&self, shared: &Shared, tier: Tier, clock: &impl Clock) -> Result<bool, Refused> {
        let now = clock.now();
        if now.as_nanos() < shared.disabled_until.load(Relaxed) {
            return Ok(false);
        }
        // A healthy call never waits for the lock: whoever holds it will do what is due.
        if now.as_nanos() >= shared.due_at.load(Relaxed)
            && let Some(mut locked) = shared.state.try_lock()
        {
            locked.0.advance(&shared.counters, now);
            self.publish(shared, &mut locked);
        }
        let counters = shared.counters.get(clock.thread());
        let nth = (counters.admitted[tier as usize].load(Relaxed))
            .wrapping_add(counters.refused[tier as usize].load(Relaxed));
        let draw = self.draw(nth, tier, clock.thread());
        let outage = (shared.is_open.load(Relaxed))
            .then(|| self.update(now, |state, _| state.outage()))
            .flatten();
        let refused = match outage.unwrap_or(Outage::None) {
            // A probe passes whatever the level, or a low level would leave too few of them.
            Outage::Probes(share) if draw < share => return Ok(true),
            Outage::Probes(_) => Refused::until(now + OUTAGE_RETRY_AFTER, now),
            Outage::Until(at) => Refused::until(at, now),
            Outage::None => {
                let level = Level::new(f64::from_bits(shared.level.load(Relaxed)));
                if draw < level.share(tier)
                    && shared.in_flight.admits(tier, shared.counters.in_flight(), now)
                {
                    return Ok(true);
                }
                Refused::FOR_NOW
            }
        };
        counters.refused[tier as usize].fetch_add(1, Relaxed);
        Err(refused)
    }

    /// A number from 0 to 1 for a tier's `nth` attempt. Multiples of the golden ratio spread the
    /// admitted calls more evenly than random numbers would, and so make shorter queues.
    fn draw(&self, nth: u64, tier: Tier, thread: usize) -> f64 {
        const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
        let stream = (thread & (self.threads.next_power_of_two() - 1)) << 2 | tier as usize;
        let start = fastrand::Rng::with_seed(self.seed ^ stream as u64).u64(..);
        (start.wrapping_add(nth.wrapping_mul(GOLDEN_RATIO)) >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Takes any result but a success that changes nothing and was not timed.
    #[cold]
    fn record(
        &self,
        shared: &Shared,
        counts_as: Classification,
        took: Option<u64>,
        clock: &impl Clock,
    ) {
        let counters = shared.counters.get(clock.thread());
        if counts_as != Classification::Success {
            counters.others.fetch_add(1, Relaxed);
        } else if let Some(took) = took {
            counters.micros.fetch_add(took / 1_000, Relaxed);
            counters.timed.fetch_add(1, Relaxed);
            shared.in_flight.add_success(took);
        }
        match counts_as {
            Classification::Failure => self.update(clock.now(), ThrottleState::add_failure),
            Classification::Success if shared.awaits_success.load(Relaxed) => {
                self.update(clock.now(), ThrottleState::add_success)
            }
            _ => None,
        };
    }

    /// Takes the fleet's verdict, and with `reset` an operator's reset.
    pub(crate) fn follow(&self, verdict: Option<ThrottleVerdict>, reset: bool, now: Time) {
        self.update(now, |state, _| {
            if reset {
                state.reset();
            }
            state.follow(verdict);
        });
    }

    /// Says until when an operator lets every call through, and does what is due by `now`.
    pub(crate) fn set_disabled(&self, until: impl FnOnce() -> Time, now: Time) {
        self.update(now, |state, _| state.disabled_until = until());
    }

    /// Counts every attempt in flight as ended.
    pub(crate) fn forget_attempts(&self) {
        if let Some(Shared { counters, .. }) = self.shared.get().map(Box::as_ref) {
            counters.get(0).others.fetch_add(counters.in_flight(), Relaxed);
        }
    }

    pub(crate) fn tick(&self, now: Time) {
        let Some(shared) = self.shared.get() else { return };
        let mut locked = shared.state.lock();
        // The tick ends the step itself, however late it comes.
        locked.0.now = locked.0.now.max(now);
        locked.0.tick(&shared.counters);
        self.publish(shared, &mut locked);
    }

    /// The admissions and successes since the last report, and what the fleet's throttle must hear.
    pub(crate) fn take_report(&self, now: Time) -> (Admissions, u64, Option<ThrottleReport>) {
        self.update(now, ThrottleState::take_report).unwrap_or_default()
    }

    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    /// Passes on any news, with its time. The lock is held meanwhile, so that news stays in order.
    pub(crate) fn take_news(&self, hear: impl FnOnce(News, Time)) {
        let (true, Some(shared)) = (self.has_news(), self.shared.get()) else { return };
        let (state, news) = &mut *shared.state.lock();
        self.has_news.store(false, Relaxed);
        hear(News { report_soon: std::mem::take(&mut state.is_urgent), ..*news }, state.now);
    }

    /// Reads or changes the exact state, unless there has never been a throttle.
    fn update<R>(
        &self,
        now: Time,
        change: impl FnOnce(&mut ThrottleState, &Striped<Counters>) -> R,
    ) -> Option<R> {
        let shared = self.shared.get()?;
        let mut locked = shared.state.lock();
        locked.0.advance(&shared.counters, now);
        let result = change(&mut locked.0, &shared.counters);
        self.publish(shared, &mut locked);
        Some(result)
    }

    fn publish(&self, shared: &Shared, (state, told): &mut (ThrottleState, News)) {
        state.learn_in_flight(shared.in_flight.take_refused_at());
        let (level, controller) = (state.level(), &state.controller);
        let news = News {
            state: state.state(),
            by_fleet: state.follows_fleet() && !state.has_own_outage(),
            own_outage: state.has_own_outage(),
            shadow: controller.settings.shadow,
            report_soon: false,
        };
        let check_mask = match state.rate {
            _ if news.state != State::Closed || state.now < state.disabled_until => 0,
            2_048.0.. => 255,
            128.0.. => 15,
            _ => 0,
        };
        shared.check_mask.store(check_mask, Relaxed);
        shared.level.store(level.unwrap_or(Level::FULL).get().to_bits(), Relaxed);
        shared.due_at.store(state.due_at().as_nanos(), Relaxed);
        shared.disabled_until.store(state.disabled_until.as_nanos(), Relaxed);
        shared.is_open.store(state.is_open(), Relaxed);
        shared.awaits_success.store(state.awaits_success(), Relaxed);
        shared.in_flight.set(controller, state.harmless_in_flight, level.is_some());
        self.is_on.store(state.is_on(), Relaxed);
        if std::mem::replace(told, news) != news || state.is_urgent {
            self.has_news.store(true, Relaxed);
        }
    }
}

impl Shared {
    fn new(threads: usize) -> Self {
        Self {
            check_mask: 0.into(),
            level: Level::FULL.get().to_bits().into(),
            due_at: 0.into(),
            disabled_until: 0.into(),
            is_open: false.into(),
            awaits_success: false.into(),
            counters: Striped::new(threads.min(16)),
            in_flight: InFlightLimit::new(),
            state: Mutex::default(),
        }
    }
}
