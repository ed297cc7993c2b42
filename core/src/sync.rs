//! The primitives of the lock-free paths. Loom's replace two of them when races are being checked.

use std::sync::atomic::{self, Ordering::Relaxed};

#[cfg(not(feature = "loom"))]
pub(crate) use {parking_lot::Mutex, std::sync::atomic::AtomicU64};

#[cfg(feature = "loom")]
pub(crate) use loom::sync::atomic::AtomicU64;

#[cfg(feature = "loom")]
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(feature = "loom")]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// Striped counters: one `T` for each of a few threads, so that they do not share a cache line.
#[derive(Debug)]
pub(crate) struct Striped<T>(Box<[Stripe<T>]>);

#[derive(Debug, Default)]
#[repr(align(64))]
struct Stripe<T>(T);

impl<T: Default> Striped<T> {
    pub(crate) fn new(threads: usize) -> Self {
        Self((0..threads.next_power_of_two()).map(|_| Stripe::default()).collect())
    }

    #[inline(always)]
    pub(crate) fn get(&self, thread: usize) -> &T {
        &self.0[thread & (self.0.len() - 1)].0
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|stripe| &stripe.0)
    }

    /// Empties one counter of every stripe, and returns their sum.
    pub(crate) fn drain(&self, counter: impl Fn(&T) -> &atomic::AtomicU64) -> u64 {
        self.iter().map(|stripe| take(counter(stripe))).sum()
    }
}

/// Empties a counter, and leaves the cache line of an empty one alone.
pub(crate) fn take(counter: &atomic::AtomicU64) -> u64 {
    if counter.load(Relaxed) == 0 { 0 } else { counter.swap(0, Relaxed) }
}
