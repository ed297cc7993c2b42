//! Monotonic time for guards. The wall clock never decides anything.

use std::sync::LazyLock;

use fuseboard_core::Time;

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    /// The processor's counter, which is read in less than half the time of the system's clock.
    /// `scale` is the nanoseconds in 2^32 of its ticks.
    Counter { counter: quanta::Clock, origin: u64, scale: u64 },
    /// Tokio's clock, which a test can pause.
    Tokio { origin: tokio::time::Instant },
}

impl Clock {
    pub(crate) fn counter() -> Self {
        let counter = quanta::Clock::new();
        Self::Counter { origin: counter.raw(), scale: counter.delta_as_nanos(0, 1 << 32), counter }
    }

    pub(crate) fn tokio() -> Self {
        Self::Tokio { origin: tokio::time::Instant::now() }
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> Time {
        match self {
            Self::Counter { counter, origin, scale } => {
                let ticks = counter.raw().saturating_sub(*origin);
                Time::from_nanos(((u128::from(ticks) * u128::from(*scale)) >> 32) as u64)
            }
            Self::Tokio { origin } => since(*origin),
        }
    }
}

#[cold]
fn since(origin: tokio::time::Instant) -> Time {
    Time::ZERO + origin.elapsed()
}

impl fuseboard_core::Clock for Clock {
    #[inline(always)]
    fn now(&self) -> Time {
        self.now()
    }

    #[inline(always)]
    fn thread(&self) -> usize {
        crate::runtime::thread_number()
    }
}

/// How many threads to stripe counters for: twice the cores, since not every thread is a busy one.
pub(crate) fn threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
    2 * *CORES
}
