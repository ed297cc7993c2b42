//! Copies of a shared value, so that threads which each take one do not fight over one count.

use std::ops::Deref;
use std::sync::Arc;

use super::Guard;
use crate::clock;

/// More would cost every guard more memory than the contention that they save.
const MAX_COPIES: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Copies<T>(Arc<[Arc<Apart<T>>]>);

/// A value whose count has a cache line to itself.
#[derive(Debug, PartialEq, Eq)]
#[repr(align(64))]
pub(crate) struct Apart<T>(pub(crate) T);

impl<T: Clone> Copies<T> {
    pub(crate) fn new(value: &T) -> Self {
        let count = clock::lanes().next_power_of_two().min(MAX_COPIES);
        Self((0..count).map(|_| Arc::new(Apart(value.clone()))).collect())
    }

    /// This thread's copy.
    #[inline]
    pub(crate) fn take(&self) -> Arc<Apart<T>> {
        Arc::clone(&self.0[clock::lane() & (self.0.len() - 1)])
    }
}

/// How a call keeps its guard.
pub(crate) enum GuardRef<'g> {
    Borrowed(&'g Guard),
    #[cfg(feature = "tower")]
    Copied(Arc<Apart<Guard>>),
}

impl Deref for GuardRef<'_> {
    type Target = Guard;

    #[inline]
    fn deref(&self) -> &Guard {
        match self {
            Self::Borrowed(guard) => guard,
            #[cfg(feature = "tower")]
            Self::Copied(copy) => &copy.0,
        }
    }
}
