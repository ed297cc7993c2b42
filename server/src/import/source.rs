//! The keys of a file in order, which of them have been read, and the warnings so far.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use anyhow::{anyhow, ensure};
use fuseboard_core::name;
use fuseboard_core::policy::{FlatKey, MAX_POLICIES};

use super::keys::{Placeholders, relaxed, unindexed};

/// One key, as the file spells it.
pub(super) struct Setting {
    pub(super) key: String,
    value: String,
    line: usize,
    handled: Cell<bool>,
}

impl Setting {
    /// Keeps the key from being reported as unsupported.
    pub(super) fn mark_handled(&self) {
        self.handled.set(true);
    }

    pub(super) fn is_handled(&self) -> bool {
        self.handled.get()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.value.trim().is_empty()
    }

    /// If this names a filter of Spring Cloud Gateway: the name, and a short form's first argument.
    pub(super) fn gateway_filter(&self) -> Option<(&str, &str)> {
        let key = relaxed(&self.key);
        let list = unindexed(key.trim_end_matches(".name"));
        let (name, arguments) = self.value.split_once('=').unwrap_or((&self.value, ""));
        (list.starts_with("spring.cloud.gateway.") && list.ends_with("filters"))
            .then(|| (name.trim(), arguments.split(',').next().unwrap_or_default().trim()))
    }
}

/// The settings of one instance, command or pool, by property.
#[derive(Default)]
pub(super) struct Properties<'a>(BTreeMap<String, &'a Setting>);

impl<'a> Properties<'a> {
    /// The later setting wins, so the earlier one needs no warning.
    pub(super) fn set(&mut self, property: String, setting: &'a Setting) {
        if let Some(earlier) = self.0.insert(property, setting) {
            earlier.mark_handled();
        }
    }

    pub(super) fn get(&self, property: &str) -> Option<&'a Setting> {
        self.0.get(property).copied()
    }
}

pub(super) struct Source {
    origin: String,
    pub(super) settings: Vec<Setting>,
    placeholders: Placeholders,
    warnings: RefCell<BTreeSet<(usize, String)>>,
}

impl Source {
    pub(super) fn new(origin: &str, keys: Vec<FlatKey>) -> Self {
        let placeholders = Placeholders::new(&keys);
        let setting =
            |FlatKey { key, value, line }| Setting { key, value, line, handled: Cell::new(false) };
        let settings = keys.into_iter().map(setting).collect();
        Self { origin: origin.to_owned(), settings, placeholders, warnings: RefCell::default() }
    }

    pub(super) fn expand(&self, text: &str) -> Result<String, String> {
        self.placeholders.expand(text, 0)
    }

    /// The last setting of `key`, in any spelling that Spring takes.
    pub(super) fn find(&self, key: &str) -> Option<&Setting> {
        let key = relaxed(key);
        let found = self.settings.iter().filter(|setting| relaxed(&setting.key) == key);
        found.inspect(|setting| setting.mark_handled()).last()
    }

    /// The value of a key that the result depends on. An empty one is not set.
    pub(super) fn value<T>(
        &self,
        setting: Option<&Setting>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> anyhow::Result<Option<T>> {
        let Some(setting) = setting else { return Ok(None) };
        self.parse(setting, parse).map_err(|why| self.error(setting, why))
    }

    /// As [`Self::value`], for a minor setting such as jitter, whose bad value is only a warning.
    pub(super) fn lenient_value<T>(
        &self,
        setting: Option<&Setting>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let setting = setting?;
        let warn = |why| self.warn_at(setting, format_args!("not carried over: {why}"));
        self.parse(setting, parse).map_err(warn).ok()?
    }

    fn parse<T>(
        &self,
        setting: &Setting,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        setting.mark_handled();
        match self.expand(&setting.value)?.trim() {
            "" => {
                self.warn_at(setting, "has no value, so it counts as not set");
                Ok(None)
            }
            text => parse(text)
                .map(Some)
                .map_err(|wanted| format!("expected {wanted}, found `{text:.60}`")),
        }
    }

    /// Refuses a name that no policy can have, or one more than the `known` that a file may hold.
    pub(super) fn check_name(&self, at: &Setting, found: &str, known: usize) -> anyhow::Result<()> {
        name::check(found).map_err(|why| self.error(at, why))?;
        ensure!(found != name::ALL, self.error(at, "`*` would cover every other name"));
        let damaged = found.contains(char::REPLACEMENT_CHARACTER);
        ensure!(!damaged, self.error(at, "this name is not UTF-8 text; save the file as UTF-8"));
        ensure!(known <= MAX_POLICIES, self.error(at, format!("more than {MAX_POLICIES} names")));
        Ok(())
    }

    pub(super) fn error(&self, at: &Setting, why: impl Display) -> anyhow::Error {
        anyhow!("{}:{}: {:.400}: {why}", self.origin, at.line, at.key)
    }

    pub(super) fn warn_at(&self, at: &Setting, what: impl Display) {
        let text = format!("{}:{}: {:.400}: {what}", self.origin, at.line, unindexed(&at.key));
        self.warnings.borrow_mut().insert((at.line, text));
    }

    pub(super) fn warn(&self, what: impl Display) {
        self.warnings.borrow_mut().insert((usize::MAX, format!("{}: {what}", self.origin)));
    }

    /// Each warning once, by line, and then those about the whole file.
    pub(super) fn into_warnings(self) -> Vec<String> {
        self.warnings.into_inner().into_iter().map(|(_, text)| text).collect()
    }
}
