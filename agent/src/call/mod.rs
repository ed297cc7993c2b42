//! The futures of guarded calls. They are `Send` where the call's is, and only a hedge or a wait
//! for a limit allocates.
//!
//! You rarely name these types: [`Guard::call`](crate::Guard::call) and [`Guard::call_repeatable`](crate::Guard::call_repeatable) make them.

mod attempt;
mod blocking;
mod fallback;
pub(crate) mod held;
pub(crate) mod outcome;
mod run;
pub(crate) mod source;
pub(crate) mod timer;
mod wait;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

pub use blocking::{Blocking, BlockingAttempt};
pub use fallback::{Failed, WithFallback};
pub use outcome::{ByResult, Classify};
use pin_project_lite::pin_project;
use run::Run;
pub use source::{Attempts, Once, Repeatable};

use crate::guard::GuardRef;
use crate::{Error, Outcome};

pin_project! {
    /// A guarded call. Nothing is admitted until it is first polled, and dropping it gives back
    /// whatever it holds.
    ///
    /// Inside a tokio runtime, timeouts and waits need that runtime's time driver.
    #[must_use = "a call does nothing until it is awaited"]
    pub struct Call<'g, A, F, E, C = ByResult> {
        #[pin]
        run: Run<'g, A, F, E>,
        classifier: C,
    }
}

impl<'g, A: Attempts> Call<'g, A, A::Future, A::Err> {
    #[inline]
    pub(crate) fn new(guard: GuardRef<'g>, attempts: A) -> Self {
        Self { run: Run::new(guard, attempts), classifier: ByResult }
    }

    /// Says what each attempt's result counts as, `Ok` results too.
    ///
    /// An `Ok` that is called a failure is recorded and retried like any other. If it is the last
    /// attempt, the caller still gets it.
    pub fn classify<C>(self, classifier: C) -> Call<'g, A, A::Future, A::Err, C>
    where
        C: FnMut(&Result<A::Ok, A::Err>) -> Outcome,
    {
        self.classified_by(classifier)
    }

    #[inline]
    pub(crate) fn classified_by<C>(self, classifier: C) -> Call<'g, A, A::Future, A::Err, C> {
        Call { run: self.run, classifier }
    }
}

impl<'g, A: Attempts, C: Classify<A::Ok, A::Err>> Call<'g, A, A::Future, A::Err, C> {
    /// Gives the call at most this long, waits and retries included. If the policy has a `deadline`
    /// too, the shorter holds. Unlike the policy's, this one also holds in shadow mode.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.run.limit_to(limit);
        self
    }

    /// Runs the call on this thread, for code that is not async. It needs no runtime.
    ///
    /// Waits for a limit or a retry block the thread, so do not use it on an async runtime's. Work
    /// that runs here cannot be cut short; [`Guard::call_blocking`](crate::Guard::call_blocking) can free its caller.
    pub fn wait(mut self) -> Result<A::Ok, Error<A::Err>> {
        self.run.use_own_timers();
        wait::block_on(self)
    }

    /// Answers for the call when it ends in an error, a refusal or a timeout. No guard limits the
    /// fallback itself.
    pub fn fallback<B, F>(self, fallback: B) -> WithFallback<Self, B, F>
    where
        B: FnOnce(Failed<A::Err>) -> F,
        F: Future<Output = Result<A::Ok, Error<A::Err>>>,
    {
        WithFallback::new(self, fallback)
    }

    #[inline]
    fn poll_call(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<A::Ok, Failed<A::Err>>> {
        let this = self.project();
        this.run.poll(this.classifier, cx)
    }
}

impl<A: Attempts, C: Classify<A::Ok, A::Err>> Future for Call<'_, A, A::Future, A::Err, C> {
    type Output = Result<A::Ok, Error<A::Err>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_call(cx).map_err(Failed::into_error)
    }
}

impl<A, F, E, C> fmt::Debug for Call<'_, A, F, E, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(self.run.guard()).finish()
    }
}
