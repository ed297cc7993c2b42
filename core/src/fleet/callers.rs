//! Who calls a resource and who suffers, counted as it changes so that no report scans the callers.

use std::collections::BTreeSet;
use std::ops::Bound;

use super::stats::{ErrorMix, Lately};
use super::window::Part;
use super::{AgentId, ByAgent, CALLER_MEMORY};
use crate::link::{Counts, Traffic};
use crate::policy::BreakerRules;
use crate::{State, Time};

/// After so many failures in a row, a caller's last success no longer shows that the resource works.
const FAILURES_IN_A_ROW: u8 = 5;

/// A connected agent that has a guard for the resource. It hears verdicts even when long idle.
#[derive(Debug, Default)]
pub(super) struct Member {
    /// When it last named or used the resource.
    pub(super) seen: Time,
    /// By its own word, it does not follow the fleet.
    pub(super) solo: bool,
    /// By the policy for its service, it does not follow the fleet.
    pub(super) exempt: bool,
    pub(super) local_state: State,
    /// Its latest report that held calls.
    pub(super) latest: Counts,
    /// Its own calls in the pooled window.
    pub(super) part: Part,
    pub(super) suffering_since: Option<Time>,
    pub(super) lately: Lately,
    pub(super) errors: ErrorMix,
    /// The failures in a row that it takes until it is not healthy. 0 before its first success.
    failures_left: u8,
    /// Its entry in [`Callers::reviews`]. Without one it has been idle too long to be a caller.
    review: Option<Time>,
}

impl Member {
    pub(super) fn is_caller(&self) -> bool {
        self.review.is_some()
    }

    pub(super) fn follows(&self) -> bool {
        !self.solo && !self.exempt
    }

    /// Whether it counts in the quorum and may probe.
    pub(super) fn votes(&self) -> bool {
        self.is_caller() && self.follows()
    }

    pub(super) fn record(&mut self, traffic: &Traffic, now: Time) {
        self.lately.record(traffic, now);
        self.errors.record(traffic);
        self.failures_left = match traffic.successes {
            0 => self.failures_left.saturating_sub(traffic.failed().try_into().unwrap_or(u8::MAX)),
            _ => FAILURES_IN_A_ROW,
        };
    }

    /// Decides whether it suffers.
    pub(super) fn judge(&mut self, rules: &BreakerRules, now: Time) {
        let suffers = self.local_state != State::Closed
            || (self.latest.any_bad()
                && rules.reached_by(self.part.counts().unwrap_or(self.latest)));
        self.suffering_since = suffers.then(|| self.suffering_since.unwrap_or(now));
    }

    /// Forgets its calls, as when the pooled window is emptied.
    pub(super) fn forget_calls(&mut self) {
        (self.latest, self.part) = Default::default();
    }
}

/// The voters, those of them that suffer, and those whose own breakers are not closed. Then all
/// callers, those whose own breakers are not closed, and those of the rest whose calls succeed.
#[derive(Debug, Default)]
struct Census([usize; 6]);

impl Census {
    /// Changes a member, and keeps the counts true.
    fn change<T>(&mut self, member: &mut Member, change: impl FnOnce(&mut Member) -> T) -> T {
        let counted = |it: &Member| {
            let (votes, calls) = (it.votes(), it.is_caller());
            let open = it.local_state != State::Closed;
            [
                votes,
                votes && it.suffering_since.is_some(),
                votes && open,
                calls,
                calls && open,
                calls && !open && it.failures_left > 0,
            ]
            .map(usize::from)
        };
        let before = counted(member);
        let result = change(member);
        for ((count, before), after) in self.0.iter_mut().zip(before).zip(counted(member)) {
            *count = *count + after - before;
        }
        result
    }
}

#[derive(Debug, Default)]
pub(super) struct Callers {
    /// In a large fleet each lookup misses the cache, so all that a report touches is in one entry.
    members: ByAgent<Member>,
    /// The keys of `members`, in order.
    ids: BTreeSet<AgentId>,
    /// When to look whether a caller has gone idle: once in [`CALLER_MEMORY`], not once a report.
    reviews: BTreeSet<(Time, AgentId)>,
    census: Census,
}

impl Callers {
    pub(super) fn voters(&self) -> usize {
        self.census.0[0]
    }

    pub(super) fn suffering(&self) -> usize {
        self.census.0[1]
    }

    /// Voters whose own breakers are not closed.
    pub(super) fn cut_off(&self) -> usize {
        self.census.0[2]
    }

    /// Whether more callers, voters or not, have their own breakers open than are healthy. It is
    /// unknown while every member is idle.
    pub(super) fn mostly_open(&self) -> Option<bool> {
        let [.., callers, open, healthy] = self.census.0;
        (callers > 0 || self.is_empty()).then_some(open > healthy)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(super) fn get(&self, agent: AgentId) -> Option<&Member> {
        self.members.get(&agent)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (AgentId, &Member)> {
        self.ids().filter_map(|agent| Some((agent, self.get(agent)?)))
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = AgentId> {
        self.ids.iter().copied()
    }

    /// Every voter once, starting behind `last`.
    pub(super) fn rotation(&self, last: AgentId) -> impl Iterator<Item = AgentId> {
        let behind = self.ids.range((Bound::Excluded(last), Bound::Unbounded));
        let all = behind.chain(self.ids.range(..=last)).copied();
        all.filter(|&agent| self.get(agent).is_some_and(Member::votes))
    }

    pub(super) fn join(&mut self, agent: AgentId, exempt: bool) {
        self.members.entry(agent).or_insert(Member { exempt, ..Member::default() });
        self.ids.insert(agent);
    }

    pub(super) fn leave(&mut self, agent: AgentId) {
        if let Some(at) = self.update(agent, |member| member.review.take()).flatten() {
            self.reviews.remove(&(at, agent));
        }
        self.members.remove(&agent);
        self.ids.remove(&agent);
    }

    /// Notes that the agent named or used the resource.
    pub(super) fn touch(&mut self, agent: AgentId, now: Time) {
        let was_caller = self.update(agent, |member| {
            member.seen = now;
            member.is_caller()
        });
        if was_caller == Some(false) {
            self.review(agent, now);
        }
    }

    /// Stops counting the callers that have been idle for too long.
    pub(super) fn expire(&mut self, now: Time) {
        while let Some(&(at, agent)) = self.reviews.first()
            && at <= now
        {
            self.reviews.pop_first();
            self.review(agent, now);
        }
    }

    fn review(&mut self, agent: AgentId, now: Time) {
        let next = self.update(agent, |member| {
            member.review = Some(member.seen + CALLER_MEMORY).filter(|&end| now < end);
            member.review
        });
        self.reviews.extend(next.flatten().map(|at| (at, agent)));
    }

    pub(super) fn update<T>(
        &mut self,
        agent: AgentId,
        change: impl FnOnce(&mut Member) -> T,
    ) -> Option<T> {
        Some(self.census.change(self.members.get_mut(&agent)?, change))
    }

    /// In no set order.
    pub(super) fn update_all(&mut self, mut change: impl FnMut(AgentId, &mut Member)) {
        for (&agent, member) in &mut self.members {
            self.census.change(member, |member| change(agent, member));
        }
    }

    /// Those that have suffered longest, up to half the voters: the trouble may be their own.
    pub(super) fn suspects(&self) -> BTreeSet<AgentId> {
        let voters = self.members.iter().filter(|(_, member)| member.votes());
        let mut suffering: Vec<_> =
            voters.filter_map(|(&agent, member)| Some((member.suffering_since?, agent))).collect();
        suffering.sort_unstable();
        suffering.into_iter().take(self.voters() / 2).map(|(_, agent)| agent).collect()
    }
}
