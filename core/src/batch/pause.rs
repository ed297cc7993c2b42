//! How long a job waits for a dependency that it cannot use, and when it gives up.

use std::time::Duration;

const MIN_PAUSE: Duration = Duration::from_millis(10);
/// An operator or the fleet may close a breaker early, so even a known wait is cut to this.
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// The time that a job has paused since it last got anywhere.
#[derive(Clone, Copy, Debug)]
pub struct PauseBudget {
    limit: Duration,
    spent: Duration,
}

impl PauseBudget {
    /// Allows pauses of `limit` in all between two steps forward.
    pub fn new(limit: Duration) -> Self {
        Self { limit, spent: Duration::ZERO }
    }

    /// The next pause, or `None` if the job must give up. `hint` is when a guard expects to admit
    /// calls again; without one, each pause is half of all those before it.
    pub fn take(&mut self, hint: Option<Duration>) -> Option<Duration> {
        let wait = hint.unwrap_or(self.spent / 2).clamp(MIN_PAUSE, MAX_PAUSE);
        let wait = Some(wait.min(self.limit - self.spent)).filter(|wait| !wait.is_zero())?;
        self.spent += wait;
        Some(wait)
    }

    /// A pause of just the length that the dependency asked for, if it fits.
    pub fn take_exact(&mut self, asked: Duration) -> Option<Duration> {
        let wait = Some(asked.max(MIN_PAUSE)).filter(|&wait| wait <= self.limit - self.spent)?;
        self.spent += wait;
        Some(wait)
    }

    /// The job got somewhere.
    pub fn reset(&mut self) {
        self.spent = Duration::ZERO;
    }
}
