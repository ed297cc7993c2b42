//! The guard of one resource, as a state machine without I/O, timers or threads.
//!
//! A [`Guard`] decides, and a *driver* acts: it sleeps, runs attempts, cuts them short and talks to
//! the server. The Rust agent, the simulations and the benchmarks are all drivers of this code.
//!
//! # The contract
//!
//! Any number of threads may share a guard. Its methods are of four kinds:
//!
//! 1. **Calls.** A [`Call`] takes one call through its attempts, and says what to do next.
//!    [`Guard::try_acquire`] admits one attempt that cannot wait or be retried. The driver must end
//!    all that it is given exactly once, also when its caller goes away: [`Permits`] with
//!    [`Guard::finish`], an [`Attempt`] with [`Call::report`] or [`Attempt::finish`], and a [`Call`]
//!    with [`Call::cancel`].
//! 2. **Input from the server:** [`Guard::configure`], [`Guard::set_forces`], [`Guard::follow`],
//!    [`Guard::follow_keys`] and [`Guard::reconnect`], most often through a [`GuardSet`].
//! 3. **Output to the server:** [`Guard::tick`] and [`Guard::take_report`], when the [`Pacer`](crate::link::Pacer) says.
//! 4. **Events.** After any other method, call [`Guard::take_events`] if [`Guard::has_events`]. The
//!    guard never logs or calls the driver, so the driver may do anything with them.
//!
//! Time is an argument, and may differ a little between threads. Calls pass a [`Clock`], which is
//! read only when needed. A healthy call allocates nothing, and takes no lock but that of its key.
//!
//! The order, outermost first, is: deadline, retry or hedge, the mechanisms as `admission` lists
//! them, timeout, the attempt.

mod admission;
mod attempt;
mod call;
mod drill;
mod response;
mod set;
mod stats;
mod usual_time;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Duration;

use admission::Mechanisms;
pub use admission::{Permits, Refusal};
use arc_swap::ArcSwap;
pub use attempt::{Attempt, Expired};
pub use call::{AttemptReport, Call, Step};
use drill::Drills;
pub use response::{PROBE_ANSWER_TIME, ResponseKind, ResponseProgress};
pub use set::GuardSet;
use stats::Stats;
use usual_time::{EndedBy, UsualTime};

use crate::breaker::{Events, ThrottleView};
use crate::bulkhead::Slot;
use crate::link::{
    Drill, Force, Forced, KeysReport, KeysUpdate, PerQuota, Report, Share, Traffic, Usage, Verdict,
};
use crate::mechanism::Completion;
use crate::policy::{Classification, Mode, Resolved};
use crate::retry::{self, Failure, Next, RetryBudget, TIMEOUT};
use crate::time::nanos;
use crate::{Clock, Priority, State, Time};

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<'a> {
    /// It worked.
    Success,
    /// It ended in an error of this class. The policy says whether that is a failure.
    Error(&'a str),
    /// It says nothing about the dependency.
    Ignored,
    /// Its caller stopped waiting. It is a `timeout` if the dependency had its usual time to
    /// answer. Otherwise it counts as nothing, unless it was already slow.
    Abandoned,
}

/// All that one agent knows and decides of one resource.
#[derive(Debug)]
pub struct Guard {
    mechanisms: Mechanisms,
    budget: RetryBudget,
    stats: Stats,
    usual_time: UsualTime,
    drills: Drills,
    rules: ArcSwap<Resolved>,
    /// What every call needs of `rules`, where it costs less to read. Times are in nanoseconds, and
    /// `u64::MAX` is none.
    timeout: AtomicU64,
    deadline: AtomicU64,
    slow_call: AtomicU64,
    hedges: AtomicBool,
    shadow: AtomicBool,
    priority: AtomicU8,
    /// Seeds the next retry's jitter.
    seed: AtomicU64,
}

impl Guard {
    /// A guard with no policy yet, for about this many threads. `seed` feeds its jitter.
    pub fn new(threads: usize, seed: u64) -> Self {
        Self {
            mechanisms: Mechanisms::new(threads, seed),
            budget: RetryBudget::new(),
            stats: Stats::new(threads),
            usual_time: UsualTime::new(),
            drills: Drills::new(seed),
            rules: ArcSwap::default(),
            timeout: u64::MAX.into(),
            deadline: u64::MAX.into(),
            slow_call: u64::MAX.into(),
            hedges: false.into(),
            shadow: false.into(),
            priority: (Priority::default() as u8).into(),
            seed: seed.into(),
        }
    }

    /// Takes a new policy. Breakers keep their states, and limits what they have handed out.
    pub fn configure(&self, rules: Resolved, now: Time) {
        if **self.rules() == rules {
            return;
        }
        let word = |limit: Option<Duration>| limit.map_or(u64::MAX, nanos);
        self.shadow.store(rules.mode == Mode::Shadow, Relaxed);
        self.timeout.store(word(rules.timeout), Relaxed);
        self.deadline.store(word(rules.deadline), Relaxed);
        self.slow_call.store(word(rules.breaker.and_then(|it| it.slow_call)), Relaxed);
        self.hedges.store(rules.hedge.is_some(), Relaxed);
        self.priority.store(rules.priority as u8, Relaxed);
        self.mechanisms.configure(&rules, now);
        self.sync_throttle(now);
        self.budget.configure(&rules, now);
        self.rules.store(Arc::new(rules));
    }

    /// The policy in force.
    #[inline]
    pub fn rules(&self) -> arc_swap::Guard<Arc<Resolved>> {
        self.rules.load()
    }

    /// The priority of a call that has none of its own.
    #[inline(always)]
    pub fn priority(&self) -> Priority {
        match self.priority.load(Relaxed) {
            0 => Priority::Sheddable,
            1 => Priority::Normal,
            _ => Priority::Critical,
        }
    }

    /// Ends an attempt, and says what it counted as.
    #[inline(always)]
    pub fn finish(
        &self,
        permits: Permits,
        outcome: Outcome<'_>,
        clock: &impl Clock,
    ) -> Classification {
        let started = permits.sample.started();
        let at = started.map(|_| clock.now());
        let took =
            at.zip(started).map_or(0, |(at, then)| at.as_nanos().saturating_sub(then.as_nanos()));
        let outcome = match outcome {
            Outcome::Abandoned if self.is_overdue(took, clock) => Outcome::Error(TIMEOUT),
            _ => outcome,
        };
        if permits.sample.has_weight() && matches!(outcome, Outcome::Success) {
            self.usual_time.add_success(took);
        }
        if !matches!(outcome, Outcome::Ignored | Outcome::Abandoned) {
            self.stats.add_latency(permits.sample, took);
        }
        let slow = took > self.slow_call.load(Relaxed);
        let (counts_as, slow) = match outcome {
            Outcome::Success if !slow => (Classification::Success, false),
            _ => self.classify(outcome, slow),
        };
        let timed_out = outcome == Outcome::Error(TIMEOUT);
        let is_throttled = permits.throttle.is_held();
        let end = Completion { counts_as, slow, timed_out, at, took, is_throttled };
        self.mechanisms.release(permits, end, clock);
        counts_as
    }

    /// Whether an attempt that its caller abandoned after `took` nanoseconds counts as a timeout.
    #[cold]
    fn is_overdue(&self, took: u64, clock: &impl Clock) -> bool {
        // An attempt that was not timed cannot be judged, so make sure that the next ones can.
        self.stats.restart_sampling();
        let by = EndedBy::Caller { policy_limit: self.policy_limit() };
        took > 0 && self.usual_time.add_unanswered(took, by, clock.now())
    }

    /// The longest that the policy lets an attempt run.
    fn policy_limit(&self) -> u64 {
        self.timeout.load(Relaxed).min(self.deadline.load(Relaxed))
    }

    /// Classifies and counts an attempt that was not a quick success. Also says if its slowness counts.
    #[cold]
    fn classify(&self, outcome: Outcome<'_>, slow: bool) -> (Classification, bool) {
        let (counts_as, class) = match outcome {
            Outcome::Success => (Classification::Success, ""),
            Outcome::Error(class) => (self.rules().failures.classify(class), class),
            Outcome::Ignored | Outcome::Abandoned => (Classification::Ignored, ""),
        };
        let slow = slow && (counts_as != Classification::Ignored || outcome == Outcome::Abandoned);
        self.stats.add_result(counts_as, class, slow);
        if counts_as == Classification::Success && outcome != Outcome::Success {
            self.stats.add_unrecorded();
        }
        (counts_as, slow)
    }

    /// Frees the slot of blocking work, which [`Attempt::take_slot`] gave, when that work ends.
    pub fn release_slot(&self, slot: Slot, succeeded: bool, clock: &impl Clock) {
        self.mechanisms.bulkhead.free(slot, succeeded, clock);
    }

    /// Stops counting the attempts that run or wait, for a forked child that lacks their threads.
    pub fn forget_attempts(&self, now: Time) {
        self.mechanisms.breaker.update(now, |breaker| breaker.forget_local_probes());
        self.mechanisms.throttle.forget_attempts();
        self.mechanisms.bulkhead.forget_attempts();
    }

    /// Whether to retry after a failure. A wait has already been paid for from the budget.
    pub fn next_attempt(&self, failure: Failure<'_>, now: Time) -> Next {
        let seed = self.seed.fetch_add(1, Relaxed) ^ now.as_nanos();
        let random = fastrand::Rng::with_seed(seed).f64();
        let spend = || self.budget.withdraw_retry(failure.attempts, now);
        retry::next(&self.rules(), failure, random, spend)
    }

    /// Counts an error that belongs to no attempt, and that no breaker judges.
    pub fn count_error(&self, class: &str) {
        self.stats.add_result(Classification::Failure, class, false);
    }

    /// The state of the breaker or the throttle. Asking also ends hung probes, lapsed verdicts and
    /// expired forces.
    pub fn state(&self, now: Time) -> State {
        self.sync_throttle(now);
        self.mechanisms.breaker.update(now, |breaker| breaker.state())
    }

    /// Whether a fleet limit runs on a guess here, or has stopped for want of a share.
    pub fn is_degraded(&self, connected: bool, now: Time) -> bool {
        self.mechanisms.rate_limit.is_degraded(connected, now)
            || self.mechanisms.key_limit.is_degraded(connected)
    }

    /// Takes all the forces that cover the resource, the strongest first.
    pub fn set_forces(&self, forces: impl Iterator<Item = Force>, now: Time) {
        self.mechanisms.breaker.update(now, |breaker| breaker.set_forces(forces));
        self.sync_throttle(now);
    }

    /// Takes all the drills that cover the resource. They expire by themselves.
    pub fn set_drills<'a>(&self, drills: impl Iterator<Item = &'a Drill>) {
        self.drills.set(drills);
    }

    /// Sets or clears this process's own force, which overrules all others.
    pub fn set_override(&self, state: Option<Forced>, now: Time) {
        self.mechanisms.breaker.update(now, |breaker| breaker.set_override(state));
        self.sync_throttle(now);
    }

    /// Takes the fleet's latest verdict, and any shares that came with it.
    pub fn follow(&self, verdict: Verdict, shares: PerQuota<Share>, now: Time) {
        let reset = self.mechanisms.breaker.update(now, |breaker| breaker.follow(verdict));
        self.mechanisms.throttle.follow(verdict.throttle, reset, now);
        // The server raises no other share until it hears that this one was lowered.
        if shares.rate.is_some_and(|share| self.mechanisms.rate_limit.follow(share, now))
            | shares.floor.is_some_and(|share| self.budget.follow(share, now))
        {
            self.report_soon(now);
        }
    }

    /// Takes what the server says of heavy keys.
    pub fn follow_keys(&self, update: KeysUpdate, now: Time) {
        if self.mechanisms.key_limit.follow(update, now) {
            self.report_soon(now);
        }
    }

    /// Drops any shares. Until the next, it takes an even part of a fleet limit among so many agents.
    pub fn reset_shares(&self, holders: u32, now: Time) {
        self.mechanisms.rate_limit.reset_share(holders, now);
        self.mechanisms.key_limit.reset_shares(holders, now);
        self.budget.reset_share(now);
    }

    /// Starts reporting to a new stream. The next report names the resource and claims the shares in
    /// hand. Returns the counts that were gathered without a stream, which the server must not get.
    pub fn reconnect(&self, now: Time) -> Option<Report> {
        let dropped = self.report(self.take_usage(true, now), None, now);
        self.mechanisms.key_limit.announce();
        self.mechanisms.breaker.update(now, |breaker| breaker.reconnect());
        dropped
    }

    /// Notes the steady tick of a live stream. Call it just before that tick's [`Self::take_report`].
    pub fn tick(&self, now: Time) {
        self.mechanisms.throttle.tick(now);
        self.mechanisms.key_limit.tick(now);
        self.mechanisms.rate_limit.tick();
    }

    /// What happened since the last report, if anything did.
    pub fn take_report(&self, now: Time) -> Option<Report> {
        self.report(self.take_usage(false, now), self.mechanisms.key_limit.take_report(now), now)
    }

    /// The report of an agent that stops, which gives its shares back.
    pub fn take_last_report(&self, now: Time) -> Option<Report> {
        let rate = self.mechanisms.rate_limit.leave(now);
        self.report(
            PerQuota { rate, floor: self.budget.leave() },
            self.mechanisms.key_limit.leave(),
            now,
        )
    }

    /// Whether [`Self::take_events`] has anything. It is three atomic loads.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.mechanisms.breaker.has_events()
            | self.mechanisms.throttle.has_news()
            | self.mechanisms.report_soon.load(Relaxed)
    }

    /// What the driver has yet to hear.
    pub fn take_events(&self) -> Events {
        self.hear_throttle();
        let mut events = self.mechanisms.breaker.take_events();
        events.report_soon |= self.mechanisms.report_soon.swap(false, Acquire);
        events
    }

    /// Tells the throttle of any force that disables it, and brings its state up to `now`.
    fn sync_throttle(&self, now: Time) {
        self.mechanisms
            .throttle
            .set_disabled(|| self.mechanisms.breaker.update(now, |it| it.disabled_until()), now);
        self.hear_throttle();
    }

    /// The breaker announces every state, so that forces and the throttle make one sequence.
    fn hear_throttle(&self) {
        self.mechanisms.throttle.take_news(|news, now| {
            let local_state = if news.own_outage { State::Open } else { State::Closed };
            let (state, by_fleet, shadow) = (news.state, news.by_fleet, news.shadow);
            self.mechanisms.breaker.update(now, |breaker| {
                breaker.set_throttle(ThrottleView { state, by_fleet, local_state, shadow });
                if news.report_soon {
                    breaker.report_soon();
                }
            });
        });
    }

    fn report_soon(&self, now: Time) {
        self.mechanisms.breaker.update(now, |breaker| breaker.report_soon());
    }

    fn take_usage(&self, claim: bool, now: Time) -> PerQuota<Usage> {
        let rate = self.mechanisms.rate_limit.take_usage(claim, now);
        PerQuota { rate, floor: self.budget.take_usage(claim, now) }
    }

    fn report(
        &self,
        usage: PerQuota<Usage>,
        keys: Option<KeysReport>,
        now: Time,
    ) -> Option<Report> {
        self.sync_throttle(now);
        let (admissions, successes, throttle) = self.mechanisms.throttle.take_report(now);
        let (report, has_news) = self.mechanisms.breaker.update(now, |it| it.take_report());
        let traffic =
            Traffic { admissions, ..self.stats.take(report.traffic.successes + successes) };
        let has_news = has_news || throttle.is_some() || keys.is_some();
        (has_news || !usage.is_empty() || traffic != Default::default()).then_some(Report {
            traffic,
            usage,
            throttle,
            keys,
            ..report
        })
    }
}

impl AsRef<Self> for Guard {
    fn as_ref(&self) -> &Self {
        self
    }
}
