//! Other programs' YAML as dotted keys, read by the same parser as a policy file.

use super::tree::{self, Node};
use super::value::Checked;
use super::{MAX_BYTES, PolicyError};

/// Every value repeats the keys above it, so a small file can have very long keys in all.
const MAX_KEY_BYTES: usize = 8 * MAX_BYTES;

/// A value and the way to it, such as `a.b[0].c`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlatKey {
    /// The keys from the root down, joined by dots.
    pub key: String,
    /// The text as spelled. Empty for a null, `[]` and `{}`.
    pub value: String,
    /// Where the value is, from 1.
    pub line: usize,
}

/// The values of each document in `text`, in order. Errors name the file as `origin`.
pub fn flatten_yaml(text: &str, origin: &str) -> Result<Vec<Vec<FlatKey>>, PolicyError> {
    let mut room = MAX_KEY_BYTES;
    let roots = tree::parse_as(text, "a file to import", MAX_BYTES)
        .map_err(|error| error.in_file(origin))?;
    let documents = roots.iter().filter(|root| !root.is_null()).map(|root| {
        let mut found = Vec::new();
        root.entries("YAML keys and values").map_err(|error| error.on_line(root.line))?;
        walk(root, "", &mut found, &mut room)?;
        Ok(found)
    });
    documents.collect::<Checked<_>>().map_err(|error| error.in_file(origin))
}

fn walk(node: &Node, key: &str, found: &mut Vec<FlatKey>, room: &mut usize) -> Checked {
    *room = room.checked_sub(key.len()).ok_or_else(|| {
        let message = format!("written out, the keys are over {} MiB", MAX_KEY_BYTES >> 20);
        PolicyError::new(message).on_line(node.line)
    })?;
    let (entries, items) = (node.entries("").unwrap_or_default(), node.items().unwrap_or_default());
    for entry in entries {
        let dot = if key.is_empty() || entry.key.starts_with('[') { "" } else { "." };
        entry.read(|value| Ok(walk(value, &format!("{key}{dot}{}", entry.key), found, room)))??;
    }
    for (index, item) in items.iter().enumerate() {
        walk(item, &format!("{key}[{index}]"), found, room)?;
    }
    if entries.is_empty() && items.is_empty() {
        let value = node.text().unwrap_or_default().to_owned();
        found.push(FlatKey { key: key.to_owned(), value, line: node.line });
    }
    Ok(())
}
