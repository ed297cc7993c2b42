//! One admitted attempt, which reports exactly once even if it is dropped.

use std::borrow::Cow;
use std::mem::ManuallyDrop;

use fuseboard_core::breaker::Outcome;

use super::{Guard, Pass};

/// Leave for one attempt. Say how it ended; a permit that is just dropped counts as nothing,
/// unless it was held for longer than the policy's `slow_call`.
#[derive(Debug)]
#[must_use = "say how the attempt ended, with `success`, `failure` or `ignored`"]
pub struct Permit<'g>(Option<(Cow<'g, Guard>, Pass)>);

impl<'g> Permit<'g> {
    #[inline(always)]
    pub(super) fn new(guard: &'g Guard, pass: Pass) -> Self {
        Self(Some((Cow::Borrowed(guard), pass)))
    }

    /// The attempt worked.
    #[inline(always)]
    pub fn success(self) {
        if let Some((guard, pass)) = self.into_parts() {
            guard.finish(pass, Outcome::Success);
        }
    }

    /// The attempt ended in an error of this class, such as `connect` or `http.503`. The policy's
    /// `failures` say whether that counts against the resource.
    pub fn failure(mut self, class: &str) {
        self.end(Outcome::Error(class));
    }

    /// The attempt says nothing about the resource.
    pub fn ignored(mut self) {
        self.end(Outcome::Ignored);
    }

    /// The same permit with a guard of its own, for another thread or task.
    pub fn into_owned(self) -> Permit<'static> {
        Permit(self.into_parts().map(|(guard, pass)| (Cow::Owned(guard.into_owned()), pass)))
    }

    /// A permit that may yet be dropped has to be copied through memory. Its parts need not be.
    #[inline(always)]
    fn into_parts(self) -> Option<(Cow<'g, Guard>, Pass)> {
        ManuallyDrop::new(self).0.take()
    }

    #[cold]
    fn end(&mut self, outcome: Outcome<'_>) {
        if let Some((guard, pass)) = self.0.take() {
            guard.finish(pass, outcome);
        }
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            self.end(Outcome::Abandoned);
        }
    }
}
