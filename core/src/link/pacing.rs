//! When an agent reports, when it acknowledges a revision, and when it connects again.

use std::time::Duration;

use super::{MIN_REPORT_GAP, RECONNECT_CAP, REPORT_TICK};
use crate::Time;

/// Which guards a report that is due covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Every guard: this is the steady tick.
    All,
    /// Those that asked for an early report.
    Urgent,
}

/// An agent's answer to a revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ack {
    /// The revision.
    pub revision: u64,
    /// Why the agent does not obey it, if it does not.
    pub refusal: Option<String>,
}

/// Spaces one stream's reports: a steady tick, and early ones no closer than the server's gap.
#[derive(Clone, Debug)]
pub struct Pacer {
    next_tick: Time,
    last_sent: Time,
    gap: Duration,
    urgent: bool,
    ack: Option<(Time, Ack)>,
}

impl Pacer {
    /// A pacer whose first tick is due at `first_tick`.
    pub fn new(first_tick: Time) -> Self {
        Self {
            next_tick: first_tick,
            last_sent: Time::ZERO,
            gap: MIN_REPORT_GAP,
            urgent: false,
            ack: None,
        }
    }

    /// Takes the gap that the server asked for.
    pub fn set_gap(&mut self, gap: Duration) {
        self.gap = gap.max(MIN_REPORT_GAP);
    }

    /// Notes that something should not wait for the tick.
    pub fn hurry(&mut self) {
        self.urgent = true;
    }

    /// Plans an answer, in place of any that is unsent. That to an update waits for one gap, so that
    /// it does not hold up the update on its way to the other agents.
    pub fn acknowledge(&mut self, ack: Ack, is_snapshot: bool, now: Time) {
        self.ack = Some((if is_snapshot { now } else { now + self.gap }, ack));
    }

    /// When [`Self::poll_ack`] next has something to say.
    pub fn ack_at(&self) -> Time {
        self.ack.as_ref().map_or(Time::NEVER, |&(at, _)| at)
    }

    /// The answer that is due by `now`, which the caller then sends.
    pub fn poll_ack(&mut self, now: Time) -> Option<Ack> {
        self.ack.take_if(|(at, _)| *at <= now).map(|(_, ack)| ack)
    }

    /// When [`Self::poll`] next has something to say.
    pub fn wake_at(&self) -> Time {
        if self.urgent { self.next_tick.min(self.last_sent + self.gap) } else { self.next_tick }
    }

    /// The report that is due at `now`, which the caller then sends.
    pub fn poll(&mut self, now: Time) -> Option<Due> {
        if now < self.wake_at() {
            return None;
        }
        self.urgent = false;
        self.last_sent = now;
        if now < self.next_tick {
            return Some(Due::Urgent);
        }
        self.next_tick += REPORT_TICK;
        if self.next_tick <= now {
            // The process was stalled. Missed ticks are not made up.
            self.next_tick = now + REPORT_TICK;
        }
        Some(Due::All)
    }
}

/// Waits between attempts to connect: full jitter under a bound that doubles.
#[derive(Clone, Debug)]
pub struct Backoff {
    bound: Duration,
    random: fastrand::Rng,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);

    /// A backoff at its lowest bound.
    pub fn new(seed: u64) -> Self {
        Self { bound: Self::FIRST, random: fastrand::Rng::with_seed(seed) }
    }

    /// The wait after an attempt whose stream `lasted` this long. Only a lasting stream lowers the
    /// bound, or a server that accepts and hangs up would be hammered.
    pub fn next(&mut self, lasted: Duration) -> Duration {
        if lasted >= RECONNECT_CAP {
            self.bound = Self::FIRST;
        }
        let wait = self.bound.mul_f64(self.random.f64());
        self.bound = (self.bound * 2).min(RECONNECT_CAP);
        wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_reports_keep_the_gap_and_do_not_move_the_tick() {
        let at = Time::from_millis;
        let mut pacer = Pacer::new(at(1_000));
        pacer.set_gap(Duration::from_millis(50));
        assert_eq!(pacer.poll(at(500)), None);
        pacer.hurry();
        assert_eq!(pacer.poll(at(500)), Some(Due::Urgent));
        pacer.hurry();
        assert_eq!((pacer.poll(at(549)), pacer.wake_at()), (None, at(550)));
        assert_eq!(pacer.poll(at(990)), Some(Due::Urgent));
        assert_eq!((pacer.poll(at(1_003)), pacer.wake_at()), (Some(Due::All), at(2_000)));
        assert_eq!((pacer.poll(at(9_500)), pacer.wake_at()), (Some(Due::All), at(10_500)));
    }

    #[test]
    fn waits_spread_up_to_the_cap_until_a_stream_lasts() {
        let mut backoff = Backoff::new(1);
        let waits: Vec<_> = (0..200).map(|_| backoff.next(Duration::from_millis(3))).collect();
        assert!(waits[0] <= Backoff::FIRST && waits.iter().all(|&wait| wait <= RECONNECT_CAP));
        assert!(waits[10..].iter().any(|&wait| wait < RECONNECT_CAP / 10));
        assert!(waits[10..].iter().any(|&wait| wait > RECONNECT_CAP * 9 / 10));
        assert!(backoff.next(RECONNECT_CAP) <= Backoff::FIRST);
    }
}
