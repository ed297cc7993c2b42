//! Spring's two gateways: Zuul's settings, and the filters of Spring Cloud Gateway.
//!
//! Zuul runs each service's calls as a Hystrix command of that name, and sets some of its
//! properties in code. Such a value yields to the command's own property, and overrules
//! `hystrix.command.default`.

use std::collections::{BTreeMap, BTreeSet};

use super::keys::{relaxed, unindexed};
use super::source::{Properties, Setting, Source};
use super::values::{boolean, integer, one_of, text};

/// Ribbon's properties that make up a command's timeout, with their defaults.
const RIBBON: [(&str, u32); 4] = [
    ("ConnectTimeout", 1_000),
    ("ReadTimeout", 1_000),
    ("MaxAutoRetries", 0),
    ("MaxAutoRetriesNextServer", 1),
];
const SEMAPHORE: &str = "maxSemaphores";
pub(super) const SHARED_POOL: &str = "RibbonCommand";

pub(super) struct Zuul<'a> {
    source: &'a Source,
    pub(super) uses_semaphores: bool,
    permits: u32,
    /// What comes before a service's name in its pool's, if each has its own.
    pool_prefix: Option<String>,
    ribbon: Properties<'a>,
    /// The services that have a semaphore or a Ribbon timeout of their own.
    pub(super) services: BTreeMap<&'a str, Properties<'a>>,
}

impl<'a> Zuul<'a> {
    /// `None` unless the file has a key under `zuul`.
    pub(super) fn read(source: &'a Source) -> anyhow::Result<Option<Self>> {
        if !source.settings.iter().any(|it| relaxed(&it.key).starts_with("zuul.")) {
            return Ok(None);
        }
        let (mut ribbon, mut services) = (Properties::default(), BTreeMap::<_, Properties>::new());
        let is_timeout = |property: &str| RIBBON.iter().any(|(known, _)| *known == property);
        for setting in &source.settings {
            let key = setting.key.as_str();
            let semaphore = key
                .strip_prefix("zuul.eureka.")
                .and_then(|rest| rest.strip_suffix(".semaphore.maxSemaphores"));
            let own = key.rsplit_once(".ribbon.").filter(|(_, property)| is_timeout(property));
            if let Some(property) = key.strip_prefix("ribbon.") {
                ribbon.set(property.to_owned(), setting);
            } else if let Some((name, property)) = semaphore.zip(Some(SEMAPHORE)).or(own) {
                services.entry(name).or_default().set(property.to_owned(), setting);
                source.check_name(setting, name, services.len())?;
            } else if key.starts_with("zuul.routes.") && key.ends_with(".url") {
                let why = "Zuul guards no route that goes straight to a URL, but \"*\" covers it";
                source.warn_at(setting, why);
            }
        }
        let strategy = source.find("zuul.ribbonIsolationStrategy");
        let uses_semaphores =
            source.value(strategy, one_of(&["SEMAPHORE", "THREAD"]))? != Some("THREAD");
        let permits = source.value(source.find("zuul.semaphore.maxSemaphores"), integer(0))?;
        let separate =
            source.value(source.find("zuul.threadPool.useSeparateThreadPools"), boolean)?;
        let prefix = source.value(source.find("zuul.threadPool.threadPoolKeyPrefix"), text)?;
        let pool_prefix =
            (separate == Some(true) && !uses_semaphores).then(|| prefix.unwrap_or_default());
        let permits = permits.unwrap_or(100);
        Ok(Some(Self { source, uses_semaphores, permits, pool_prefix, ribbon, services }))
    }

    /// The size of the service's semaphore, if Zuul sets one.
    pub(super) fn permits(&self, service: &str) -> anyhow::Result<Option<u32>> {
        if !self.uses_semaphores {
            return Ok(None);
        }
        let own = self.services.get(service).and_then(|it| it.get(SEMAPHORE));
        Ok(self.source.value(own, integer(0))?.or(Some(self.permits)))
    }

    pub(super) fn pool(&self, service: &str) -> String {
        self.pool_prefix.as_ref().map_or(SHARED_POOL.to_owned(), |it| format!("{it}{service}"))
    }

    /// The timeout where Hystrix has none set: the time that all of Ribbon's attempts may take.
    pub(super) fn timeout_millis(&self, service: &str) -> anyhow::Result<u32> {
        let [connect, read, retries, servers] = RIBBON.map(|(property, default)| {
            let own = self.services.get(service).and_then(|it| it.get(property));
            let setting = own.or(self.ribbon.get(property));
            if let Some(at) = setting.filter(|_| property.contains("Retries")) {
                let why = "not carried over as a `retry`; it only lengthens the timeout";
                self.source.warn_at(at, why);
            }
            let value = self.source.value(setting, integer(0));
            value.map(|value| value.unwrap_or(default))
        });
        Ok((connect? + read?).saturating_mul(retries? + 1).saturating_mul(servers? + 1))
    }
}

/// Each Gateway filter of this `kind`, with the name that it guards calls under, if the file shows one.
///
/// A filter without a name takes its route's id, so a default filter comes once for each route.
pub(super) fn filters<'a>(source: &'a Source, kind: &str) -> Vec<(&'a Setting, Option<String>)> {
    let keys: BTreeMap<String, &Setting> =
        source.settings.iter().map(|it| (relaxed(&it.key), it)).collect();
    let value = |key: &str| source.lenient_value(keys.get(key).copied(), text);
    let (mut found, mut gateways) = (Vec::new(), BTreeSet::new());
    for (key, &setting) in &keys {
        let Some((_, argument)) = setting.gateway_filter().filter(|it| it.0 == kind) else {
            continue;
        };
        let filter = key.trim_end_matches(".name");
        let (parent, list) = unindexed(filter).rsplit_once('.').unwrap_or_default();
        let short = source.expand(argument).ok().filter(|name| !name.is_empty());
        let name = short.or_else(|| value(&format!("{filter}.args.name")));
        if name.is_some() || list != "defaultfilters" {
            found.push((setting, name.or_else(|| value(&format!("{parent}.id")))));
        } else if gateways.insert(parent) {
            // A default filter without a name guards every route, under the route's id.
            let routes = format!("{parent}.routes");
            let below = keys.range(routes.clone()..).map(|(key, _)| key);
            let ids = below
                .take_while(|key| key.starts_with(&routes))
                .filter(|key| key.strip_suffix(".id").map(unindexed) == Some(routes.as_str()));
            let before = found.len();
            found.extend(ids.map(|key| (setting, value(key))));
            if found.len() == before {
                found.push((setting, None));
            }
        }
    }
    found
}
