//! One agent's throttle, under its lock: whose level applies, its run of failures, and its reports.
//!
//! The fleet's verdict applies while the stream is alive and the verdict has not lapsed. Otherwise
//! the agent's own controller decides, which has followed the fleet's level until then.

use std::mem::take;
use std::time::Duration;

use super::controller::{Control, Controller, Settings};
use super::counters::{Counters, Totals};
use super::outage::FailureRun;
use super::symptoms::Sample;
use crate::link::{Admissions, Level, Load, REPORT_TICK, ThrottleReport, ThrottleVerdict};
use crate::policy::{Resolved, Scope};
use crate::sync::Striped;
use crate::{State, Time};

/// Calls end a step that no steady tick has ended by then.
const STEP_OVERDUE: Duration = Duration::from_millis(1_200);
/// Without a steady tick for this long, the stream is gone.
const STREAM_LOST_AFTER: Duration = REPORT_TICK.saturating_mul(3);
/// A queue that an agent sees has set a level by then, if it is an overload.
const OVERLOAD_FOUND_WITHIN: Duration = Duration::from_secs(2);
/// The bounds of the wait between the probes of an agent whose own calls all fail.
const MIN_PROBE_WAIT: Duration = Duration::from_millis(50);
const MAX_PROBE_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct ThrottleState {
    /// `None` while the policy has no throttle.
    scope: Option<Scope>,
    pub(super) controller: Controller,
    /// The latest verdict, and when it was heard.
    verdict: Option<(ThrottleVerdict, Time)>,
    stream_alive_at: Time,
    /// The latest time heard. Threads read the clock before they reach the lock, in any order.
    pub(super) now: Time,
    /// An operator lets every call through until then.
    pub(super) disabled_until: Time,

    step_began: Time,
    step_totals: Totals,
    /// The failures of this step. The rest of its load comes from the counters.
    load: Load,
    /// Attempts a second in the last step.
    pub(super) rate: f64,
    /// So many calls in flight have been no overload.
    pub(super) harmless_in_flight: u64,
    /// The calls in flight at a refusal, and when they are harmless if no overload is found.
    burst: Option<(u64, Time)>,

    run: FailureRun,
    run_began: Time,
    /// The count of successes when the last run ended.
    successes_at_run_end: u64,
    next_probe: Time,

    report: ThrottleReport,
    report_totals: Totals,
    /// The next report should not wait for the tick.
    pub(super) is_urgent: bool,
}

/// What an outage does with one attempt.
pub(super) enum Outage {
    /// There is none, or it does not bind this agent.
    None,
    /// This fraction of the attempts are probes.
    Probes(f64),
    Until(Time),
}

impl ThrottleState {
    pub(super) fn configure(&mut self, rules: &Resolved, counters: &Striped<Counters>) {
        let (scope, settings) = (rules.throttle.map(|it| it.scope), Settings::of(rules));
        let was = self.controller.settings;
        if self.scope.is_none() || scope.is_none() || (was.shadow && !settings.shadow) {
            // Nothing that shadow mode or an earlier throttle decided may refuse a call.
            self.reset();
            counters.since(&mut self.step_totals);
            (self.step_began, self.load) = (self.now, Load::default());
            self.report = ThrottleReport::default();
        }
        (self.scope, self.controller.settings) = (scope, settings);
    }

    /// Forgets its limit, its baseline and its failures.
    pub(super) fn reset(&mut self) {
        self.controller = Controller::new(self.controller.settings);
        self.run = FailureRun::default();
    }

    pub(super) fn is_on(&self) -> bool {
        self.scope.is_some()
    }

    pub(super) fn follow(&mut self, verdict: Option<ThrottleVerdict>) {
        let was_outage = self.fleet_outage().is_some();
        self.verdict = verdict.map(|verdict| (verdict, self.now));
        self.stream_alive_at = self.now;
        if was_outage && self.fleet_outage().is_none() {
            self.next_probe = self.now;
        }
    }

    /// The fleet's verdict if it applies, and until when.
    fn fleet(&self) -> Option<(ThrottleVerdict, Time)> {
        let (verdict, heard_at) = self.verdict.filter(|_| self.scope == Some(Scope::Fleet))?;
        let until = match verdict.restricts() {
            true => heard_at + verdict.lifetime,
            false => self.stream_alive_at + STREAM_LOST_AFTER,
        };
        let applies = self.now < until && (self.controller.settings.shadow || !verdict.shadow);
        applies.then_some((verdict, until))
    }

    fn fleet_outage(&self) -> Option<f64> {
        self.fleet()?.0.probe_share
    }

    pub(super) fn follows_fleet(&self) -> bool {
        self.fleet().is_some()
    }

    pub(super) fn level(&self) -> Option<Level> {
        self.fleet().map_or_else(|| self.controller.level(), |(verdict, _)| verdict.level)
    }

    /// Whether its own calls all fail, whatever the fleet's do.
    pub(super) fn has_own_outage(&self) -> bool {
        self.run.is_outage()
    }

    /// The fleet's outage binds only an agent whose last call failed, so that sick callers cannot
    /// cut off a healthy one.
    pub(super) fn is_open(&self) -> bool {
        self.has_own_outage() || (self.run.length() > 0 && self.fleet_outage().is_some())
    }

    pub(super) fn state(&self) -> State {
        match self.level() {
            _ if self.is_open() => State::Open,
            Some(_) => State::Throttled,
            None => State::Closed,
        }
    }

    /// Whether a success changes anything here.
    pub(super) fn awaits_success(&self) -> bool {
        self.run.length() > 0 || self.fleet_outage().is_some()
    }

    pub(super) fn outage(&mut self) -> Outage {
        match self.fleet_outage() {
            _ if !self.is_open() => Outage::None,
            Some(share) => Outage::Probes(share),
            None if self.now < self.next_probe => Outage::Until(self.next_probe),
            None => {
                let wait =
                    (self.now.since(self.run_began) / 4).clamp(MIN_PROBE_WAIT, MAX_PROBE_WAIT);
                self.next_probe = self.now + wait;
                Outage::Probes(1.0)
            }
        }
    }

    pub(super) fn add_failure(&mut self, counters: &Striped<Counters>) {
        if self.run.length() == 0 {
            self.run_began = self.now;
            self.run.add_earlier_successes(
                counters.successes().saturating_sub(self.successes_at_run_end),
            );
        }
        // An agent that is cut off by itself may be sick, and says no more about the dependency.
        if !self.has_own_outage() {
            self.load.failures += 1;
            self.report.failures_in_a_row = self.report.failures_in_a_row.saturating_add(1);
            self.is_urgent = true;
        }
        // The fleet's probes do not add up to an outage of the agent's own, which would outlast it.
        if self.run.length() == 0 || self.fleet_outage().is_none() {
            self.run.add_failures(1);
        }
    }

    pub(super) fn add_success(&mut self, counters: &Striped<Counters>) {
        if !self.has_own_outage() {
            self.load.recovered += u64::from(self.run.length());
        }
        self.run.add_success();
        self.report.succeeded = true;
        self.successes_at_run_end = counters.successes();
        self.report.failures_in_a_row = 0;
        if self.fleet_outage().is_some() {
            (self.report.recovered, self.is_urgent) = (true, true);
        }
    }

    /// A bound on calls in flight that has refused, although no overload is found, is too low for
    /// this caller's bursts. It doubles, until there is an overload.
    pub(super) fn learn_in_flight(&mut self, refused_at: u64) {
        if self.level().is_some() || self.is_open() {
            (self.harmless_in_flight, self.burst) = (0, None);
        } else if let Some((calls, _)) = self.burst.take_if(|(_, at)| *at <= self.now) {
            self.harmless_in_flight = self.harmless_in_flight.max(calls.saturating_mul(2));
        } else if refused_at > 0 {
            let (calls, _) = self.burst.get_or_insert((0, self.now + OVERLOAD_FOUND_WITHIN));
            *calls = refused_at.max(*calls);
        }
    }

    /// When [`Self::advance`] next has work.
    pub(super) fn due_at(&self) -> Time {
        (self.step_began + STEP_OVERDUE).min(self.fleet().map_or(Time::NEVER, |(_, until)| until))
    }

    pub(super) fn advance(&mut self, counters: &Striped<Counters>, now: Time) {
        self.now = self.now.max(now);
        if self.is_on() && self.now >= self.step_began + STEP_OVERDUE {
            self.step(counters);
        }
    }

    /// The steady tick of a live stream.
    pub(super) fn tick(&mut self, counters: &Striped<Counters>) {
        self.stream_alive_at = self.now;
        // A step that calls have just ended is too short to give rates.
        if self.is_on() && self.now.since(self.step_began) >= REPORT_TICK / 2 {
            let load = self.step(counters);
            let is_pooled = !self.has_own_outage() || self.fleet_outage().is_some();
            let is_idle = load == Load { usual_latency: load.usual_latency, ..Load::default() };
            self.report.load = (is_pooled && !is_idle).then_some(load);
        }
    }

    fn step(&mut self, counters: &Striped<Counters>) -> Load {
        let progress = counters.since(&mut self.step_totals);
        let usual_latency = self.controller.findings().usual_latency;
        let load = Load {
            admissions: progress.admissions,
            successes: progress.successes,
            running: counters.in_flight(),
            latency: match progress.mean_micros {
                None if progress.successes == 0 => Duration::ZERO,
                mean => mean.map_or(usual_latency, Duration::from_micros),
            },
            usual_latency,
            ..take(&mut self.load)
        };
        let control = match self.fleet() {
            Some((verdict, _)) => {
                Control::Other(verdict.level.map(|it| it.admitted(self.controller.demand())))
            }
            None if self.has_own_outage() => Control::Outage,
            None => Control::Own,
        };
        let (sample, seconds) =
            (Sample::from(&load), self.now.since(self.step_began).as_secs_f64());
        self.controller.step(&sample, seconds, control);
        (self.step_began, self.rate) = (self.now, sample.admitted / seconds);
        load
    }

    /// The admissions and successes since the last report, and what the fleet's throttle must hear.
    pub(super) fn take_report(
        &mut self,
        counters: &Striped<Counters>,
    ) -> (Admissions, u64, Option<ThrottleReport>) {
        let progress = counters.since(&mut self.report_totals);
        let mut report = take(&mut self.report);
        // A success from before the first failure may be older than the fleet's whole run.
        report.succeeded |= progress.successes > 0 && report.failures_in_a_row == 0;
        // Even an empty one tells the fleet that a caller which is cut off shares its throttle.
        let is_cut_off = self.has_own_outage() && progress.admissions != Admissions::default();
        let is_due =
            self.scope == Some(Scope::Fleet) && (is_cut_off || report != ThrottleReport::default());
        let shadow = self.controller.settings.shadow;
        (
            progress.admissions,
            progress.successes,
            is_due.then_some(ThrottleReport { shadow, ..report }),
        )
    }
}
