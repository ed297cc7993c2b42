//! One admitted attempt, which reports exactly once even if it is dropped.

use std::borrow::Cow;

use fuseboard_core::breaker::Outcome;

use super::{Guard, Pass};

/// Leave for one attempt. Say how it ended; a permit that is just dropped counts as nothing,
/// unless it was held for longer than the policy's `slow_call`.
#[derive(Debug)]
#[must_use = "say how the attempt ended, with `success`, `failure` or `ignore`"]
pub struct Permit<'g> {
    guard: Cow<'g, Guard>,
    pass: Option<Pass>,
}

impl<'g> Permit<'g> {
    #[inline(always)]
    pub(super) fn new(guard: &'g Guard, pass: Pass) -> Self {
        Self { guard: Cow::Borrowed(guard), pass: Some(pass) }
    }

    /// The attempt worked.
    #[inline(always)]
    pub fn success(mut self) {
        if let Some(pass) = self.pass.take() {
            self.guard.finish(pass, Outcome::Success);
        }
    }

    /// The attempt ended in an error of this class, such as `connect` or `http.503`. The policy's
    /// `failures` say whether that counts against the resource.
    #[inline(always)]
    pub fn failure(mut self, class: &str) {
        self.end_otherwise(Outcome::Error(class));
    }

    /// The attempt says nothing about the resource.
    #[inline(always)]
    pub fn ignore(mut self) {
        self.end_otherwise(Outcome::Ignored);
    }

    /// The same permit with a guard of its own, for another thread or task.
    pub fn into_owned(mut self) -> Permit<'static> {
        Permit { guard: Cow::Owned(Guard::clone(&self.guard)), pass: self.pass.take() }
    }

    #[inline(always)]
    fn end_otherwise(&mut self, outcome: Outcome<'_>) {
        if let Some(pass) = self.pass.take() {
            finish_out_of_line(&self.guard, pass, outcome);
        }
    }
}

impl Drop for Permit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.end_otherwise(Outcome::Abandoned);
    }
}

/// Keeps the code for all but successes out of the caller's.
#[cold]
fn finish_out_of_line(guard: &Guard, pass: Pass, outcome: Outcome<'_>) {
    guard.finish(pass, outcome);
}
