//! The modules that limit time, rate and concurrency.

use std::time::Duration;

use fuseboard_core::policy::Policy;

use super::{Kind, Level, Settings, nearest};
use crate::import::sections::Sections;
use crate::import::values::{duration, integer};

/// Stands in for the number of the Java host's processors, which a file does not show.
const ASSUMED_PROCESSORS: u32 = 8;

pub(super) struct TimeLimiter(Option<Duration>);

impl Settings for TimeLimiter {
    const KIND: Kind = Kind::TimeLimiter;
    type Effective = Duration;

    fn read(level: &Level) -> anyhow::Result<Self> {
        level.value("timeoutDuration", duration(Duration::ZERO)).map(Self)
    }

    fn merge(chain: &[&Self]) -> Duration {
        nearest(chain, |it| it.0).unwrap_or(Duration::from_secs(1))
    }

    fn write(limit: Duration, sections: &Sections, policy: &mut Policy) {
        policy.timeout = Some(sections.timeout(limit));
    }
}

pub(super) struct RateLimiter {
    limit: Option<u32>,
    period: Option<Duration>,
    wait: Option<Duration>,
}

impl Settings for RateLimiter {
    const KIND: Kind = Kind::RateLimiter;
    type Effective = (u32, Duration, Duration);

    fn read(level: &Level) -> anyhow::Result<Self> {
        Ok(Self {
            limit: level.value("limitForPeriod", integer(1))?,
            period: level.renamed(
                "limitRefreshPeriod",
                "limitRefreshPeriodInMillis",
                duration(Duration::from_nanos(1)),
            )?,
            wait: level.renamed("timeoutDuration", "timeoutInMillis", duration(Duration::ZERO))?,
        })
    }

    fn merge(chain: &[&Self]) -> Self::Effective {
        (
            nearest(chain, |it| it.limit).unwrap_or(50),
            nearest(chain, |it| it.period).unwrap_or(Duration::from_nanos(500)),
            nearest(chain, |it| it.wait).unwrap_or(Duration::from_secs(5)),
        )
    }

    fn write((limit, period, wait): Self::Effective, sections: &Sections, policy: &mut Policy) {
        policy.rate_limit = Some(sections.rate_limit(limit, period, wait));
    }
}

pub(super) struct Semaphore {
    calls: Option<u32>,
    wait: Option<Duration>,
}

impl Settings for Semaphore {
    const KIND: Kind = Kind::Semaphore;
    type Effective = (u32, Duration);

    fn read(level: &Level) -> anyhow::Result<Self> {
        Ok(Self {
            calls: level.renamed("maxConcurrentCalls", "maxConcurrentCall", integer(1))?,
            wait: level.renamed("maxWaitDuration", "maxWaitTime", duration(Duration::ZERO))?,
        })
    }

    fn merge(chain: &[&Self]) -> Self::Effective {
        let calls = nearest(chain, |it| it.calls).unwrap_or(25);
        (calls, nearest(chain, |it| it.wait).unwrap_or_default())
    }

    fn write(slots: Self::Effective, sections: &Sections, policy: &mut Policy) {
        policy.bulkhead = Some(sections.bulkhead(slots.0, slots.1));
    }
}

#[derive(PartialEq)]
pub(super) struct ThreadPool {
    /// The most threads, and the error to give if they are fewer than the core.
    max: Option<(u32, String)>,
    core: Option<u32>,
    has_queue_key: bool,
}

impl Settings for ThreadPool {
    const KIND: Kind = Kind::ThreadPool;
    type Effective = Self;

    fn read(level: &Level) -> anyhow::Result<Self> {
        const MAX: &str = "maxThreadPoolSize";
        const CORE: &str = "coreThreadPoolSize";
        let too_few = |at| level.source.error(at, format_args!("is below {CORE}")).to_string();
        // Resilience4j takes a size of 0 for one that is not set.
        let core = level.lenient_value(CORE, integer(0)).filter(|&size| size > 0);
        let max = level.value(MAX, integer(0))?.filter(|&size| size > 0);
        if core.is_some() {
            level.warn(CORE, "not carried over: a bulkhead has one size, the pool's largest");
        }
        Ok(Self {
            max: max.zip(level.setting(MAX).map(too_few)),
            core,
            has_queue_key: level.setting("queueCapacity").is_some(),
        })
    }

    fn merge(chain: &[&Self]) -> Self {
        Self {
            max: nearest(chain, |it| it.max.clone()),
            core: nearest(chain, |it| it.core),
            has_queue_key: chain.iter().any(|it| it.has_queue_key),
        }
    }

    fn check(pool: &Self) -> anyhow::Result<()> {
        let too_few = pool.max.as_ref().filter(|(max, _)| Some(*max) < pool.core);
        too_few.map_or(Ok(()), |(_, error)| anyhow::bail!("{error}"))
    }

    fn write(pool: Self, sections: &Sections, policy: &mut Policy) {
        let core = pool.core.unwrap_or(0);
        if policy.bulkhead.is_some() {
            sections.warn("its thread-pool-bulkhead is not carried over, as it has a bulkhead too");
            return;
        }
        if !pool.has_queue_key {
            sections.warn("the pool's default queueCapacity of 100 is not carried over");
        }
        let threads = pool.max.as_ref().map_or(core.max(ASSUMED_PROCESSORS), |(max, _)| *max);
        if pool.max.is_none() {
            sections.warn(format_args!(
                "maxThreadPoolSize defaults to the Java host's processors; {threads} were assumed"
            ));
        }
        policy.bulkhead = Some(sections.bulkhead(threads, Duration::ZERO));
    }
}
