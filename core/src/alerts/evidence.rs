//! Error counts by class, service and resource, and sliding windows of them, in bounded space.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::Time;

const TRACKED: usize = 12;
const SHOWN: usize = 5;

/// A number of errors, and where most of them were.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evidence {
    /// All the errors.
    pub errors: u64,
    /// By error class.
    pub classes: Ranking,
    /// By calling service.
    pub services: Ranking,
    /// By resource.
    pub resources: Ranking,
}

impl Evidence {
    pub(super) fn add(&mut self, resource: &str, service: &str, class: &str, errors: u64) {
        self.errors = self.errors.saturating_add(errors);
        self.classes.add(class, errors);
        self.services.add(service, errors);
        self.resources.add(resource, errors);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.errors = self.errors.saturating_add(other.errors);
        self.classes.merge(&other.classes);
        self.services.merge(&other.services);
        self.resources.merge(&other.resources);
    }
}

/// The names with the most errors, by the Space-Saving algorithm: when all counters are taken, a
/// new name replaces the lightest and inherits its weight.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking(Vec<Counter>);

#[derive(Clone, Debug, PartialEq)]
struct Counter {
    name: Arc<str>,
    /// Counted since the name got this counter.
    errors: u64,
    weight: u64,
}

impl Ranking {
    /// Counts errors under a name.
    pub fn add(&mut self, name: &str, errors: u64) {
        if let Some(counter) = self.0.iter_mut().find(|counter| *counter.name == *name) {
            counter.errors = counter.errors.saturating_add(errors);
            counter.weight = counter.weight.saturating_add(errors);
        } else if self.0.len() < TRACKED {
            self.0.push(Counter { name: name.into(), errors, weight: errors });
        } else if let Some(lightest) = self.0.iter_mut().min_by_key(|counter| counter.weight) {
            *lightest = Counter {
                name: name.into(),
                errors,
                weight: lightest.weight.saturating_add(errors),
            };
        }
    }

    /// The five largest, in order. Among very many names a count may be too low, never too high.
    pub fn top(&self) -> Vec<(&str, u64)> {
        let mut all: Vec<_> =
            self.0.iter().map(|counter| (&*counter.name, counter.errors)).collect();
        all.sort_unstable_by_key(|&(name, errors)| (Reverse(errors), name));
        all.truncate(SHOWN);
        all
    }

    fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|counter| self.add(&counter.name, counter.errors));
    }
}

const COUNT_SLOTS: u32 = 120;
/// The breakdown by name has fewer slots, since it is large and no rule depends on it.
const NAME_SLOTS: u32 = 6;

/// A sliding-window count. A slot expires with its first entry, so the count is never too high.
#[derive(Debug, Default)]
pub(super) struct SlidingSum(VecDeque<(Time, u64)>);

impl SlidingSum {
    pub(super) fn add(&mut self, pending: u64, within: Duration, now: Time) {
        expire(&mut self.0, within, now);
        let count = slot(&mut self.0, within / COUNT_SLOTS, now);
        *count = count.saturating_add(pending);
    }

    pub(super) fn total(&mut self, within: Duration, now: Time) -> u64 {
        expire(&mut self.0, within, now);
        self.0.iter().fold(0, |sum, &(_, count)| sum.saturating_add(count))
    }
}

#[derive(Debug, Default)]
pub(super) struct ErrorWindow {
    counts: SlidingSum,
    /// A slot leaves after its last error, so every counted error has its names.
    names: VecDeque<(Time, Evidence)>,
}

impl ErrorWindow {
    pub(super) fn add(&mut self, pending: &Evidence, within: Duration, now: Time) {
        self.expire_names(within, now);
        self.counts.add(pending.errors, within, now);
        slot(&mut self.names, within / NAME_SLOTS, now).merge(pending);
    }

    pub(super) fn errors(&mut self, within: Duration, now: Time) -> u64 {
        self.counts.total(within, now)
    }

    pub(super) fn evidence(&mut self, within: Duration, now: Time) -> Evidence {
        self.expire_names(within, now);
        let mut sum = Evidence::default();
        self.names.iter().for_each(|(_, slot)| sum.merge(slot));
        Evidence { errors: self.errors(within, now), ..sum }
    }

    fn expire_names(&mut self, within: Duration, now: Time) {
        expire(&mut self.names, within + within / NAME_SLOTS, now);
    }
}

fn expire<T>(slots: &mut VecDeque<(Time, T)>, age: Duration, now: Time) {
    slots.drain(..slots.partition_point(|(start, _)| now.since(*start) >= age));
}

fn slot<T: Default>(slots: &mut VecDeque<(Time, T)>, width: Duration, now: Time) -> &mut T {
    if slots.back().is_none_or(|(start, _)| now.since(*start) >= width) {
        slots.push_back((now, T::default()));
    }
    let last = slots.len() - 1;
    &mut slots[last].1
}
