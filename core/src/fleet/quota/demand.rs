//! An agent's demand, estimated over a long time while it is steady and afresh when it moves.
//!
//! One report of a quiet agent is mostly chance, and shares that chase chance are wasted.

use std::time::Duration;

use crate::Time;
use crate::link::REPORT_TICK;

/// The seconds over which the two averages forget.
const LONG_TERM_SECS: f64 = 60.0;
const SHORT_TERM_SECS: f64 = 3.0;
/// Agents without demand do not report, so a silence this long is a report of none.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
struct Sample {
    calls: f64,
    seconds: f64,
}

impl Sample {
    fn add(&mut self, next: Self, time_constant: f64) {
        let kept = (-next.seconds / time_constant).exp();
        self.calls = self.calls * kept + next.calls;
        self.seconds = self.seconds * kept + next.seconds;
    }

    /// Whether chance would hardly give these calls at that rate.
    fn contradicts(self, rate: f64) -> bool {
        let expected = rate * self.seconds;
        (self.calls - expected).abs() > 4.0 * expected.sqrt() + 2.0
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Demand {
    long_term: Sample,
    short_term: Sample,
    /// Calls reported since `counted_to`.
    pending: f64,
    counted_to: Time,
}

impl Demand {
    /// Skips a time of which nothing is known.
    pub(super) fn resume(self, now: Time) -> Self {
        Self { counted_to: now, ..self }
    }

    pub(super) fn per_second(&self) -> f64 {
        self.long_term.calls / self.long_term.seconds.max(0.5)
    }

    pub(super) fn record(&mut self, calls: u64, now: Time) {
        self.pending += calls as f64;
        if now.since(self.counted_to) >= REPORT_TICK * 9 / 10 {
            self.count(now.since(self.counted_to));
        }
    }

    pub(super) fn catch_up(&mut self, now: Time) {
        if now.since(self.counted_to) >= SILENCE {
            self.count(now.since(self.counted_to) - REPORT_TICK);
        }
    }

    fn count(&mut self, time: Duration) {
        let next = Sample { calls: std::mem::take(&mut self.pending), seconds: time.as_secs_f64() };
        let rate = self.per_second();
        self.counted_to += time;
        self.long_term.add(next, LONG_TERM_SECS);
        self.short_term.add(next, SHORT_TERM_SECS);
        if let Some(moved) =
            [next, self.short_term].into_iter().find(|sample| sample.contradicts(rate))
        {
            (self.long_term, self.short_term) = (moved, moved);
        }
    }
}

/// Splits `capacity` max-min fairly among these wants, and what nobody wants evenly.
pub(super) fn max_min_fair(capacity: f64, demands: &[f64]) -> impl Iterator<Item = f64> {
    let mut sorted = demands.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let (mut left, mut level) = (capacity, f64::INFINITY);
    for (served, &demand) in sorted.iter().enumerate() {
        let even = left / (sorted.len() - served) as f64;
        if demand > even {
            (left, level) = (0.0, even);
            break;
        }
        left -= demand;
    }
    demands.iter().map(move |demand| demand.min(level) + left / demands.len() as f64)
}
