//! A namespace's events: each change of a resource's state goes to the server's log, to the stored
//! event log, and to watchers.

mod episodes;
mod log;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(crate) use episodes::Episode;
use episodes::Episodes;
use fuseboard_core::fleet::{self, Fleet, Transition, Trip};
use fuseboard_core::policy::PolicySet;
use fuseboard_core::{State, Time, name};
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::{self, Cause, RevisionInfo, StateEvent, ThrottleStatus, TripEvidence};
use log::{EventLog, concerns};
use tokio::sync::mpsc;
use tracing::field;

use crate::clock::Clock;
use crate::policies::PolicyState;
use crate::request::Author;
use crate::words::{enum_value, system_time};

/// How many revisions are kept to show beside events, and for how long one is worth showing.
pub(crate) const RECENT_REVISIONS: usize = 20;
const REVISION_SHOWN_FOR: Duration = Duration::from_hours(1);
/// How far a watcher may fall behind.
const QUEUED_EVENTS: usize = 1_024;

/// A force or a reset that an operator has just made.
pub(crate) struct Action<'a> {
    pub(crate) resource: &'a str,
    pub(crate) cause: Cause,
    pub(crate) author: &'a Author,
    /// The resource's state after it.
    pub(crate) state: v1::State,
    pub(crate) at: Time,
}

pub(crate) struct Events {
    namespace: Arc<str>,
    clock: Clock,
    pub(crate) log: EventLog,
    pub(crate) episodes: Episodes,
    /// The newest first.
    revisions: VecDeque<RevisionInfo>,
    /// When [`Self::catch_up`] is next due.
    catches_up_at: Time,
    /// Agents have had the time to reconnect, and to find again what they had found.
    is_settled: bool,
    /// The queue of each `Watch` stream, with the name that it watches.
    watchers: Vec<(Arc<str>, mpsc::Sender<Arc<StateEvent>>)>,
}

impl Events {
    pub(crate) fn new(namespace: Arc<str>, clock: Clock) -> Self {
        let (log, episodes, revisions, watchers) = Default::default();
        Self {
            namespace,
            clock,
            log,
            episodes,
            revisions,
            catches_up_at: Time::ZERO,
            is_settled: false,
            watchers,
        }
    }

    pub(crate) fn load(&mut self, records: BTreeMap<String, StateEvent>) {
        self.log = EventLog::load(records);
        for (number, event) in self.log.all() {
            self.episodes.observe(*number, event);
        }
    }

    pub(crate) fn add_revision(&mut self, revision: RevisionInfo) {
        self.revisions.push_front(revision);
        self.revisions.truncate(RECENT_REVISIONS);
    }

    /// The latest revision that touched a resource, if that was lately.
    pub(crate) fn last_change(&self, resource: &str) -> Option<RevisionInfo> {
        let latest = self.revisions.iter().find(|revision| revision.may_touch(resource))?;
        let age = system_time(latest.at)?.elapsed().unwrap_or_default();
        (age < REVISION_SHOWN_FOR).then(|| RevisionInfo { changes: Vec::new(), ..latest.clone() })
    }

    /// Ends the episodes whose end the fleet did not see: those of forces on names that nobody calls,
    /// and those that ended while the server was away. `is_settled` is false while agents may still
    /// be reconnecting.
    pub(crate) fn catch_up(
        &mut self,
        fleet: &Fleet,
        policies: &PolicyState,
        is_settled: bool,
        now: Time,
    ) {
        self.is_settled = is_settled;
        if now < self.catches_up_at {
            return;
        }
        self.catches_up_at = now + Duration::from_secs(1);
        let ended = self.episodes.not_closed().filter_map(|(name, episode)| {
            let state = fleet.state(name, now).into();
            let is_over =
                !episode.includes(state) && (is_settled || is_forced(episode.state.into()));
            is_over.then(|| (name.to_owned(), episode.state, state))
        });
        let mut events = Vec::new();
        for (resource, previous, state) in ended.collect::<Vec<_>>() {
            let ends = name::lineage(&resource)
                .filter_map(|name| system_time(policies.forces.record(name)?.until));
            let (cause, at) = match ends.filter(|end| *end <= SystemTime::now()).max() {
                Some(end) if is_forced(previous.into()) => (Cause::ForceExpired, end.into()),
                _ if !is_forced(previous.into()) && !is_forced(state.into()) => {
                    (Cause::EndedUnseen, self.clock.date(now))
                }
                // An operator's action above it, which has its own event.
                _ => {
                    self.episodes.skip_to(&resource, state, self.clock.date(now));
                    continue;
                }
            };
            let (state, previous, cause) = (state.into(), previous.into(), cause.into());
            events.push(StateEvent {
                resource,
                state,
                previous,
                cause,
                at: Some(at),
                ..StateEvent::default()
            });
        }
        events.sort_by_key(|event| system_time(event.at));
        events.into_iter().for_each(|event| self.push(event));
    }

    /// Logs the event and queues it for watchers. One whose queue is full is unsubscribed.
    fn push(&mut self, event: StateEvent) {
        let number = self.log.push(event.clone());
        self.episodes
            .observe(number, &event)
            .into_iter()
            .for_each(|number| self.log.remove(number));
        while let Some((number, oldest)) = self.log.trim() {
            self.episodes.forget(number, &oldest.resource);
        }
        let event = Arc::new(event);
        self.watchers.retain(|(prefix, queue)| {
            !concerns(&event, prefix) || queue.try_send(Arc::clone(&event)).is_ok()
        });
    }

    pub(crate) fn subscribe(&mut self, prefix: &Arc<str>) -> mpsc::Receiver<Arc<StateEvent>> {
        self.watchers.retain(|(_, queue)| !queue.is_closed());
        let (queue, events) = mpsc::channel(QUEUED_EVENTS);
        self.watchers.push((Arc::clone(prefix), queue));
        events
    }

    /// Makes an event of something that leaves the resource in this state.
    pub(crate) fn note(
        &mut self,
        resource: &str,
        state: v1::State,
        cause: Cause,
        detail: String,
        author: Option<&Author>,
        now: Time,
    ) {
        let Author { who, message } = author.cloned().unwrap_or_default();
        tracing::info!(
            namespace = &*self.namespace,
            resource,
            detail,
            "{}",
            cause_name(cause).replace('_', " ")
        );
        self.push(StateEvent {
            resource: resource.to_owned(),
            state: state.into(),
            previous: state.into(),
            at: Some(self.clock.date(now)),
            cause: cause.into(),
            detail,
            who,
            message,
            ..StateEvent::default()
        });
    }

    /// Makes an event of each visible change, and of an operator's action even if it changed nothing.
    pub(crate) fn announce(
        &mut self,
        transitions: &[Transition],
        action: Option<&Action<'_>>,
        policies: &PolicyState,
        notices: impl Fn(&str) -> Vec<String>,
    ) {
        let mut unannounced = action;
        for transition in transitions.iter().filter(|transition| transition.from != transition.to) {
            let Transition { resource, from, to, cause, at, findings, shadow, .. } = transition;
            unannounced.take_if(|action| *action.resource == **resource);
            let (namespace, resource) = (&*self.namespace, &**resource);
            let (previous, state) = (self.episodes.state(resource), v1::State::from(*to));
            let cause = match (action.map(|action| action.cause), cause) {
                // A force that a reset removes has not expired.
                (Some(Cause::Reset), _) => &fleet::Cause::Reset,
                // One force has given way to another.
                (None, fleet::Cause::Forced) if is_forced(*from) => &fleet::Cause::ForceEnded,
                // A new throttle first takes over its agents' limit, and only then sees their outage.
                (None, fleet::Cause::Overloaded(_))
                    if previous == v1::State::Open && !self.is_settled =>
                {
                    continue;
                }
                // Neither a first caller under a force, nor what is found again after a restart, is news.
                (None, _) if previous == state || *cause == fleet::Cause::Forced => {
                    self.episodes.skip_to(resource, state, self.clock.date(*at));
                    continue;
                }
                _ => cause,
            };
            let trip = if let fleet::Cause::Tripped(trip) = cause { Some(trip) } else { None };
            let by_throttle = matches!(
                wire_cause(cause),
                Cause::Overloaded | Cause::LimitLifted | Cause::Outage | Cause::OutageEnded
            );
            let throttle = by_throttle.then(|| ThrottleStatus::new(*findings, *shadow));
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
                symptom =
                    findings.filter(|_| by_throttle).and_then(|it| it.symptom).map(field::debug),
                capacity = throttle.and_then(|it| it.capacity).map(f64::round),
                demand = throttle.map(|it| it.demand.round()),
                "state changed"
            );
            let mut event = StateEvent {
                resource: resource.to_owned(),
                state: state.into(),
                previous: v1::State::from(*from).into(),
                at: Some(self.clock.date(*at)),
                cause: wire_cause(cause).into(),
                evidence: trip.map(|trip| evidence(trip, policies.revision().set(), resource)),
                throttle,
                notices: notices(resource),
                ..StateEvent::default()
            };
            if let Some(Action { author, .. }) = action {
                (event.who, event.message) = (author.who.clone(), author.message.clone());
            }
            match event.cause() {
                Cause::ProbesFailed => {
                    event.rounds = self.episodes.get(resource).map_or(0, |it| it.rounds) + 1
                }
                Cause::Tripped | Cause::Overloaded | Cause::Outage | Cause::PolicyChanged => {
                    event.change = self.last_change(resource)
                }
                _ => {}
            }
            self.push(event);
        }
        if let Some(&Action { resource, cause, author, state, at }) = unannounced {
            self.push(StateEvent {
                resource: resource.to_owned(),
                state: state.into(),
                previous: state.into(),
                at: Some(self.clock.date(at)),
                cause: cause.into(),
                who: author.who.clone(),
                message: author.message.clone(),
                ..StateEvent::default()
            });
        }
        if let Some(&Action { resource, cause, author: Author { who, message }, .. }) = action {
            let (namespace, done) =
                (&*self.namespace, if cause == Cause::Reset { "reset" } else { "forced" });
            tracing::info!(namespace, resource, who, why = message, "{done} by an operator");
        }
    }
}

fn is_forced(state: State) -> bool {
    matches!(state, State::ForcedOpen | State::Disabled)
}

fn cause_name(cause: Cause) -> String {
    enum_value(cause.as_str_name())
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
        fleet::Cause::Overloaded(_) => Cause::Overloaded,
        fleet::Cause::LimitLifted => Cause::LimitLifted,
        fleet::Cause::Outage => Cause::Outage,
        fleet::Cause::OutageEnded => Cause::OutageEnded,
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
        slow_call: rules.slow_call.map(duration),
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
            fleet::Cause::Overloaded(None),
            fleet::Cause::LimitLifted,
            fleet::Cause::Outage,
            fleet::Cause::OutageEnded,
        ] {
            let logged = format!("CAUSE_{}", cause.as_str().to_uppercase());
            assert_eq!(logged, wire_cause(&cause).as_str_name());
        }
    }
}
