//! The breaker of one agent alone: closed, open and half-open, decided from its own calls.

use std::collections::VecDeque;
use std::time::Duration;

use super::ticket::Ticket;
use super::window::Window;
use crate::link::Counts;
use crate::policy::{BreakerRules, Scope};
use crate::{State, Time};

#[derive(Debug)]
pub(super) struct LocalBreaker {
    rules: BreakerRules,
    phase: Phase,
    /// Rounds of probes that have failed since it opened. The wait grows with them.
    failed_rounds: u32,
    /// A fleet judges its calls too. See [`Verdict::pooled`](crate::link::Verdict::pooled).
    pooled: bool,
    /// Rises at every transition and fresh start.
    transitions: u64,
    probes_started: u32,
    random: fastrand::Rng,
}

#[derive(Debug)]
enum Phase {
    Closed {
        window: Window,
        ramp: Option<Ramp>,
    },
    /// Calls are refused up to and including `until`.
    Open {
        since: Time,
        until: Time,
    },
    /// `running` holds each probe's number and start, oldest first.
    HalfOpen {
        running: VecDeque<(u32, Time)>,
        results: Counts,
    },
}

/// What a breaker will do with calls for a while, whichever call it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Admit,
    /// Calls may be let through from `retry_at`, or [`Time::NEVER`] if that is not known.
    Refuse {
        retry_at: Time,
    },
    /// Each call needs a decision of its own.
    PerCall,
}

impl Decision {
    pub(super) const REFUSE: Self = Self::Refuse { retry_at: Time::NEVER };
}

impl BreakerRules {
    /// The open wait that follows a failed round of probes, in whole milliseconds once it grows.
    pub fn next_open_wait(&self, previous: Duration) -> Duration {
        if self.open_multiplier <= 1.0 {
            return self.open_for;
        }
        let grown =
            Duration::from_millis((previous.as_millis() as f64 * self.open_multiplier) as u64);
        grown.min(self.max_open_for).max(self.open_for)
    }

    /// The open wait after so many failed rounds of probes.
    pub(crate) fn open_wait(&self, failed_rounds: u32) -> Duration {
        let grow = |&wait: &Duration| Some(self.next_open_wait(wait)).filter(|&next| next > wait);
        let grown = std::iter::successors(Some(self.open_for), grow).skip(1);
        grown.take(failed_rounds as usize).last().unwrap_or(self.open_for)
    }
}

impl LocalBreaker {
    pub(super) fn new(rules: BreakerRules, seed: u64) -> Self {
        Self {
            rules,
            phase: Phase::Closed { window: Window::new(rules.window), ramp: None },
            failed_rounds: 0,
            pooled: false,
            transitions: 0,
            probes_started: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub(super) fn rules(&self) -> &BreakerRules {
        &self.rules
    }

    pub(super) fn transitions(&self) -> u64 {
        self.transitions
    }

    pub(super) fn state(&self) -> State {
        match self.phase {
            Phase::Closed { .. } => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::HalfOpen { .. } => State::HalfOpen,
        }
    }

    pub(super) fn set_pooled(&mut self, pooled: bool) {
        self.pooled = pooled;
    }

    /// Takes new rules and keeps its state. A running wait or ramp is cut to what they allow.
    pub(super) fn configure(&mut self, rules: BreakerRules, now: Time) {
        let old = std::mem::replace(&mut self.rules, rules);
        match &mut self.phase {
            Phase::Closed { window, ramp } => {
                window.resize(rules.window);
                // A ramp that the fleet began may be longer than this caller's own.
                if let Some(ramp) = ramp.as_mut().filter(|_| rules.ramp < old.ramp) {
                    ramp.shorten(rules.ramp, now);
                }
                ramp.take_if(|ramp| now >= ramp.until);
            }
            Phase::Open { since, until } => {
                *until = (*since + rules.open_wait(self.failed_rounds)).min(*until);
            }
            Phase::HalfOpen { .. } => {}
        }
        // With fewer probes the round may be complete, and no further result would come.
        self.judge_round(now);
    }

    /// Closes, with an empty window.
    pub(super) fn start_afresh(&mut self) {
        self.enter(Phase::Closed { window: Window::new(self.rules.window), ramp: None });
    }

    /// Goes on from an open wait that the fleet began. Probes start within `jitter` after `from`,
    /// so that agents that lost the server together do not all probe together.
    pub(super) fn take_over(&mut self, from: Time, jitter: Duration, now: Time) {
        self.failed_rounds = 0;
        let until = from.min(now + self.rules.open_for) + jitter.mul_f64(self.random.f64());
        self.enter(Phase::Open { since: now, until });
    }

    /// Admits a rising share of the calls, if it is closed.
    pub(super) fn ramp(&mut self, until: Time, total: Duration) {
        if let Phase::Closed { ramp: ramp @ None, .. } = &mut self.phase {
            *ramp = (!total.is_zero()).then(|| Ramp::new(until, total, self.random.f64()));
        }
    }

    /// What it does with calls, and the last moment for which that holds.
    pub(super) fn decision(&self, now: Time) -> (Decision, Time) {
        match &self.phase {
            Phase::Closed { ramp: None, .. } => (Decision::Admit, Time::NEVER),
            &Phase::Open { until, .. } if now <= until => {
                (Decision::Refuse { retry_at: until }, until)
            }
            Phase::HalfOpen { running, results }
                if running.len() as u64 + results.calls >= self.rules.probes.into() =>
            {
                let oldest = running.front().map_or(now, |&(_, started)| started);
                (Decision::REFUSE, oldest + self.rules.probe_timeout)
            }
            _ => (Decision::PerCall, Time::NEVER),
        }
    }

    /// Decides a call while the decision is [`Decision::PerCall`]. A probe gets its number.
    pub(super) fn decide(&mut self, now: Time) -> Result<Option<u32>, ()> {
        if let Phase::Open { .. } = self.phase {
            self.enter(Phase::HalfOpen { running: VecDeque::new(), results: Counts::default() });
        }
        match &mut self.phase {
            Phase::HalfOpen { running, .. } => {
                self.probes_started = (self.probes_started + 1) % Ticket::PROBES;
                running.push_back((self.probes_started, now));
                Ok(Some(self.probes_started))
            }
            Phase::Closed { ramp: Some(ramp), .. } => ramp.admits(now).then_some(None).ok_or(()),
            _ => Ok(None),
        }
    }

    /// Ends a ramp that is over, and fails hung probes. Returns when the state changed, if it did.
    pub(super) fn advance(&mut self, now: Time) -> Option<Time> {
        if let Phase::Closed { ramp, .. } = &mut self.phase {
            ramp.take_if(|ramp| now >= ramp.until);
        }
        while let Phase::HalfOpen { running, .. } = &self.phase {
            let &(probe, started) = running.front()?;
            let deadline = Some(started + self.rules.probe_timeout).filter(|&at| at <= now)?;
            self.end_probe(probe, Some(Counts::one(true, false)), deadline);
            if self.state() != State::HalfOpen {
                return Some(deadline);
            }
        }
        None
    }

    /// Records a call that was admitted since it last closed, and judges the window.
    pub(super) fn record(&mut self, call: Counts, now: Time) {
        let Phase::Closed { window, .. } = &mut self.phase else { return };
        window.record(call, now);
        let counts = window.counts();
        if counts.calls >= self.rules.window_minimum() && self.trips_on(counts) {
            self.open(0, now);
        }
    }

    /// Whether a window reaches a threshold. Among the many windows of a fleet some do by chance, so
    /// there it must pass one by a margin.
    fn trips_on(&self, counts: Counts) -> bool {
        let passes = |bad: u64, percent| {
            bad as f64 / counts.calls as f64 >= counts.threshold_with_margin(percent)
        };
        self.rules.reached_by(counts)
            && (!(self.pooled && self.rules.scope == Scope::Fleet)
                || passes(counts.failures, self.rules.failure_rate)
                || passes(counts.slow, self.rules.slow_call_rate))
    }

    /// Until when a quick success cannot change the state, so that it need only be counted.
    ///
    /// A success never raises a rate. It matters only when it brings a window with a bad call up
    /// to its minimum, opens a new bucket, or is the first record under stricter rules.
    pub(super) fn successes_are_harmless_until(&self) -> Time {
        let Phase::Closed { window, .. } = &self.phase else { return Time::NEVER };
        let counts = window.counts();
        let judged_well = counts.calls >= self.rules.window_minimum() && !self.trips_on(counts);
        if judged_well || !counts.any_bad() { window.bucket_end() } else { Time::ZERO }
    }

    /// Adds successes that were harmless when they ended.
    pub(super) fn add_successes(&mut self, calls: u64) {
        if let Phase::Closed { window, .. } = &mut self.phase {
            window.add_successes(calls);
        }
    }

    /// Frees the slots of all running probes.
    pub(super) fn forget_probes(&mut self) {
        if let Phase::HalfOpen { running, .. } = &mut self.phase {
            running.clear();
        }
    }

    /// Ends a probe of this round. Without a result its slot is free again.
    pub(super) fn end_probe(&mut self, probe: u32, result: Option<Counts>, now: Time) {
        let Phase::HalfOpen { running, results } = &mut self.phase else { return };
        let Some(at) = running.iter().position(|&(number, _)| number == probe) else { return };
        running.remove(at);
        *results += result.unwrap_or_default();
        self.judge_round(now);
    }

    fn judge_round(&mut self, now: Time) {
        let Phase::HalfOpen { results, .. } = self.phase else { return };
        if results.calls < self.rules.round_size() {
            return;
        }
        if self.rules.reached_by(results) {
            self.open(self.failed_rounds.saturating_add(1), now);
        } else {
            self.start_afresh();
            self.ramp(now + self.rules.ramp, self.rules.ramp);
        }
    }

    fn open(&mut self, failed_rounds: u32, now: Time) {
        self.failed_rounds = failed_rounds;
        self.enter(Phase::Open { since: now, until: now + self.rules.open_wait(failed_rounds) });
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.transitions += 1;
    }
}

/// Lets traffic back in gradually, so that a dependency which has just recovered is not overloaded.
#[derive(Debug)]
struct Ramp {
    until: Time,
    total: Duration,
    credit: f64,
}

impl Ramp {
    const FIRST_SHARE: f64 = 0.1;

    /// `credit` is random in 0..1, or a fleet of quiet agents would all refuse their first calls.
    fn new(until: Time, total: Duration, credit: f64) -> Self {
        Self { until, total, credit }
    }

    fn shorten(&mut self, most: Duration, now: Time) {
        let cut = self.total.saturating_sub(most);
        (self.until, self.total) =
            (now + self.until.since(now).saturating_sub(cut), self.total - cut);
    }

    fn admits(&mut self, now: Time) -> bool {
        let left = self.until.since(now).div_duration_f64(self.total).min(1.0);
        self.credit += 1.0 - (1.0 - Self::FIRST_SHARE) * left;
        let admitted = self.credit >= 1.0;
        self.credit = self.credit.fract();
        admitted
    }
}
