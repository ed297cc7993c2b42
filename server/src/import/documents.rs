//! Splits a YAML or `.properties` file into documents.

use anyhow::{Context, anyhow, ensure};
use fuseboard_core::policy::{FlatKey, flatten_yaml};
use java_properties::{LineContent, PropertiesIter};

use super::source::is_library_key;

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
