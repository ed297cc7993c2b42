//! A token bucket in one atomic, by the generic cell rate algorithm (GCRA): it holds the time at
//! which the bucket will be full again.
//!
//! No window of `per` holds more calls than the rate gives, plus the savings, plus one. A bucket may
//! be deeper than its savings, to allow a burst. A token from that depth would break the bound if
//! the window were busy already, so it is given only while a [`Window`] has room.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::window::Window;

/// The interval of a rate of zero: 36 years, which leaves the arithmetic room.
const STOPPED: u64 = 1 << 60;

/// All times are nanoseconds. A call that races with [`Self::reshape`] may pay either price.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    /// Every call writes it, so it has its cache lines to itself.
    used: CachePadded<Used>,
    /// What one token costs.
    interval: AtomicU64,
    /// The worth of the tokens beyond the first that may be spent without asking the window.
    savings: AtomicU64,
    /// The worth of all the tokens beyond the first that fit.
    depth: AtomicU64,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Used {
    full_at: AtomicU64,
    /// Counts calls only while the depth is more than the savings.
    window: Window,
}

/// A bucket's rate and size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// Tokens in each `per`.
    pub(super) calls: f64,
    pub(super) per: u64,
    /// The part of `calls` by which a window may exceed them, beyond one call.
    pub(super) savings: f64,
    /// The tokens that a new bucket holds. The bucket is at least that deep.
    pub(super) burst: u32,
}

impl Bucket {
    /// Takes the next token if it is there by `latest`. Either way, says when it is.
    #[inline(always)]
    pub(super) fn take(&self, now: u64, latest: u64) -> Result<u64, u64> {
        let (interval, savings) = (self.interval.load(Relaxed), self.savings.load(Relaxed));
        let (depth, Used { full_at, window }) = (self.depth.load(Relaxed), &*self.used);
        let mut seen = full_at.load(Relaxed);
        loop {
            let mut ready = seen.saturating_sub(savings);
            if ready > now && depth > savings {
                ready = ready.min(seen.saturating_sub(depth).max(window.room_at()));
            }
            if ready > latest {
                return Err(ready);
            }
            let next = seen.max(now).saturating_add(interval);
            match full_at.compare_exchange_weak(seen, next, Relaxed, Relaxed) {
                Ok(_) => {
                    // Another thread may miss this call, as if it had started a moment later.
                    if depth > savings {
                        window.add(ready.max(now));
                    }
                    return Ok(ready);
                }
                Err(newer) => seen = newer,
            }
        }
    }

    /// Takes back the token of a call that was to start at this time.
    pub(super) fn give_back(&self, at: u64) {
        self.put(1);
        if self.depth.load(Relaxed) > self.savings.load(Relaxed) {
            self.used.window.remove(at);
        }
    }

    /// Adds tokens. Those that do not fit are lost.
    pub(super) fn put(&self, tokens: u64) {
        let worth = self.interval.load(Relaxed).saturating_mul(tokens);
        self.update(|full_at| full_at.saturating_sub(worth));
    }

    /// When the next token is there, leaving aside any burst.
    pub(super) fn ready_at(&self) -> u64 {
        self.used.full_at.load(Relaxed).saturating_sub(self.savings.load(Relaxed))
    }

    /// Whether tokens come at all.
    pub(super) fn is_running(&self) -> bool {
        self.interval.load(Relaxed) < STOPPED
    }

    /// Changes the rate and the depth, and keeps the tokens or the debt.
    pub(super) fn reshape(&self, Shape { calls, per, savings, burst }: Shape, now: u64) {
        self.used.window.configure((calls * (1.0 + savings)) as u32 + 1, per, now);
        let interval = ((per as f64 / calls).ceil() as u64).clamp(1, STOPPED);
        let (savings, burst) = ((per as f64 * savings) as u64, burst.saturating_sub(1));
        let depth = savings.max(interval.saturating_mul(burst.into()));
        self.savings.store(savings, Relaxed);
        let old = (self.interval.swap(interval, Relaxed), self.depth.swap(depth, Relaxed));
        if old == (interval, depth) {
            return;
        }
        self.update(|full_at| {
            let beyond_one = match old {
                (0, _) => f64::from(burst),
                _ => (old.1 as f64 - full_at.saturating_sub(now) as f64) / old.0 as f64,
            };
            now.saturating_add((depth as f64 - beyond_one * interval as f64).ceil() as u64)
        });
    }

    /// Leaves no more tokens than there would be had these calls been paid for at today's rate.
    pub(super) fn charge(&self, calls: impl Iterator<Item = u64>) {
        let interval = self.interval.load(Relaxed);
        let paid = calls.fold(0, |paid: u64, at| paid.max(at).saturating_add(interval));
        self.used.full_at.fetch_max(paid, Relaxed);
    }

    fn update(&self, change: impl Fn(u64) -> u64) {
        let mut seen = self.used.full_at.load(Relaxed);
        while let Err(newer) =
            self.used.full_at.compare_exchange(seen, change(seen), Relaxed, Relaxed)
        {
            seen = newer;
        }
    }
}
