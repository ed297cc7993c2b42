//! One half-open round: which callers may probe, and what their results decide.
//!
//! The server cannot know who will call next, so it offers probes to a few callers, round-robin,
//! and widens the offer each second until they are taken. A dead dependency so gets about `probes`
//! calls a round, whatever the size of the fleet.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::AgentId;
use super::callers::Callers;
use crate::Time;
use crate::link::{Counts, Report};
use crate::policy::BreakerRules;

/// The factor by which offers grow after each second in which some go unused.
const OFFER_GROWTH: u64 = 4;

/// What carries over from round to round of one outage.
#[derive(Debug, Default)]
pub(super) struct ProbeRotation {
    /// The caller that got the latest offer.
    pub(super) last: AgentId,
    /// Callers whose failures say little about the dependency.
    pub(super) suspects: BTreeSet<AgentId>,
}

#[derive(Debug, Default)]
struct ProbeGrant {
    /// Probes that the agent has reported starting.
    taken: u32,
    /// The most that it was ever allowed. It may start a probe before a withdrawal arrives.
    granted: u32,
    /// When its running probes time out, soonest first.
    running: VecDeque<Time>,
}

#[derive(Debug, Default)]
pub(super) struct ProbeRound {
    grants: BTreeMap<AgentId, ProbeGrant>,
    /// Probes offered and not yet taken. No entry is zero.
    offers: BTreeMap<AgentId, u32>,
    running: u64,
    /// No running probe times out before this.
    deadline: Time,
    results: Counts,
    /// One set of results has passed, and these are to confirm it.
    confirming: bool,
    /// Offers for each probe that is still to be started.
    offers_per_probe: u64,
    /// When the suspects get offers too.
    suspects_from: Time,
    /// Agents whose [`Self::allowed_probes`] has changed.
    changed: Vec<AgentId>,
}

impl ProbeRound {
    pub(super) fn new(rules: &BreakerRules, now: Time) -> Self {
        let suspects_from = now + rules.open_for;
        Self { deadline: Time::NEVER, offers_per_probe: 1, suspects_from, ..Self::default() }
    }

    pub(super) fn results(&self) -> Counts {
        self.results
    }

    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    /// How many probes the agent may have started in this round, in all.
    pub(super) fn allowed_probes(&self, agent: AgentId) -> u32 {
        let taken = self.grants.get(&agent).map_or(0, |grant| grant.taken);
        taken.saturating_add(self.offers.get(&agent).copied().unwrap_or(0))
    }

    pub(super) fn drain_changed(&mut self) -> impl Iterator<Item = AgentId> {
        self.changed.drain(..)
    }

    /// Whether the dependency is back, once no further result could change the answer.
    pub(super) fn passed(&self, rules: &BreakerRules) -> Option<bool> {
        let missing = rules.round_size().saturating_sub(self.results.calls);
        let slow = if rules.slow_call.is_some() { missing } else { 0 };
        // It has failed if the best case fails, and passed if the worst case passes.
        if rules.reached_by(self.results + Counts::good(missing)) {
            Some(false)
        } else if rules
            .reached_by(self.results + Counts { calls: missing, failures: missing, slow })
        {
            None
        } else {
            Some(true)
        }
    }

    /// Starts on a second set of results, unless these already are the second.
    pub(super) fn confirm(&mut self) -> bool {
        let first = !std::mem::replace(&mut self.confirming, true);
        if first {
            self.results = Counts::default();
        }
        first
    }

    /// Records a report, and returns whether a probe started or ended. Counts beyond the agent's
    /// grant are ignored.
    pub(super) fn report(
        &mut self,
        agent: AgentId,
        report: &Report,
        rotation: &ProbeRotation,
        rules: &BreakerRules,
        now: Time,
    ) -> bool {
        let Some(grant) = self.grants.get_mut(&agent) else { return false };
        let taken = report.probes_taken.min(grant.granted - grant.taken);
        grant.taken += taken;
        grant.running.extend((0..taken).map(|_| now + rules.probe_timeout));
        self.running += u64::from(taken);
        self.deadline = self.deadline.min(grant.running.front().copied().unwrap_or(Time::NEVER));
        match self.offers.get_mut(&agent) {
            Some(offered) if *offered > taken => *offered -= taken,
            _ => drop(self.offers.remove(&agent)),
        }

        let results = report.evidence.at_most(grant.running.len() as u64);
        let ended =
            (results.calls + u64::from(report.probes_returned)).min(grant.running.len() as u64);
        grant.running.drain(..ended as usize);
        self.running -= ended;
        self.count(agent, results, rotation, rules, now);
        taken > 0 || ended > 0
    }

    /// Removes an agent, and returns whether it had a running probe. Its offers are replaced only
    /// at the next tick, so that a whole fleet leaving does not cost a scan for each agent.
    pub(super) fn leave(&mut self, agent: AgentId) -> bool {
        self.offers.remove(&agent);
        let freed = self.grants.remove(&agent).map_or(0, |grant| grant.running.len() as u64);
        self.running -= freed;
        freed > 0
    }

    /// Called each second. Offers that are still unused mean that there were too few.
    pub(super) fn widen(&mut self) {
        if !self.offers.is_empty() {
            self.offers_per_probe = self.offers_per_probe.saturating_mul(OFFER_GROWTH);
        }
    }

    /// Called each second while a force stops all probes. Restarts the suspects' wait.
    pub(super) fn pause(&mut self, rules: &BreakerRules, now: Time) {
        self.suspects_from = now + rules.open_for;
    }

    /// Brings the round's waits within what new rules allow.
    pub(super) fn shorten(&mut self, rules: &BreakerRules, now: Time) {
        let latest = now + rules.probe_timeout;
        let running = self.grants.values_mut().flat_map(|grant| &mut grant.running);
        running.for_each(|deadline| *deadline = latest.min(*deadline));
        self.deadline = self.deadline.min(latest);
        self.suspects_from = self.suspects_from.min(now + rules.open_for);
    }

    /// Fails the probes that are overdue.
    pub(super) fn time_out(&mut self, rotation: &ProbeRotation, rules: &BreakerRules, now: Time) {
        let mut overdue = Vec::new();
        for (&agent, grant) in &mut self.grants {
            while grant.running.pop_front_if(|deadline| *deadline <= now).is_some() {
                overdue.push(agent);
            }
        }
        let deadlines = self.grants.values().filter_map(|grant| grant.running.front().copied());
        self.deadline = deadlines.min().unwrap_or(Time::NEVER);
        for agent in overdue {
            self.running -= 1;
            self.count(agent, Counts::one(true, false), rotation, rules, now);
        }
    }

    fn count(
        &mut self,
        agent: AgentId,
        results: Counts,
        rotation: &ProbeRotation,
        rules: &BreakerRules,
        now: Time,
    ) {
        if results.any_bad() && rotation.suspects.contains(&agent) {
            // A suspect's failures do not count, and suspects wait again before their next offer.
            self.results += Counts::good(results.calls - results.failures.max(results.slow));
            self.suspects_from = now + rules.open_for;
        } else {
            self.results += results;
        }
    }

    /// Withdraws and makes offers until they match the probes still to be started.
    pub(super) fn offer(
        &mut self,
        callers: &Callers,
        rotation: &mut ProbeRotation,
        rules: &BreakerRules,
        now: Time,
    ) {
        let used = self.results.calls + self.running;
        let free = u64::from(rules.probes).saturating_sub(used) as u32;
        let ProbeRotation { last, suspects } = rotation;
        let suspects_too = self.suspects_from <= now;
        let eligible = |agent: &AgentId| suspects_too || !suspects.contains(agent);

        self.offers.retain(|&agent, offered| {
            let stays =
                eligible(&agent) && callers.get(agent).is_some_and(|caller| caller.is_bound());
            let most = if stays { free } else { 0 };
            if *offered > most {
                *offered = most;
                self.changed.push(agent);
            }
            *offered > 0
        });

        let standing: u64 = self.offers.values().copied().map(u64::from).sum();
        let mut missing =
            u64::from(free).saturating_mul(self.offers_per_probe).saturating_sub(standing);
        while missing > 0 {
            // One each while there are callers enough, so that probes come from distinct callers.
            let each =
                (missing / callers.counts().bound.max(1) as u64).clamp(1, free.into()) as u32;
            let before = missing;
            for agent in callers.rotation(*last).filter(eligible) {
                let offered = self.offers.entry(agent).or_default();
                let more = each.min(free - *offered);
                if more > 0 {
                    *offered += more;
                    let grant = self.grants.entry(agent).or_default();
                    grant.granted = grant.granted.max(grant.taken.saturating_add(*offered));
                    self.changed.push(agent);
                    *last = agent;
                    missing = missing.saturating_sub(more.into());
                }
                if missing == 0 {
                    break;
                }
            }
            if missing == before {
                break;
            }
        }
    }
}
