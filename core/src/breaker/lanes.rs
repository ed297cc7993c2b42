//! Per-thread counters, so that threads that share a resource do not share a cache line.
//!
//! A lane's success counter is also its permission to count: it carries the era whose successes it
//! takes, and is *sealed* while they need the lock. One compare-and-swap checks and adds, so no
//! success lands in a window that it does not belong to, and none is lost.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::link::{GuardKind, Traffic};
use crate::sync::AtomicU64;

const COUNT_BITS: u32 = 24;
/// A lane this full sends its next success to the lock, which empties it.
const FULL: u64 = (1 << COUNT_BITS) - 1;
const SEALED: u64 = u64::MAX;
/// More lanes would cost more memory than the contention that they save.
const MAX_LANES: usize = 32;

#[derive(Debug)]
pub(super) struct Lanes(Box<[CachePadded<Lane>]>);

#[derive(Debug, Default)]
pub(super) struct Lane {
    successes: AtomicU64,
    admitted: AtomicU64,
    refused: [AtomicU64; GuardKind::ALL.len()],
    shadowed: [AtomicU64; GuardKind::ALL.len()],
}

impl Lanes {
    pub(super) fn new(threads: usize) -> Self {
        Self(
            (0..threads.clamp(1, MAX_LANES).next_power_of_two())
                .map(|_| Default::default())
                .collect(),
        )
    }

    #[inline]
    pub(super) fn get(&self, lane: usize) -> &Lane {
        &self.0[lane & (self.0.len() - 1)]
    }

    /// Stops all counting of successes, and returns those counted.
    pub(super) fn seal(&self) -> u64 {
        let words = self.0.iter().map(|lane| lane.successes.swap(SEALED, AcqRel));
        words.filter(|&word| word != SEALED).map(|word| word & FULL).sum()
    }

    /// Lets sealed lanes count the successes of an era.
    pub(super) fn open(&self, era: u64) {
        self.0.iter().for_each(|lane| lane.successes.store(era << COUNT_BITS, Release));
    }

    /// Moves the refusals into `traffic`, and starts sampling afresh.
    pub(super) fn drain(&self, traffic: &mut Traffic) {
        for lane in &self.0 {
            lane.admitted.store(0, Relaxed);
            for kind in GuardKind::ALL {
                traffic.refused[kind] += take(&lane.refused[kind as usize]);
                traffic.shadowed[kind] += take(&lane.shadowed[kind as usize]);
            }
        }
    }
}

/// Empties a counter, and leaves the cache line of an empty one alone.
pub(super) fn take(counter: &AtomicU64) -> u64 {
    if counter.load(Relaxed) == 0 { 0 } else { counter.swap(0, Relaxed) }
}

impl Lane {
    /// Counts a success if the lane is open to `era` and `harmless` agrees. That is asked after the
    /// lane is read, so it sees all that was published when the lane opened.
    #[inline(always)]
    pub(super) fn add_success(&self, era: u64, harmless: impl FnOnce() -> bool) -> bool {
        let word = self.successes.load(Acquire);
        word.wrapping_sub(era << COUNT_BITS) < FULL
            && harmless()
            && self.successes.compare_exchange(word, word + 1, AcqRel, Relaxed).is_ok()
    }

    #[inline]
    pub(super) fn add_refusal(&self, by: GuardKind, shadow: bool) {
        let counters = if shadow { &self.shadowed } else { &self.refused };
        counters[by as usize].fetch_add(1, Relaxed);
    }

    /// How many attempts the next one stands for in the latency histogram: every attempt is timed
    /// in a quiet second, and ever fewer in a busy one. A lost update only shifts the sample.
    #[inline(always)]
    pub(super) fn sample(&self) -> u32 {
        let nth = self.admitted.load(Relaxed);
        self.admitted.store(nth.wrapping_add(1), Relaxed);
        match nth {
            2_048.. if nth.is_multiple_of(256) => 256,
            2_048.. => 0,
            128.. if nth.is_multiple_of(16) => 16,
            128.. => 0,
            _ => 1,
        }
    }
}
