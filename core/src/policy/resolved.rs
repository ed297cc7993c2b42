//! A policy after inheritance, with every default filled in: what a guard obeys.
//!
//! The `Default` values here are the product's defaults, and are written nowhere else.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::Priority;
use crate::link::{Counts, GuardKind, INJECTED};

/// All the rules for one resource. A guard whose section is `None` does not run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolved {
    /// Whether any policy covers the resource.
    pub covered: bool,
    /// Whether the guards act, or only count what they would have done. A section may be in shadow
    /// mode by itself.
    pub mode: Mode,
    /// The limit for one attempt.
    pub timeout: Option<Duration>,
    /// The limit for the whole call, waits and retries included.
    pub deadline: Option<Duration>,
    /// HTTP or gRPC methods that are safe to repeat, beyond HTTP's own.
    pub idempotent: Vec<String>,
    /// The priority of a call that has none of its own.
    pub priority: Priority,
    /// Which errors are failures.
    pub failures: FailureRules,
    /// The circuit breaker.
    pub breaker: Option<BreakerRules>,
    /// The throttle. There is never a breaker beside it.
    pub throttle: Option<ThrottleRules>,
    /// Retries of a failed attempt.
    pub retry: Option<RetryRules>,
    /// Starting another attempt beside a slow one.
    pub hedge: Option<HedgeRules>,
    /// A limit on each key's calls over time.
    pub key_limit: Option<KeyLimitRules>,
    /// A limit on calls over time.
    pub rate_limit: Option<RateLimitRules>,
    /// A limit on calls at once.
    pub bulkhead: Option<BulkheadRules>,
    /// Whether the server divides the floor of the retry budget among agents.
    pub fleet_floor: bool,
}

impl Resolved {
    /// Whether this guard only counts what it would have done.
    pub fn is_shadowed(&self, guard: GuardKind) -> bool {
        let own = match guard {
            GuardKind::Breaker => self.breaker.map(|it| it.mode),
            GuardKind::RateLimit => self.rate_limit.map(|it| it.mode),
            GuardKind::KeyLimit => self.key_limit.as_ref().map(|it| it.mode),
            GuardKind::Bulkhead => self.bulkhead.map(|it| it.mode),
            GuardKind::Throttle => self.throttle.map(|it| it.mode),
            GuardKind::Timeout | GuardKind::Injected => None,
        };
        own.unwrap_or(self.mode) == Mode::Shadow
    }

    /// What a canary obeys of these rules. A guard that the fleet has a part in stays as it is `live`,
    /// since agents with different ones would share one state.
    pub fn for_canary(&self, live: &Self) -> Self {
        let is_shared = |scope: fn(&Self) -> Option<Scope>| {
            [self, live].map(scope).contains(&Some(Scope::Fleet))
        };
        let mut rules = Self { fleet_floor: live.fleet_floor, ..self.clone() };
        if is_shared(|it| it.breaker.map(|it| it.scope).or(it.throttle.map(|it| it.scope))) {
            (rules.breaker, rules.throttle) = (live.breaker, live.throttle);
        }
        if is_shared(|it| it.rate_limit.map(|it| it.scope)) {
            rules.rate_limit = live.rate_limit;
        }
        if is_shared(|it| it.key_limit.as_ref().map(|it| it.scope)) {
            rules.key_limit.clone_from(&live.key_limit);
        }
        rules
    }

    /// The budget that retries and hedges spend. A hedge without a retry section has the default.
    pub fn budget(&self) -> Option<Budget> {
        match &self.retry {
            Some(retry) => retry.budget,
            None => self.hedge.map(|_| Budget::default()),
        }
    }
}

/// Whether guards act on their decisions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Guards refuse, delay, time out and retry calls.
    #[default]
    Enforce,
    /// Guards decide, count and report, and leave every call alone.
    Shadow,
}

/// Whose calls a guard counts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those of every agent in the namespace.
    Fleet,
    /// Those of one agent.
    Agent,
}

/// A list of error classes, each of which may end in `*`. `http.5xx` is any status from 500 to 599.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Classes(pub Vec<String>);

impl Classes {
    /// The list that matches every class.
    pub fn all() -> Self {
        Self(vec!["*".to_owned()])
    }

    /// Whether any entry matches `class`, or is one of its [aliases](ALIAS).
    pub fn matches(&self, class: &str) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let mut names = class.split(ALIAS);
        let class = names.next().unwrap_or_default();
        if names.any(|alias| self.0.iter().any(|entry| entry == alias)) {
            return true;
        }
        self.0.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => class.starts_with(prefix),
            None => pattern == class || matches_status(pattern, class),
        })
    }
}

/// Whether `class` is an HTTP status that fits a pattern with `x` for any digit, such as `http.5xx`.
fn matches_status(pattern: &str, class: &str) -> bool {
    let [Some(pattern), Some(status)] =
        [pattern, class].map(|it| it.strip_prefix("http.").filter(|status| status.len() == 3))
    else {
        return false;
    };
    pattern.bytes().zip(status.bytes()).all(|(wanted, digit)| {
        digit.is_ascii_digit() && (wanted == digit || wanted.eq_ignore_ascii_case(&b'x'))
    })
}

/// Which error classes count against a dependency.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailureRules {
    /// Classes that are failures. Other errors are successes.
    pub record: Classes,
    /// Classes that count as nothing. Wins over `record`.
    pub ignore: Classes,
}

/// What a finished call counts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Classification {
    /// Evidence that the dependency works.
    Success,
    /// Evidence that it does not.
    Failure,
    /// No evidence.
    Ignored,
}

impl FailureRules {
    /// What an error of this class counts as.
    pub fn classify(&self, class: &str) -> Classification {
        if self.ignore.matches(class) {
            Classification::Ignored
        } else if self.record.matches(class) || class == INJECTED {
            Classification::Failure
        } else {
            Classification::Success
        }
    }
}

impl Default for FailureRules {
    fn default() -> Self {
        Self { record: Classes::all(), ignore: Classes::default() }
    }
}

/// Which calls a breaker judges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// The last so many.
    Calls(u32),
    /// Those that ended within this time.
    Time(Duration),
}

/// The settings of a circuit breaker. Rates are percentages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BreakerRules {
    /// Shadow if the section or the whole policy says so.
    pub mode: Mode,
    /// Which calls are judged.
    pub window: Window,
    /// As written. [`Self::window_minimum`] is what a window needs.
    pub minimum_calls: u32,
    /// The share of failures that opens the breaker.
    pub failure_rate: f64,
    /// A longer call is slow.
    pub slow_call: Option<Duration>,
    /// The share of slow calls that opens the breaker.
    pub slow_call_rate: f64,
    /// The first wait before probing.
    pub open_for: Duration,
    /// What the wait is multiplied by after a failed round of probes.
    pub open_multiplier: f64,
    /// Caps the growth of the wait, never `open_for` itself.
    pub max_open_for: Duration,
    /// Trial calls in a round.
    pub probes: u32,
    /// A probe still running after this has failed.
    pub probe_timeout: Duration,
    /// How long traffic takes to come back in full after closing.
    pub ramp: Duration,
    /// Whether the breaker follows and informs the fleet.
    pub scope: Scope,
    /// More than this share of the callers must suffer for the fleet to trip.
    pub quorum: f64,
}

impl BreakerRules {
    /// The calls that a window must hold before it is judged.
    pub fn window_minimum(&self) -> u64 {
        u64::from(match self.window {
            Window::Calls(size) => self.minimum_calls.min(size),
            Window::Time(_) => self.minimum_calls,
        })
    }

    /// The probe results that decide a round.
    pub fn round_size(&self) -> u64 {
        u64::from(self.minimum_calls.min(self.probes))
    }

    /// Whether the failure rate or the slow rate of these calls is at or above its threshold.
    pub fn reached_by(&self, counts: Counts) -> bool {
        let reaches =
            |bad: u64, rate: f64| bad > 0 && 100.0 * bad as f64 >= rate * counts.calls as f64;
        reaches(counts.failures, self.failure_rate) || reaches(counts.slow, self.slow_call_rate)
    }
}

impl Default for BreakerRules {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            window: Window::Calls(100),
            minimum_calls: 20,
            failure_rate: 50.0,
            slow_call: None,
            slow_call_rate: 100.0,
            open_for: Duration::from_secs(5),
            open_multiplier: 1.0,
            max_open_for: Duration::from_secs(300),
            probes: 3,
            probe_timeout: Duration::from_secs(30),
            ramp: Duration::ZERO,
            scope: Scope::Fleet,
            quorum: 50.0,
        }
    }
}

/// The settings of a throttle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThrottleRules {
    /// Shadow if the section or the whole policy says so.
    pub mode: Mode,
    /// Whether the throttle follows and informs the fleet.
    pub scope: Scope,
}

impl Default for ThrottleRules {
    fn default() -> Self {
        Self { mode: Mode::Enforce, scope: Scope::Fleet }
    }
}

/// The settings of retry.
#[derive(Clone, Debug, PartialEq)]
pub struct RetryRules {
    /// Attempts in all, the first included.
    pub max_attempts: u32,
    /// The wait before the second attempt.
    pub wait: Duration,
    /// What each later wait is multiplied by.
    pub multiplier: f64,
    /// Caps the growth of the wait, never `wait` itself.
    pub max_wait: Duration,
    /// The random variation of a wait either way, in percent.
    pub jitter: f64,
    /// Classes to retry, among those recorded as failures.
    pub on: Classes,
    /// Classes never to retry.
    pub except: Classes,
    /// `None` lets every call use all its attempts.
    pub budget: Option<Budget>,
}

impl Default for RetryRules {
    fn default() -> Self {
        Self {
            max_attempts: 3,
            wait: Duration::from_millis(100),
            multiplier: 2.0,
            max_wait: Duration::from_secs(10),
            jitter: 50.0,
            on: Classes::all(),
            except: Classes::default(),
            budget: Some(Budget::default()),
        }
    }
}

/// The retry budget, which hedges also spend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// Retries earned by a hundred first attempts.
    pub percent: f64,
    /// Retries allowed each second whatever the traffic, for the whole fleet.
    pub min_per_second: f64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { percent: 20.0, min_per_second: 10.0 }
    }
}

/// The settings of hedging.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HedgeRules {
    /// How long an attempt runs alone.
    pub after: Duration,
    /// Attempts in all, the first included.
    pub max_attempts: u32,
}

/// The settings of a rate limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateLimitRules {
    /// Shadow if the section or the whole policy says so.
    pub mode: Mode,
    /// Tokens in each `per`. A call takes its cost, which is 1 unless it says otherwise.
    pub limit: u32,
    /// The time that `limit` is for.
    pub per: Duration,
    /// Whether the limit is for each agent or for all together.
    pub scope: Scope,
    /// Tokens that may be spent at once, from 1 to `limit`. `None` is half the limit.
    pub burst: Option<u32>,
    /// The longest that a call waits for a token.
    pub max_wait: Duration,
    /// Whether an agent without a live share of a fleet limit refuses every call.
    pub strict: bool,
}

/// The settings of a limit for each key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyLimitRules {
    /// Shadow if the section or the whole policy says so.
    pub mode: Mode,
    /// A key's tokens in each `per`.
    pub limit: u32,
    /// The time that `limit` is for.
    pub per: Duration,
    /// Whether a key has its limit in each agent or in all together.
    pub scope: Scope,
    /// The longest that a call waits for a token.
    pub max_wait: Duration,
    /// The keys that have another `limit`.
    pub overrides: Overrides,
}

impl KeyLimitRules {
    /// Whether it may refuse a key that `other` lets through.
    pub(crate) fn is_tighter_than(&self, other: &Self) -> bool {
        let rate = |rules: &Self, key: Option<&String>| {
            let limit = key.and_then(|key| rules.overrides.0.get(key)).unwrap_or(&rules.limit);
            f64::from(*limit) / rules.per.as_secs_f64()
        };
        let mut keys =
            self.overrides.0.keys().chain(other.overrides.0.keys()).map(Some).chain([None]);
        (self.scope, other.scope) == (Scope::Fleet, Scope::Agent)
            || keys.any(|key| rate(self, key) < rate(other, key))
    }
}

/// The settings of a bulkhead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BulkheadRules {
    /// Shadow if the section or the whole policy says so.
    pub mode: Mode,
    /// Calls allowed at once.
    pub max_concurrent: u32,
    /// The longest that a call waits for a slot.
    pub max_wait: Duration,
    /// Calls that may wait at once.
    pub max_queue: u32,
    /// Whether the limit follows latency, up to `max_concurrent`.
    pub adaptive: bool,
}

impl Default for BulkheadRules {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            max_concurrent: 25,
            max_wait: Duration::ZERO,
            max_queue: 100,
            adaptive: false,
        }
    }
}

/// The keys that have a limit of their own. Cloning shares them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides(pub Arc<BTreeMap<String, u32>>);

/// Parts an error's class from its aliases, such as the names of an exception's supertypes. A policy may
/// name the error by any of them, and it is counted under the class.
pub const ALIAS: char = '\u{1f}';
