//! Sets a throttle's limit from the load of each second. The server runs it on the fleet's calls,
//! and each agent on its own, for when there is no server.
//!
//! - The *capacity* is what the dependency serves while it has a symptom.
//! - With a symptom, the limit is the capacity, less what drains the queue to a small target.
//!   Without one, the limit rises ever faster, until it refuses nothing and is lifted.
//! - A *trial* holds the load well below the capacity. A symptom that stays has another cause than
//!   load, so it becomes the baseline and the limit is lifted.
//!
//! Rates are in calls a second, and times in seconds.

use std::mem::take;
use std::time::Duration;

use super::symptoms::{Baseline, Reading, SIGMAS, Sample, Symptom};
use crate::link::Level;
use crate::policy::{Mode, Resolved};
use crate::{ByTier, State};

/// The fewest results that are judged together.
const MIN_RESULTS: f64 = 10.0;
/// While it limits, fewer are judged after this long, if they are all successes.
const MAX_GATHERING: f64 = 3.0;
/// A longer step has mostly been a pause in the calls, which says nothing about their rate.
const MAX_STEP: f64 = 3.0;
/// The part of the capacity that a trial admits.
const TRIAL_LOAD: f64 = 0.8;
/// The limit is never lower, so that results keep coming.
const MIN_LIMIT: f64 = 0.25;
/// The limit is lifted when it has refused nothing for this long.
const LIFT_AFTER: f64 = 5.0;
/// A queue that never goes is put to a trial this often.
const RETRIAL_AFTER: f64 = 30.0;

/// What a controller needs of a policy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    /// How long a call may take, if there is a limit.
    timeout: Option<Duration>,
    pub(crate) shadow: bool,
}

impl Settings {
    pub(crate) fn of(rules: &Resolved) -> Self {
        Self {
            timeout: rules.timeout.into_iter().chain(rules.deadline).min(),
            shadow: rules.throttle.is_some_and(|it| it.mode == Mode::Shadow),
        }
    }

    fn timeout(self) -> f64 {
        self.timeout.map_or(f64::INFINITY, |it| it.as_secs_f64())
    }
}

/// Who sets the limit in a step.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Control {
    /// This controller.
    Own,
    /// This controller, but there was an outage in this step.
    Outage,
    /// Somebody else, at this limit. The controller only stays ready to take over.
    Other(Option<f64>),
}

/// What a throttle has found out about its dependency.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Findings {
    /// The level, while it limits.
    pub level: Option<Level>,
    /// The calls a second that it admits, while it limits.
    pub limit: Option<f64>,
    /// The calls a second that the dependency seems able to serve, while it limits.
    pub capacity: Option<f64>,
    /// The latest symptom, while it limits.
    pub symptom: Option<Symptom>,
    /// Whether it holds the load down, to learn whether load causes the symptom.
    pub in_trial: bool,
    /// Attempts wanted a second.
    pub demand: ByTier<f64>,
    /// The mean latency of the latest successes.
    pub latency: Duration,
    /// That latency when there is no overload.
    pub usual_latency: Duration,
    /// The fraction of the latest results that were failures.
    pub failure_rate: f64,
    /// That fraction when there is no overload.
    pub usual_failure_rate: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Controller {
    pub(crate) settings: Settings,
    demand: ByTier<f64>,
    baseline: Baseline,
    /// Results that are too few to judge yet, and the time that they cover.
    pending: (Sample, f64),
    /// The last sample that was judged.
    latest: Sample,
    /// Whether to leave the next step out, because its calls began under another limit.
    settling: bool,
    /// Whether the last step was an outage without a success.
    is_down: bool,
    /// Whether an outage refused calls in this step.
    had_outage: bool,
    capacity: f64,
    /// Steps in a row with failures that no queue explains.
    failing_steps: u32,
    limit: Option<Limit>,
}

#[derive(Clone, Copy, Debug)]
struct Limit {
    rate: f64,
    symptom: Option<Symptom>,
    trial: Option<Trial>,
    /// The time until a queue is next put to a trial.
    trial_in: f64,
    /// Steps in a row without a symptom, and steps in a row that were later than the slack.
    calm_steps: i32,
    late_steps: u32,
    /// For how long it has refused nothing.
    unneeded: f64,
}

#[derive(Clone, Copy, Debug)]
struct Trial {
    fewest_running: f64,
    /// Steps in a row in which the queue did not shrink.
    steady_steps: u32,
}

impl Limit {
    fn new(rate: f64) -> Self {
        let (symptom, trial, calm_steps, late_steps, unneeded) = Default::default();
        Self { rate, symptom, trial, trial_in: 3.0, calm_steps, late_steps, unneeded }
    }
}

impl Controller {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// The level, while it limits.
    pub(crate) fn level(&self) -> Option<Level> {
        self.limit.map(|limit| Level::admitting(limit.rate.max(MIN_LIMIT), self.demand))
    }

    pub(crate) fn state(&self) -> State {
        if self.limit.is_some() { State::Throttled } else { State::Closed }
    }

    pub(crate) fn demand(&self) -> ByTier<f64> {
        self.demand
    }

    /// The usual latency and the delay that is no symptom, once there have been successes.
    pub(super) fn latency_and_slack(&self) -> Option<(f64, f64)> {
        let Baseline { latency, .. } = self.baseline;
        (latency > 0.0).then(|| (latency, self.baseline.slack(self.settings.timeout())))
    }

    pub(super) fn capacity(&self) -> f64 {
        self.capacity
    }

    pub(crate) fn findings(&self) -> Findings {
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        Findings {
            level: self.level(),
            limit: self.limit.map(|limit| limit.rate.max(MIN_LIMIT)),
            capacity: self.limit.map(|_| self.capacity),
            symptom: self.limit.and_then(|limit| limit.symptom),
            in_trial: self.limit.is_some_and(|limit| limit.trial.is_some()),
            demand: self.demand,
            latency: time(self.latest.mean_latency()),
            usual_latency: time(self.baseline.latency),
            failure_rate: self.latest.failures / self.latest.results().max(1.0),
            usual_failure_rate: self.baseline.failure_rate,
        }
    }

    /// Takes the load of the last `seconds`, which are about one unless there were no calls.
    pub(crate) fn step(&mut self, sample: &Sample, seconds: f64, control: Control) {
        self.track_demand(sample.wanted, seconds);
        if let Control::Other(limit) = control {
            self.limit = limit.map(Limit::new);
            self.capacity = limit.unwrap_or(self.capacity);
            (self.settling, self.failing_steps) = (false, 0);
        }
        self.had_outage = matches!(control, Control::Outage);
        let is_down = self.had_outage && sample.successes == 0.0;
        if is_down {
            self.start_again_after_outage();
        } else if let Some((sample, seconds)) = self.collect(sample, seconds.min(MAX_STEP)) {
            self.latest = sample;
            self.baseline.lower_to(&sample);
            let reading = self.read(&sample, seconds);
            match control {
                Control::Other(Some(_)) => {}
                Control::Other(None) => {
                    self.baseline.drift_to(&sample);
                    self.capacity = estimate(self.capacity, reading.served, seconds);
                }
                Control::Own | Control::Outage => self.judge(&sample, reading, seconds),
            }
        }
        self.is_down = is_down;
        let is_needed = self.level() < Some(Level::FULL);
        self.limit.take_if(|limit| {
            limit.unneeded = if is_needed { 0.0 } else { limit.unneeded + seconds };
            limit.unneeded >= LIFT_AFTER
        });
    }

    pub(crate) fn track_demand(&mut self, wanted: ByTier<f64>, seconds: f64) {
        let [now, before] = [wanted, self.demand].map(|it| it.iter().sum::<f64>());
        let weight = if is_surprising(now, before * seconds) { 1.0 } else { 0.3 };
        for (demand, wanted) in self.demand.iter_mut().zip(wanted) {
            *demand += weight * (wanted / seconds - *demand);
        }
    }

    /// If overload ended in an outage, the capacity is likely to be lower than it seemed.
    fn start_again_after_outage(&mut self) {
        if let Some(limit) = &mut self.limit
            && !self.is_down
        {
            self.capacity *= 0.7;
            *limit = Limit { symptom: limit.symptom, ..Limit::new(self.capacity) };
        }
        (self.settling, self.failing_steps, self.pending) = (true, 0, Default::default());
    }

    /// Gathers seconds until they hold enough results to judge.
    fn collect(&mut self, sample: &Sample, seconds: f64) -> Option<(Sample, f64)> {
        if self.settling {
            self.settling = false;
            return None;
        }
        if sample.is_idle() {
            return None;
        }
        let (pending, covered) = &mut self.pending;
        let mut timed = *sample;
        timed.running *= seconds;
        pending.add(&timed);
        *covered += seconds;
        let is_overdue =
            self.limit.is_some() && pending.failures == 0.0 && *covered >= MAX_GATHERING;
        let is_enough = pending.results() >= MIN_RESULTS || is_overdue;
        (pending.successes > 0.0 && is_enough).then(|| take(&mut self.pending))
    }

    fn read(&mut self, sample: &Sample, seconds: f64) -> Reading {
        let mut reading =
            self.baseline.read(sample, seconds, self.settings.timeout(), self.limit.is_some());
        if self.settings.shadow {
            // The calls that it would have refused were served too, and it saw none of them.
            reading.served *= sample.wanted.iter().sum::<f64>() / sample.admitted.max(1.0);
        }
        reading
    }

    fn judge(&mut self, sample: &Sample, reading: Reading, seconds: f64) {
        let unexplained = reading.failing && !reading.is_timing_out();
        self.failing_steps = if unexplained { self.failing_steps + 1 } else { 0 };
        if let Some(trial) = self.limit.and_then(|limit| limit.trial) {
            return self.judge_trial(trial, sample, reading, seconds);
        }
        self.estimate_capacity(reading, seconds);
        if reading.symptom().is_none() && self.level().is_none_or(|level| level == Level::FULL) {
            self.baseline.raise_to(sample);
        }
        // A few failures may be a blip. A queue grows while we wait, so it is acted on at once.
        let begins = reading.queued || self.failing_steps >= 3;
        let Some(mut limit) = self.limit.or(begins.then(|| Limit::new(self.capacity))) else {
            return;
        };
        limit.trial_in -= if self.limit.is_some() { seconds } else { 0.0 };
        // A queue that went when the load was limited has passed its trial.
        if reading.late < reading.slack * 0.5 && self.limit.is_some() {
            limit.trial_in = RETRIAL_AFTER;
        }
        limit.late_steps = if reading.late > reading.slack { limit.late_steps + 1 } else { 0 };
        limit.symptom = reading.symptom().or(limit.symptom);
        let in_doubt = self.failing_steps >= 2
            || limit.late_steps > 5
            || (reading.queued && limit.trial_in <= 0.0 && !reading.failing);
        limit.rate = match reading.symptom() {
            // Shadow mode cannot hold the load down.
            Some(_) if in_doubt && !self.settings.shadow => {
                limit.trial = Some(Trial { fewest_running: f64::INFINITY, steady_steps: 0 });
                self.settling = true;
                self.capacity * TRIAL_LOAD
            }
            Some(Symptom::Queue) => {
                let excess = reading.queue - 0.6 * reading.slack;
                let drain_in = 2.0 * seconds + self.baseline.latency;
                let most = if reading.failing { 1.0 } else { 1.1 };
                self.capacity * (1.0 - excess / drain_in).clamp(0.4, most)
            }
            Some(Symptom::Failures) => {
                self.settling = true;
                self.capacity
            }
            None => {
                // A queue that has only just drained is no sign of more capacity.
                let is_idle = reading.is_on_time() && (limit.calm_steps > 0 || seconds > 1.5);
                let first = if is_idle { 0.2 } else { 0.05 };
                let growth = (first * f64::powi(1.5, limit.calm_steps)).min(0.3);
                limit.rate.max(self.capacity) * (1.0 + growth)
            }
        };
        if reading.symptom().is_some() {
            (limit.calm_steps, limit.unneeded) = (0, 0.0);
        } else {
            limit.calm_steps += 1;
        }
        self.limit = Some(limit);
    }

    fn estimate_capacity(&mut self, reading: Reading, seconds: f64) {
        let kept = match reading.symptom() {
            // Without a symptom, the dependency could serve more than it did.
            None if self.limit.is_some() => 1.0,
            // Timeouts and an outage's refusals hide what it could serve.
            _ if reading.is_timing_out() || self.had_outage => 0.9,
            Some(Symptom::Queue) if reading.failing => 0.9,
            _ => 0.0,
        };
        self.capacity = estimate(self.capacity, reading.served, seconds).max(kept * self.capacity);
    }

    /// A trial lasts until the symptoms are gone, or stay although no queue drains any more.
    fn judge_trial(&mut self, mut trial: Trial, sample: &Sample, reading: Reading, seconds: f64) {
        let Some(limit) = &mut self.limit else { return };
        // More demand has come than the level was set for, so the load was not held down.
        let allowed = 1.1 * limit.rate.max(MIN_LIMIT) * seconds;
        if reading.failing && sample.admitted > allowed && is_surprising(sample.admitted, allowed) {
            self.settling = true;
            return;
        }
        let running = sample.running / seconds;
        let is_late = reading.late > reading.slack / 2.0;
        if is_late
            && reading.served < limit.rate
            && is_surprising(sample.results(), sample.admitted)
            && sample.results() < sample.admitted
        {
            // Even this load is too much.
            self.capacity = reading.served.max(self.capacity / 2.0);
            (limit.rate, trial.fewest_running) = (self.capacity * TRIAL_LOAD, f64::INFINITY);
        }
        self.capacity = self.capacity.max(reading.served);
        if running < 0.9 * trial.fewest_running || reading.is_timing_out() {
            trial = Trial { fewest_running: running, steady_steps: 0 };
        } else {
            trial.steady_steps += 1;
        }
        if is_late && trial.steady_steps < 2 {
            limit.trial = Some(trial);
            return;
        }
        let worked = 1.0 - self.baseline.failure_rate;
        self.baseline.accept_failures(sample);
        self.capacity *= worked / (1.0 - self.baseline.failure_rate);
        if is_late {
            self.baseline.latency = sample.mean_latency();
        }
        *limit =
            Limit { symptom: limit.symptom, trial_in: RETRIAL_AFTER, ..Limit::new(self.capacity) };
        self.limit.take_if(|_| reading.failing || is_late);
        (self.failing_steps, self.settling) = (0, true);
    }
}

/// A rate's next estimate. The more calls were counted, the more the new rate weighs.
fn estimate(before: f64, rate: f64, seconds: f64) -> f64 {
    let calls = rate * seconds;
    let least = if is_surprising(calls, before * seconds) { 1.0 } else { 0.5 };
    before + (calls / 200.0).clamp(least, 1.0) * (rate - before)
}

/// Whether a count is too far from what was expected to be Poisson noise.
fn is_surprising(count: f64, expected: f64) -> bool {
    (count - expected).abs() > SIGMAS * expected.sqrt()
}
