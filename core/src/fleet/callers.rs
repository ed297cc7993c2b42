//! The callers of one resource, with running counts so that no report has to scan them.
//!
//! A caller is *active* if it named or used the resource within [`CALLER_MEMORY`]. It *votes* if it
//! is active and follows the fleet. It *suffers* if its own breaker is not closed, or if its latest
//! report had bad calls and its part of the window reaches a threshold.

use std::collections::BTreeSet;
use std::ops::Bound;

use super::stats::{ErrorMix, RecentCounts};
use super::window::CallerWindow;
use super::{AgentId, ByAgent, CALLER_MEMORY};
use crate::link::{Counts, Traffic};
use crate::policy::BreakerRules;
use crate::{State, Time};

/// After so many failures in a row, a caller's last success no longer shows that the resource works.
const UNHEALTHY_AFTER: u8 = 5;

/// A connected agent that has a guard for the resource. It gets verdicts even when inactive.
#[derive(Debug, Default)]
pub(super) struct Caller {
    /// When it last named or used the resource.
    pub(super) last_used: Time,
    /// It reports that it does not follow the fleet, or is in shadow mode while the fleet is not.
    pub(super) solo: bool,
    /// Its breaker is in shadow mode, and so cuts nothing off.
    pub(super) shadow: bool,
    pub(super) policy: CallerPolicy,
    pub(super) local_state: State,
    /// Its latest report that held calls.
    pub(super) latest: Counts,
    /// Its own calls in the pooled window.
    pub(super) window: CallerWindow,
    pub(super) suffering_since: Option<Time>,
    /// When it last reported a success.
    pub(super) last_success: Option<Time>,
    pub(super) since_trip: CallerRecord,
    pub(super) recent: RecentCounts<30>,
    pub(super) present: RecentCounts<5>,
    pub(super) errors: ErrorMix,
    /// Consecutive failures left until it is unhealthy. 0 before its first success.
    failures_left: u8,
    /// Its entry in [`Callers::idle_checks`], or `None` if it is inactive.
    idle_check_at: Option<Time>,
}

/// What the server's policy says of the breaker of a caller's service.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallerPolicy {
    /// It is off, has `scope: agent`, or has another mode than the fleet's.
    pub(super) exempt: bool,
    /// It is in shadow mode, whether or not the agent reports that.
    pub(super) shadow: bool,
}

/// One caller's calls since the trip.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallerRecord {
    /// Whether the breaker lets it call on. It stays set through the ramp that follows.
    pub(super) spared: bool,
    pub(super) failing: bool,
    /// It suffered at the trip, perhaps by chance, and has not succeeded since.
    pub(super) suffered: bool,
    /// It was a voter that did not suffer at the trip, and none of its calls has gone badly since.
    pub(super) unharmed: bool,
    /// Bad calls less good ones, never below zero (a CUSUM).
    pub(super) excess: u64,
    pub(super) good_in_a_row: u64,
}

impl Caller {
    pub(super) fn is_active(&self) -> bool {
        self.idle_check_at.is_some()
    }

    pub(super) fn follows(&self) -> bool {
        !self.solo && !self.policy.exempt
    }

    /// Whether it is a voter that an open breaker does not spare. Only those probe.
    pub(super) fn is_bound(&self) -> bool {
        self.votes() && !self.since_trip.spared
    }

    /// Whether it counts in the quorum.
    pub(super) fn votes(&self) -> bool {
        self.is_active() && self.follows()
    }

    pub(super) fn record(&mut self, traffic: &Traffic, now: Time) {
        self.recent.record(traffic, now);
        self.present.record(traffic, now);
        self.errors.record(traffic);
        if traffic.successes > traffic.slow {
            self.last_success = Some(now);
        }
        self.failures_left = match traffic.successes {
            0 => self.failures_left.saturating_sub(traffic.failed().try_into().unwrap_or(u8::MAX)),
            _ => UNHEALTHY_AFTER,
        };
    }

    pub(super) fn update_suffering(&mut self, rules: &BreakerRules, now: Time) {
        let suffers = self.local_state != State::Closed
            || (self.latest.any_bad()
                && rules.reached_by(self.window.counts().unwrap_or(self.latest)));
        self.suffering_since = suffers.then(|| self.suffering_since.unwrap_or(now));
    }

    /// Forgets its calls, as when the pooled window is emptied.
    pub(super) fn forget_calls(&mut self) {
        (self.latest, self.window) = Default::default();
    }
}

/// Running counts over the active callers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallerCounts {
    pub(super) active: usize,
    /// Those whose own breakers are not closed.
    pub(super) open: usize,
    /// Those of them that are not in shadow mode.
    refusing: usize,
    /// Those whose own breakers are closed, and whose calls succeed.
    healthy: usize,
    /// Those that follow the fleet.
    pub(super) voters: usize,
    /// The voters that are not spared.
    pub(super) bound: usize,
    /// The voters that suffer.
    pub(super) suffering: usize,
    /// The voters whose own breakers are not closed.
    pub(super) open_voters: usize,
}

impl CallerCounts {
    /// Changes a caller, and keeps the counts true.
    fn change<T>(&mut self, caller: &mut Caller, change: impl FnOnce(&mut Caller) -> T) -> T {
        self.adjust(caller, |count, by| *count -= usize::from(by));
        let result = change(caller);
        self.adjust(caller, |count, by| *count += usize::from(by));
        result
    }

    fn adjust(&mut self, caller: &Caller, adjust: impl Fn(&mut usize, bool)) {
        let (active, votes) = (caller.is_active(), caller.votes());
        let open = caller.local_state != State::Closed;
        adjust(&mut self.active, active);
        adjust(&mut self.open, active && open);
        adjust(&mut self.refusing, active && open && !caller.shadow);
        adjust(&mut self.bound, caller.is_bound());
        adjust(&mut self.healthy, active && !open && caller.failures_left > 0);
        adjust(&mut self.voters, votes);
        adjust(&mut self.suffering, votes && caller.suffering_since.is_some());
        adjust(&mut self.open_voters, votes && open);
    }
}

#[derive(Debug, Default)]
pub(super) struct Callers {
    /// One entry holds all that a report touches, since a lookup in a large fleet misses the cache.
    by_agent: ByAgent<Caller>,
    /// The keys of `by_agent`, in order.
    ids: BTreeSet<AgentId>,
    /// When to check each caller for idleness: once per [`CALLER_MEMORY`], not at every report.
    idle_checks: BTreeSet<(Time, AgentId)>,
    counts: CallerCounts,
    /// Whether a caller that joins starts out spared.
    pub(super) spare_new: bool,
}

impl Callers {
    pub(super) fn counts(&self) -> CallerCounts {
        self.counts
    }

    /// Whether open callers outnumber healthy ones. `None` while all callers are inactive.
    pub(super) fn mostly_open(&self) -> Option<bool> {
        let CallerCounts { active, refusing, healthy, .. } = self.counts;
        (active > 0 || self.is_empty()).then_some(refusing > healthy)
    }

    /// Whether no caller's latest calls show that the resource works.
    pub(super) fn none_healthy(&self) -> bool {
        self.counts.healthy == 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_agent.is_empty()
    }

    pub(super) fn get(&self, agent: AgentId) -> Option<&Caller> {
        self.by_agent.get(&agent)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (AgentId, &Caller)> {
        self.ids().filter_map(|agent| Some((agent, self.get(agent)?)))
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = AgentId> {
        self.ids.iter().copied()
    }

    /// Every bound voter once, round-robin from the one after `last`.
    pub(super) fn rotation(&self, last: AgentId) -> impl Iterator<Item = AgentId> {
        let behind = self.ids.range((Bound::Excluded(last), Bound::Unbounded));
        let all = behind.chain(self.ids.range(..=last)).copied();
        all.filter(|&agent| self.get(agent).is_some_and(Caller::is_bound))
    }

    pub(super) fn join(&mut self, agent: AgentId, policy: CallerPolicy) {
        let mut caller = Caller { policy, ..Caller::default() };
        caller.since_trip.spared = self.spare_new;
        self.by_agent.entry(agent).or_insert(caller);
        self.ids.insert(agent);
    }

    pub(super) fn leave(&mut self, agent: AgentId) {
        if let Some(at) = self.update(agent, |caller| caller.idle_check_at.take()).flatten() {
            self.idle_checks.remove(&(at, agent));
        }
        self.by_agent.remove(&agent);
        self.ids.remove(&agent);
    }

    /// Notes that the agent named or used the resource.
    pub(super) fn touch(&mut self, agent: AgentId, now: Time) {
        let was_active = self.update(agent, |caller| {
            caller.last_used = now;
            caller.is_active()
        });
        if was_active == Some(false) {
            self.check_idle(agent, now);
        }
    }

    /// Stops counting the callers that have been idle for too long.
    pub(super) fn expire(&mut self, now: Time) {
        while let Some(&(at, agent)) = self.idle_checks.first()
            && at <= now
        {
            self.idle_checks.pop_first();
            self.check_idle(agent, now);
        }
    }

    fn check_idle(&mut self, agent: AgentId, now: Time) {
        let next = self.update(agent, |caller| {
            caller.idle_check_at = Some(caller.last_used + CALLER_MEMORY).filter(|&end| now < end);
            caller.idle_check_at
        });
        self.idle_checks.extend(next.flatten().map(|at| (at, agent)));
    }

    pub(super) fn update<T>(
        &mut self,
        agent: AgentId,
        change: impl FnOnce(&mut Caller) -> T,
    ) -> Option<T> {
        Some(self.counts.change(self.by_agent.get_mut(&agent)?, change))
    }

    /// In no set order.
    pub(super) fn update_all(&mut self, mut change: impl FnMut(AgentId, &mut Caller)) {
        for (&agent, caller) in &mut self.by_agent {
            self.counts.change(caller, |caller| change(agent, caller));
        }
    }

    /// The voters that have suffered longest, up to half of them. The fault may be their own.
    pub(super) fn suspects(&self) -> BTreeSet<AgentId> {
        let voters = self.by_agent.iter().filter(|(_, caller)| caller.votes());
        let mut suffering: Vec<_> =
            voters.filter_map(|(&agent, caller)| Some((caller.suffering_since?, agent))).collect();
        suffering.sort_unstable();
        suffering.into_iter().take(self.counts.voters / 2).map(|(_, agent)| agent).collect()
    }
}
