//! Spring's keys: relaxed binding, list indexes and placeholders.

use std::cell::Cell;
use std::collections::BTreeMap;

use fuseboard_core::policy::FlatKey;

const MAX_DEPTH: usize = 32;
/// The bytes expanded for a whole file. It stops exponential expansion ("billion laughs").
const MAX_WORK: usize = 16 << 20;

/// A key as Spring compares it: regardless of case, `-` and `_`.
pub(super) fn relaxed(key: &str) -> String {
    key.chars().filter(|c| !matches!(c, '-' | '_')).map(|c| c.to_ascii_lowercase()).collect()
}

/// The key of the list that `key` is an item of, or else `key`.
pub(super) fn unindexed(key: &str) -> &str {
    match key.strip_suffix(']').and_then(|key| key.rsplit_once('[')) {
        Some((list, index)) if index.parse::<usize>().is_ok() => list,
        _ => key,
    }
}

pub(super) fn is_library_key(key: &str) -> bool {
    let root = key.split(['.', '[']).next().unwrap_or_default();
    matches!(relaxed(root).trim(), "resilience4j" | "hystrix")
}

/// Whether `key` is a library's, or belongs to a client or gateway that guards calls itself.
pub(super) fn is_resilience_key(key: &str) -> bool {
    const ROOTS: [&str; 7] = [
        "zuul.",
        "ribbon.",
        "feign.",
        "spring.cloud.openfeign.",
        "spring.cloud.gateway.",
        "spring.cloud.loadbalancer.",
        "spring.cloud.circuitbreaker.",
    ];
    let normalized = relaxed(key);
    is_library_key(key)
        || normalized.contains(".ribbon.")
        || ROOTS.iter().any(|root| normalized.starts_with(root))
}

/// The first part of `a.b` or `[a.a].b`, and the rest.
pub(super) fn segment(key: &str) -> Option<(&str, &str)> {
    let (first, rest) = match key.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?,
        None => key.split_at(key.find(['.', '[']).unwrap_or(key.len())),
    };
    (!first.is_empty()).then(|| (first, rest.strip_prefix('.').unwrap_or(rest)))
}

/// Fills in `${key:default}` from the file alone, and never from the environment.
pub(super) struct Placeholders {
    exact: BTreeMap<String, String>,
    relaxed: BTreeMap<String, String>,
    work: Cell<usize>,
}

impl Placeholders {
    pub(super) fn new(keys: &[FlatKey]) -> Self {
        Self {
            exact: keys.iter().map(|it| (it.key.clone(), it.value.clone())).collect(),
            relaxed: keys.iter().map(|it| (relaxed(&it.key), it.value.clone())).collect(),
            work: Cell::new(0),
        }
    }

    pub(super) fn expand(&self, mut text: &str, depth: usize) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err(format!("its placeholders form a cycle, or nest over {MAX_DEPTH} deep"));
        }
        // The fixed cost bounds the number of steps with empty text too.
        self.work.set(self.work.get() + text.len() + 16);
        if self.work.get() > MAX_WORK && (depth > 0 || text.contains("${")) {
            return Err(format!("the file's placeholders expand to over {} MiB", MAX_WORK >> 20));
        }
        let mut filled = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            let (inside, after) = split_outside(rest, '}').ok_or("a `${` has no `}`")?;
            let (key, default) = split_outside(inside, ':').unzip();
            let key = self.expand(key.unwrap_or(inside), depth + 1)?;
            let value = self.get(&key).or(default).ok_or_else(|| {
                format!("`${{{key:.100}}}` has no default, and the file does not set that key")
            })?;
            filled += before;
            filled += &self.expand(value, depth + 1)?;
            text = after;
        }
        Ok(filled + text)
    }

    /// Spring finds other spellings only for a key in its canonical form, lower case with dashes.
    fn get(&self, key: &str) -> Option<&str> {
        match key.contains(|c: char| c.is_ascii_uppercase() || c == '_') {
            true => self.exact.get(key),
            false => self.relaxed.get(&relaxed(key)),
        }
        .map(String::as_str)
    }
}

/// Splits at the first `mark` that is not inside braces.
fn split_outside(text: &str, mark: char) -> Option<(&str, &str)> {
    let mut open = 0_usize;
    for (at, c) in text.char_indices() {
        match c {
            _ if c == mark && open == 0 => return Some((&text[..at], &text[at + 1..])),
            '{' => open += 1,
            '}' => open = open.saturating_sub(1),
            _ => {}
        }
    }
    None
}
