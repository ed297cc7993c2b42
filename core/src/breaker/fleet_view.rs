//! What one agent knows of the fleet's breaker, and how many of its probes it has started.

use super::local::Decision;
use crate::link::{Generation, Phase, Verdict};
use crate::{State, Time};

#[derive(Debug, Default)]
pub(super) struct FleetView {
    pub(super) generation: Generation,
    pub(super) pooled: bool,
    reset_at: u64,
    state: FleetState,
    /// Probes started in this generation, on this stream.
    probes_started: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum FleetState {
    #[default]
    Closed,
    Open {
        retry_at: Time,
        lapses: Time,
    },
    HalfOpen {
        granted: u32,
        lapses: Time,
    },
    /// The fleet was open or half-open when the server fell silent.
    Lapsed,
}

impl FleetView {
    /// Takes a verdict. Returns whether it brings an operator's reset.
    pub(super) fn hear(&mut self, verdict: Verdict, now: Time) -> bool {
        let known =
            if verdict.generation.epoch == self.generation.epoch { self.reset_at } else { 0 };
        if verdict.generation != self.generation {
            self.probes_started = 0;
        }
        (self.generation, self.reset_at) = (verdict.generation, verdict.reset_at);
        self.pooled = verdict.pooled;
        self.state = match verdict.phase {
            Phase::Closed | Phase::Ramping { .. } => FleetState::Closed,
            Phase::Open { retry_after, lifetime } => {
                FleetState::Open { retry_at: now + retry_after, lapses: now + lifetime }
            }
            Phase::HalfOpen { leases, lifetime } => {
                FleetState::HalfOpen { granted: leases, lapses: now + lifetime }
            }
        };
        verdict.reset_at > known
    }

    /// Probes are granted to a stream: the server ended the old ones when it lost this agent.
    pub(super) fn forget_probes(&mut self) {
        self.probes_started = 0;
        if let FleetState::HalfOpen { granted, .. } = &mut self.state {
            *granted = 0;
        }
    }

    /// Drops the last verdict, as if it had said that the fleet is closed.
    pub(super) fn forget_verdict(&mut self) {
        self.state = FleetState::Closed;
    }

    /// Whether the last verdict was that the fleet is closed.
    pub(super) fn is_closed(&self) -> bool {
        self.state == FleetState::Closed
    }

    /// The fleet's state, while it overrules the local breaker.
    pub(super) fn overruling(&self) -> Option<State> {
        match self.state {
            FleetState::Open { .. } => Some(State::Open),
            FleetState::HalfOpen { .. } => Some(State::HalfOpen),
            FleetState::Closed | FleetState::Lapsed => None,
        }
    }

    /// What the fleet decides for calls, and when that lapses.
    pub(super) fn decision(&self) -> Option<(Decision, Time)> {
        match self.state {
            FleetState::Open { retry_at, lapses } => Some((Decision::Refuse { retry_at }, lapses)),
            FleetState::HalfOpen { granted, lapses } if self.probes_started < granted => {
                Some((Decision::PerCall, lapses))
            }
            FleetState::HalfOpen { lapses, .. } => Some((Decision::REFUSE, lapses)),
            FleetState::Closed | FleetState::Lapsed => None,
        }
    }

    pub(super) fn start_probe(&mut self) {
        self.probes_started += 1;
    }

    /// Drops a verdict that was not renewed in time, and says when it lapsed.
    pub(super) fn lapse(&mut self, now: Time) -> Option<Time> {
        let (_, lapses) = self.decision().filter(|&(_, lapses)| lapses <= now)?;
        self.state = FleetState::Lapsed;
        Some(lapses)
    }
}
