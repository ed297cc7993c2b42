//! Splits a YAML or `.properties` file into documents, and selects those that Spring would use
//! for the active profiles and cloud platform.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
use fuseboard_core::policy::{FlatKey, flatten_yaml};
use java_properties::{LineContent, PropertiesIter};

use super::keys::{is_library_key, is_resilience_key, relaxed, unindexed};
use super::source::Source;

const CONDITION: &str = "spring.config.activate.";
const ON_PLATFORM: &str = "spring.config.activate.oncloudplatform";
const ON_PROFILE: [&str; 2] = ["spring.config.activate.onprofile", "spring.profiles"];
const GROUP: &str = "spring.profiles.group.";
const DEFAULT_PROFILE: &str = "default";
const NO_PLATFORM: &str = "none";
/// Bounds the recursion that evaluates a profile expression, and the search for a suggestion.
const MAX_EXPRESSION_BYTES: usize = 1_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Syntax {
    Yaml,
    Properties,
}

pub(super) type Document = Vec<FlatKey>;

pub(super) fn read(text: &str, origin: &str, syntax: Syntax) -> anyhow::Result<Vec<Document>> {
    let documents = match syntax {
        Syntax::Yaml => yaml(text, origin)?,
        Syntax::Properties => properties(text).with_context(|| origin.to_owned())?,
    };
    ensure!(documents.iter().any(|keys| !keys.is_empty()), "{origin}: holds no settings");
    Ok(documents)
}

fn yaml(text: &str, origin: &str) -> anyhow::Result<Vec<Document>> {
    let text: String = text.split_inclusive('\n').map(without_maven_token).collect();
    let mut documents = flatten_yaml(&text, origin).map_err(|error| {
        match text.lines().any(|line| is_library_key(line) && line.contains('=')) {
            true => anyhow!("{error}; if this is a .properties file, add --syntax properties"),
            false => error.into(),
        }
    })?;
    // Spring reads YAML 1.1, where `10_000` is a number.
    for FlatKey { value, .. } in documents.iter_mut().flatten() {
        if value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_') {
            value.retain(|c| c != '_');
        }
    }
    Ok(documents)
}

/// `version: @project.version@` is YAML only once Maven has filled it in, so it becomes the
/// placeholder that it is.
fn without_maven_token(line: &str) -> String {
    let rewritten = line.split_once(" @").and_then(|(before, rest)| {
        let (name, after) = rest.split_once('@')?;
        let starts_value = before.trim_end().ends_with([':', '-']);
        starts_value.then(|| format!("{before} ${{{name}}}{after}"))
    });
    rewritten.unwrap_or_else(|| line.to_owned())
}

fn properties(text: &str) -> anyhow::Result<Vec<Document>> {
    let lines: Vec<_> = text.lines().collect();
    let (mut documents, mut keys) = (Vec::new(), Vec::new());
    let spelled = |line: usize| lines.get(line.saturating_sub(1)).copied().unwrap_or_default();
    // The reader drops a last line that ends in `\`.
    let text = format!("{text}\n");
    for entry in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        let entry = match entry {
            Ok(entry) => entry,
            // It also refuses what Java takes: `C:\users` in a comment, and an escaped emoji.
            Err(why) if why.line_number().is_some_and(|at| !is_library_key(spelled(at))) => {
                continue;
            }
            Err(why) => return Err(why.into()),
        };
        let line = entry.line_number();
        match entry.consume_content() {
            LineContent::KVPair(key, value) => keys.push(FlatKey { key, value, line }),
            LineContent::Comment(_) if matches!(spelled(line).trim_end(), "#---" | "!---") => {
                documents.push(std::mem::take(&mut keys));
            }
            LineContent::Comment(_) => {}
        }
    }
    documents.push(keys);
    Ok(documents)
}

/// What Spring would learn from outside the file. Each part replaces what the file says.
#[derive(Default, clap::Args)]
pub struct Environment {
    /// The active Spring profiles [default: the file's spring.profiles.active]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    profile: Vec<String>,
    /// Where the application runs, such as kubernetes [default: the file's
    /// spring.main.cloud-platform]
    #[arg(long, value_name = "NAME")]
    cloud_platform: Option<String>,
}

/// The keys of the documents that count, with a warning for each other one that would matter.
pub(super) fn select(
    documents: Vec<Document>,
    origin: &str,
    environment: &Environment,
) -> anyhow::Result<Source> {
    let mut notes = Vec::new();
    let for_any_profile = || documents.iter().filter(|keys| listed(keys, &ON_PROFILE).is_empty());
    let platform = environment.cloud_platform.as_deref().unwrap_or_else(|| {
        let general = for_any_profile().filter(|keys| listed(keys, &[ON_PLATFORM]).is_empty());
        let written = general.flat_map(|keys| listed(keys, &["spring.main.cloudplatform"]));
        written.last().unwrap_or(NO_PLATFORM)
    });
    let other_platform = |keys: &Document| {
        let wanted = listed(keys, &[ON_PLATFORM]).pop();
        wanted.filter(|wanted| relaxed(wanted) != relaxed(platform)).map(str::to_owned)
    };
    let general = for_any_profile().filter(|keys| other_platform(keys).is_none());
    let general = Vec::from_iter(general.flatten().cloned());
    let active = active_profiles(&general, origin, &environment.profile, &mut notes);
    if for_any_profile().count() == documents.len() {
        notes.clear();
    }
    let mut kept = Vec::new();
    for document in &documents {
        let (mut conditions, mut options) = (Vec::new(), Vec::new());
        let line = document.first().map_or(1, |first| first.line);
        let wanted = listed(document, &ON_PROFILE).join(",");
        let is_active = wanted.is_empty()
            || matches(&wanted, &|name| active.contains(name)).ok_or_else(|| {
                anyhow!("{origin}:{line}: `{wanted:.100}` is not a Spring profile expression")
            })?;
        if !is_active {
            conditions.push(format!("the profile `{wanted}`"));
            options.push(format!("--profile '{}'", profiles_that_match(&wanted)));
        }
        if let Some(wanted) = other_platform(document) {
            conditions.push(format!("the cloud platform `{wanted:.100}`"));
            options.push(format!("--cloud-platform '{wanted:.100}'"));
        }
        if conditions.is_empty() {
            kept.extend_from_slice(document);
        } else if let Some(first) = document.iter().find(|entry| is_resilience_key(&entry.key)) {
            notes.push(format!(
                "left out the document for {} (line {}); {} takes it in",
                conditions.join(" and "),
                first.line,
                options.join(" ")
            ));
        }
    }
    let source = Source::new(origin, kept);
    notes.into_iter().for_each(|note| source.warn(note));
    for setting in source.settings.iter().filter(|setting| !setting.is_empty()) {
        let key = relaxed(unindexed(&setting.key));
        if key.starts_with(CONDITION) && key != ON_PLATFORM && key != ON_PROFILE[0] {
            let why = "Spring knows only on-profile and on-cloud-platform, so the document counts";
            source.warn_at(setting, why);
        } else if key == "spring.config.import" {
            source.warn_at(setting, "not followed: settings in other files are left out");
        }
    }
    Ok(source)
}

/// The chosen or written profiles, those that the file includes, and the members of their groups.
fn active_profiles(
    general: &[FlatKey],
    origin: &str,
    chosen: &[String],
    notes: &mut Vec<String>,
) -> BTreeSet<String> {
    let source = Source::new(origin, general.to_vec());
    let mut names = |keys: &[FlatKey], key: &str| {
        let written = source.expand(&listed(keys, &[key]).join(",")).unwrap_or_else(|why| {
            notes.push(format!("{key}: {why}; it names no profile"));
            String::new()
        });
        let names = written.split(',').map(str::trim).filter(|name| !name.is_empty());
        Vec::from_iter(names.map(str::to_owned))
    };
    let mut pending = match chosen {
        [] => names(general, "spring.profiles.active"),
        chosen => chosen.iter().map(|name| name.trim().to_owned()).collect(),
    };
    pending.extend(names(general, "spring.profiles.include"));
    if pending.is_empty() {
        pending = names(general, "spring.profiles.default");
    }
    if pending.is_empty() {
        pending.push(DEFAULT_PROFILE.to_owned());
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for entry in general.iter().filter(|entry| relaxed(&entry.key).starts_with(GROUP)) {
        groups.entry(relaxed(unindexed(&entry.key))).or_default().push(entry.clone());
    }
    let mut active = BTreeSet::new();
    while let Some(name) = pending.pop() {
        if let Some((key, members)) = groups.remove_entry(&relaxed(&format!("{GROUP}{name}"))) {
            pending.extend(names(&members, &key));
        }
        active.insert(name);
    }
    active
}

/// The value of one of `keys`, or the items of its list. A later value or list replaces an earlier.
fn listed<'a>(document: &'a [FlatKey], keys: &[&str]) -> Vec<&'a str> {
    let mut items = Vec::new();
    for entry in document.iter().filter(|entry| !entry.value.trim().is_empty()) {
        let key = unindexed(&entry.key);
        if keys.contains(&relaxed(key).as_str()) {
            if key == entry.key || entry.key.ends_with("[0]") {
                items.clear();
            }
            items.push(entry.value.trim());
        }
    }
    items
}

/// Evaluates an expression such as `a, b & !(c | d)`. `None` if it is malformed.
fn matches(expression: &str, is_active: &dyn Fn(&str) -> bool) -> Option<bool> {
    if expression.len() > MAX_EXPRESSION_BYTES {
        return None;
    }
    let expression = expression.trim();
    for operator in [',', '|', '&'] {
        let mut depth = 0;
        let split = expression.find(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            depth == 0 && c == operator
        });
        if let Some(at) = split {
            let left = matches(&expression[..at], is_active)?;
            let right = matches(&expression[at + 1..], is_active)?;
            return Some(if operator == '&' { left && right } else { left || right });
        }
    }
    if let Some(negated) = expression.strip_prefix('!') {
        return matches(negated, is_active).map(|holds| !holds);
    }
    match expression.strip_prefix('(') {
        Some(inner) => matches(inner.strip_suffix(')')?, is_active),
        None if expression.is_empty() || expression.contains(['(', ')', '!']) => None,
        None => Some(is_active(expression)),
    }
}

/// A value for `--profile` that makes `expression` true, from among its first eight names.
fn profiles_that_match(expression: &str) -> String {
    let names = expression.split([',', '|', '&', '!', '(', ')']).map(str::trim);
    let names = Vec::from_iter(names.filter(|name| !name.is_empty()).take(8));
    let mut subsets = (0..1 << names.len()).map(|bits: u32| match bits {
        0 => vec![DEFAULT_PROFILE],
        _ => (0..names.len()).filter(|at| bits >> at & 1 == 1).map(|at| names[at]).collect(),
    });
    let found = subsets.find(|set| matches(expression, &|name| set.contains(&name)) == Some(true));
    found.unwrap_or(names).join(",")
}
