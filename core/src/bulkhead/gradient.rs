//! A concurrency limit that follows latency: the gradient limit.
//!
//! After each batch of calls the limit is scaled by the unloaded latency over the batch's, and
//! given room to grow by its square root. Calls that queue at the resource so lower the limit until
//! they hardly do. The unloaded latency is found by halving the limit until latency stops falling,
//! which costs a healthy resource far less than dropping to the minimum would.
//!
//! A call that times out has no latency to learn from. It ranks as slower than any other, and a
//! batch whose median is such a call halves the limit.

use std::time::Duration;

use crate::{Clock, Time};

/// Calls in a batch. They are picked as they start, or a batch would favour the quick.
const BATCH: u32 = 50;
/// A batch does not wait for its last few calls, which may hang and cannot move its median.
const STRAGGLERS: u32 = 5;
const MIN_LIMIT: u32 = 3;
/// Latency up to this many times the unloaded is not held against the limit.
const TOLERANCE: f64 = 1.25;
/// How long an unloaded latency is trusted.
const TRUST: Duration = Duration::from_secs(30);
/// Batches at the minimum after which the resource is taken to have become slower, not fuller.
const STUCK: u32 = 5;
/// Stands for the duration of a call that timed out.
const UNANSWERED: Duration = Duration::MAX;

/// What the end of a call says about the resource's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    Answered,
    TimedOut,
    /// Nothing, as with a quick error.
    None,
}

#[derive(Debug)]
pub(super) struct Sample {
    batch: u64,
    started: Time,
}

impl Sample {
    /// That of a call which is not timed. No batch has its number.
    pub(super) const NONE: Self = Self { batch: u64::MAX, started: Time::NEVER };
}

#[derive(Debug)]
pub(super) struct Gradient {
    max: u32,
    limit: u32,
    unloaded: Duration,
    measure_at: Time,
    /// `unloaded` was found by halving, and not just taken from a batch that the limit let be.
    proven: bool,
    /// While the limit is halved to measure: the limit to go back to, and the last median.
    measuring: Option<(u32, Duration)>,
    at_minimum: u32,
    batch: Batch,
}

#[derive(Debug, Default)]
struct Batch {
    number: u64,
    started: u32,
    durations: Vec<Duration>,
    /// The most calls at once.
    peak: u32,
}

impl Gradient {
    pub(super) fn new(max: u32) -> Self {
        Self {
            max,
            limit: max,
            unloaded: Duration::ZERO,
            measure_at: Time::ZERO,
            proven: false,
            measuring: None,
            at_minimum: 0,
            batch: Batch::default(),
        }
    }

    pub(super) fn limit(&self) -> u32 {
        self.limit
    }

    pub(super) fn set_max(&mut self, max: u32) {
        self.max = max;
        self.set_limit(self.limit);
    }

    fn set_limit(&mut self, limit: u32) {
        self.limit = limit.max(MIN_LIMIT).min(self.max);
    }

    /// Notes a call that makes `running` at once, and says whether to time it.
    pub(super) fn start(&mut self, running: u32, clock: &impl Clock) -> Option<Sample> {
        self.batch.peak = self.batch.peak.max(running);
        (self.batch.started < BATCH).then(|| {
            self.batch.started += 1;
            Sample { batch: self.batch.number, started: clock.now() }
        })
    }

    pub(super) fn end(&mut self, sample: Sample, signal: Signal, clock: &impl Clock) {
        let batch = &mut self.batch;
        if sample.batch != batch.number {
            return;
        }
        if signal == Signal::None {
            batch.started = batch.started.saturating_sub(1);
            return;
        }
        let now = clock.now();
        let took = if signal == Signal::TimedOut { UNANSWERED } else { now.since(sample.started) };
        batch.durations.push(took);
        if batch.durations.len() as u32 >= BATCH - STRAGGLERS {
            let (_, &mut median, _) = batch.durations.select_nth_unstable(BATCH as usize / 2);
            batch.durations.clear();
            (batch.number, batch.started) = (batch.number + 1, 0);
            let peak = std::mem::take(&mut batch.peak);
            self.adjust(median, peak, now);
        }
    }

    fn adjust(&mut self, median: Duration, peak: u32, now: Time) {
        if median == UNANSWERED {
            (self.measuring, self.at_minimum) = (None, 0);
            return self.set_limit(self.limit / 2);
        }
        let can_halve = self.limit > MIN_LIMIT;
        // Only a limit that holds calls back can be hiding a queue of its own making.
        let binds = can_halve && peak >= self.limit;
        let trusted = now < self.measure_at && self.at_minimum < STUCK && (self.proven || !binds);
        match self.measuring {
            Some((resume, before)) if can_halve && median.mul_f64(TOLERANCE) < before => {
                self.halve(resume, median)
            }
            Some((resume, _)) => {
                self.set_limit(resume);
                self.trust(median, now);
            }
            None if trusted => {
                let gradient = (self.unloaded.as_secs_f64() * TOLERANCE / median.as_secs_f64())
                    .clamp(0.5, 2.0);
                // Calls too quick for the clock give 0/0, and are surely not queueing.
                let scaled = f64::from(self.limit) * if gradient.is_nan() { 2.0 } else { gradient };
                self.set_limit((scaled + scaled.sqrt()) as u32);
                self.at_minimum = if self.limit <= MIN_LIMIT { self.at_minimum + 1 } else { 0 };
            }
            None if binds => self.halve(self.limit, median),
            None => self.trust(median, now),
        }
    }

    fn halve(&mut self, resume: u32, median: Duration) {
        self.measuring = Some((resume, median));
        self.set_limit(self.limit / 2);
    }

    fn trust(&mut self, unloaded: Duration, now: Time) {
        (self.unloaded, self.measure_at) = (unloaded, now + TRUST);
        (self.proven, self.at_minimum) = (self.measuring.take().is_some(), 0);
    }
}
