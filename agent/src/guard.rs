//! The handle of one resource's guard. Core's [`machine::Guard`] decides, and this
//! adds the clock, the name, and a way out for its events.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fuseboard_core::breaker::Change;
use fuseboard_core::guard::{self as machine, Outcome, Permits};
use fuseboard_core::link::{Forced, GuardKind, OVERFLOW_RESOURCE, Report};
use fuseboard_core::{State, Time};

use crate::clock::{self, Clock};
use crate::copies::Labels;
use crate::error::Refusal;
use crate::events::{Event, Notifier};
use crate::runtime;

/// Guards the calls to one resource, under whatever policy covers it now. Cheap to clone.
#[derive(Clone)]
pub struct Guard(pub(crate) Arc<Shared>);

/// Aligned, so that cloning a guard does not disturb what every call reads.
#[repr(align(64))]
pub(crate) struct Shared {
    core: machine::Guard,
    clock: Clock,
    name: Arc<str>,
    labels: Labels,
    notifier: Arc<Notifier>,
    warned_uncovered: AtomicBool,
    /// Its counts since it was made. Its latencies are those since they were last published.
    #[cfg(feature = "metrics")]
    pub(crate) totals: parking_lot::Mutex<fuseboard_core::link::Traffic>,
}

impl Shared {
    pub(crate) fn new(name: Arc<str>, clock: Clock, notifier: Arc<Notifier>) -> Self {
        Self {
            core: machine::Guard::new(clock::threads(), fastrand::u64(..)),
            clock,
            labels: Labels::new(&name),
            warned_uncovered: (&*name == OVERFLOW_RESOURCE).into(),
            name,
            notifier,
            #[cfg(feature = "metrics")]
            totals: Default::default(),
        }
    }

    pub(crate) fn add_to_totals(&self, _report: &Report) {
        #[cfg(feature = "metrics")]
        self.totals.lock().merge(&_report.traffic);
    }
}

impl AsRef<machine::Guard> for Shared {
    fn as_ref(&self) -> &machine::Guard {
        &self.core
    }
}

impl Guard {
    /// The resource's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The state of the breaker or the throttle. A breaker that its own calls opened stays open until a call probes.
    pub fn state(&self) -> State {
        runtime::restart_if_forked();
        let state = self.core().state(self.now());
        self.publish_events();
        state
    }

    /// Whether a fleet limit is running without the server: on its last share, on a guess or,
    /// if it is strict, on nothing. False for a guard with no such limit.
    pub fn is_degraded(&self) -> bool {
        runtime::restart_if_forked();
        self.core().is_degraded(self.0.notifier.is_connected(), self.now())
    }

    /// Forces the breaker in this process, whatever the server says, or with `None` stops.
    pub fn set_override(&self, state: Option<Forced>) {
        self.core().set_override(state, self.now());
        self.publish_events();
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> &machine::Guard {
        &self.0.core
    }

    #[inline(always)]
    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.0.clock.now()
    }

    pub(crate) fn shared_name(&self) -> Arc<str> {
        Arc::clone(&self.0.name)
    }

    #[inline(always)]
    pub(crate) fn refusal(&self, machine::Refusal { by, refused }: machine::Refusal) -> Refusal {
        Refusal { resource: self.0.labels.take(), guard: by, refused }
    }

    #[inline(always)]
    pub(crate) fn finish(&self, permits: Permits, outcome: Outcome<'_>) {
        self.core().finish(permits, outcome, self.clock());
        self.publish_events();
    }

    pub(crate) fn take_report(&self) -> Option<Report> {
        let report = self.core().take_report(self.now());
        self.publish_events();
        report.inspect(|report| self.0.add_to_totals(report))
    }

    /// Passes on what the state machine has to tell. Call it after each use of that, with no lock held.
    #[inline(always)]
    pub(crate) fn publish_events(&self) {
        if self.core().has_events() {
            self.publish();
        }
    }

    #[cold]
    fn publish(&self) {
        let notifier = &self.0.notifier;
        // This lock keeps the events of two threads in order. The log is written after it.
        let mut urgent = notifier.urgent.lock();
        let events = self.core().take_events();
        for &Change { from, to, by, .. } in &events.changes {
            notifier.send(Event::StateChanged { resource: self.shared_name(), from, to, by });
        }
        if events.report_soon {
            urgent.insert(self.shared_name());
            notifier.report_soon.notify_one();
        }
        drop(urgent);
        for Change { from, to, by, .. } in events.changes {
            let resource = self.name();
            let rules = self.core().rules();
            let (guard, kind) = match rules.throttle {
                Some(_) => ("throttle", GuardKind::Throttle),
                None => ("breaker", GuardKind::Breaker),
            };
            let is_shadowed = to != State::ForcedOpen && rules.is_shadowed(kind);
            drop(rules);
            let does = match (to, is_shadowed) {
                (State::Open | State::ForcedOpen, false) => "refuses",
                (State::Open, true) => "would refuse",
                (State::Throttled, false) => "limits",
                (State::Throttled, true) => "would limit",
                _ => {
                    tracing::info!(resource, %from, %to, ?by, "the {guard} changed its state");
                    continue;
                }
            };
            tracing::warn!(resource, %from, %to, ?by, "the {guard} {does} calls");
        }
    }

    pub(crate) fn warn_if_uncovered(&self) {
        if !self.core().rules().covered && !self.0.warned_uncovered.swap(true, Ordering::Relaxed) {
            let resource = self.name();
            tracing::warn!(
                resource,
                "no policy covers this resource, so only a force can stop its calls"
            );
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.name()).finish()
    }
}
