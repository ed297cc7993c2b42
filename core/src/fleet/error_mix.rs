//! Which errors a call that an open breaker refuses stands for.
//!
//! A report says only how many calls were refused. They are divided among the classes of the latest
//! failures: at first those that opened the breaker, and then more and more its failed probes.

use crate::link::Traffic;

/// The class of a refusal by a breaker that slow calls opened.
const SLOW_CALL: &str = "slow_call";
/// The part of its weight that a failure keeps with each later call.
const DECAY: f64 = 0.98;
/// The most classes kept. The rarest make room.
const MAX_CLASSES: usize = 8;
/// A class with less than this part of the weight is forgotten.
const LEAST_SHARE: f64 = 0.001;

/// The share of each class among recent failures, as an EWMA over calls.
#[derive(Debug, Default)]
pub(super) struct ErrorMix {
    weights: Vec<(String, f64)>,
    /// Good calls whose decay is not yet applied, so that a healthy report costs one addition.
    good_calls: u64,
    /// From 0 to 1. It moves with each division, so that single refusals reach every class.
    rounding: f64,
}

impl ErrorMix {
    pub(super) fn is_empty(&self) -> bool {
        self.weights.is_empty()
    }

    pub(super) fn record(&mut self, traffic: &Traffic) {
        let failed = traffic.failed();
        // A slow failure is in both counts, and has a class of its own.
        let slow = traffic.slow.saturating_sub(failed);
        if failed == 0 && slow == 0 {
            self.good_calls = self.good_calls.saturating_add(traffic.successes);
            return;
        }
        let calls = failed.saturating_add(traffic.successes.max(slow)) as f64;
        let kept = DECAY.powf(calls + std::mem::take(&mut self.good_calls) as f64);
        self.weights.iter_mut().for_each(|(_, weight)| *weight *= kept);
        let each = (1.0 - DECAY.powf(calls)) / calls;
        let failures = traffic.failures.iter().map(|(class, count)| (&**class, *count));
        for (class, count) in failures.chain([(SLOW_CALL, slow)]).filter(|&(_, count)| count > 0) {
            match self.weights.iter_mut().find(|(known, _)| known == class) {
                Some((_, weight)) => *weight += each * count as f64,
                None => self.weights.push((class.to_owned(), each * count as f64)),
            }
        }
        let least = LEAST_SHARE * self.total();
        self.weights.retain(|&(_, weight)| weight >= least);
        self.weights.sort_by(|a, b| b.1.total_cmp(&a.1));
        self.weights.truncate(MAX_CLASSES);
        self.weights.shrink_to(MAX_CLASSES);
    }

    /// Divides `refused` calls among the classes by systematic sampling, so that none is lost.
    pub(super) fn divide(&mut self, refused: u64) -> Vec<(String, u64)> {
        // Steps of the golden ratio spread evenly, however few are taken.
        self.rounding = (self.rounding + 0.618_033_988_749_895).fract();
        let (total, mut weight_so_far, mut given) = (self.total(), 0.0, 0);
        let parts = self.weights.iter().map(|(class, weight)| {
            weight_so_far += weight;
            let due = (weight_so_far / total * refused as f64 + self.rounding) as u64;
            let part = due.clamp(given, refused) - given;
            given += part;
            (class.clone(), part)
        });
        parts.collect()
    }

    fn total(&self) -> f64 {
        self.weights.iter().map(|(_, weight)| weight).sum()
    }
}
