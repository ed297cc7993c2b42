//! Spring Cloud CircuitBreaker, through which Feign and Gateway use Resilience4j.
//!
//! It makes breakers that no `instances` entry lists, and puts a time limiter inside every breaker.

use std::collections::{BTreeMap, BTreeSet};

use fuseboard_core::name::ALL;

use super::levels::Module;
use crate::import::gateways;
use crate::import::keys::{relaxed, segment};
use crate::import::source::Source;
use crate::import::values::boolean;

const OPTIONS: &str = "spring.cloud.circuitbreaker.resilience4j";
const FEIGN: [&str; 2] =
    ["spring.cloud.openfeign.circuitbreaker.enabled", "feign.circuitbreaker.enabled"];
const BULKHEAD: &str = "spring.cloud.circuitbreaker.bulkhead.resilience4j.enabled";

pub(super) struct SpringCloud<'a> {
    source: &'a Source,
    /// Whether Feign puts a breaker around every call.
    pub(super) guards_all: bool,
    /// Whether the time limiter is off, for the names that have their own switch.
    unlimited: BTreeMap<String, bool>,
    unlimited_by_default: bool,
    /// The breakers of Gateway's filters.
    filters: BTreeSet<String>,
}

impl<'a> SpringCloud<'a> {
    /// `None` unless the file shows that Spring Cloud CircuitBreaker is in use.
    pub(super) fn read(source: &'a Source) -> anyhow::Result<Option<Self>> {
        let flag = |key: &str| source.lenient_value(source.find(key), boolean);
        let guards_all = FEIGN.map(flag).contains(&Some(true));
        let is_mentioned = source.settings.iter().map(|it| relaxed(&it.key)).any(|key| {
            key.starts_with("spring.cloud.circuitbreaker.")
                || key.starts_with("spring.cloud.gateway.")
        });
        if flag(&format!("{OPTIONS}.enabled")) == Some(false) || !(guards_all || is_mentioned) {
            return Ok(None);
        }
        let mut unlimited = BTreeMap::new();
        for setting in &source.settings {
            if let Some(name) = name_in_time_limiter_map(&setting.key)
                && let Some(is_off) = source.lenient_value(Some(setting), boolean)
            {
                unlimited.insert(name.to_owned(), is_off);
                source.check_name(setting, name, unlimited.len())?;
            }
        }
        let unlimited_by_default = flag(&format!("{OPTIONS}.disableTimeLimiter")) == Some(true);
        let filters = gateway_breakers(source)?;
        Ok(Some(Self { source, guards_all, unlimited, unlimited_by_default, filters }))
    }

    /// Adds the breakers that Spring Cloud makes on demand. `listed` is every module's instances.
    pub(super) fn add_breakers(
        &self,
        breakers: &mut Module<'a>,
        limiters: &Module,
        listed: &[String],
    ) -> anyhow::Result<()> {
        // A breaker looks for the configs that are named as it is. Feign's names are not in the file.
        let configs = [breakers.standalone_configs()?, limiters.standalone_configs()?].concat();
        // `"*"` already covers a filter that has no config of its own.
        let covered = breakers.instances.contains_key(ALL);
        let filters = self.filters.iter().filter(|name| !covered || configs.contains(name));
        let named = filters.chain(self.unlimited.keys());
        let guarded = listed
            .iter()
            .chain(&configs)
            .map(String::as_str)
            .chain([ALL])
            .filter(|_| self.guards_all);
        for name in named.map(String::as_str).chain(guarded) {
            breakers.imply(self.source, name);
        }
        Ok(())
    }

    /// Gives each of the `breakers` its time limiter, or takes it away where it is switched off.
    pub(super) fn add_time_limiters(&self, breakers: &[String], limiters: &mut Module<'a>) {
        let (source, mut assumed) = (self.source, Vec::new());
        for name in breakers {
            if !self.unlimited.get(name).copied().unwrap_or(self.unlimited_by_default) {
                let is_certain = self.filters.contains(name) || name == ALL;
                if limiters.imply(source, name) && !is_certain {
                    assumed.push(name.as_str());
                }
            } else if let Some(limiter) = limiters.instances.remove(name) {
                for setting in limiter.settings {
                    setting.mark_handled();
                    source.warn_at(setting, "not carried over: this time limiter is disabled");
                }
            }
        }
        if !assumed.is_empty() {
            source.warn(format_args!(
                "`{}` got the time limit that Spring Cloud CircuitBreaker adds; set `timeout: off` \
                 for a breaker that only @CircuitBreaker uses",
                assumed.join("`, `")
            ));
        }
        if source.lenient_value(source.find(BULKHEAD), boolean) != Some(false)
            && !breakers.is_empty()
        {
            source.warn(
                "left out the bulkhead that Spring Cloud CircuitBreaker adds to each breaker if \
                 resilience4j-bulkhead is on the class path; list those under its `instances`",
            );
        }
    }
}

fn name_in_time_limiter_map(mut key: &str) -> Option<&str> {
    for wanted in OPTIONS.split('.').chain(["disabletimelimitermap"]) {
        (_, key) = segment(key).filter(|(part, _)| relaxed(part) == wanted)?;
    }
    Some(key.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(key))
}

/// The names of the breakers in `CircuitBreaker` filters.
fn gateway_breakers(source: &Source) -> anyhow::Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for (setting, name) in gateways::filters(source, "CircuitBreaker") {
        match name {
            Some(name) => {
                names.insert(name.clone());
                source.check_name(setting, &name, names.len())?;
            }
            None => source.warn_at(setting, "not carried over: this breaker has no name"),
        }
    }
    Ok(names)
}
