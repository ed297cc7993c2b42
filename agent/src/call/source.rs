//! Where a call's attempts come from, which is what decides whether it may ever run twice.

use super::attempt::AttemptState;
use crate::Guard;

/// Where a call's attempts come from: [`Once`], [`Repeatable`] or [`Blocking`](super::Blocking).
/// Only this crate implements it.
pub trait Attempts {
    /// The call's value.
    type Ok;
    /// The call's error.
    type Err;
    /// One attempt.
    type Future: Future<Output = Result<Self::Ok, Self::Err>>;

    #[doc(hidden)]
    const NEEDS_THREAD: bool = false;
    #[doc(hidden)]
    fn can_repeat(&self) -> bool;
    #[doc(hidden)]
    const TRACED: bool = false;
    /// Whether an attempt that never left may be made again.
    #[doc(hidden)]
    fn can_resend(&self) -> bool {
        self.can_repeat()
    }
    /// No other crate can name the last argument's type, which seals this trait.
    #[doc(hidden)]
    fn start(&mut self, guard: &Guard, state: &mut AttemptState) -> Option<Self::Future>;
}

/// How a call keeps its guard.
pub(crate) enum GuardRef<'g> {
    Borrowed(&'g Guard),
    #[cfg(feature = "tower")]
    Copied(std::sync::Arc<crate::copies::Padded<Guard>>),
}

impl std::ops::Deref for GuardRef<'_> {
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

/// The one attempt of [`Guard::call`].
#[derive(Debug)]
pub struct Once<F>(pub(crate) Option<F>);

/// The attempts of [`Guard::call_repeatable`].
#[derive(Debug)]
pub struct Repeatable<M>(pub(crate) M);

impl<F: Future<Output = Result<T, E>>, T, E> Attempts for Once<F> {
    type Ok = T;
    type Err = E;
    type Future = F;

    fn can_repeat(&self) -> bool {
        false
    }

    fn start(&mut self, _: &Guard, _: &mut AttemptState) -> Option<F> {
        self.0.take()
    }
}

impl<M: FnMut() -> F, F: Future<Output = Result<T, E>>, T, E> Attempts for Repeatable<M> {
    type Ok = T;
    type Err = E;
    type Future = F;

    fn can_repeat(&self) -> bool {
        true
    }

    fn start(&mut self, _: &Guard, _: &mut AttemptState) -> Option<F> {
        Some(self.0())
    }
}
