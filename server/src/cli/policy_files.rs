//! Reads the policy files and folders named on a command line as one file, and reports their faults.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use fuseboard_core::policy::{
    Extent, Findings, MAX_BYTES, MAX_ERRORS, MAX_FILE_BYTES, PolicyError, PolicyFile, PolicySet,
};
use fuseboard_core::revision::WriteError;
use fuseboard_proto::v1;
use prost::Message;

use super::input::{self, Input};
use super::{output, values};

/// The policies of files that are a whole namespace, if an agent would take them.
pub(crate) fn load_complete(paths: &[PathBuf]) -> anyhow::Result<(PolicyFile, PolicySet)> {
    let sources = Sources::read(paths)?;
    sources.report(Findings::default(), false)?;
    let set = sources.to_set()?;
    Ok((sources.merged, set))
}

/// What `check` and `apply` do about warnings.
#[derive(clap::Args)]
pub(crate) struct Strictness {
    /// Fail on a warning about a key, such as one that can have no effect
    #[arg(long)]
    pub(crate) strict: bool,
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

/// Policy files, read as far as they can be.
#[derive(Default)]
pub(crate) struct Sources {
    /// All that they define, without the faulty keys.
    pub(crate) merged: PolicyFile,
    errors: Vec<PolicyError>,
    inputs: Vec<Input>,
    /// The input that defines each name of each section.
    defined_in: BTreeMap<(String, String), usize>,
}

impl Sources {
    pub(crate) fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut files, mut seen) = (Vec::new(), BTreeSet::new());
        for path in paths {
            collect(path, &mut files, &mut seen)?;
        }
        let mut sources = Self::default();
        for file in files {
            sources.add(input::read(&file, "a policy file", MAX_FILE_BYTES)?)?;
        }
        if sources.has_errors() {
            return Ok(sources);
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
        let (part, errors) = PolicyFile::parse_all(text, origin);
        self.errors.extend(errors);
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
        let repeated = self.merged.absorb(part, first);
        if !repeated.is_empty() {
            self.errors.extend(repeated.into_iter().map(PolicyError::locator(text, origin)));
        }
        self.inputs.push(input);
        Ok(())
    }

    /// Whether anything could not be read.
    pub(crate) fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    /// Reports the faults of the files by themselves.
    pub(crate) fn check(&self, extent: Extent, strict: bool) -> anyhow::Result<()> {
        self.report(self.merged.lint(extent, &self.errors), strict)?;
        match extent {
            Extent::Whole => self.to_set().map(drop),
            Extent::Part => Ok(()),
        }
    }

    /// Reports the faults that the files would have on a server that holds `stored` and keeps
    /// `kept` of it. A fault that is stored already is only a warning, so that what `get` prints
    /// can always be applied, and it is left out if it is in none of the files.
    pub(crate) fn check_over(
        &self,
        stored: &PolicyFile,
        mut kept: PolicyFile,
        strict: bool,
    ) -> anyhow::Result<()> {
        kept.policies.extend(self.merged.policies.clone());
        kept.alerts.extend(self.merged.alerts.clone());
        let after = kept.lint(Extent::Whole, &[]);
        if after.errors.is_empty() && after.warnings.is_empty() {
            return Ok(());
        }
        let before = stored.lint(Extent::Whole, &[]);
        let old: HashSet<_> = before.errors.iter().chain(&before.warnings).collect();
        let (mut warnings, errors): (Vec<_>, _) =
            after.errors.into_iter().partition(|error| old.contains(error));
        warnings.extend(after.warnings);
        warnings.retain(|warning| !old.contains(warning) || self.input_of(warning).is_some());
        self.report(Findings { errors, warnings }, strict)
    }

    fn to_set(&self) -> anyhow::Result<PolicySet> {
        self.merged.to_set().map_err(|error| anyhow!(self.describe(vec![error]).concat()))
    }

    /// Prints the warnings, and fails with all errors, those of reading included.
    fn report(&self, findings: Findings, strict: bool) -> anyhow::Result<()> {
        let Findings { errors, mut warnings } = findings;
        let mut errors = [self.errors.clone(), errors].concat();
        if strict {
            errors.append(&mut warnings);
        }
        self.describe(warnings).into_iter().for_each(output::warn);
        ensure!(errors.is_empty(), "{}", self.describe(errors).join("\nerror: "));
        Ok(())
    }

    /// A line for each fault, in the order of files and lines.
    fn describe(&self, mut faults: Vec<PolicyError>) -> Vec<String> {
        let may_be_more = faults.len() >= MAX_ERRORS;
        faults.truncate(MAX_ERRORS);
        let mut locators = BTreeMap::new();
        for fault in faults.iter_mut().filter(|fault| fault.origin().is_none()) {
            if let Some(at) = self.input_of(fault) {
                let Input { text, origin, .. } = &self.inputs[at];
                let locate =
                    locators.entry(at).or_insert_with(|| PolicyError::locator(text, origin));
                *fault = locate(fault.clone());
            }
        }
        faults.sort_by(|a, b| (a.origin(), a.line()).cmp(&(b.origin(), b.line())));
        let last = may_be_more.then(|| format!("stopped after {MAX_ERRORS}; there may be more"));
        faults.iter().map(ToString::to_string).chain(last).collect()
    }

    fn input_of(&self, fault: &PolicyError) -> Option<usize> {
        let [section, name, ..] = fault.path() else { return None };
        self.defined_in.get(&(section.clone(), name.clone())).copied()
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
