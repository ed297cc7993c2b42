//! A token bucket in one atomic, by the generic cell rate algorithm (GCRA): it holds the time at
//! which the bucket will be full again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

/// The interval of a rate of zero: 36 years, which leaves the arithmetic room.
const STOPPED: u64 = 1 << 60;

/// All times are nanoseconds. A call that races with [`Self::reshape`] may pay either price.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    /// Every call writes it, so it shares its cache line with nothing that calls read.
    full_at: CachePadded<AtomicU64>,
    /// What one token costs.
    interval: AtomicU64,
    /// The worth of the tokens that may be saved beyond the first.
    savings: AtomicU64,
}

impl Bucket {
    /// Takes the next token if it is there by `latest`. Either way, says when it is.
    #[inline(always)]
    pub(super) fn take(&self, now: u64, latest: u64) -> Result<u64, u64> {
        let (interval, savings) = (self.interval.load(Relaxed), self.savings.load(Relaxed));
        let mut full_at = self.full_at.load(Relaxed);
        loop {
            let ready = full_at.saturating_sub(savings);
            if ready > latest {
                return Err(ready);
            }
            let next = full_at.max(now).saturating_add(interval);
            match self.full_at.compare_exchange_weak(full_at, next, Relaxed, Relaxed) {
                Ok(_) => return Ok(ready),
                Err(seen) => full_at = seen,
            }
        }
    }

    /// Adds tokens. Those that do not fit are lost.
    pub(super) fn put(&self, tokens: u64) {
        let worth = self.interval.load(Relaxed).saturating_mul(tokens);
        self.update(|full_at| full_at.saturating_sub(worth));
    }

    /// When the next token is there.
    pub(super) fn ready_at(&self) -> u64 {
        self.full_at.load(Relaxed).saturating_sub(self.savings.load(Relaxed))
    }

    /// Whether tokens come at all.
    pub(super) fn is_running(&self) -> bool {
        self.interval.load(Relaxed) < STOPPED
    }

    /// Changes the rate and the depth, and keeps the tokens or the debt. A new bucket holds one.
    pub(super) fn reshape(&self, interval: f64, savings: f64, now: u64) {
        let (interval, savings) = ((interval.ceil() as u64).clamp(1, STOPPED), savings as u64);
        let old = (self.interval.swap(interval, Relaxed), self.savings.swap(savings, Relaxed));
        if old == (interval, savings) {
            return;
        }
        self.update(|full_at| {
            let beyond_one = match old {
                (0, _) => 0.0,
                _ => (old.1 as f64 - full_at.saturating_sub(now) as f64) / old.0 as f64,
            };
            now.saturating_add((savings as f64 - beyond_one * interval as f64).ceil() as u64)
        });
    }

    /// Leaves no more tokens than there would be had these calls been paid for at today's rate.
    pub(super) fn charge(&self, calls: impl Iterator<Item = u64>) {
        let interval = self.interval.load(Relaxed);
        let paid = calls.fold(0, |paid: u64, at| paid.max(at).saturating_add(interval));
        self.full_at.fetch_max(paid, Relaxed);
    }

    fn update(&self, change: impl Fn(u64) -> u64) {
        let mut seen = self.full_at.load(Relaxed);
        while let Err(newer) = self.full_at.compare_exchange(seen, change(seen), Relaxed, Relaxed) {
            seen = newer;
        }
    }
}
