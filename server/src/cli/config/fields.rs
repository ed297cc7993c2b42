//! Reads the configuration's files and values, with errors that quote no value.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Map, Value};

use crate::cli::input::{self, Input};

/// Reads the files that the configuration names.
#[derive(Clone, Default)]
pub(super) struct Files {
    pub(super) config: PathBuf,
    /// The text of each file so far, to detect changes.
    pub(super) texts: Vec<String>,
}

impl Files {
    /// The keys of the configuration itself.
    pub(super) fn root(&mut self) -> anyhow::Result<Map<String, Value>> {
        let Input { origin, text, .. } =
            input::read_settings(&self.config, "a configuration file")?;
        let root: Value = serde_saphyr::from_str(&text).map_err(|error| {
            let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
            anyhow!(
                "{origin}{line}: not valid YAML; look for a tab, an open quote or a repeated key"
            )
        })?;
        self.texts.push(text);
        // A file that was never filled in would start a server that checks nobody.
        ensure!(!root.is_null(), "{origin}: the file is empty; write `{{}}` for no settings");
        mapping(root).context(origin)
    }

    /// Reads a file by a path from the configuration's own folder.
    pub(super) fn read(&mut self, path: &str) -> anyhow::Result<String> {
        ensure!(!path.contains("-----"), "give the path of a file, not its text");
        let path = self.config.parent().unwrap_or(&self.config).join(path);
        let text = input::read_settings(&path, "a secret, key or certificate file")?.text;
        self.texts.push(text.clone());
        Ok(text)
    }
}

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

/// The part of a key that is safe to print. A typo, such as no space after a colon, makes a
/// secret URL a part of it.
pub(super) fn redacted(key: &str) -> &str {
    key.split([':', '/', '=']).next().unwrap_or_default()
}
