//! Sorts keys into each module's instances and configs, and says what each inherits from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;

use crate::import::keys::{relaxed, segment};
use crate::import::source::{Properties, Setting, Source};
use crate::import::values::text;

pub(super) const DEFAULT: &str = "default";
const MAX_BASES: usize = 32;
const OWN_BASE: &str = "cannot be its own base from Resilience4j 2.3 on; remove the key, as an \
                        instance finds the config of its own name without it";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Breaker,
    Retry,
    TimeLimiter,
    RateLimiter,
    Semaphore,
    ThreadPool,
}

/// The releases between which inheritance changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    Before2_0,
    Before2_3,
    /// Only breakers changed in 2.3.
    Current,
}

/// An instance or a config.
pub(super) struct Level<'a> {
    pub(super) source: &'a Source,
    pub(super) settings: Vec<&'a Setting>,
    properties: Properties<'a>,
}

impl<'a> Level<'a> {
    fn new(source: &'a Source) -> Self {
        Self { source, settings: Vec::new(), properties: Properties::default() }
    }

    /// As [`Self::value`], for a property that older releases read as `old`. The new name wins.
    pub(super) fn renamed<T>(
        &self,
        property: &str,
        old: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> anyhow::Result<Option<T>> {
        let (value, old_value) = (self.value(property, &parse)?, self.lenient_value(old, &parse));
        if value.is_none() && old_value.is_some() {
            self.warn(old, "read as older releases do; Resilience4j 2.x ignores it");
        }
        Ok(value.or(old_value))
    }

    pub(super) fn setting(&self, property: &str) -> Option<&Setting> {
        self.properties.get(&relaxed(property))
    }

    pub(super) fn value<T>(
        &self,
        property: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> anyhow::Result<Option<T>> {
        self.source.value(self.setting(property), parse)
    }

    pub(super) fn lenient_value<T>(
        &self,
        property: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.source.lenient_value(self.setting(property), parse)
    }

    pub(super) fn warn(&self, property: &str, what: &str) {
        if let Some(setting) = self.setting(property) {
            self.source.warn_at(setting, what);
        }
    }
}

#[derive(Default)]
pub(super) struct Module<'a> {
    pub(super) instances: BTreeMap<String, Level<'a>>,
    pub(super) configs: BTreeMap<String, Level<'a>>,
}

impl<'a> Module<'a> {
    /// Adds an instance that the application makes on demand. False if the file lists it.
    pub(super) fn imply(&mut self, source: &'a Source, name: &str) -> bool {
        let level = self.instances.entry(name.to_owned()).or_insert_with(|| Level::new(source));
        level.settings.is_empty()
    }

    /// The named configs that no `baseConfig` refers to.
    pub(super) fn standalone_configs(&self) -> anyhow::Result<Vec<String>> {
        let mut bases = BTreeSet::from([DEFAULT.to_owned()]);
        for level in self.instances.values().chain(self.configs.values()) {
            bases.extend(level.value("baseConfig", text)?);
        }
        Ok(self.configs.keys().filter(|name| !bases.contains(*name)).cloned().collect())
    }

    /// The configs that `level` inherits from, nearest first.
    pub(super) fn bases<'s>(
        &'s self,
        mut name: &'s str,
        mut level: &'s Level<'s>,
        mut is_instance: bool,
        version: Version,
    ) -> anyhow::Result<Vec<&'s str>> {
        let new_breaker = version == Version::Current;
        let (source, start, mut bases) = (level.source, (!is_instance).then_some(name), Vec::new());
        loop {
            let is_new = |name: &str| start != Some(name) && !bases.contains(&name);
            let next = match level.setting("baseConfig").zip(level.value("baseConfig", text)?) {
                Some((at, base)) => {
                    let refuse = |why: &str| source.error(at, format_args!("`{base:.200}` {why}"));
                    let found = self.configs.get_key_value(&base);
                    ensure!(found.is_some(), refuse("is not among this module's configs"));
                    ensure!(!new_breaker || base != name, refuse(OWN_BASE));
                    // A config that `default` is based on reaches itself again through `default`.
                    if !is_new(&base) && self.ends_without_cycle(&base) {
                        return Ok(bases);
                    }
                    ensure!(is_new(&base), refuse("inherits from itself"));
                    ensure!(bases.len() < MAX_BASES, refuse("ends a chain of over 32 configs"));
                    found
                }
                // An implied instance, in any version.
                None if level.settings.is_empty() => {
                    self.configs.get_key_value(name).or(self.configs.get_key_value(DEFAULT))
                }
                None if version == Version::Before2_0 || (new_breaker && !is_instance) => None,
                // From 2.3 a breaker inherits from the config of its own name. Else from `default`.
                None => (self.configs.get_key_value(name).filter(|_| new_breaker))
                    .or(self.configs.get_key_value(DEFAULT).filter(|_| is_new(DEFAULT))),
            };
            let Some((base, config)) = next else { return Ok(bases) };
            (name, level, is_instance) = (base, config, false);
            bases.push(name);
        }
    }

    /// Whether the written bases of the config `name` come to an end.
    fn ends_without_cycle(&self, name: &str) -> bool {
        let base = |name: &String| self.configs.get(name)?.value("baseConfig", text).ok()?;
        std::iter::successors(Some(name.to_owned()), base).nth(MAX_BASES + 1).is_none()
    }
}

pub(super) fn collect(source: &Source) -> anyhow::Result<BTreeMap<Kind, Module<'_>>> {
    let mut modules = BTreeMap::<_, Module>::new();
    for setting in &source.settings {
        let Some((kind, is_instance, name, property)) = parse_key(&setting.key) else { continue };
        let module = modules.entry(kind).or_default();
        let levels = if is_instance { &mut module.instances } else { &mut module.configs };
        let level = levels.entry(name.to_owned()).or_insert_with(|| Level::new(source));
        level.settings.push(setting);
        level.properties.set(relaxed(property), setting);
        if property.is_empty() && setting.is_empty() {
            setting.mark_handled();
        } else if property.contains('.') {
            setting.mark_handled();
            source.warn_at(setting, "not carried over: a name with dots is written `[a.b]`");
        }
        source.check_name(setting, name, levels.len())?;
    }
    Ok(modules)
}

/// A key's module, whether it is of an instance, that instance's or config's name, and its property.
fn parse_key(key: &str) -> Option<(Kind, bool, &str, &str)> {
    let (_, key) = segment(key).filter(|(root, _)| relaxed(root) == "resilience4j")?;
    let (module, key) = segment(key)?;
    let (kind, old_name) = match relaxed(module).as_str() {
        "circuitbreaker" => (Kind::Breaker, Some("backends")),
        "retry" => (Kind::Retry, Some("backends")),
        "timelimiter" => (Kind::TimeLimiter, None),
        "ratelimiter" => (Kind::RateLimiter, Some("limiters")),
        "bulkhead" => (Kind::Semaphore, Some("backends")),
        "threadpoolbulkhead" => (Kind::ThreadPool, Some("backends")),
        _ => return None,
    };
    let (group, key) = segment(key)?;
    let is_instance = match relaxed(group).as_str() {
        "configs" => false,
        group if group == "instances" || Some(group) == old_name => true,
        _ => return None,
    };
    let (name, property) = segment(key)?;
    Some((kind, is_instance, name, property))
}
