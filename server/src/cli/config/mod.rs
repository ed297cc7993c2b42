//! The file of `serve --config`. It holds secrets, so no error quotes a line of it, or any
//! value but a name or a path.
//!
//! Each token, each receiver, and TLS with its roles are read on their own, so that a mistake in
//! one never holds up a change to another, least of all a revocation.

mod access;
mod fields;
mod receivers;
mod reload;

use std::path::{Path, PathBuf};

use access::Tokens;
use anyhow::{Context, anyhow, ensure};
use fields::{mapping, shown};
use fuseboard::{Access, Options, Receiver};
pub(super) use reload::follow;
use serde_json::{Map, Value};

use super::input::{self, Input};

const MAX_BYTES: usize = 1 << 20;
const KEYS: [&str; 4] = ["certificates", "receivers", "tokens", "tls"];

/// What the file, and the files that it names, held at one time.
#[derive(Clone, Default)]
pub(super) struct Config {
    files: Files,
    root: Map<String, Value>,
    tokens: Tokens,
    /// TLS and the certificates' roles.
    access: Access,
    receivers: Vec<(String, Receiver)>,
    /// Why parts of this are not as the files have them.
    mistakes: Vec<String>,
}

/// Reads the files that the configuration names.
#[derive(Clone, Default)]
struct Files {
    config: PathBuf,
    /// The text of each file so far, which tells one reading from another.
    texts: Vec<String>,
}

impl Config {
    /// The first reading, in which any mistake is an error.
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let files = Files { config: path.to_owned(), texts: Vec::new() };
        let config = Self { files, ..Self::default() }.read_again();
        config.mistakes.first().map_or(Ok(()), |why| Err(anyhow!("{why}")))?;
        Ok(config)
    }

    /// The next reading, in which a part that fails keeps the settings that it has here.
    fn read_again(&self) -> Self {
        let mut files = Files { config: self.files.config.clone(), texts: Vec::new() };
        let (mut mistakes, mut in_parts) = (Vec::new(), Vec::new());
        let mut root = files.root().unwrap_or_else(|why| {
            mistakes.push(why);
            self.root.clone()
        });
        if let Some(key) = root.keys().find(|key| !KEYS.contains(&key.as_str())) {
            in_parts.push(anyhow!(
                "unknown key `{}`; the keys are `certificates`, `receivers`, `tokens` and `tls`",
                shown(key)
            ));
            // A key that is absent may only be misspelt.
            root = self.root.clone().into_iter().chain(root).collect();
            root.retain(|key, _| KEYS.contains(&key.as_str()));
        }
        let tokens = self.tokens.read_again(root.get("tokens"), &mut files, &mut in_parts);
        let access = access::read(&root, &mut files).unwrap_or_else(|why| {
            in_parts.push(why);
            self.access.clone()
        });
        let written = root.get("receivers").cloned().unwrap_or_default();
        let receivers = receivers::read(written, &self.receivers, &mut files, &mut in_parts);
        let origin = files.config.display();
        mistakes.extend(in_parts.into_iter().map(|why| why.context(origin.to_string())));
        let mistakes = mistakes.iter().map(|why| format!("{why:#}")).collect();
        Self { files, root, tokens, access, receivers, mistakes }
    }

    /// Adds these settings to the `options` of a server that is starting.
    pub(super) fn apply(&self, options: Options) -> anyhow::Result<Options> {
        let origin = || self.files.config.display().to_string();
        self.tokens.check_at_start().with_context(origin)?;
        let access = self.tokens.add_to(self.access.clone()).with_context(origin)?;
        self.tokens.log_revoked();
        let add =
            |options: Options, (name, to): &(String, Receiver)| options.receiver(name, to.clone());
        Ok(self.receivers.iter().fold(options.access(access), add))
    }
}

impl Files {
    /// The keys of the configuration itself.
    fn root(&mut self) -> anyhow::Result<Map<String, Value>> {
        let Input { origin, text, .. } = read_text(&self.config, "a configuration file")?;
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
    fn read(&mut self, path: &str) -> anyhow::Result<String> {
        ensure!(!path.contains("-----"), "give the path of a file, not its text");
        let path = self.config.parent().unwrap_or(&self.config).join(path);
        let text = read_text(&path, "a secret, key or certificate file")?.text;
        self.texts.push(text.clone());
        Ok(text)
    }
}

pub(super) fn read_text(path: &Path, kind: &str) -> anyhow::Result<Input> {
    let file = input::read(path, kind, MAX_BYTES)?;
    ensure!(!file.damaged, "{}: save it as UTF-8 text", file.origin);
    Ok(file)
}
