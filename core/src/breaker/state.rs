//! The exact state of a breaker: who decides its calls, and which windows each result belongs in.
//!
//! A local override comes first, then the strongest force, the fleet, and the local breaker. Every
//! change of state or of who decides starts a new *generation*. A ticket carries its generation, so
//! a result that outlives the state which admitted it reaches no window.

use std::mem;
use std::time::Duration;

use super::fleet_view::FleetView;
use super::local::{Decision, LocalBreaker};
use super::ticket::{Role, Ticket};
use crate::link::{Counts, Force, Forced, Phase, Report, Verdict};
use crate::policy::{BreakerRules, Mode, Scope};
use crate::{State, Time};

/// After a verdict lapses, agents spread their first probes over this time.
const LAPSE_JITTER: Duration = Duration::from_secs(1);
/// The most changes that wait for a driver. Further ones are dropped.
const MAX_CHANGES: usize = 256;

/// What a guard has to tell its driver.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Events {
    /// Changes of the breaker's state, in order.
    pub changes: Vec<Change>,
    /// The next report should not wait for the tick. It is said once between two reports.
    pub report_soon: bool,
}

/// A change of a breaker's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    /// When it happened.
    pub at: Time,
    /// The state before.
    pub from: State,
    /// The state after.
    pub to: State,
    /// Who caused it.
    pub by: Authority,
}

/// Who decides a breaker's state, the weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Authority {
    /// Its own window.
    Local,
    /// The fleet's verdict.
    Fleet,
    /// An operator's force.
    Force,
    /// An override in this process.
    Override,
}

#[derive(Debug, Default)]
pub(crate) struct BreakerState {
    local: Option<LocalBreaker>,
    fleet: FleetView,
    /// Those that cover the resource, the weakest first.
    forces: Vec<Force>,
    overridden: Option<Forced>,
    throttle: ThrottleView,
    seed: u64,
    /// The latest time heard. Threads read the clock before they reach the lock, in any order.
    now: Time,
    observed: Observed,
    generation: u64,
    since: Since,
    report: Report,
    /// The latest evidence was all good, and nothing has stopped its calls since.
    succeeding: bool,
    /// A report is due even without traffic.
    has_news: bool,
    report_is_urgent: bool,
    events: Events,
}

/// The state of a throttle that stands in the breaker's place. It is announced and reported as the
/// breaker's would be, beneath any force.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ThrottleView {
    pub(crate) state: State,
    pub(crate) by_fleet: bool,
    /// What the agent's own calls would make it: closed or open.
    pub(crate) local_state: State,
    pub(crate) shadow: bool,
}

/// What was true when the current generation began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Observed {
    state: State,
    by: Authority,
    local_transitions: Option<u64>,
}

impl Default for Observed {
    fn default() -> Self {
        Self { state: State::Closed, by: Authority::Local, local_transitions: None }
    }
}

/// The first generation whose results still count, for each reason that they may not.
#[derive(Debug, Default)]
struct Since {
    authority: u64,
    local: u64,
    fleet: u64,
}

impl BreakerState {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, has_news: true, ..Self::default() }
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
    }

    pub(crate) fn state(&self) -> State {
        self.observed.state
    }

    /// Ends whatever has run out by `now`. Every other step comes after this one.
    pub(super) fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
        self.forces.retain(|force| self.now < force.until);
        let now = self.now;
        if let Some(lapsed) = self.fleet.lapse(now)
            && let Some(local) = self.following()
        {
            local.take_over(lapsed, LAPSE_JITTER, now);
        }
        let at = self.local.as_mut().and_then(|local| local.advance(self.now));
        self.notice_changes(at);
    }

    pub(super) fn has_events(&self) -> bool {
        self.events != Events::default()
    }

    pub(super) fn take_events(&mut self) -> Events {
        mem::take(&mut self.events)
    }

    pub(super) fn configure(&mut self, rules: Option<BreakerRules>) {
        if self.is_shadow() && rules.is_none_or(|rules| rules.mode != Mode::Shadow) {
            // Nothing that shadow mode decided may refuse a call, and its calls are no evidence.
            self.local = None;
            self.fleet.forget_verdict();
            self.drop_evidence();
            self.since.local = self.generation;
        }
        let held = self.fleet_decision();
        match (&mut self.local, rules) {
            (Some(local), Some(rules)) => local.configure(rules, self.now),
            (local, rules) => *local = rules.map(|rules| LocalBreaker::new(rules, self.seed)),
        }
        self.local.iter_mut().for_each(|local| local.set_pooled(self.fleet.pooled));
        let holds = self.fleet_decision().is_some();
        match (&mut self.local, held) {
            // Leaving an open fleet is a change of policy, and those never close a breaker.
            (Some(local), Some((Decision::Refuse { retry_at }, lapses))) if !holds => {
                local.take_over(retry_at.min(lapses), LAPSE_JITTER, self.now);
            }
            (Some(local), Some(_)) if !holds => local.take_over(self.now, LAPSE_JITTER, self.now),
            (Some(local), None) if holds => local.start_afresh(),
            _ => {}
        }
    }

    /// Returns whether the verdict brings an operator's reset.
    pub(crate) fn follow(&mut self, verdict: Verdict) -> bool {
        let (was_closed, was_overruling) =
            (self.fleet.is_closed(), self.fleet.overruling().is_some());
        if verdict.generation != self.fleet.generation {
            self.drop_evidence();
        }
        let reset = self.fleet.hear(verdict, self.now);
        // The fleet has just closed, or has just taken over. Either way the local window is out of date.
        let turned = if self.fleet.is_closed() { !was_closed } else { !was_overruling };
        let (now, follows) = (self.now, self.follows());
        let Some(local) = &mut self.local else { return reset };
        local.set_pooled(verdict.pooled);
        if reset || (follows && turned) {
            local.start_afresh();
        }
        if let (true, Phase::Ramping { remaining, total }) = (follows, verdict.phase) {
            local.ramp(now + remaining, total);
        }
        reset
    }

    pub(crate) fn set_throttle(&mut self, throttle: ThrottleView) {
        self.throttle = throttle;
    }

    pub(crate) fn set_forces(&mut self, strongest_first: impl Iterator<Item = Force>) {
        self.forces = strongest_first.filter(|force| self.now < force.until).collect();
        self.forces.reverse();
    }

    pub(crate) fn set_override(&mut self, state: Option<Forced>) {
        self.overridden = state;
    }

    /// When the force that lets every call through ends, or [`Time::ZERO`] if none does.
    pub(crate) fn disabled_until(&self) -> Time {
        match self.force() {
            Some((Force { state: Forced::Disabled, until }, _)) => until,
            _ => Time::ZERO,
        }
    }

    /// What is done with calls, and the moment before which that is sure to hold.
    pub(super) fn decision(&self) -> (Decision, Time) {
        match self.force() {
            Some((Force { state: Forced::Open, until }, _)) => {
                (Decision::Refuse { retry_at: until }, until)
            }
            Some((Force { state: Forced::Disabled, until }, _)) => (Decision::Admit, until),
            None => (self.fleet_decision())
                .or_else(|| Some(self.local.as_ref()?.decision(self.now)))
                .unwrap_or((Decision::Admit, Time::NEVER)),
        }
    }

    /// The call's role, or when to try again.
    pub(super) fn admit(&mut self) -> Result<Role, Time> {
        match (self.decision().0, &mut self.local) {
            (Decision::Refuse { retry_at }, _) => Err(retry_at),
            (Decision::PerCall, _) if self.observed.by == Authority::Fleet => {
                self.fleet.start_probe();
                self.report.probes_taken += 1;
                self.announce();
                Ok(Role::FleetProbe)
            }
            (Decision::PerCall, Some(local)) => match local.decide(self.now) {
                Ok(probe) => Ok(probe.map_or(Role::Plain, Role::LocalProbe)),
                Err(()) => Err(Time::NEVER),
            },
            _ => Ok(Role::Plain),
        }
    }

    /// Gives an attempt's result, or the lack of one, to the windows that admitted it.
    pub(super) fn record(&mut self, ticket: Ticket, result: Option<Counts>) {
        let (role, generation) = (ticket.role(), ticket.generation());
        // A call that ran under a force, or under an earlier authority, tells nobody anything.
        let result =
            result.filter(|_| generation >= self.since.authority && self.force().is_none());
        match (role, &mut self.local, result) {
            (Role::Unjudged, ..) => return,
            // Even without a result, the probe's slot must be freed.
            (Role::LocalProbe(probe), Some(local), _) => local.end_probe(probe, result, self.now),
            (Role::Plain, Some(local), Some(call)) if generation >= self.since.local => {
                local.record(call, self.now);
            }
            _ => {}
        }
        // The fleet has moved on since, and would take the result for one of its new state.
        if generation < self.since.fleet {
            return;
        }
        if role == Role::FleetProbe {
            // The server waits for each probe that it granted, and grants a returned one again.
            self.report.evidence += result.unwrap_or_default();
            self.report.probes_returned += u32::from(result.is_none());
            self.announce();
        } else if let Some(call) = result.filter(|_| self.informs_fleet()) {
            self.report.evidence += call;
            if call.any_bad() {
                self.announce();
            }
        }
    }

    pub(super) fn count_successes(&mut self, calls: u64) {
        self.report.traffic.successes += calls;
    }

    /// Until when a quick success of this generation may be counted now and added later.
    pub(super) fn successes_are_harmless_until(&self) -> Time {
        match &self.local {
            Some(local) if self.observed.by == Authority::Local => {
                local.successes_are_harmless_until()
            }
            _ => Time::NEVER,
        }
    }

    /// Adds the harmless successes of this generation.
    pub(super) fn add_quick_successes(&mut self, calls: u64) {
        self.count_successes(calls);
        if let (Some(local), Authority::Local) = (&mut self.local, self.observed.by) {
            local.add_successes(calls);
        }
        if self.informs_fleet() {
            self.report.evidence += Counts::good(calls);
        }
    }

    /// The report so far, and whether it is due even without traffic.
    pub(crate) fn take_report(&mut self) -> (Report, bool) {
        let Report { local_state, solo, shadow, evidence, .. } = self.report;
        let next = Report { local_state, solo, shadow, ..Report::default() };
        let report = mem::replace(&mut self.report, next);
        if evidence.calls > 0 {
            self.succeeding = self.informs_fleet() && !evidence.any_bad();
        }
        self.report_is_urgent = false;
        (Report { generation: self.fleet.generation, ..report }, mem::take(&mut self.has_news))
    }

    /// Stops waiting for its own running probes. [`Self::reconnect`] forgets the fleet's.
    pub(crate) fn forget_local_probes(&mut self) {
        self.local.iter_mut().for_each(LocalBreaker::forget_probes);
    }

    /// A new stream knows nothing of this agent's probes, calls or state.
    pub(crate) fn reconnect(&mut self) {
        self.report.succeeding = self.succeeding;
        self.fleet.forget_probes();
        self.drop_evidence();
        self.announce();
    }

    fn drop_evidence(&mut self) {
        self.generation += 1;
        self.since.fleet = self.generation;
        self.report.evidence = Counts::default();
        (self.report.probes_taken, self.report.probes_returned) = (0, 0);
    }

    pub(crate) fn report_soon(&mut self) {
        self.events.report_soon |= !mem::replace(&mut self.report_is_urgent, true);
    }

    fn announce(&mut self) {
        self.has_news = true;
        self.report_soon();
    }

    fn force(&self) -> Option<(Force, Authority)> {
        let overridden = self.overridden.map(|state| Force { state, until: Time::NEVER });
        (overridden.map(|force| (force, Authority::Override)))
            .or_else(|| Some((*self.forces.last()?, Authority::Force)))
    }

    fn is_shadow(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.rules().mode == Mode::Shadow)
    }

    fn follows(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.rules().scope == Scope::Fleet)
    }

    fn following(&mut self) -> Option<&mut LocalBreaker> {
        let follows = self.follows();
        self.local.as_mut().filter(|_| follows)
    }

    fn fleet_decision(&self) -> Option<(Decision, Time)> {
        self.fleet.decision().filter(|_| self.follows())
    }

    fn informs_fleet(&self) -> bool {
        self.observed.by == Authority::Local && self.follows() && self.fleet.is_closed()
    }

    /// Starts a new generation if anything changed, `at` that time or else now.
    pub(super) fn notice_changes(&mut self, at: Option<Time>) {
        let local_state =
            self.local.as_ref().map_or(self.throttle.local_state, LocalBreaker::state);
        let (state, by) = match (self.force(), self.fleet.overruling().filter(|_| self.follows())) {
            (Some((force, by)), _) => (force.state.into(), by),
            (None, Some(state)) => (state, Authority::Fleet),
            (None, None) if self.local.is_some() => (local_state, Authority::Local),
            (None, None) if self.throttle.by_fleet => (self.throttle.state, Authority::Fleet),
            (None, None) => (self.throttle.state, Authority::Local),
        };
        self.succeeding &= state == State::Closed;
        let told = (local_state, !self.follows(), self.is_shadow() || self.throttle.shadow);
        if told != (self.report.local_state, self.report.solo, self.report.shadow) {
            (self.report.local_state, self.report.solo, self.report.shadow) = told;
            self.announce();
        }
        let observed = Observed {
            state,
            by,
            local_transitions: self.local.as_ref().map(LocalBreaker::transitions),
        };
        let before = mem::replace(&mut self.observed, observed);
        if observed == before {
            return;
        }
        self.generation += 1;
        self.since.local = self.generation;
        if by != before.by {
            self.since.authority = self.generation;
        }
        if state != before.state && self.events.changes.len() < MAX_CHANGES {
            // When a stronger authority ends, its ending is the cause.
            let (at, by) = (at.unwrap_or(self.now), by.max(before.by));
            self.events.changes.push(Change { at, from: before.state, to: state, by });
        }
    }
}
