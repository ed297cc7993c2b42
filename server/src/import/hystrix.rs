//! Hystrix 1.5: commands and thread pools, whose keys are matched by their exact spelling.

use std::collections::BTreeMap;
use std::time::Duration;

use fuseboard_core::name::ALL;
use fuseboard_core::policy::{BreakerRules, Policy, Window};

use super::gateways::{self, SHARED_POOL, Zuul};
use super::sections::{MILLISECOND, Sections, base_breaker};
use super::source::{Properties, Setting, Source};
use super::values::{boolean, integer, text};

const DEFAULT: &str = "default";
const WINDOW: &str = "metrics.rollingStats.timeInMilliseconds";
const STRATEGY: &str = "execution.isolation.strategy";
const PERMITS: &str = "execution.isolation.semaphore.maxConcurrentRequests";
const POOL_SIZES: [&str; 3] = ["coreSize", "maximumSize", "allowMaximumSizeToDivergeFromCoreSize"];
/// How properties begin. A name may hold dots, and ends where one of these follows.
const COMMAND_PREFIXES: &[&str] = &[
    "execution.isolation.",
    "execution.timeout",
    "fallback.enabled",
    "fallback.isolation.",
    "circuitBreaker.",
    "metrics.rolling",
    "metrics.healthSnapshot.",
    "requestCache.",
    "requestLog.",
    "threadPoolKeyOverride",
];
const POOL_PREFIXES: &[&str] = &[
    "coreSize",
    "maximumSize",
    "allowMaximumSize",
    "maxQueueSize",
    "queueSizeRejection",
    "keepAliveTime",
    "metrics.rolling",
];

type Named<'a> = BTreeMap<String, Properties<'a>>;

/// `others` is the names that Resilience4j guards, which Feign runs as commands too.
pub(super) fn read(source: &Source, others: &[String]) -> anyhow::Result<BTreeMap<String, Policy>> {
    let mut commands = collect(source, "hystrix.command", COMMAND_PREFIXES)?;
    let pools = collect(source, "hystrix.threadpool", POOL_PREFIXES)?;
    let zuul = Zuul::read(source)?;
    let services = zuul.iter().flat_map(|zuul| zuul.services.keys().copied());
    let feign = source.find("feign.hystrix.enabled");
    let feign = feign.filter(|&it| source.lenient_value(Some(it), boolean) == Some(true));
    let others = others.iter().map(String::as_str).filter(|&name| feign.is_some() && name != ALL);
    let has_default = pools.contains_key(DEFAULT) || zuul.is_some() || feign.is_some();
    for key in services.chain(others).chain(has_default.then_some(DEFAULT)) {
        commands.entry(key.to_owned()).or_default();
    }
    if let Some(setting) = feign.filter(|_| zuul.is_some()) {
        source.warn_at(
            setting,
            "`*` has the limits of Zuul's services; list Feign's methods under `hystrix.command`, \
             as `Client#method()`",
        );
    }
    for (filter, name) in gateways::filters(source, "Hystrix") {
        filter.mark_handled();
        if !name.is_some_and(|name| commands.contains_key(&name)) {
            let why = "not carried over: list this filter's command under `hystrix.command`";
            source.warn_at(filter, why);
        }
    }
    let (mut policies, mut users) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (key, own) in &commands {
        let name = if key == DEFAULT { ALL } else { key };
        let chosen = own.get("threadPoolKeyOverride").filter(|_| key != DEFAULT);
        // A key with `#` is a Feign method's, and no service's.
        let zuul = zuul.as_ref().filter(|_| !key.contains('#'));
        let pool = source.value(chosen, text)?;
        // Without an override, the pool is Zuul's or is named after the command.
        let pool = pool.unwrap_or_else(|| zuul.map_or(key.clone(), |zuul| zuul.pool(key)));
        let own = Some(own).filter(|_| key != DEFAULT);
        let command = Lookup { source, levels: [own, commands.get(DEFAULT)] };
        let threads = Lookup { source, levels: [pools.get(&pool), pools.get(DEFAULT)] };
        let (permits, threads) = (semaphore(&command, zuul, key)?, pool_size(&threads)?);
        let sections = Sections { source, name };
        if permits.is_none() && name == ALL && pool == SHARED_POOL {
            sections.warn("all of Zuul's services shared one pool; now each has its full size");
        }
        let timeout =
            match command.get("execution.isolation.thread.timeoutInMilliseconds", integer(0))? {
                Some(millis) => millis,
                None => zuul.map_or(Ok(1_000), |zuul| zuul.timeout_millis(key))?,
            };
        let slots = permits.unwrap_or(threads);
        policies.insert(name.to_owned(), policy(&sections, &command, timeout, slots)?);
        if permits.is_none() {
            users.entry(pool).or_default().push(name);
        }
    }
    for (pool, names) in users.iter().filter(|(_, names)| names.len() > 1) {
        let names = names.join("`, `");
        source.warn(format_args!("`{names}` shared the pool `{pool}`; now each has its full size"));
    }
    // Warn of the sizes of pools that no imported command uses.
    for (name, pool) in &pools {
        let why = match name.as_str() {
            DEFAULT if users.is_empty() => "every imported command uses a semaphore, not a pool",
            name if name == DEFAULT || users.contains_key(name) => continue,
            _ => {
                "only Java code shows which commands use this pool; give them a \
                 threadPoolKeyOverride"
            }
        };
        for setting in POOL_SIZES.iter().filter_map(|property| pool.get(property)) {
            setting.mark_handled();
            source.warn_at(setting, format_args!("not carried over: {why}"));
        }
    }
    Ok(policies)
}

fn collect<'a>(
    source: &'a Source,
    prefix: &str,
    property_prefixes: &[&str],
) -> anyhow::Result<Named<'a>> {
    let mut named = Named::new();
    for setting in &source.settings {
        let key = setting.key.strip_prefix(prefix);
        if let Some((name, property)) = key.and_then(|key| split(key, property_prefixes)) {
            named.entry(name.to_owned()).or_default().set(property.to_owned(), setting);
            source.check_name(setting, name, named.len())?;
        }
    }
    Ok(named)
}

/// The name and the property in `.name.property` or `[name].property`.
fn split<'a>(key: &'a str, property_prefixes: &[&str]) -> Option<(&'a str, &'a str)> {
    if let Some(bracketed) = key.strip_prefix(".[").or(key.strip_prefix('[')) {
        return bracketed.split_once("].");
    }
    let key = key.strip_prefix('.')?;
    let mut cuts = key.match_indices('.').map(|(at, _)| (&key[..at], &key[at + 1..]));
    cuts.find(|(_, rest)| property_prefixes.iter().any(|start| rest.starts_with(start)))
        .or(key.split_once('.'))
}

/// A command's or pool's own properties, and then those of `default`.
struct Lookup<'a> {
    source: &'a Source,
    levels: [Option<&'a Properties<'a>>; 2],
}

impl Lookup<'_> {
    fn settings(&self, property: &str) -> impl Iterator<Item = &Setting> {
        self.levels.iter().filter_map(move |level| (*level)?.get(property))
    }

    fn get<T>(
        &self,
        property: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> anyhow::Result<Option<T>> {
        let mut values = self.settings(property).map(|it| self.source.value(Some(it), &parse));
        values.find_map(Result::transpose).transpose()
    }

    fn number(&self, property: &str, default: u32) -> anyhow::Result<u32> {
        Ok(self.get(property, integer(0))?.unwrap_or(default))
    }
}

fn policy(
    sections: &Sections,
    command: &Lookup,
    timeout: u32,
    slots: u32,
) -> anyhow::Result<Policy> {
    let has_timeout = command.get("execution.timeout.enabled", boolean)?.unwrap_or(true);
    let has_breaker = command.get("circuitBreaker.enabled", boolean)?.unwrap_or(true);
    let breaker = BreakerRules {
        window: Window::Time(window(command)?),
        // No rate can be judged without a call, so 0 means 1.
        minimum_calls: command.number("circuitBreaker.requestVolumeThreshold", 20)?.max(1),
        failure_rate: command.number("circuitBreaker.errorThresholdPercentage", 50)?.into(),
        slow_call: None,
        open_for: MILLISECOND
            * command.number("circuitBreaker.sleepWindowInMilliseconds", 5_000)?,
        probes: 1,
        ..base_breaker()
    };
    Ok(Policy {
        timeout: has_timeout.then(|| sections.timeout(MILLISECOND * timeout)),
        breaker: has_breaker.then(|| sections.breaker(breaker)),
        bulkhead: Some(sections.bulkhead(slots, Duration::ZERO)),
        ..Policy::default()
    })
}

fn window(command: &Lookup) -> anyhow::Result<Duration> {
    let millis = command.get(WINDOW, integer(1))?.unwrap_or(10_000);
    let written = command.settings("metrics.rollingStats.numBuckets").next();
    let buckets = command.source.lenient_value(written, integer(1));
    if let Some(setting) = written.filter(|_| buckets.is_some()) {
        command.source.warn_at(setting, "not carried over: a window chooses its own buckets");
    }
    let buckets = buckets.or(written.is_none().then_some(10));
    match (command.settings(WINDOW).next().or(written), buckets) {
        (Some(at), Some(buckets)) if millis % buckets != 0 => {
            let why = format!("Hystrix cannot divide {millis} ms evenly into {buckets} buckets");
            Err(command.source.error(at, why))
        }
        _ => Ok(MILLISECOND * millis),
    }
}

/// The size of the command's semaphore, or `None` if it runs in a pool.
fn semaphore(command: &Lookup, zuul: Option<&Zuul>, key: &str) -> anyhow::Result<Option<u32>> {
    let (source, [own, default]) = (command.source, command.levels);
    let own = Lookup { source, levels: [own, None] };
    let overruled = |property, by: &str| {
        if let Some(setting) = default.and_then(|default| default.get(property)) {
            setting.mark_handled();
            source.warn_at(setting, format_args!("does not hold for Zuul's services; {by} does"));
        }
    };
    let permits = match zuul.map(|zuul| zuul.permits(key)).transpose()?.flatten() {
        Some(permits) => {
            overruled(PERMITS, "zuul.semaphore.max-semaphores");
            own.number(PERMITS, permits)?
        }
        None => command.number(PERMITS, 10)?,
    };
    let levels = zuul.map_or(command, |_| &own);
    if zuul.is_some() {
        overruled(STRATEGY, "zuul.ribbon-isolation-strategy");
    }
    let uses_semaphore = match levels.get(STRATEGY, text)?.zip(levels.settings(STRATEGY).next()) {
        Some((strategy, at)) => {
            if strategy != "SEMAPHORE" && strategy != "THREAD" {
                source.warn_at(at, format_args!("Hystrix takes `{strategy:.60}` for THREAD"));
            }
            strategy == "SEMAPHORE"
        }
        None => zuul.is_some_and(|zuul| zuul.uses_semaphores),
    };
    Ok(uses_semaphore.then_some(permits))
}

fn pool_size(pool: &Lookup) -> anyhow::Result<u32> {
    let [core, maximum, may_grow] = POOL_SIZES;
    let (core, maximum) = (pool.number(core, 10)?, pool.number(maximum, 10)?);
    Ok(if pool.get(may_grow, boolean)? == Some(true) { core.max(maximum) } else { core })
}
