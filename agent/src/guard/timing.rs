//! The times that a policy puts on every call, in words that cost less to read than the rules.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use fuseboard_core::Time;
use fuseboard_core::policy::Resolved;

/// A length of time in one word. One of 584 years or more is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limit(u64);

impl Limit {
    pub(crate) const NONE: Self = Self(u64::MAX);

    pub(crate) fn new(length: Option<Duration>) -> Self {
        length.map_or(Self::NONE, |length| Self((Time::ZERO + length).as_nanos()))
    }

    pub(crate) fn length(self) -> Duration {
        Duration::from_nanos(self.0)
    }

    /// When it runs out. Without a limit, nobody is asked the time.
    #[inline(always)]
    pub(crate) fn end(self, now: impl FnOnce() -> Time) -> Time {
        match self {
            Self::NONE => Time::NEVER,
            Self(nanos) => Time::from_nanos(now().as_nanos().saturating_add(nanos)),
        }
    }
}

pub(crate) struct Timing {
    timeout: AtomicU64,
    deadline: AtomicU64,
    hedges: AtomicBool,
}

impl Default for Timing {
    fn default() -> Self {
        let none = || AtomicU64::new(Limit::NONE.0);
        Self { timeout: none(), deadline: none(), hedges: false.into() }
    }
}

impl Timing {
    pub(super) fn configure(&self, rules: &Resolved) {
        self.timeout.store(Limit::new(rules.timeout).0, Relaxed);
        self.deadline.store(Limit::new(rules.deadline).0, Relaxed);
        self.hedges.store(rules.hedge.is_some(), Relaxed);
    }

    #[inline]
    pub(crate) fn timeout(&self) -> Limit {
        Limit(self.timeout.load(Relaxed))
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Limit {
        Limit(self.deadline.load(Relaxed))
    }

    /// Whether the rules are worth asking about a hedge.
    #[inline]
    pub(crate) fn hedges(&self) -> bool {
        self.hedges.load(Relaxed)
    }
}
