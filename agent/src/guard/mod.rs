//! The guard of one resource: all that a call needs, with no lookup and no link to wait for.

mod admission;
mod copies;
mod label;
mod permit;
mod signals;
mod timing;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use fuseboard_core::breaker::Circuit;
use fuseboard_core::bulkhead::Bulkhead;
use fuseboard_core::link::{Forced, Report};
use fuseboard_core::policy::{Mode, Resolved};
use fuseboard_core::retry::{self, Advice, Failure, Next};
use fuseboard_core::share::Allowances;
use fuseboard_core::{State, Time};

pub(crate) use admission::{Admission, Pass, Patience, Waiting};
#[cfg(feature = "tower")]
pub(crate) use copies::Copies;
pub(crate) use copies::GuardRef;
pub(crate) use label::Label;
use label::Labels;
pub use permit::Permit;
use signals::Signaller;
pub(crate) use signals::Signals;
pub(crate) use timing::Limit;
use timing::Timing;

use crate::call::{Blocking, BlockingAttempt, Call, Once, Repeatable};
use crate::clock::{self, Clock};
use crate::error::{Name, Refusal};

/// Guards the calls to one resource, under whatever policy covers it now. Cheap to clone.
#[derive(Clone)]
pub struct Guard(Arc<Shared>);

/// Aligned, so that cloning a guard does not disturb what every call reads.
#[repr(align(64))]
struct Shared {
    circuit: Circuit<Signaller>,
    allowances: Allowances,
    bulkhead: Bulkhead,
    shadow: AtomicBool,
    /// Whether `rules` has a rate limit or a bulkhead.
    limited: AtomicBool,
    timing: Timing,
    labels: Labels,
    clock: Clock,
    rules: ArcSwap<Resolved>,
    warned_uncovered: AtomicBool,
    #[cfg(feature = "metrics")]
    totals: crate::figures::Totals,
}

impl Guard {
    /// Guards a future, which runs at most once whatever the policy says.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), fuseboard_agent::SetupError> {
    /// use fuseboard_agent::{Agent, Error};
    ///
    /// let payments = Agent::local("policies: { payments: { timeout: 2s } }")?.guard("payments")?;
    /// let hung = std::future::pending::<std::io::Result<()>>();
    /// assert!(matches!(payments.call(hung).await, Err(Error::Timeout(_))));
    /// # Ok(()) }
    /// ```
    pub fn call<F, T, E>(&self, future: F) -> Call<'_, Once<F>, F, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        Call::new(GuardRef::Borrowed(self), Once(Some(future)))
    }

    /// Guards a call that is safe to repeat. `attempt` is called once for each attempt that the
    /// policy makes.
    pub fn call_repeatable<M, F, T, E>(&self, attempt: M) -> Call<'_, Repeatable<M>, F, E>
    where
        M: FnMut() -> F,
        F: Future<Output = Result<T, E>>,
    {
        Call::new(GuardRef::Borrowed(self), Repeatable(attempt))
    }

    /// Guards blocking work, which runs at most once, on a thread of the agent's.
    ///
    /// A timeout frees the caller at once, while the work keeps its bulkhead slot until it really
    /// ends. So a resource that hangs holds at most `max_concurrent` threads (512 without a
    /// bulkhead), and none of the service's own. A panic in the work resumes in the caller.
    pub fn call_blocking<W, T, E>(
        &self,
        work: W,
    ) -> Call<'_, Blocking<W>, BlockingAttempt<Result<T, E>>, E>
    where
        W: FnOnce() -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        Call::new(GuardRef::Borrowed(self), Blocking::once(work))
    }

    /// Like [`Self::call_blocking`], for work that is safe to repeat. Each attempt runs a clone.
    pub fn call_blocking_repeatable<W, T, E>(
        &self,
        work: W,
    ) -> Call<'_, Blocking<W>, BlockingAttempt<Result<T, E>>, E>
    where
        W: FnOnce() -> Result<T, E> + Clone + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        Call::new(GuardRef::Borrowed(self), Blocking::repeatable(work))
    }

    /// Asks for one attempt without waiting, from any kind of code. Nothing times it out or
    /// repeats it.
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<Permit<'_>, Refusal> {
        Ok(Permit::new(self, self.try_enter()?))
    }

    /// The resource's name.
    pub fn name(&self) -> &str {
        self.shared_name()
    }

    /// The breaker's state. One that is open on its own word stays so until a call probes.
    pub fn state(&self) -> State {
        self.circuit().state(self.now())
    }

    /// Whether a fleet rate limit is running without the server's word: on its last share, on a
    /// tenth of the limit or, if it is strict, on nothing. False for a guard with no such limit.
    pub fn is_degraded(&self) -> bool {
        let connected = self.circuit().observer().signals.is_connected();
        self.allowances().is_degraded(connected, self.now())
    }

    /// Forces the breaker in this process, over any word of the server, or with `None` stops.
    pub fn set_override(&self, state: Option<Forced>) {
        self.circuit().set_override(state, self.now());
    }

    pub(crate) fn new(resource: Name, clock: Clock, signals: Arc<Signals>) -> Self {
        let labels = Labels::new(&resource);
        let circuit =
            Circuit::new(Signaller { resource, signals }, clock::lanes(), fastrand::u64(..));
        Self(Arc::new(Shared {
            circuit,
            allowances: Allowances::new(),
            bulkhead: Bulkhead::default(),
            shadow: false.into(),
            limited: false.into(),
            timing: Timing::default(),
            labels,
            clock,
            rules: ArcSwap::default(),
            warned_uncovered: false.into(),
            #[cfg(feature = "metrics")]
            totals: Default::default(),
        }))
    }

    pub(crate) fn configure(&self, rules: Resolved, now: Time) {
        if **self.rules() != rules {
            self.circuit().configure(&rules, now);
            self.0.allowances.configure(&rules, now);
            self.0.bulkhead.configure(rules.bulkhead);
            self.0.shadow.store(rules.mode == Mode::Shadow, Ordering::Relaxed);
            let limited = rules.rate_limit.is_some() || rules.bulkhead.is_some();
            self.0.timing.configure(&rules);
            self.0.rules.store(Arc::new(rules));
            self.0.limited.store(limited, Ordering::Relaxed);
        }
    }

    pub(crate) fn warn_uncovered(&self) {
        if !self.0.warned_uncovered.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                resource = self.name(),
                "no policy covers this resource, so all its calls go through"
            );
        }
    }

    /// What follows a failed attempt. A wait has already been paid for from the budget.
    pub(crate) fn next_attempt(
        &self,
        class: &str,
        advice: Advice,
        attempts: u32,
        deadline: Time,
    ) -> Next {
        let now = self.now();
        let time_left = (deadline != Time::NEVER).then(|| deadline.since(now));
        let failure = Failure { class, advice, attempts, time_left };
        retry::next(&self.rules(), failure, fastrand::f64(), || self.allowances().take_repeat(now))
    }

    #[inline]
    pub(crate) fn allowances(&self) -> &Allowances {
        &self.0.allowances
    }

    #[inline]
    pub(crate) fn is_shadow(&self) -> bool {
        self.0.shadow.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub(crate) fn take_report(&self) -> Option<Report> {
        let now = self.now();
        let report = self.circuit().take_report_with(self.allowances().take_usage(now), now)?;
        #[cfg(feature = "metrics")]
        self.0.totals.add(&report.traffic);
        Some(report)
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn totals(&self) -> &crate::figures::Totals {
        &self.0.totals
    }

    pub(crate) fn shared_name(&self) -> &Name {
        &self.circuit().observer().resource
    }

    #[inline]
    pub(crate) fn circuit(&self) -> &Circuit<Signaller> {
        &self.0.circuit
    }

    #[inline]
    pub(crate) fn rules(&self) -> arc_swap::Guard<Arc<Resolved>> {
        self.0.rules.load()
    }

    #[inline]
    pub(crate) fn timing(&self) -> &Timing {
        &self.0.timing
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.0.clock.now()
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.name()).finish()
    }
}
