//! What goes into a circuit and what comes out.

use std::fmt;
use std::time::Duration;

use crate::{State, Time};

/// Tells a circuit the time, only when it asks: most healthy calls never need it.
pub trait Clock {
    /// The time now.
    fn now(&self) -> Time;

    /// A number that differs between threads, so that they count on different cache lines.
    fn lane(&self) -> usize {
        0
    }
}

/// A clock that stands still.
impl Clock for Time {
    fn now(&self) -> Time {
        *self
    }
}

/// Hears from a circuit while its lock is held, so it must neither block nor call back.
pub trait Observer {
    /// The state changed.
    fn changed(&self, change: Change);

    /// The next report should not wait for the tick. Said once between two reports.
    fn report_soon(&self) {}
}

/// A change of a circuit's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    /// When it happened.
    pub at: Time,
    /// The state before.
    pub from: State,
    /// The state after.
    pub to: State,
    /// Whose word changed it.
    pub by: Authority,
}

/// Whose word a breaker obeys, the weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Authority {
    /// Its own window.
    Local,
    /// The fleet's verdict.
    Fleet,
    /// An operator's force.
    Force,
    /// An override in this process.
    Override,
}

/// One admitted attempt. Not `Clone`: one admission, one result.
///
/// It is two plain words, which a call keeps in registers. Any other shape is copied through
/// memory, and that costs more than the rest of a healthy call.
#[derive(Debug)]
#[must_use = "a probe holds its slot until its ticket is given back"]
pub struct Ticket {
    pub(super) stamp: Stamp,
    /// [`Time::NEVER`] if nobody needs the attempt's duration.
    pub(super) started: Time,
}

impl Ticket {
    /// Whether shadow mode let the attempt run in spite of a refusal.
    #[inline]
    pub fn is_shadowed(&self) -> bool {
        self.stamp.role() == Role::Shadowed
    }
}

/// From the highest bits down: an attempt's era, its weight and its role.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp(u64);

impl Stamp {
    const ROLE_BITS: u32 = 20;
    const ERA_SHIFT: u32 = Self::ROLE_BITS + 4;
    /// Probes are numbered in a circle of this size.
    pub(super) const PROBES: u32 = (1 << Self::ROLE_BITS) - 3;

    /// One that is not in the latency sample.
    #[inline(always)]
    pub(super) fn new(era: u64, role: Role) -> Self {
        let role = match role {
            Role::Plain => 0,
            Role::Leased => 1,
            Role::Shadowed => 2,
            Role::Probe(number) => 3 + u64::from(number),
        };
        Self(era << Self::ERA_SHIFT | role)
    }

    /// Gives a stamp without a weight this one: zero, or a power of two up to 2^14.
    #[inline(always)]
    pub(super) fn weighing(self, weight: u32) -> Self {
        Self(self.0 | u64::from(u32::BITS - weight.leading_zeros()) << Self::ROLE_BITS)
    }

    /// Keeps a late result from deciding a newer state.
    #[inline(always)]
    pub(super) fn era(self) -> u64 {
        self.0 >> Self::ERA_SHIFT
    }

    /// How many attempts this one stands for in the latency histogram.
    #[inline(always)]
    pub(super) fn weight(self) -> u32 {
        match (self.0 >> Self::ROLE_BITS) & 0xF {
            0 => 0,
            bits => 1 << (bits - 1),
        }
    }

    #[inline(always)]
    pub(super) fn role(self) -> Role {
        match self.0 as u32 & ((1 << Self::ROLE_BITS) - 1) {
            0 => Role::Plain,
            1 => Role::Leased,
            2 => Role::Shadowed,
            probe => Role::Probe(probe - 3),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Plain,
    /// A probe of the local breaker, by its number.
    Probe(u32),
    /// A probe of the fleet.
    Leased,
    /// It would have been refused, so it stays out of every window.
    Shadowed,
}

/// A guard's no, in one word for the same reason as a [`Ticket`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Refused {
    wait_nanos: u64,
}

impl Refused {
    /// One that does not know when calls may be let through again.
    pub const FOR_NOW: Self = Self { wait_nanos: u64::MAX };

    /// Calls may be let through again from `retry_at`, unless that is [`Time::NEVER`].
    #[inline]
    pub(crate) fn until(retry_at: Time, now: Time) -> Self {
        match retry_at {
            Time::NEVER => Self::FOR_NOW,
            _ => Self { wait_nanos: retry_at.as_nanos().saturating_sub(now.as_nanos()) },
        }
    }

    /// When calls may be let through again, if that is known.
    #[inline]
    pub fn retry_after(self) -> Option<Duration> {
        (self != Self::FOR_NOW).then(|| Duration::from_nanos(self.wait_nanos))
    }
}

impl fmt::Debug for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("retry_after", &self.retry_after()).finish()
    }
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<'a> {
    /// It worked.
    Success,
    /// It ended in an error of this class. The policy says whether that is a failure.
    Error(&'a str),
    /// It says nothing about the dependency.
    Ignored,
    /// Its caller went away. It counts as nothing unless it was already slow.
    Abandoned,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_keeps_its_parts_apart() {
        let probes = [Role::Probe(0), Role::Probe(Stamp::PROBES - 1)];
        for role in [Role::Plain, Role::Leased, Role::Shadowed].into_iter().chain(probes) {
            for (era, weight) in [(0, 1 << 14), ((1 << 40) - 1, 0), (7, 1), (7, 256)] {
                let stamp = Stamp::new(era, role).weighing(weight);
                assert_eq!((stamp.era(), stamp.weight(), stamp.role()), (era, weight, role));
            }
        }
    }
}
