//! Reads the configuration's values, with errors that quote none of them.

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Map, Value};

pub(super) struct Fields(pub(super) Map<String, Value>);

impl Fields {
    /// An unknown key is not named: a missing colon turns a secret into one.
    pub(super) fn new(value: Value, known: &[&str]) -> anyhow::Result<Self> {
        let fields = mapping(value)?;
        if let Some(at) = fields.keys().position(|key| !known.contains(&&**key)) {
            bail!("its key number {} is unknown; the keys are `{}`", at + 1, known.join("`, `"));
        }
        Ok(Self(fields))
    }

    /// A key without a value is an error, so that an unfilled `client_ca` does not drop mutual TLS.
    pub(super) fn text(&self, key: &str) -> anyhow::Result<Option<&str>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        ensure!(!value.is_null() && value != "", "`{key}` has no value");
        value.as_str().map(Some).with_context(|| format!("`{key}` must be text; put it in quotes"))
    }

    pub(super) fn required(&self, key: &str) -> anyhow::Result<&str> {
        self.text(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub(super) fn names(&self, key: &str) -> anyhow::Result<Vec<&str>> {
        (self.0.get(key).and_then(Value::as_array))
            .and_then(|list| list.iter().map(Value::as_str).collect())
            .with_context(|| format!("`{key}` must be a list of names, or [\"*\"] for all"))
    }
}

/// The value of the environment variable that `key` names.
pub(super) fn variable(key: &str, name: &str) -> anyhow::Result<String> {
    std::env::var(name).map_err(|_| anyhow!("the variable that `{key}` names is not set"))
}

pub(super) fn mapping(value: Value) -> anyhow::Result<Map<String, Value>> {
    match value {
        Value::Null => Ok(Map::new()),
        Value::Object(keys) => Ok(keys),
        _ => bail!("expected lines of `key: value`"),
    }
}

/// A slip, such as no space after a colon, makes a URL or its path a part of a key.
pub(super) fn shown(key: &str) -> &str {
    key.split([':', '/', '=']).next().unwrap_or_default()
}
