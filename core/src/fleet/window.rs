//! The pooled window: reports in order of arrival, with running sums for the fleet and each caller.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::AgentId;
use crate::Time;
use crate::link::{Counts, MIN_REPORT_GAP};
use crate::policy::Window;

/// A count window spans at least this, or a busy fleet would trip on a few milliseconds of errors.
const MIN_SPAN: Duration = Duration::from_secs(1);
/// A caller's reports within this fraction of a time window share a bucket.
const TIME_SLICES: u32 = 10;
/// Enough for every slice of 20,000 callers. Past it the oldest buckets leave early.
const MAX_BUCKETS: usize = 250_000;

impl Counts {
    /// Clamps reported counts to at most `calls` calls, and no more bad calls than calls.
    pub(super) fn at_most(self, calls: u64) -> Self {
        let calls = self.calls.min(calls);
        Self { calls, failures: self.failures.min(calls), slow: self.slow.min(calls) }
    }
}

/// Some of one caller's reports.
#[derive(Debug)]
pub(super) struct Bucket {
    pub(super) agent: AgentId,
    at: Time,
    counts: Counts,
}

/// One caller's part of the window.
#[derive(Debug, Default)]
pub(super) struct CallerWindow {
    counts: Counts,
    /// The range of serial numbers that contains its buckets. Empty if it has none.
    serials: Range<u64>,
}

impl CallerWindow {
    pub(super) fn counts(&self) -> Option<Counts> {
        (!self.serials.is_empty()).then_some(self.counts)
    }

    /// Takes out a bucket that [`FleetWindow::evict`] gave, unless it dates from before the caller joined.
    pub(super) fn remove(&mut self, serial: u64, bucket: &Bucket) {
        if self.serials.contains(&serial) {
            self.serials.start = serial + 1;
            self.counts -= bucket.counts;
        }
    }
}

/// Its owner keeps a [`CallerWindow`] for each caller, and clears those when it replaces this.
#[derive(Debug, Default)]
pub(super) struct FleetWindow {
    buckets: VecDeque<Bucket>,
    /// The serial number of the oldest bucket.
    first: u64,
    total: Counts,
}

impl FleetWindow {
    pub(super) fn total(&self) -> Counts {
        self.total
    }

    pub(super) fn add(
        &mut self,
        (agent, caller): (AgentId, &mut CallerWindow),
        counts: Counts,
        window: Window,
        now: Time,
    ) {
        let slice = match window {
            Window::Calls(_) => MIN_REPORT_GAP,
            Window::Time(length) => length / TIME_SLICES,
        };
        caller.counts += counts;
        self.total += counts;
        let next = self.first + self.buckets.len() as u64;
        let newest = caller.serials.clone().next_back();
        match newest.and_then(|serial| self.buckets.get_mut((serial - self.first) as usize)) {
            // Add to the caller's newest bucket while its slice lasts.
            Some(bucket) if now.since(bucket.at) < slice => bucket.counts += counts,
            _ => {
                caller.serials = newest.map_or(next, |_| caller.serials.start)..next + 1;
                self.buckets.push_back(Bucket { at: now, agent, counts });
            }
        }
    }

    /// Takes out the oldest bucket, with its serial number, if it has left the window.
    pub(super) fn evict(&mut self, window: Window, now: Time) -> Option<(u64, Bucket)> {
        let overfull = self.buckets.len() > MAX_BUCKETS;
        let total = self.total.calls;
        let old = self.buckets.pop_front_if(|oldest| {
            let age = now.since(oldest.at);
            overfull
                || match window {
                    Window::Time(length) => age >= length,
                    Window::Calls(size) => {
                        age >= MIN_SPAN && total.saturating_sub(oldest.counts.calls) >= size.into()
                    }
                }
        })?;
        self.total -= old.counts;
        self.first += 1;
        Some((self.first - 1, old))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::ByAgent;

    #[derive(Default)]
    struct Rig {
        window: FleetWindow,
        callers: ByAgent<CallerWindow>,
    }

    impl Rig {
        fn feed(&mut self, window: Window, agent: u64, calls: u64, millis: u64) {
            let (agent, now) = (AgentId(agent), Time::from_millis(millis));
            let caller = self.callers.entry(agent).or_default();
            self.window.add((agent, caller), Counts::good(calls), window, now);
            while let Some((serial, old)) = self.window.evict(window, now) {
                self.callers.get_mut(&old.agent).unwrap().remove(serial, &old);
            }
        }

        fn calls_of(&self, agent: u64) -> Option<u64> {
            self.callers[&AgentId(agent)].counts().map(|counts| counts.calls)
        }
    }

    #[test]
    fn a_count_window_holds_at_least_the_last_second() {
        let mut rig = Rig::default();
        (0..30).for_each(|n| rig.feed(Window::Calls(100), n, 60, n * 100));
        assert_eq!(rig.window.total().calls, 600);
        rig.feed(Window::Calls(100), 0, 60, 60_000);
        assert_eq!(rig.window.total().calls, 120);
        assert_eq!([0, 28, 29].map(|agent| rig.calls_of(agent)), [Some(60), None, Some(60)]);
    }

    #[test]
    fn a_long_window_stays_small_however_often_callers_report() {
        let (mut rig, hour) = (Rig::default(), Window::Time(Duration::from_secs(3_600)));
        (0..50_000).for_each(|n| rig.feed(hour, n % 2, 1, n * 100));
        assert!(rig.window.buckets.len() <= 22, "{}", rig.window.buckets.len());
        assert!((32_400..=36_000).contains(&rig.window.total().calls));
        assert_eq!(
            (0..2).flat_map(|agent| rig.calls_of(agent)).sum::<u64>(),
            rig.window.total().calls
        );
    }

    #[test]
    fn a_caller_that_joins_again_loses_nothing_with_its_older_buckets() {
        let (mut rig, window) = (Rig::default(), Window::Time(Duration::from_secs(10)));
        rig.feed(window, 0, 5, 0);
        rig.callers.clear();
        rig.feed(window, 0, 7, 5_000);
        rig.feed(window, 0, 1, 10_000);
        assert_eq!((rig.calls_of(0), rig.window.total().calls), (Some(8), 8));
    }
}
