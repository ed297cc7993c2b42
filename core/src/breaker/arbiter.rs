//! Whose word counts for a resource, and where each result belongs.
//!
//! Precedence is a local override, the most specific force, the fleet, then the local breaker.
//! Every change of who decides starts a new *era*. A ticket carries its era, so a result that
//! outlives the state that admitted it reaches the traffic figures and no window.

use std::mem;
use std::time::Duration;

use super::follower::Follower;
use super::local::{Local, Stance};
use super::ticket::{Authority, Change, Observer, Outcome, Role, Stamp, Ticket};
use crate::link::{Counts, Force, Forced, Phase, Report, Verdict};
use crate::policy::{FailureRules, Judgement, Resolved, Scope};
use crate::{State, Time};

/// After a verdict lapses, agents spread their first probes over this time.
const LAPSE_JITTER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Arbiter {
    failures: FailureRules,
    local: Option<Local>,
    fleet: Follower,
    /// Those that cover the resource, the least specific first.
    forces: Vec<Force>,
    overridden: Option<Forced>,
    seed: u64,
    /// The latest time heard. Threads read the clock before they reach the lock, in any order.
    now: Time,
    seen: Seen,
    eras: Eras,
    report: Report,
    /// The report has news even if it has no traffic.
    news: bool,
    hurry: Hurry,
}

/// What was true when the current era began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Seen {
    state: State,
    by: Authority,
    local_generation: Option<u64>,
}

impl Default for Seen {
    fn default() -> Self {
        Self { state: State::Closed, by: Authority::Local, local_generation: None }
    }
}

/// The current era, and the first whose tickets each judge still accepts.
#[derive(Debug, Default)]
struct Eras {
    current: u64,
    authority: u64,
    local: u64,
    fleet: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Hurry {
    #[default]
    No,
    Wanted,
    Asked,
}

impl Arbiter {
    pub(super) fn new(seed: u64) -> Self {
        Self { seed, news: true, ..Self::default() }
    }

    pub(super) fn era(&self) -> u64 {
        self.eras.current
    }

    pub(super) fn state(&self) -> State {
        self.seen.state
    }

    pub(super) fn slow_call(&self) -> Option<Duration> {
        self.local.as_ref()?.rules().slow_call
    }

    /// Ends whatever has run out by `now`. Every other step comes after this one.
    pub(super) fn advance(&mut self, now: Time, observer: &impl Observer) {
        self.now = self.now.max(now);
        self.forces.retain(|force| self.now < force.until);
        if let Some(lapsed) = self.fleet.lapse(self.now)
            && let Some(local) = self.following()
        {
            local.take_over(lapsed, LAPSE_JITTER);
        }
        let at = self.local.as_mut().and_then(|local| local.advance(self.now));
        self.notice_changes(at.unwrap_or(self.now), observer);
    }

    /// Tells the observer what the last step did. Every other step comes before this one.
    pub(super) fn conclude(&mut self, observer: &impl Observer) {
        self.notice_changes(self.now, observer);
        if self.hurry == Hurry::Wanted {
            self.hurry = Hurry::Asked;
            observer.report_soon();
        }
    }

    pub(super) fn configure(&mut self, rules: &Resolved) {
        let held = self.fleet_stance();
        self.failures.clone_from(&rules.failures);
        match (&mut self.local, rules.breaker) {
            (Some(local), Some(rules)) => local.configure(rules, self.now),
            (local, rules) => *local = rules.map(|rules| Local::new(rules, self.seed)),
        }
        let holds = self.fleet_stance().is_some();
        match (&mut self.local, held) {
            // Leaving an open fleet is a change of policy, and those never close a breaker.
            (Some(local), Some((Stance::Refuse { retry_at }, lapses))) if !holds => {
                local.take_over(retry_at.min(lapses), LAPSE_JITTER);
            }
            (Some(local), Some(_)) if !holds => local.take_over(self.now, LAPSE_JITTER),
            (Some(local), None) if holds => local.start_afresh(),
            _ => {}
        }
    }

    pub(super) fn follow(&mut self, verdict: Verdict) {
        let (was_closed, was_holding) = (self.fleet.is_closed(), self.fleet.holding().is_some());
        if verdict.generation != self.fleet.generation {
            self.drop_evidence();
        }
        let reset = self.fleet.hear(verdict, self.now);
        let turned = if self.fleet.is_closed() { !was_closed } else { !was_holding };
        let (now, follows) = (self.now, self.follows());
        let Some(local) = &mut self.local else { return };
        if reset || (follows && turned) {
            local.start_afresh();
        }
        if let (true, Phase::Ramping { remaining, total }) = (follows, verdict.phase) {
            local.ramp(now + remaining, total);
        }
    }

    pub(super) fn set_forces(&mut self, most_specific_first: impl Iterator<Item = Force>) {
        self.forces = most_specific_first.filter(|force| self.now < force.until).collect();
        self.forces.reverse();
    }

    pub(super) fn set_override(&mut self, state: Option<Forced>) {
        self.overridden = state;
    }

    /// What is done with calls, and the moment before which that is sure to hold.
    pub(super) fn stance(&self) -> (Stance, Time) {
        match self.force() {
            Some((Force { state: Forced::Open, until }, _)) => {
                (Stance::Refuse { retry_at: until }, until)
            }
            Some((Force { state: Forced::Disabled, until }, _)) => (Stance::Admit, until),
            None => (self.fleet_stance())
                .or_else(|| Some(self.local.as_ref()?.stance(self.now)))
                .unwrap_or((Stance::Admit, Time::NEVER)),
        }
    }

    /// The call's role, or when to try again.
    pub(super) fn admit(&mut self) -> Result<Role, Time> {
        match (self.stance().0, &mut self.local) {
            (Stance::Refuse { retry_at }, _) => Err(retry_at),
            (Stance::Decide, _) if self.seen.by == Authority::Fleet => {
                self.fleet.take_lease();
                self.report.probes_taken += 1;
                self.announce();
                Ok(Role::Leased)
            }
            (Stance::Decide, Some(local)) => match local.decide(self.now) {
                Ok(probe) => Ok(probe.map_or(Role::Plain, Role::Probe)),
                Err(()) => Err(Time::NEVER),
            },
            _ => Ok(Role::Plain),
        }
    }

    pub(super) fn finish(
        &mut self,
        ticket: Ticket,
        outcome: Outcome<'_>,
        ended: Time,
    ) -> Judgement {
        let slow = self.slow_call().is_some_and(|limit| ended.since(ticket.started) > limit);
        let judgement = match outcome {
            Outcome::Success => Judgement::Success,
            Outcome::Error(class) => self.failures.judge(class),
            Outcome::Ignored | Outcome::Abandoned => Judgement::Ignored,
        };
        let traffic = &mut self.report.traffic;
        match (judgement, outcome) {
            (Judgement::Failure, Outcome::Error(class)) => traffic.add_failures(class, 1),
            (Judgement::Ignored, _) => traffic.ignored += 1,
            _ => traffic.successes += 1,
        }
        let counts = judgement != Judgement::Ignored || (slow && outcome == Outcome::Abandoned);
        traffic.slow += u64::from(counts && slow);
        self.settle(
            ticket.stamp,
            counts.then(|| Counts::one(judgement == Judgement::Failure, slow)),
        );
        judgement
    }

    pub(super) fn count_error(&mut self, class: &str) {
        self.report.traffic.add_failures(class, 1);
    }

    /// Gives a result, or the lack of one, to the judges that admitted the call.
    pub(super) fn settle(&mut self, stamp: Stamp, result: Option<Counts>) {
        let result =
            result.filter(|_| stamp.era() >= self.eras.authority && self.force().is_none());
        match (stamp.role(), &mut self.local, result) {
            (Role::Shadowed, ..) => return,
            (Role::Probe(probe), Some(local), _) => local.end_probe(probe, result, self.now),
            (Role::Plain, Some(local), Some(call)) if stamp.era() >= self.eras.local => {
                local.record(call, self.now);
            }
            _ => {}
        }
        if stamp.era() < self.eras.fleet {
            return;
        }
        if stamp.role() == Role::Leased {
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

    /// Until when a quick success of this era may be counted now and added later.
    pub(super) fn successes_are_harmless_until(&self) -> Time {
        match &self.local {
            Some(local) if self.seen.by == Authority::Local => local.successes_are_harmless_until(),
            _ => Time::NEVER,
        }
    }

    /// Adds the harmless successes of this era.
    pub(super) fn add_successes(&mut self, calls: u64) {
        self.report.traffic.successes += calls;
        if let (Some(local), Authority::Local) = (&mut self.local, self.seen.by) {
            local.add_successes(calls);
        }
        if self.informs_fleet() {
            self.report.evidence += Counts::good(calls);
        }
    }

    /// The report so far, and whether it has news apart from its traffic.
    pub(super) fn take_report(&mut self) -> (Report, bool) {
        let Report { local_state, solo, .. } = self.report;
        let report =
            mem::replace(&mut self.report, Report { local_state, solo, ..Report::default() });
        self.hurry = Hurry::No;
        (Report { generation: self.fleet.generation, ..report }, mem::take(&mut self.news))
    }

    /// A new stream knows nothing of this agent's leases, calls or state.
    pub(super) fn reconnect(&mut self) {
        self.fleet.forget_leases();
        self.drop_evidence();
        self.announce();
    }

    fn drop_evidence(&mut self) {
        self.eras.current += 1;
        self.eras.fleet = self.eras.current;
        self.report.evidence = Counts::default();
        (self.report.probes_taken, self.report.probes_returned) = (0, 0);
    }

    fn announce(&mut self) {
        self.news = true;
        if self.hurry == Hurry::No {
            self.hurry = Hurry::Wanted;
        }
    }

    fn force(&self) -> Option<(Force, Authority)> {
        let overridden = self.overridden.map(|state| Force { state, until: Time::NEVER });
        (overridden.map(|force| (force, Authority::Override)))
            .or_else(|| Some((*self.forces.last()?, Authority::Force)))
    }

    fn follows(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.rules().scope == Scope::Fleet)
    }

    fn following(&mut self) -> Option<&mut Local> {
        let follows = self.follows();
        self.local.as_mut().filter(|_| follows)
    }

    fn fleet_stance(&self) -> Option<(Stance, Time)> {
        self.fleet.stance().filter(|_| self.follows())
    }

    fn informs_fleet(&self) -> bool {
        self.seen.by == Authority::Local && self.follows() && self.fleet.is_closed()
    }

    fn notice_changes(&mut self, at: Time, observer: &impl Observer) {
        let local_state = self.local.as_ref().map_or(State::Closed, Local::state);
        let (state, by) = match (self.force(), self.fleet.holding().filter(|_| self.follows())) {
            (Some((force, by)), _) => (force.state.into(), by),
            (None, Some(state)) => (state, Authority::Fleet),
            (None, None) => (local_state, Authority::Local),
        };
        let solo = !self.follows();
        if (local_state, solo) != (self.report.local_state, self.report.solo) {
            (self.report.local_state, self.report.solo) = (local_state, solo);
            self.announce();
        }
        let seen = Seen { state, by, local_generation: self.local.as_ref().map(Local::generation) };
        let before = mem::replace(&mut self.seen, seen);
        if seen == before {
            return;
        }
        self.eras.current += 1;
        self.eras.local = self.eras.current;
        if by != before.by {
            self.eras.authority = self.eras.current;
        }
        if state != before.state {
            // When a stronger word ends, its ending is the cause.
            observer.changed(Change { at, from: before.state, to: state, by: by.max(before.by) });
        }
    }
}
