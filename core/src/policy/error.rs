//! What is wrong with a policy, and where: file, line and key, as far as they are known.

use std::fmt;

use crate::name;

pub(super) type Checked<T = ()> = Result<T, PolicyError>;

pub(super) fn refuse<T>(message: impl Into<String>) -> Checked<T> {
    Err(PolicyError::new(message))
}

/// Why a policy, an alert rule or a file of them is refused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PolicyError {
    origin: Option<String>,
    line: Option<usize>,
    path: Vec<String>,
    message: String,
}

impl PolicyError {
    /// An error without a file, line or key.
    pub fn new(message: impl Into<String>) -> Self {
        Self { origin: None, line: None, path: Vec::new(), message: message.into() }
    }

    /// Prepends `key` to the error's path.
    #[must_use]
    pub fn within(mut self, key: &str) -> Self {
        self.path.insert(0, key.to_owned());
        self
    }

    /// Prepends all of `keys`, outermost first.
    pub(super) fn under<'a>(self, keys: impl DoubleEndedIterator<Item = &'a str>) -> Self {
        keys.rev().fold(self, Self::within)
    }

    /// The file at fault.
    pub fn origin(&self) -> Option<&str> {
        self.origin.as_deref()
    }

    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The keys that lead to the fault, outermost first.
    pub fn path(&self) -> &[String] {
        &self.path
    }

    pub(super) fn and(mut self, advice: &str) -> Self {
        self.message = format!("{}; {advice}", self.message);
        self
    }

    pub(super) fn on_line(mut self, line: usize) -> Self {
        self.line.get_or_insert(line);
        self
    }

    pub(super) fn in_file(mut self, origin: &str) -> Self {
        self.origin.get_or_insert_with(|| origin.to_owned());
        self
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.origin, self.line) {
            (Some(origin), Some(line)) => write!(f, "{}:{line}: ", escaped(origin))?,
            (Some(origin), None) => write!(f, "{}: ", escaped(origin))?,
            (None, _) => {}
        }
        if !self.path.is_empty() {
            let keys: Vec<_> = self.path.iter().map(|key| excerpt(key)).collect();
            write!(f, "{}: ", keys.join("."))?;
        }
        f.write_str(&escaped(&self.message))
    }
}

impl std::error::Error for PolicyError {}

/// A user's text, short and harmless enough for a terminal or a gRPC status.
pub(super) fn excerpt(text: &str) -> String {
    let end = text.floor_char_boundary(name::MAX_BYTES);
    escaped(&text[..end]) + if end < text.len() { "…" } else { "" }
}

fn escaped(text: &str) -> String {
    let show = |c: char| match name::is_printable(c) {
        true => c.to_string(),
        false => c.escape_default().to_string(),
    };
    text.chars().map(show).collect()
}

/// Advice for a word that is none of `valid`: the nearest spelling, if one is near, and them all.
pub(super) fn advice(found: &str, valid: &[&str]) -> String {
    let found = excerpt(found).to_lowercase();
    let likeness = |word: &str| {
        let is_part = word.split('_').any(|part| part == found);
        strsim::jaro_winkler(&found, word).max(if is_part { 0.85 } else { 0.0 })
    };
    let nearest =
        valid.iter().map(|word| (likeness(word), word)).max_by(|a, b| a.0.total_cmp(&b.0));
    let all = valid.join(", ");
    match nearest {
        Some((likeness, word)) if likeness > 0.8 => {
            format!("did you mean `{word}`? (valid here: {all})")
        }
        _ => format!("valid here: {all}"),
    }
}
