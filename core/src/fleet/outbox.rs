//! What the fleet has to tell: transitions for watchers and the store, fresh verdicts for agents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::AgentId;
use super::callers::Callers;
use crate::link::Counts;
use crate::policy::BreakerRules;
use crate::{State, Time};

/// A change in a resource's state.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Transition {
    /// The resource.
    pub resource: Arc<str>,
    /// When it changed.
    pub at: Time,
    /// The state before, forces included.
    pub from: State,
    /// The state after, forces included. It equals `from` if the breaker closed under a force.
    pub to: State,
    /// The fleet breaker beneath any force: what to store, and to restore unless it is closed.
    pub breaker: State,
    /// Why it changed.
    pub cause: Cause,
}

/// Why a resource changed its state.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Cause {
    /// A quorum of callers suffered, and the pooled window agreed.
    Tripped(Trip),
    /// The open wait ended.
    WaitEnded,
    /// A round of probes failed, with these results.
    ProbesFailed(Counts),
    /// A round of probes passed, with these results.
    ProbesSucceeded(Counts),
    /// It was open or half-open when the previous server stopped.
    Restored,
    /// An operator reset it.
    Reset,
    /// A force began to rule it.
    Forced,
    /// Its force expired or was removed.
    ForceEnded,
    /// The policy no longer gives it a fleet breaker.
    BreakerRemoved,
    /// No agent has had a guard for it for [`CALLER_MEMORY`](super::CALLER_MEMORY).
    Unused,
}

impl Cause {
    /// The cause as logs and commands spell it.
    pub const fn as_str(&self) -> &'static str {
        match self {
            Self::Tripped(_) => "tripped",
            Self::WaitEnded => "wait_ended",
            Self::ProbesFailed(_) => "probes_failed",
            Self::ProbesSucceeded(_) => "probes_succeeded",
            Self::Restored => "restored",
            Self::Reset => "reset",
            Self::Forced => "forced",
            Self::ForceEnded => "force_expired",
            Self::BreakerRemoved => "policy_changed",
            Self::Unused => "unused",
        }
    }
}

/// The evidence on which a fleet breaker opened.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trip {
    /// The pooled window.
    pub window: Counts,
    /// True if slow calls passed their threshold, and failures did not.
    pub by_slow_calls: bool,
    /// The policy's threshold that was passed, in percent.
    pub threshold: f64,
    /// The callers that suffered.
    pub suffering: usize,
    /// All callers that follow the fleet.
    pub callers: usize,
}

impl Trip {
    /// The evidence, if it is enough to open the breaker.
    pub(super) fn judge(rules: &BreakerRules, window: Counts, callers: &Callers) -> Option<Self> {
        let (cut_off, suffering, callers) =
            (callers.cut_off(), callers.suffering(), callers.voters());
        let quorum = |some: usize| some >= 2 && 100.0 * some as f64 > rules.quorum * callers as f64;
        if !quorum(suffering) || window.calls < rules.window_minimum().max(1) {
            return None;
        }
        let passes = |bad: u64, percent| {
            bad as f64 / window.calls as f64 >= bar(percent, window.calls, quorum(cut_off))
        };
        let (by_slow_calls, threshold) = if passes(window.failures, rules.failure_rate) {
            (false, rules.failure_rate)
        } else if passes(window.slow, rules.slow_call_rate) {
            (true, rules.slow_call_rate)
        } else {
            return None;
        };
        Some(Self { window, by_slow_calls, threshold, suffering, callers })
    }
}

/// The share of bad `calls` that trips a threshold of so many percent.
///
/// The window is judged at every report, so chance alone would soon touch the threshold. But once a
/// quorum is `cut_off` by its own breakers, it sends nothing that could lift the window past it.
pub(super) fn bar(percent: f64, calls: u64, cut_off: bool) -> f64 {
    let p = percent / 100.0;
    if cut_off { p } else { (p + 2.0 * (p * (1.0 - p) / calls as f64).sqrt()).min(1.0) }
}

/// What has not been passed on yet, and the counter that orders it all.
#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// The latest generation of any resource, so that none repeats after being forgotten.
    pub(super) counter: u64,
    pub(super) transitions: Vec<Transition>,
    /// See [`Fleet::take_cut_offs`](super::Fleet::take_cut_offs).
    pub(super) cut_offs: BTreeMap<Arc<str>, Option<Time>>,
    /// Resources whose verdict is stale for every agent.
    pub(super) for_all: BTreeSet<Arc<str>>,
    pub(super) for_one: BTreeSet<(AgentId, Arc<str>)>,
}
