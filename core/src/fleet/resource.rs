//! One name in a namespace: its callers, its traffic, its force and, if it has one, its breaker or throttle.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::breaker::{Cause, FleetBreaker};
use super::callers::{Caller, Callers};
use super::stats::{ErrorMix, ResourceStats};
use super::throttle::FleetThrottle;
use super::{AgentId, CALLER_MEMORY};
use crate::link::{
    Forced, Generation, GuardKind, OVERFLOW_RESOURCE, Phase, RECONNECT_CAP, Report, Verdict,
};
use crate::policy::{BreakerRules, Mode, PolicySet, Resolved, Scope, ThrottleRules};
use crate::throttle::{Findings, Settings};
use crate::{State, Time};

/// How long a healthy caller may take to reconnect and send its first report of calls.
const RECONNECT_GRACE: Duration = RECONNECT_CAP.saturating_add(Duration::from_secs(2));

/// A change in a resource's state.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Transition {
    /// The resource.
    pub resource: Arc<str>,
    /// When it changed.
    pub at: Time,
    /// The state before, forces included.
    pub from: State,
    /// The state after, forces included. It equals `from` if the breaker closed under a force.
    pub to: State,
    /// The fleet breaker or throttle beneath any force.
    pub breaker: State,
    /// Whether it is a throttle.
    pub is_throttle: bool,
    /// What that throttle had found.
    pub findings: Option<Findings>,
    /// Whether that breaker is in shadow mode.
    pub shadow: bool,
    /// Why it changed.
    pub cause: Cause,
}

impl Transition {
    /// Whether a restart should find the breaker open. What shadow mode or a throttle decided is
    /// never stored.
    pub fn is_stored_open(&self) -> bool {
        self.breaker != State::Closed && !self.shadow && !self.is_throttle
    }
}

/// Output that the fleet's owner has yet to take.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// The latest generation of any resource, so that one that is dropped and returns repeats none.
    pub(super) counter: u64,
    pub(super) transitions: Vec<Transition>,
    /// See [`Fleet::take_cut_offs`](super::Fleet::take_cut_offs).
    pub(super) cut_offs: BTreeMap<Arc<str>, Option<Time>>,
    /// Resources whose verdict is stale for every agent.
    pub(super) stale_for_all: BTreeSet<Arc<str>>,
    pub(super) stale_for_one: BTreeSet<(AgentId, Arc<str>)>,
}

#[derive(Debug, Default)]
pub(super) struct Resource {
    pub(super) name: Arc<str>,
    pub(super) covered: bool,
    pub(super) breaker: Option<FleetBreaker>,
    pub(super) throttle: Option<Box<FleetThrottle>>,
    pub(super) throttle_rules: Option<ThrottleRules>,
    /// See [`Status::onset`](super::Status::onset).
    pub(super) onset: Option<Box<Findings>>,
    pub(super) callers: Callers,
    pub(super) stats: ResourceStats,
    /// The state last announced, forces included.
    pub(super) state: State,
    pub(super) since: Time,
    pub(super) cause: Option<Cause>,
    forced: Option<Forced>,
    generation: Generation,
    reset_at: u64,
    /// See [`Verdict::pooled`].
    pooled: bool,
    /// When an agent last left, or the resource appeared.
    last_left_at: Time,
    /// Of all callers together.
    errors: ErrorMix,
    /// Whether the callers' own breakers have cut it off, as last announced.
    cut_off: bool,
}

/// The rules of a breaker that follows the fleet.
pub(super) fn fleet_rules(policy: &Resolved) -> Option<BreakerRules> {
    policy.breaker.filter(|rules| rules.scope == Scope::Fleet)
}

/// The settings of a throttle that follows the fleet.
fn fleet_settings(policy: &Resolved) -> Option<Settings> {
    policy.throttle.filter(|rules| rules.scope == Scope::Fleet).map(|_| Settings::of(policy))
}

/// The policy on which the fleet runs a resource. Overflow mixes many names, so it has none.
fn policy_of(name: &str, policies: &PolicySet) -> Resolved {
    if name == OVERFLOW_RESOURCE { Resolved::default() } else { policies.resolve(name) }
}

impl Resource {
    pub(super) fn new(name: Arc<str>, policies: &PolicySet, epoch: u64, now: Time) -> Self {
        let policy = policy_of(&name, policies);
        Self {
            name,
            covered: policy.covered,
            breaker: fleet_rules(&policy).map(FleetBreaker::new),
            throttle: fleet_settings(&policy).map(|it| Box::new(FleetThrottle::new(it))),
            throttle_rules: policy.throttle,
            stats: ResourceStats::new(now),
            since: now,
            generation: Generation { epoch, counter: 0 },
            last_left_at: now,
            ..Self::default()
        }
    }

    pub(super) fn breaker_state(&self) -> State {
        let throttle = self.throttle.as_ref().map_or(State::Closed, |throttle| throttle.state());
        self.breaker.as_ref().map_or(throttle, FleetBreaker::state)
    }

    pub(super) fn next_tick(&self) -> Option<Time> {
        let throttle = || self.throttle.as_ref()?.next_tick();
        self.breaker.as_ref().map_or_else(throttle, FleetBreaker::next_tick)
    }

    /// Whether its verdict has any call refused.
    pub(super) fn restricts(&self) -> bool {
        match &self.throttle {
            Some(throttle) => throttle.verdict().is_some_and(|verdict| verdict.restricts()),
            None => self.next_tick().is_some(),
        }
    }

    /// True if dropping it loses nothing that an agent or a watcher relies on.
    pub(super) fn is_unused(&self) -> bool {
        self.callers.is_empty() && self.state == State::Closed && self.next_tick().is_none()
    }

    fn is_shadow(&self) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| breaker.rules().mode == Mode::Shadow)
            || self.throttle.as_ref().is_some_and(|throttle| throttle.settings().shadow)
    }

    pub(super) fn verdict(&self, agent: AgentId, now: Time) -> Verdict {
        let follows = self.callers.get(agent).is_some_and(Caller::follows);
        // Any other agent may enforce, so it must not hear what shadow mode decided.
        let hears = follows || !self.is_shadow();
        let binding = self.breaker.as_ref().filter(|b| hears && !b.spares(agent, &self.callers));
        Verdict {
            generation: self.generation,
            reset_at: self.reset_at,
            pooled: self.pooled && follows,
            phase: binding.map_or(Phase::Closed, |breaker| breaker.phase(agent, now)),
            throttle: self.throttle.as_ref().and_then(|throttle| throttle.verdict()),
        }
    }

    pub(super) fn configure(&mut self, policies: &PolicySet, out: &mut Outbox, now: Time) {
        let policy = policy_of(&self.name, policies);
        (self.covered, self.throttle_rules) = (policy.covered, policy.throttle);
        let (was_shadow, settings) = (self.is_shadow(), fleet_settings(&policy));
        match (&mut self.throttle, settings) {
            (Some(throttle), Some(settings)) if !was_shadow || settings.shadow => {
                throttle.configure(settings);
            }
            (Some(_), _) => {
                self.restart_throttle();
                self.publish(Some(Cause::BreakerRemoved), out, now);
                self.throttle = None;
            }
            (None, _) => {}
        }
        match (&mut self.breaker, fleet_rules(&policy)) {
            (Some(breaker), Some(rules)) if !was_shadow || rules.mode == Mode::Shadow => {
                breaker.configure(rules, &mut self.callers, now);
                // The wait may be shorter, and other callers may follow it.
                if breaker.next_tick().is_some() {
                    out.stale_for_all.insert(Arc::clone(&self.name));
                }
            }
            (None, rules) => self.breaker = rules.map(FleetBreaker::new),
            // It has lost its breaker, or that leaves shadow mode and keeps nothing of it.
            (Some(breaker), rules) => {
                // A new generation also keeps out the reports of shadow mode that are on their way.
                let is_news = was_shadow || breaker.next_tick().is_some();
                breaker.close(&mut self.callers);
                self.publish(is_news.then_some(Cause::BreakerRemoved), out, now);
                self.breaker = rules.map(FleetBreaker::new);
            }
        }
        if let Some(settings) = settings {
            self.throttle.get_or_insert_with(|| Box::new(FleetThrottle::new(settings)));
            self.change_throttle(|_| {}, out, now);
        }
    }

    fn restart_throttle(&mut self) {
        self.onset = None;
        self.throttle.iter_mut().for_each(|it| **it = FleetThrottle::new(it.settings()));
    }

    /// Changes the throttle, if there is one, and passes on its verdict and its state.
    fn change_throttle(
        &mut self,
        change: impl FnOnce(&mut FleetThrottle),
        out: &mut Outbox,
        now: Time,
    ) {
        let Some(throttle) = &mut self.throttle else { return };
        let before = throttle.state();
        change(throttle);
        if throttle.take_stale(now) {
            out.stale_for_all.insert(Arc::clone(&self.name));
        }
        if let Some(cause) = throttle.cause(before) {
            self.onset = matches!(cause, Cause::Overloaded(_)).then(|| throttle.findings().into());
            self.announce(cause, out, now);
        }
    }

    pub(super) fn force(&mut self, forced: Option<Forced>, out: &mut Outbox, now: Time) {
        if self.forced != forced {
            self.forced = forced;
            let cause = if forced.is_some() { Cause::Forced } else { Cause::ForceEnded };
            self.announce(cause, out, now);
        }
    }

    /// `may_trip` is false while agents may still be reconnecting.
    pub(super) fn report(
        &mut self,
        agent: AgentId,
        report: &Report,
        may_trip: bool,
        out: &mut Outbox,
        now: Time,
    ) {
        self.stats.record(&report.traffic, now);
        self.errors.record(&report.traffic);
        let shadow = self.is_shadow();
        let callers = &mut self.callers;
        if report.traffic.attempts() > 0 || report.evidence.calls > 0 || report.probes_taken > 0 {
            callers.touch(agent, now);
        }
        callers.expire(now);
        // A report from an earlier generation counts as traffic, but not for the breaker.
        let current = report.generation == self.generation;
        let follows = callers.update(agent, |caller| {
            caller.solo = report.solo || (report.shadow && !shadow);
            caller.shadow = report.shadow || caller.policy.shadow;
            caller.record(&report.traffic, now);
            if current || !caller.follows() {
                caller.local_state = report.local_state;
            }
            caller.follows()
        });
        if let Some(report) = &report.throttle {
            self.change_throttle(|throttle| throttle.report(report, now), out, now);
        }
        if may_trip && report.local_state == State::Open {
            self.adopt_outage(report, out, now);
        }
        let callers = &mut self.callers;
        let Some(breaker) = self.breaker.as_mut().filter(|_| current && follows == Some(true))
        else {
            return;
        };
        // Told while all is well, so that no broadcast competes with the reports of an outage.
        if report.evidence.calls > 0 && self.pooled != (callers.counts().voters > 1) {
            self.pooled = !self.pooled;
            out.stale_for_all.insert(Arc::clone(&self.name));
        }
        if report.succeeding {
            breaker.record_earlier_success(agent, callers);
        }
        let cause = match breaker.state() {
            State::Closed if self.forced.is_some() => None,
            State::Closed => {
                breaker.record(agent, report, callers, now);
                may_trip.then(|| breaker.try_trip(callers, now)).flatten()
            }
            _ => breaker.record_while_open(agent, report, callers, now),
        };
        self.publish(cause, out, now);
    }

    /// Makes it the fleet's outage, if a caller that shares the throttle has cut itself off and no
    /// call has succeeded lately.
    fn adopt_outage(&mut self, report: &Report, out: &mut Outbox, now: Time) {
        let (Some(throttle), Some(report)) = (&self.throttle, &report.throttle) else { return };
        if throttle.has_outage() || !throttle.pools(report) || !self.callers.none_healthy() {
            return;
        }
        let (recent, span) = (self.stats.recent(now), self.stats.recent_span(now));
        if recent.successes == 0 {
            let wanted = recent.admissions.wanted;
            self.change_throttle(|it| it.adopt_outage(wanted, span.as_secs_f64(), now), out, now);
        }
    }

    /// The errors, by class, that a report's refusals by an open breaker stand for.
    ///
    /// Agents count refusals by a force or a ramp as the breaker's. Only those made while a breaker
    /// is really open count as errors, so a force neither causes an alert nor hides one.
    pub(super) fn refused_errors(&mut self, agent: AgentId, report: &Report) -> Vec<(String, u64)> {
        let refused = report.traffic.refused[GuardKind::Breaker];
        if refused == 0 {
            return Vec::new();
        }
        let by_fleet = self.breaker.as_ref().is_some_and(|it| it.state() != State::Closed);
        let in_outage = self.throttle.as_ref().is_some_and(|it| it.has_outage());
        let by_agent = report.local_state != State::Closed;
        let errors = self.callers.update(agent, |caller| {
            if !(by_agent || in_outage || (by_fleet && caller.follows())) {
                Vec::new()
            } else if by_agent && !caller.errors.is_empty() {
                caller.errors.divide(refused)
            } else if !self.errors.is_empty() {
                self.errors.divide(refused)
            } else {
                vec![(GuardKind::Breaker.as_str().to_owned(), refused)]
            }
        });
        errors.unwrap_or_default()
    }

    /// Announces that the callers' own breakers have cut the resource off, or no longer do.
    pub(super) fn update_cut_off(&mut self, out: &mut Outbox) {
        if self.callers.mostly_open() == Some(!self.cut_off) && &*self.name != OVERFLOW_RESOURCE {
            self.cut_off = !self.cut_off;
            let from = self.cut_off.then(|| self.last_left_at + RECONNECT_GRACE);
            out.cut_offs.insert(Arc::clone(&self.name), from);
        }
    }

    pub(super) fn leave(&mut self, agent: AgentId, out: &mut Outbox, now: Time) {
        self.callers.leave(agent);
        self.last_left_at = now;
        let cause = self.breaker.as_mut().and_then(|b| b.leave(agent, &mut self.callers, now));
        self.publish(cause, out, now);
    }

    /// `is_settled` is false while agents may still be reconnecting.
    pub(super) fn tick(&mut self, is_settled: bool, out: &mut Outbox, now: Time) {
        self.callers.expire(now);
        let has_callers = self.callers.counts().active > 0;
        self.change_throttle(|throttle| throttle.tick(has_callers, is_settled, now), out, now);
        let Some(breaker) = &mut self.breaker else { return };
        let unused = self.callers.is_empty() && now.since(self.last_left_at) >= CALLER_MEMORY;
        let cause = if unused && breaker.state() == State::HalfOpen {
            breaker.close(&mut self.callers);
            Some(Cause::Unused)
        } else {
            breaker.tick(&mut self.callers, self.forced.is_some(), now)
        };
        if breaker.state() == State::HalfOpen {
            // Renews the verdicts before they lapse.
            out.stale_for_all.insert(Arc::clone(&self.name));
        }
        self.publish(cause, out, now);
    }

    /// Expires old calls and idle callers without waiting for the next report.
    pub(super) fn catch_up(&mut self, now: Time) {
        self.callers.expire(now);
        if let Some(breaker) = &mut self.breaker {
            breaker.evict_old(&mut self.callers, now);
        }
    }

    pub(super) fn reset(&mut self, out: &mut Outbox, now: Time) {
        if let Some(breaker) = &mut self.breaker {
            breaker.close(&mut self.callers);
        }
        self.restart_throttle();
        self.callers.update_all(|_, caller| caller.local_state = State::Closed);
        self.publish(Some(Cause::Reset), out, now);
        self.reset_at = self.generation.counter;
    }

    pub(super) fn restore(&mut self, out: &mut Outbox, now: Time) {
        let cause = match &mut self.breaker {
            Some(breaker) if breaker.rules().mode != Mode::Shadow => {
                breaker.open(0, now);
                Cause::Restored
            }
            _ => {
                // Announcing the close lets the store drop its record.
                self.state = self.forced.map_or(State::Open, State::from);
                Cause::BreakerRemoved
            }
        };
        self.publish(Some(cause), out, now);
    }

    /// Marks changed verdicts stale and, if there is a cause, starts a new generation.
    fn publish(&mut self, cause: Option<Cause>, out: &mut Outbox, now: Time) {
        for agent in self.breaker.iter_mut().flat_map(FleetBreaker::drain_changed) {
            out.stale_for_one.insert((agent, Arc::clone(&self.name)));
        }
        if let Some(cause) = cause {
            out.counter += 1;
            self.generation.counter = out.counter;
            out.stale_for_all.insert(Arc::clone(&self.name));
            self.announce(cause, out, now);
        }
    }

    fn announce(&mut self, cause: Cause, out: &mut Outbox, now: Time) {
        let breaker = self.breaker_state();
        let (from, to) = (self.state, self.forced.map_or(breaker, State::from));
        if from != to {
            (self.state, self.since, self.cause) = (to, now, Some(cause));
        }
        // A breaker that closes under a force is announced too, so that the store drops its record.
        if from != to || (self.forced.is_some() && breaker == State::Closed) {
            let (resource, shadow) = (Arc::clone(&self.name), self.is_shadow());
            out.transitions.push(Transition {
                resource,
                at: now,
                from,
                to,
                breaker,
                is_throttle: self.throttle.is_some(),
                findings: self.throttle.as_ref().map(|throttle| throttle.findings()),
                shadow,
                cause,
            });
        }
    }
}
