//! A resource's name as a refusal carries it: by value if it is short, since counting a reference
//! would be a third of a refusal's cost.

use std::fmt;
use std::sync::Arc;

use super::copies::{Apart, Copies};
use crate::error::Name;

/// A name and then zeros, which no name holds. All zeros if the name does not fit.
type Short = [u8; 32];

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Label {
    short: Short,
    long: Option<Arc<Apart<Name>>>,
}

impl Label {
    pub(crate) fn as_str(&self) -> &str {
        match &self.long {
            Some(name) => &name.0,
            None => str::from_utf8(&self.short).unwrap_or_default().trim_end_matches('\0'),
        }
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// One guard's supply of labels.
pub(super) struct Labels {
    short: Short,
    long: Option<Copies<Name>>,
}

impl Labels {
    pub(super) fn new(name: &Name) -> Self {
        let mut short = Short::default();
        match short.get_mut(..name.len()) {
            Some(start) => start.copy_from_slice(name.as_bytes()),
            None => return Self { short, long: Some(Copies::new(name)) },
        }
        Self { short, long: None }
    }

    #[inline(always)]
    pub(super) fn take(&self) -> Label {
        Label { short: self.short, long: self.long.as_ref().map(Copies::take) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_spells_a_name_of_any_length() {
        for length in 0..40 {
            let name = format!("{}é", "a".repeat(length));
            assert_eq!(Labels::new(&name.as_str().into()).take().as_str(), name);
        }
    }
}
