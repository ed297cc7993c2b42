//! The file of `serve --config`. It holds secrets, so no error quotes a line of it, or any
//! value but a name or a path.

mod access;
mod fields;
mod receivers;
mod reload;

use std::path::{Path, PathBuf};

use access::Tokens;
use anyhow::{Context, anyhow, bail, ensure};
use fields::{mapping, shown};
use fuseboard::{Access, Options, Receiver};
pub(super) use reload::follow;
use serde_json::Value;

use super::input::{self, Input};

const MAX_BYTES: usize = 1 << 20;

/// What the file, and the files that it names, held at one time.
pub(super) struct Config {
    files: Files,
    /// Kept apart from `access`, so that their files can be read again without the rest.
    tokens: Tokens,
    access: Access,
    receivers: Vec<(String, Receiver)>,
}

/// Reads the files that the configuration names.
struct Files {
    config: PathBuf,
    /// The text of each file so far, which tells one reading from another.
    texts: Vec<String>,
}

impl Config {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let Input { origin, text, .. } = read_text(path, "a configuration file")?;
        let root = serde_saphyr::from_str(&text).map_err(|error| {
            let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
            anyhow!(
                "{origin}{line}: not valid YAML; look for a tab, an open quote or a repeated key"
            )
        })?;
        let config = Self {
            files: Files { config: path.to_owned(), texts: vec![text] },
            tokens: Tokens::default(),
            access: Access::default(),
            receivers: Vec::new(),
        };
        config.with(root).context(origin)
    }

    fn with(mut self, root: Value) -> anyhow::Result<Self> {
        // A file that was never filled in would start a server that checks nobody.
        ensure!(!root.is_null(), "the file is empty; write `{{}}` for no settings");
        let root = mapping(root)?;
        let mutual = root.get("tls").is_some_and(|tls| tls.get("client_ca").is_some());
        for (key, value) in root {
            match &*key {
                "receivers" => self.receivers = receivers::read(value, &mut self.files)?,
                "tokens" => self.tokens = Tokens::read(Some(value), &mut self.files)?,
                "certificates" => {
                    ensure!(mutual, "certificates: no client shows one without `tls.client_ca`");
                    self.access = access::with_certificates(self.access, &value)?;
                }
                "tls" => {
                    let tls = access::tls(value, &mut self.files).context("tls")?;
                    self.access = self.access.tls(tls);
                }
                _ => bail!(
                    "unknown key `{}`; the keys are `certificates`, `receivers`, `tokens` and `tls`",
                    shown(&key)
                ),
            }
        }
        Ok(self)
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
