//! Copies of a shared value, so that threads which each take one do not contend for one reference count.

use std::fmt;
use std::sync::Arc;

use crate::{clock, runtime};

/// More would cost every guard more memory than the contention that they save.
const MAX_COPIES: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Copies<T>(Arc<[Arc<Padded<T>>]>);

/// A value whose reference count has a cache line to itself.
#[derive(Debug, PartialEq, Eq)]
#[repr(align(64))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T: Clone> Copies<T> {
    pub(crate) fn new(value: &T) -> Self {
        let count = clock::threads().next_power_of_two().min(MAX_COPIES);
        Self((0..count).map(|_| Arc::new(Padded(value.clone()))).collect())
    }

    /// This thread's copy.
    #[inline]
    pub(crate) fn take(&self) -> Arc<Padded<T>> {
        Arc::clone(&self.0[runtime::thread_number() & (self.0.len() - 1)])
    }
}

/// A name and then zeros, which no name holds. All zeros if the name does not fit.
type Short = [u8; 32];

/// A resource's name as a refusal carries it: by value if it is short, since counting a reference
/// would be a third of a refusal's cost.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Label {
    short: Short,
    long: Option<Arc<Padded<Arc<str>>>>,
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
pub(crate) struct Labels {
    short: Short,
    long: Option<Copies<Arc<str>>>,
}

impl Labels {
    pub(crate) fn new(name: &Arc<str>) -> Self {
        let mut short = Short::default();
        match short.get_mut(..name.len()) {
            Some(start) => start.copy_from_slice(name.as_bytes()),
            None => return Self { short, long: Some(Copies::new(name)) },
        }
        Self { short, long: None }
    }

    #[inline(always)]
    pub(crate) fn take(&self) -> Label {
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
