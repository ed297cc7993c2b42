//! Transitions as events, for the log and for watchers.

use fuseboard_core::Time;
use fuseboard_core::fleet::{self, Transition, Trip};
use fuseboard_core::policy::PolicySet;
use fuseboard_proto::v1::{self, Cause, StateEvent, TripEvidence};

use crate::namespace::NamespaceState;
use crate::request::Author;

/// A force or a reset that an operator has just made.
pub(crate) struct Action<'a> {
    pub(super) resource: &'a str,
    pub(super) cause: Cause,
    pub(super) author: &'a Author,
    /// The resource's state after it.
    pub(super) state: v1::State,
    pub(super) at: Time,
}

impl NamespaceState {
    fn tell(&mut self, event: StateEvent) {
        self.events.push(event.clone());
        self.watchers.send(event);
    }

    /// Tells of each visible change, and of an operator's action even if it changed nothing.
    pub(crate) fn announce(&mut self, transitions: &[Transition], action: Option<&Action<'_>>) {
        let mut unannounced = action;
        for transition in transitions.iter().filter(|transition| transition.from != transition.to) {
            let Transition { resource, from, to, cause, at, .. } = transition;
            unannounced.take_if(|action| *action.resource == **resource);
            let (namespace, resource) = (&*self.name, &**resource);
            // A force that a reset removes has not expired.
            let reset = action.is_some_and(|action| action.cause == Cause::Reset);
            let cause = if reset { &fleet::Cause::Reset } else { cause };
            let trip = if let fleet::Cause::Tripped(trip) = cause { Some(trip) } else { None };
            tracing::info!(
                namespace,
                resource,
                from = from.as_str(),
                to = to.as_str(),
                cause = cause.as_str(),
                calls = trip.map(|trip| trip.window.calls),
                failures = trip.map(|trip| trip.window.failures),
                suffering = trip.map(|trip| trip.suffering),
                callers = trip.map(|trip| trip.callers),
                "state changed"
            );
            let mut event = StateEvent {
                resource: resource.to_owned(),
                state: v1::State::from(*to).into(),
                previous: v1::State::from(*from).into(),
                at: Some(self.clock.date(*at)),
                cause: wire_cause(cause).into(),
                evidence: trip.map(|trip| evidence(trip, self.published.revision.set(), resource)),
                ..StateEvent::default()
            };
            if let Some(Action { author, .. }) = action {
                (event.who, event.message) = (author.who.clone(), author.message.clone());
            } else if *cause == fleet::Cause::Forced
                && let Some((name, _)) = self.forces.forces().ruling(resource, *at)
                && let Some(record) = self.forces.record(name)
            {
                (event.who, event.message) = (record.who.clone(), record.message.clone());
            }
            self.tell(event);
        }
        if let Some(&Action { resource, cause, author, state, at }) = unannounced {
            self.tell(StateEvent {
                resource: resource.to_owned(),
                state: state.into(),
                previous: state.into(),
                at: Some(self.clock.date(at)),
                cause: cause.into(),
                evidence: None,
                who: author.who.clone(),
                message: author.message.clone(),
            });
        }
        if let Some(&Action { resource, cause, author: Author { who, message }, .. }) = action {
            let (namespace, done) =
                (&*self.name, if cause == Cause::Reset { "reset" } else { "forced" });
            tracing::info!(namespace, resource, who, why = message, "{done} by an operator");
        }
    }
}

fn wire_cause(cause: &fleet::Cause) -> Cause {
    match cause {
        fleet::Cause::Tripped(_) => Cause::Tripped,
        fleet::Cause::WaitEnded => Cause::WaitEnded,
        fleet::Cause::ProbesFailed(_) => Cause::ProbesFailed,
        fleet::Cause::ProbesSucceeded(_) => Cause::ProbesSucceeded,
        fleet::Cause::Reset => Cause::Reset,
        fleet::Cause::Forced => Cause::Forced,
        fleet::Cause::ForceEnded => Cause::ForceExpired,
        fleet::Cause::BreakerRemoved => Cause::PolicyChanged,
        fleet::Cause::Unused => Cause::Unused,
        _ => Cause::Unspecified,
    }
}

fn evidence(trip: &Trip, policies: &PolicySet, resource: &str) -> TripEvidence {
    let rules = policies.resolve(resource).breaker.unwrap_or_default();
    TripEvidence {
        window: Some(trip.window.into()),
        callers: trip.callers as u32,
        suffering: trip.suffering as u32,
        failure_rate: rules.failure_rate,
        slow_call_rate: rules.slow_call_rate,
        quorum: rules.quorum,
        by_slow_calls: trip.by_slow_calls,
    }
}

#[cfg(test)]
mod tests {
    use fuseboard_core::link::Counts;

    use super::*;

    #[test]
    fn the_log_spells_a_cause_as_the_api_does() {
        for cause in [
            fleet::Cause::WaitEnded,
            fleet::Cause::ProbesFailed(Counts::default()),
            fleet::Cause::ProbesSucceeded(Counts::default()),
            fleet::Cause::Reset,
            fleet::Cause::Forced,
            fleet::Cause::ForceEnded,
            fleet::Cause::BreakerRemoved,
            fleet::Cause::Unused,
        ] {
            let logged = format!("CAUSE_{}", cause.as_str().to_uppercase());
            assert_eq!(logged, wire_cause(&cause).as_str_name());
        }
    }
}
