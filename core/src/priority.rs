//! How much a call matters, and the order in which attempts are shed.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// How much a call matters when there is no room for all. The more important compares greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Work that can wait or be dropped, such as a batch job or a prefetch.
    Sheddable,
    /// Most calls.
    #[default]
    Normal,
    /// The last to be refused, such as a checkout.
    Critical,
}

impl Priority {
    /// Every priority, the most important first.
    #[doc(hidden)]
    pub const ALL: [Self; 3] = [Self::Critical, Self::Normal, Self::Sheddable];

    /// The priority as policies, headers and metrics spell it.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Normal => "normal",
            Self::Sheddable => "sheddable",
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Text that names no [`Priority`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a priority is `critical`, `normal` or `sheddable`")]
#[non_exhaustive]
pub struct ParsePriorityError;

impl FromStr for Priority {
    type Err = ParsePriorityError;

    /// Reads a priority's name, in any letter case.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |priority: &Self| priority.as_str().eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(named).ok_or(ParsePriorityError)
    }
}

/// What a limit keeps for its more important calls: the highest priority that it has seen.
#[derive(Debug, Default)]
pub(crate) struct Headroom(AtomicU8);

impl Headroom {
    /// The quarters of the saved tokens that a call must leave: one for each step below the highest.
    #[inline(always)]
    pub(crate) fn quarters(&self, priority: Priority) -> u8 {
        self.0.load(Relaxed).checked_sub(priority as u8).unwrap_or_else(|| {
            self.0.fetch_max(priority as u8, Relaxed);
            0
        })
    }
}

/// An attempt's place in a throttle's order of admission: first attempts by priority, and after
/// them all retries and hedges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// First attempts of critical calls.
    Critical,
    /// First attempts of normal calls.
    Normal,
    /// First attempts of sheddable calls.
    Sheddable,
    /// Retries and hedges of any call.
    Retry,
}

impl Tier {
    /// Every tier, the first to be admitted first. `tier as usize` is its index.
    pub const ALL: [Self; 4] = [Self::Critical, Self::Normal, Self::Sheddable, Self::Retry];

    /// The tier of an attempt.
    #[inline(always)]
    pub const fn of(priority: Priority, is_retry: bool) -> Self {
        match priority {
            _ if is_retry => Self::Retry,
            Priority::Critical => Self::Critical,
            Priority::Normal => Self::Normal,
            Priority::Sheddable => Self::Sheddable,
        }
    }

    /// The tier as commands and metrics spell it.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Critical => Priority::Critical.as_str(),
            Self::Normal => Priority::Normal.as_str(),
            Self::Sheddable => Priority::Sheddable.as_str(),
            Self::Retry => "retry",
        }
    }
}

/// One value for each [`Tier`], indexed by `tier as usize`.
pub type ByTier<T> = [T; Tier::ALL.len()];
