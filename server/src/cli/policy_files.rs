//! Reads the policy files and folders named on a command line as one file.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fuseboard_core::policy::{MAX_BYTES, MAX_FILE_BYTES, PolicyError, PolicyFile, PolicySet};
use fuseboard_core::revision::WriteError;
use fuseboard_proto::v1;
use prost::Message;

use super::input::{self, Input};
use super::{output, values};

/// Everything that `paths` define, with each value checked. It may be only a part of a namespace.
pub(crate) fn load(paths: &[PathBuf]) -> anyhow::Result<PolicyFile> {
    Ok(Sources::read(paths)?.merged)
}

/// Like [`load`], for files that are a whole namespace: their merged results must be valid too.
pub(crate) fn load_complete(paths: &[PathBuf]) -> anyhow::Result<(PolicyFile, PolicySet)> {
    let sources = Sources::read(paths)?;
    let set = sources.merged.to_set().map_err(|error| sources.locate(error))?;
    Ok((sources.merged, set))
}

/// Refuses more than a namespace can hold, measured as the server measures it.
pub(crate) fn check_size(file: &PolicyFile) -> anyhow::Result<()> {
    let policies =
        file.policies.iter().map(|(name, it)| (name, v1::Policy::from(it).encoded_len()));
    let alerts = file.alerts.iter().map(|(name, it)| (name, v1::AlertRule::from(it).encoded_len()));
    let bytes = policies.chain(alerts).map(|(name, bytes)| name.len() + bytes).sum();
    ensure!(bytes <= MAX_BYTES, WriteError::TooLarge(bytes));
    Ok(())
}

#[derive(Default)]
struct Sources {
    merged: PolicyFile,
    inputs: Vec<Input>,
    /// The input that defines each name of each section.
    defined_in: BTreeMap<(String, String), usize>,
}

impl Sources {
    fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
        for path in paths {
            collect(path, &mut files, &mut seen)?;
        }
        let mut sources = Self::default();
        for file in files {
            sources.add(input::read(&file, "a policy file", MAX_FILE_BYTES)?)?;
        }
        check_size(&sources.merged)?;
        // Empty input is more likely a failed pipe or a wrong folder than a request for no policies.
        let mut lines = sources.inputs.iter().flat_map(|input| input.text.lines()).map(str::trim);
        if lines.all(|line| line.is_empty() || line.starts_with('#')) {
            let paths: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
            let paths = paths.join(", ");
            ensure!(!sources.inputs.is_empty(), "{paths}: no .yaml, .yml or .json files here");
            bail!("{paths}: empty; a file that means to hold no policies says `policies: {{}}`");
        }
        Ok(sources)
    }

    fn add(&mut self, input: Input) -> anyhow::Result<()> {
        let Input { origin, text, is_lossy } = &input;
        if *is_lossy {
            let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
            bail!("{origin}:{line}: this is not UTF-8 text; save it as UTF-8");
        }
        let part = PolicyFile::parse(text, origin)?;
        for hint in part.policies.keys().filter_map(|name| values::mistaken_wildcard(name)) {
            output::warnf!("{origin}: {hint}");
        }
        let policies = part.policies.keys().map(|name| ("policies".to_owned(), name.clone()));
        let alerts = part.alerts.keys().map(|name| ("alerts".to_owned(), name.clone()));
        for key in policies.chain(alerts) {
            self.defined_in.entry(key).or_insert(self.inputs.len());
        }
        let first = |section: &str, name: &str| {
            let index = self.defined_in.get(&(section.to_owned(), name.to_owned()));
            index.and_then(|&at| self.inputs.get(at)).unwrap_or(&input).origin.clone()
        };
        self.merged.absorb(part, first).map_err(|error| error.locate(text, origin))?;
        self.inputs.push(input);
        Ok(())
    }

    fn locate(&self, error: PolicyError) -> PolicyError {
        let [section, name, ..] = error.path() else { return error };
        match self.defined_in.get(&(section.clone(), name.clone())) {
            Some(&at) => error.locate(&self.inputs[at].text, &self.inputs[at].origin),
            None => error,
        }
    }
}

/// Adds `path`, or the policy files anywhere below it, in order. Whatever is reached twice, as by a
/// link, counts once.
fn collect(
    path: &Path,
    files: &mut Vec<PathBuf>,
    seen: &mut BTreeSet<PathBuf>,
) -> anyhow::Result<()> {
    if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.to_owned())) {
        return Ok(());
    }
    if input::is_stdin(path) || !path.is_dir() {
        files.push(path.to_owned());
        return Ok(());
    }
    let mut entries = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>())
        .with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort();
    for entry in entries {
        let hidden = entry.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
        let extension = entry.extension().unwrap_or_default();
        let is_policy = ["yaml", "yml", "json"].iter().any(|e| extension.eq_ignore_ascii_case(e));
        if !hidden && (is_policy || entry.is_dir()) {
            collect(&entry, files, seen)?;
        }
    }
    Ok(())
}
