//! The errors of a sliding time, in the same small space for a second as for a day.

use std::collections::VecDeque;
use std::time::Duration;

use super::Evidence;
use crate::Time;

const COUNT_SLOTS: u32 = 120;
/// Names take far more room than counts, and decide nothing.
const NAME_SLOTS: u32 = 6;

/// A count over a sliding time. A slot leaves when its first entry does, so it is never too high.
#[derive(Debug, Default)]
pub(super) struct SlidingSum(VecDeque<(Time, u64)>);

impl SlidingSum {
    pub(super) fn add(&mut self, fresh: u64, within: Duration, now: Time) {
        expire(&mut self.0, within, now);
        let count = slot(&mut self.0, within / COUNT_SLOTS, now);
        *count = count.saturating_add(fresh);
    }

    pub(super) fn total(&mut self, within: Duration, now: Time) -> u64 {
        expire(&mut self.0, within, now);
        self.0.iter().fold(0, |sum, &(_, count)| sum.saturating_add(count))
    }
}

#[derive(Debug, Default)]
pub(super) struct Window {
    counts: SlidingSum,
    /// A slot leaves after its last error, so every counted error has its names.
    names: VecDeque<(Time, Evidence)>,
}

impl Window {
    pub(super) fn add(&mut self, fresh: &Evidence, within: Duration, now: Time) {
        self.expire_names(within, now);
        self.counts.add(fresh.errors, within, now);
        slot(&mut self.names, within / NAME_SLOTS, now).merge(fresh);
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
