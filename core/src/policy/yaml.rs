//! YAML (and so JSON) as a tree that remembers lines and leaves every scalar as it was spelled.
//!
//! The key decides what its text means, so `007` stays a name and `on` stays a key. An alias shares
//! its anchor's node and only adds to a count of bytes, so a file that would expand beyond the size
//! limit is refused without being expanded.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError};

use super::error::{Checked, excerpt, refuse};
use super::{MAX_BYTES, MAX_ERRORS, MAX_FILE_BYTES, PolicyError};

/// Keeps the recursion that reads and drops a tree shallow. No valid file nests half as deep.
const MAX_DEPTH: usize = 24;
/// Bounds the tree's memory. In a namespace, each key with its value takes at least two bytes.
const MAX_NODES: usize = MAX_BYTES + MAX_BYTES / 8;

pub(super) struct Node {
    pub(super) line: usize,
    kind: Kind,
    /// About how long the node would be with every alias written out.
    bytes: usize,
    depth: usize,
}

enum Kind {
    Null(String),
    /// `<<` without quotes.
    Merge(String),
    Text(String),
    List(Vec<Rc<Node>>),
    Map(Vec<Entry>),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) key: String,
    line: usize,
    value: Rc<Node>,
}

impl Entry {
    /// Reads the value, and places an error under this key.
    pub(super) fn read<T>(&self, read: impl FnOnce(&Node) -> Checked<T>) -> Checked<T> {
        read(&self.value).map_err(|error| error.within(&self.key))
    }
}

impl Node {
    pub(super) fn is_null(&self) -> bool {
        matches!(self.kind, Kind::Null(_))
    }

    pub(super) fn text(&self) -> Option<&str> {
        if let Kind::Text(text) = &self.kind { Some(text) } else { None }
    }

    /// What `parse` makes of the text, or an error that says what was `wanted`.
    pub(super) fn scalar<'a, T>(
        &'a self,
        wanted: impl Display,
        parse: impl FnOnce(&'a str) -> Option<T>,
    ) -> Checked<T> {
        self.text().and_then(parse).map_or_else(|| self.unexpected(wanted), Ok)
    }

    pub(super) fn items(&self) -> Checked<&[Rc<Self>]> {
        match &self.kind {
            Kind::List(items) => Ok(items),
            _ => self.unexpected("a list such as `[a, b]`, or `[]` for none"),
        }
    }

    pub(super) fn entries(&self, wanted: &str) -> Checked<&[Entry]> {
        match &self.kind {
            Kind::Map(entries) => Ok(entries),
            _ => self.unexpected(wanted),
        }
    }

    /// How many keys of `path` exist below this node, and the line of the last of them.
    pub(super) fn follow(&self, path: &[String]) -> Option<(usize, usize)> {
        let (Kind::Map(entries), [key, rest @ ..]) = (&self.kind, path) else { return None };
        let entry = entries.iter().find(|entry| entry.key == *key)?;
        Some(entry.value.follow(rest).map_or((1, entry.line), |(keys, line)| (keys + 1, line)))
    }

    /// A copy that lacks the key at `path`, if there is such a key.
    pub(super) fn without(&self, path: &[String]) -> Option<Rc<Self>> {
        let (Kind::Map(entries), [key, rest @ ..]) = (&self.kind, path) else { return None };
        let at = entries.iter().position(|entry| entry.key == *key)?;
        let mut entries = entries.clone();
        if rest.is_empty() {
            entries.remove(at);
        } else {
            entries[at].value = entries[at].value.without(rest)?;
        }
        Some(Rc::new(Self { kind: Kind::Map(entries), ..*self }))
    }

    fn unexpected<T>(&self, wanted: impl Display) -> Checked<T> {
        let found = match &self.kind {
            Kind::Null(_) => "no value".to_owned(),
            Kind::Merge(text) | Kind::Text(text) => format!("`{}`", excerpt(text)),
            Kind::List(_) => "a list".to_owned(),
            Kind::Map(_) => "keys and values".to_owned(),
        };
        refuse(format!("expected {wanted}, found {found}"))
    }

    /// The node as a key.
    fn spelling(&self) -> Checked<&str> {
        match &self.kind {
            Kind::Null(text) | Kind::Merge(text) | Kind::Text(text) => Ok(text),
            _ => self.unexpected("a key").map_err(|error| error.on_line(self.line)),
        }
    }
}

/// A list or map whose end has not come yet. A map's children are its keys and values in turn.
struct OpenCollection {
    line: usize,
    anchor: usize,
    is_map: bool,
    children: Vec<Rc<Node>>,
}

impl OpenCollection {
    fn close(self, duplicates: &mut Vec<PolicyError>) -> Checked<Node> {
        let bytes = 1 + self.children.iter().map(|child| child.bytes).sum::<usize>();
        let depth = 1 + self.children.iter().map(|child| child.depth).max().unwrap_or(0);
        let kind = match self.is_map {
            true => Kind::Map(map_entries(&self.children, duplicates)?),
            false => Kind::List(self.children),
        };
        Ok(Node { line: self.line, kind, bytes, depth })
    }
}

/// Lists duplicate keys, and takes in the keys that `<<` brings and the map does not have.
fn map_entries(children: &[Rc<Node>], duplicates: &mut Vec<PolicyError>) -> Checked<Vec<Entry>> {
    let (mut entries, mut lines, mut merged) = (Vec::new(), BTreeMap::new(), Vec::new());
    for [key, value] in children.as_chunks().0 {
        let (line, kind, key) = (key.line, &key.kind, key.spelling()?);
        if let Some(first) = lines.get(key) {
            if duplicates.len() < MAX_ERRORS {
                let message = format!("duplicate key; the first is on line {first}");
                duplicates.push(PolicyError::new(message).within(key).on_line(line));
            }
            continue;
        }
        lines.insert(key, line);
        match (kind, &value.kind) {
            (Kind::Merge(_), Kind::List(maps)) => merged.extend(maps),
            (Kind::Merge(_), _) => merged.push(value),
            _ => entries.push(Entry { key: key.to_owned(), line, value: Rc::clone(value) }),
        }
    }
    let mut taken: BTreeSet<_> = lines.into_keys().collect();
    for map in merged {
        let more = map.entries("keys to merge with `<<`").map_err(|e| e.on_line(map.line))?;
        entries.extend(more.iter().filter(|entry| taken.insert(&entry.key)).cloned());
    }
    Ok(entries)
}

/// The root of each document in `text`. Of keys that are the same, the first is kept, and the
/// others are added to `duplicates`.
pub(super) fn parse(text: &str, duplicates: &mut Vec<PolicyError>) -> Checked<Vec<Rc<Node>>> {
    parse_as(text, "a policy file", MAX_FILE_BYTES, duplicates)
}

/// As [`parse`], for a file that messages call `what`.
fn parse_as(
    text: &str,
    what: &str,
    max_bytes: usize,
    duplicates: &mut Vec<PolicyError>,
) -> Checked<Vec<Rc<Node>>> {
    if text.len() > max_bytes {
        return refuse(format!("{what} is at most {} MiB", max_bytes >> 20));
    }
    let text = text.trim_start_matches('\u{feff}');
    let (mut roots, mut open, mut anchors) =
        (Vec::new(), Vec::<OpenCollection>::new(), BTreeMap::new());
    let (mut aliased, mut nodes) = (0, 0);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax_error(&error, text))?;
        let line = span.start.line();
        let here = |message: &str| PolicyError::new(message).on_line(line);
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return Err(here(&format!("tags such as `!include` mean nothing in {what}")));
        }
        let (node, anchor) = match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let kind = match &*value {
                    _ if !matches!(style, ScalarStyle::Plain { .. }) => Kind::Text,
                    "" | "~" | "null" | "Null" | "NULL" => Kind::Null,
                    "<<" => Kind::Merge,
                    _ => Kind::Text,
                };
                let bytes = value.len() + 1;
                (Rc::new(Node { line, kind: kind(value.into_owned()), bytes, depth: 0 }), anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let node: &Rc<Node> =
                    anchors.get(&anchor_id).ok_or_else(|| here("an alias cannot hold itself"))?;
                aliased += node.bytes;
                if aliased > MAX_BYTES {
                    return Err(here(&format!(
                        "its aliases expand to over {} MiB",
                        MAX_BYTES >> 20
                    )));
                }
                (Rc::clone(node), 0)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                let is_map = matches!(event, Event::MappingStart { .. });
                open.push(OpenCollection { line, anchor: anchor_id, is_map, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(done) = open.pop() else { continue };
                let (anchor, known) = (done.anchor, duplicates.len());
                let node = done.close(duplicates);
                for error in &mut duplicates[known..] {
                    *error = with_key_path(&open, error.clone());
                }
                (Rc::new(node.map_err(|error| with_key_path(&open, error))?), anchor)
            }
            _ => continue,
        };
        if open.len() + node.depth > MAX_DEPTH {
            return Err(here(&format!("nested more than {MAX_DEPTH} levels deep")));
        }
        nodes += 1;
        if nodes > MAX_NODES {
            return Err(here("more keys and values than a namespace can hold"));
        }
        // The parser numbers anchors from 1.
        if anchor != 0 {
            anchors.insert(anchor, Rc::clone(&node));
        }
        open.last_mut().map_or(&mut roots, |parent| &mut parent.children).push(node);
    }
    Ok(roots)
}

/// Places an error under the keys that are being read.
fn with_key_path(open: &[OpenCollection], error: PolicyError) -> PolicyError {
    let maps = open.iter().rev().filter(|open| open.is_map);
    maps.filter_map(|map| map.children.last()?.text()).fold(error, PolicyError::within)
}

fn syntax_error(cause: &ScanError, text: &str) -> PolicyError {
    let line = cause.marker().line();
    let error = PolicyError::new(format!("not valid YAML or JSON: {}", cause.info())).on_line(line);
    let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    // The parser often notices a line or two late.
    let near = |what: fn(&str) -> bool| text.lines().skip(line.saturating_sub(3)).take(3).any(what);
    if source.chars().nth(cause.marker().col()) == Some('*') {
        error.and("put a `*` that is not an alias in quotes")
    } else if source.trim_start_matches(' ').starts_with('\t') {
        error.and("indent with spaces, not tabs")
    } else if near(|line| line.contains('\u{a0}')) {
        error.and("there is a no-break space (U+00A0) here or just above; make it a plain one")
    } else if near(|line| ["//", "/*"].iter().any(|mark| line.trim_start().starts_with(mark))) {
        error.and("a comment starts with `#`")
    } else {
        error
    }
}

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
    let mut bytes_left = MAX_KEY_BYTES;
    let mut duplicates = Vec::new();
    let roots = parse_as(text, "a file to import", MAX_BYTES, &mut duplicates);
    let roots = duplicates.into_iter().next().map_or(roots, Err).map_err(|e| e.in_file(origin))?;
    let documents = roots.iter().filter(|root| !root.is_null()).map(|root| {
        let mut found = Vec::new();
        root.entries("YAML keys and values").map_err(|error| error.on_line(root.line))?;
        flatten(root, "", &mut found, &mut bytes_left)?;
        Ok(found)
    });
    documents.collect::<Checked<_>>().map_err(|error| error.in_file(origin))
}

fn flatten(node: &Node, key: &str, found: &mut Vec<FlatKey>, bytes_left: &mut usize) -> Checked {
    *bytes_left = bytes_left.checked_sub(key.len()).ok_or_else(|| {
        let message = format!("written out, the keys are over {} MiB", MAX_KEY_BYTES >> 20);
        PolicyError::new(message).on_line(node.line)
    })?;
    let (entries, items) = (node.entries("").unwrap_or_default(), node.items().unwrap_or_default());
    for entry in entries {
        let dot = if key.is_empty() || entry.key.starts_with('[') { "" } else { "." };
        entry.read(|value| {
            Ok(flatten(value, &format!("{key}{dot}{}", entry.key), found, bytes_left))
        })??;
    }
    for (index, item) in items.iter().enumerate() {
        flatten(item, &format!("{key}[{index}]"), found, bytes_left)?;
    }
    if entries.is_empty() && items.is_empty() {
        let value = node.text().unwrap_or_default().to_owned();
        found.push(FlatKey { key: key.to_owned(), value, line: node.line });
    }
    Ok(())
}
