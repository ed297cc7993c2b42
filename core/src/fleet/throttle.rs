//! The fleet throttle of one resource: it pools the agents' loads into one level each second, and
//! their failures into one run, which may be an outage.
//!
//! Nothing here is stored. A new server starts from what its agents are admitting.

use std::mem::take;
use std::time::Duration;

use super::Cause;
use crate::link::{REPORT_TICK, ThrottleReport, ThrottleVerdict};
use crate::throttle::{Control, Controller, FailureRun, Findings, Sample, Settings};
use crate::{ByTier, State, Time};

/// How long a level or an outage binds an agent that hears no more.
const LIFETIME: Duration = Duration::from_secs(4);
/// How often they are renewed if they have not changed.
const RENEW_AFTER: Duration = Duration::from_secs(2);
/// A level is not sent for a smaller change in the calls that it admits.
const MIN_CHANGE: f64 = 0.01;
/// Steps in which a new throttle only watches, since its first may lack some agents.
const WATCH_STEPS: u8 = 2;
/// A young outage gets this many probes in a time as long as its age, so that a blip ends soon.
const EARLY_PROBES: f64 = 5.0;
/// Sick callers can cause an outage that the next healthy call ends. Nobody is told of one so short.
const ANNOUNCE_OUTAGE_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct FleetThrottle {
    controller: Controller,
    sample: Sample,
    /// [`Time::ZERO`] before the first step, and after a time without calls.
    last_step: Time,
    /// [`Time::NEVER`] while nobody calls and nothing is limited.
    next_step: Time,
    watch_steps: u8,
    run: FailureRun,
    outage: Option<Outage>,
    had_outage: bool,
    /// The last verdict that was due to the agents, and when.
    sent: (Option<ThrottleVerdict>, Time),
}

#[derive(Clone, Copy, Debug)]
struct Outage {
    began: Time,
    /// When its probes were last planned.
    updated: Time,
}

impl Outage {
    fn age(self) -> Duration {
        self.updated.since(self.began)
    }

    fn next_update(self) -> Time {
        let wait = self.age().clamp(Duration::from_millis(250), REPORT_TICK);
        if self.probes_a_second() > 1.0 { self.updated + wait } else { Time::NEVER }
    }

    fn probes_a_second(self) -> f64 {
        (EARLY_PROBES / self.age().as_secs_f64().max(0.1)).max(1.0)
    }
}

impl FleetThrottle {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            controller: Controller::new(settings),
            sample: Sample::default(),
            last_step: Time::ZERO,
            next_step: Time::NEVER,
            watch_steps: WATCH_STEPS,
            run: FailureRun::default(),
            outage: None,
            had_outage: false,
            sent: (None, Time::ZERO),
        }
    }

    pub(super) fn settings(&self) -> Settings {
        self.controller.settings
    }

    pub(super) fn configure(&mut self, settings: Settings) {
        self.controller.settings = settings;
    }

    pub(super) fn findings(&self) -> Findings {
        self.controller.findings()
    }

    pub(super) fn has_outage(&self) -> bool {
        self.outage.is_some()
    }

    pub(super) fn state(&self) -> State {
        match self.outage {
            Some(outage) if outage.age() >= ANNOUNCE_OUTAGE_AFTER => State::Open,
            _ => self.controller.state(),
        }
    }

    /// Why it has left the state `from`, if it has.
    pub(super) fn cause(&self, from: State) -> Option<Cause> {
        match (from, self.state()) {
            (from, to) if from == to => None,
            (_, State::Open) => Some(Cause::Outage),
            (State::Open, _) => Some(Cause::OutageEnded),
            (_, State::Throttled) => Some(Cause::Overloaded(self.controller.findings().symptom)),
            _ => Some(Cause::LimitLifted),
        }
    }

    /// `None` while it only watches, and each agent decides alone.
    pub(super) fn verdict(&self) -> Option<ThrottleVerdict> {
        let demand = self.controller.demand().iter().sum::<f64>().max(1.0);
        (self.watch_steps == 0).then(|| ThrottleVerdict {
            shadow: self.settings().shadow,
            level: self.controller.level(),
            probe_share: self.outage.map(|outage| (outage.probes_a_second() / demand).min(1.0)),
            lifetime: LIFETIME,
        })
    }

    /// Whether the agents must be sent the verdict, which then counts as sent.
    pub(super) fn take_stale(&mut self, now: Time) -> bool {
        let (verdict, (sent, sent_at)) = (self.verdict(), self.sent);
        let differs = |a: Option<f64>, b: Option<f64>, by: f64| match (a, b) {
            (Some(a), Some(b)) => (a - b).abs() > by * a,
            _ => a != b,
        };
        let admitted = |it: ThrottleVerdict| Some(it.level?.admitted(self.controller.demand()));
        let is_stale = match (verdict, sent) {
            (Some(verdict), Some(sent)) => {
                differs(admitted(verdict), admitted(sent), MIN_CHANGE)
                    || differs(verdict.probe_share, sent.probe_share, 0.25)
                    || verdict.shadow != sent.shadow
                    || (verdict.restricts() && now >= sent_at + RENEW_AFTER)
            }
            _ => verdict != sent,
        };
        if is_stale {
            self.sent = (verdict, now);
        }
        is_stale
    }

    /// A caller in shadow mode refuses nothing, so its demand is not the throttle's to divide.
    pub(super) fn pools(&self, report: &ThrottleReport) -> bool {
        report.shadow == self.settings().shadow
    }

    pub(super) fn report(&mut self, report: &ThrottleReport, now: Time) {
        if !self.pools(report) {
            return;
        }
        if let Some(load) = &report.load {
            self.sample.add(&load.into());
            // Half a tick keeps this agent's next reports away from the edge of a step.
            if self.next_step == Time::NEVER {
                (self.last_step, self.next_step) = (Time::ZERO, now + REPORT_TICK / 2);
            }
        }
        // A success from before the outage says nothing about its end.
        if report.recovered {
            self.outage = None;
        }
        if report.succeeded {
            self.run.add_success();
        }
        self.run.add_failures(report.failures_in_a_row);
        if self.run.is_outage() && self.outage.is_none() && self.watch_steps == 0 {
            self.outage = Some(Outage { began: now, updated: now });
            self.had_outage = true;
            self.next_step = self.next_step.min(now + REPORT_TICK);
        }
    }

    /// Takes over an outage in which the agents have each cut themselves off, as when it is older
    /// than this server. They report no load then, so `wanted` in `seconds` stands for the demand.
    pub(super) fn adopt_outage(&mut self, wanted: ByTier<u64>, seconds: f64, now: Time) {
        self.controller.track_demand(wanted.map(|calls| calls as f64), seconds);
        // It is no blip, so it gets no early probes.
        self.outage = Some(Outage { began: Time::ZERO, updated: now });
        (self.had_outage, self.watch_steps) = (true, 0);
        // Every agent has a tick in which to report its load.
        (self.last_step, self.next_step) = (Time::ZERO, now + REPORT_TICK + REPORT_TICK / 2);
    }

    pub(super) fn next_tick(&self) -> Option<Time> {
        let at = self.next_step.min(self.outage.map_or(Time::NEVER, Outage::next_update));
        (at != Time::NEVER).then_some(at)
    }

    /// `is_settled` is false while agents may still be reconnecting.
    pub(super) fn tick(&mut self, has_callers: bool, is_settled: bool, now: Time) {
        self.outage.take_if(|_| !has_callers);
        if let Some(outage) = self.outage.as_mut().filter(|it| it.next_update() <= now) {
            outage.updated = now;
        }
        if now < self.next_step {
            return;
        }
        let sample = take(&mut self.sample);
        let wanted = sample.wanted.iter().sum::<f64>();
        let seconds = match self.last_step {
            Time::ZERO => 1.0,
            // Each agent's load is of one tick, even if this step is late.
            last => now.since(last).as_secs_f64().round().max(1.0),
        };
        // Agents that limit already go on alone until all of them have had time to connect.
        let inherits = self.watch_steps > 0 && sample.admitted < 0.95 * wanted;
        let control = if inherits {
            Control::Other(Some(sample.admitted / seconds))
        } else if self.had_outage {
            Control::Outage
        } else {
            Control::Own
        };
        self.controller.step(&sample, seconds, control);
        self.watch_steps = self.watch_steps.saturating_sub((is_settled || !inherits).into());
        (self.last_step, self.had_outage) = (now, self.has_outage());
        let is_idle = wanted == 0.0 && self.controller.state() == State::Closed && !self.had_outage;
        self.next_step = match self.next_step + REPORT_TICK {
            _ if is_idle => Time::NEVER,
            next if next > now => next,
            _ => now + REPORT_TICK,
        };
    }
}
