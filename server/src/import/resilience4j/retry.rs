//! The `retry` module, where the level that sets the wait decides the whole series.

use std::time::Duration;

use fuseboard_core::policy::Policy;

use super::{Kind, Level, Settings, nearest};
use crate::import::guards::{Guards, MILLISECOND, Waits};
use crate::import::values::{duration, fraction, multiplier, switch, whole};

const GROWS: &str = "enableExponentialBackoff";
const MULTIPLIER: &str = "exponentialBackoffMultiplier";
const CAP: &str = "exponentialMaxWaitDuration";
const JITTERS: &str = "enableRandomizedWait";
const JITTER: &str = "randomizedWaitFactor";

pub(super) struct Retry {
    attempts: Option<u32>,
    wait: Option<Duration>,
    grows: Option<bool>,
    multiplier: Option<f64>,
    cap: Option<Duration>,
    jitters: Option<bool>,
    jitter: Option<f64>,
}

impl Settings for Retry {
    const KIND: Kind = Kind::Retry;
    type Effective = (u32, Waits);

    fn read(level: &Level) -> anyhow::Result<Self> {
        Ok(Self {
            attempts: level.renamed("maxAttempts", "maxRetryAttempts", whole(1))?,
            wait: level.value("waitDuration", duration(Duration::ZERO))?,
            grows: level.value(GROWS, switch)?,
            multiplier: level.value(MULTIPLIER, multiplier)?,
            cap: level.value(CAP, duration(Duration::ZERO))?,
            jitters: level.refinement(JITTERS, switch),
            jitter: level.refinement(JITTER, fraction),
        })
    }

    fn merge(chain: &[&Self]) -> (u32, Waits) {
        let attempts = nearest(chain, |it| it.attempts).unwrap_or(3);
        let chain = series(chain);
        let first = nearest(chain, |it| it.wait).unwrap_or(500 * MILLISECOND);
        let grows = nearest(chain, |it| it.grows) == Some(true);
        let jitters = nearest(chain, |it| it.jitters) == Some(true);
        let multiplier = nearest(chain, |it| it.multiplier);
        // The one property that is not inherited. With growth, it is read only beside a multiplier.
        let jitter = chain.first().and_then(|it| it.jitter);
        let jitter = jitter.filter(|_| !grows || multiplier.is_some());
        let reads_cap = grows && multiplier.is_some() && (!jitters || jitter.is_some());
        let cap = nearest(chain, |it| it.cap).filter(|_| reads_cap);
        let waits = Waits {
            // Resilience4j's cap holds for the first wait too.
            first: cap.map_or(first, |cap| cap.min(first)),
            multiplier: if grows { multiplier.unwrap_or(1.5) } else { 1.0 },
            cap,
            jitter: if jitters { jitter.unwrap_or(0.5) } else { 0.0 },
        };
        (attempts, waits)
    }

    fn ignored(chain: &[&Self]) -> Vec<&'static str> {
        let (_, waits) = Self::merge(chain);
        let series = series(chain);
        let differs = |switch: fn(&Self) -> Option<bool>| {
            nearest(chain, switch).unwrap_or(false) != nearest(series, switch).unwrap_or(false)
        };
        // A number that a switch turns off on purpose is no surprise.
        let unused = |switch: fn(&Self) -> Option<bool>, written: Option<f64>, used: f64| {
            nearest(chain, switch) != Some(false) && written.is_some_and(|it| it != used)
        };
        let seconds = |cap: Option<Duration>| cap.map(|it| it.as_secs_f64());
        let cap = seconds(waits.cap).unwrap_or(f64::INFINITY);
        let checks = [
            (GROWS, differs(|it| it.grows)),
            (
                MULTIPLIER,
                unused(|it| it.grows, nearest(chain, |it| it.multiplier), waits.multiplier),
            ),
            (CAP, unused(|it| it.grows, seconds(nearest(chain, |it| it.cap)), cap)),
            (JITTERS, differs(|it| it.jitters)),
            (JITTER, unused(|it| it.jitters, nearest(chain, |it| it.jitter), waits.jitter)),
        ];
        checks.into_iter().filter_map(|(property, ignored)| ignored.then_some(property)).collect()
    }

    fn write(series: (u32, Waits), guards: &Guards, policy: &mut Policy) -> anyhow::Result<()> {
        policy.retry = Some(guards.retry(series.0, series.1));
        Ok(())
    }
}

/// The nearest level that sets a wait, and its bases.
fn series<'a>(chain: &'a [&'a Retry]) -> &'a [&'a Retry] {
    &chain[chain.iter().take_while(|it| it.wait.is_none()).count()..]
}
