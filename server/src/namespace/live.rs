//! A namespace's state in memory, and the passing on of what its fleet decides.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use fuseboard_core::fleet::{Fleet, Transition};
use fuseboard_core::link::{Position, Timeline};
use fuseboard_core::registry::Registry;
use fuseboard_core::{State, Time};
use tokio_util::sync::CancellationToken;

use super::NamespaceContext;
use crate::agents::{AgentSessions, Refusing};
use crate::alerts::Incidents;
use crate::clock::Clock;
use crate::policies::Published;
use crate::registry::Feeds;
use crate::states::{Action, EventLog, ForceRecords, Watchers};
use crate::store::stored::{Breaker, Meta};

pub(crate) struct NamespaceState {
    pub(crate) name: Arc<str>,
    pub(crate) clock: Clock,
    pub(crate) fleet: Fleet,
    pub(crate) published: Arc<Published>,
    pub(crate) forces: ForceRecords,
    meta: Meta,
    pub(crate) timeline: Timeline,
    pub(crate) agents: AgentSessions,
    pub(crate) refusing: Refusing,
    pub(crate) watchers: Watchers,
    pub(crate) alerts: Incidents,
    pub(crate) events: EventLog,
    pub(crate) registry: Registry,
    pub(crate) feeds: Feeds,
    /// Whether the log last said that self-preservation is on.
    preserving: bool,
    stopping: CancellationToken,
    /// The breakers that a restart would find open, once `unsaved` is written.
    open: HashSet<Arc<str>>,
    /// The latest record of each breaker that opened or closed since the last write.
    pub(super) unsaved: BTreeMap<Arc<str>, Option<Breaker>>,
    /// Whether a write of `unsaved` is on its way.
    pub(super) saving: bool,
    /// When the ticker means to wake.
    pub(super) ticks_at: Time,
}

impl NamespaceState {
    pub(super) fn new(context: &NamespaceContext, name: &str) -> Self {
        Self {
            name: name.into(),
            clock: context.clock,
            fleet: Fleet::new(context.meta.epoch, context.restarted_at),
            published: Arc::default(),
            forces: ForceRecords::default(),
            meta: context.meta.clone(),
            timeline: Timeline::default(),
            agents: AgentSessions::default(),
            refusing: Refusing::default(),
            watchers: Watchers::default(),
            alerts: Incidents::new(Arc::clone(&context.outbox)),
            events: EventLog::default(),
            registry: Registry::new(context.server.self_preservation),
            feeds: Feeds::default(),
            preserving: false,
            stopping: context.stopping.clone(),
            open: HashSet::new(),
            unsaved: BTreeMap::new(),
            saving: false,
            ticks_at: Time::ZERO,
        }
    }

    /// The state that agents get from this server.
    pub(crate) fn position(&self) -> Position {
        Position {
            store_id: self.meta.store_id.clone(),
            epoch: self.meta.epoch,
            revision: self.published.revision.number(),
            forces: self.forces.forces().0.len() as u32,
            changed_at: self.timeline.latest(),
        }
    }

    /// The timeline to store with the next change of policies or forces.
    pub(crate) fn extended_timeline(&self) -> Timeline {
        self.timeline.extended(super::timeline::unix_nanos())
    }

    /// The timeline to store with a state that every agent must take.
    pub(crate) fn restarted_timeline(&self) -> Timeline {
        let seen = self.refusing.positions().map(|held| held.changed_at);
        Timeline::restarted(super::timeline::unix_nanos(), seen.chain([self.timeline.latest()]))
    }

    /// Puts a revision into effect.
    pub(crate) fn publish(&mut self, published: Arc<Published>, now: Time) {
        self.fleet.set_policies(Arc::new(published.revision.set().clone()), now);
        let rules = published.revision.alerts().iter();
        self.alerts.monitor.set_rules(rules.map(|(name, rule)| (&**name, &*rule.value)), now);
        self.published = published;
        self.agents.policies_changed();
    }

    /// Puts `forces` into effect.
    pub(crate) fn forces_changed(&mut self, now: Time) {
        self.fleet.set_forces(self.forces.forces().clone(), now);
        self.agents.forces_changed();
    }

    /// Opens a breaker that is stored as open, unless its policy has gone since.
    pub(super) fn restore(&mut self, resource: &str, now: Time) {
        self.fleet.restore(resource, now);
        if self.fleet.status(resource, now).breaker == State::Closed {
            self.unsaved.insert(resource.into(), None);
        } else {
            self.open.insert(resource.into());
            self.alerts.monitor.set_open(resource, true, now);
        }
    }

    /// When the fleet, the alerts or the registry next have work.
    pub(super) fn next_tick(&self) -> Time {
        self.fleet.next_tick().min(self.alerts.monitor.next_tick()).min(self.registry.next_tick())
    }

    /// Does the work that is due.
    pub(super) fn tick(&mut self, now: Time) {
        self.fleet.tick(now);
        self.alerts.tick(now);
        self.registry.tick(now);
        let health = self.registry.health();
        let (namespace, late, instances) = (&*self.name, health.late, health.instances);
        match (std::mem::replace(&mut self.preserving, health.self_preservation), self.preserving) {
            (false, true) => tracing::warn!(namespace, late, instances, "self-preservation is on"),
            (true, false) => tracing::info!(namespace, late, instances, "self-preservation is off"),
            _ => {}
        }
    }

    /// Whether streams end because the server or the namespace is going, which says nothing of their agents.
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Whether forgetting the namespace would lose nothing.
    pub(super) fn is_vacant(&self) -> bool {
        self.published.revision.number() == 0
            && self.forces.is_empty()
            && self.refusing.is_empty()
            && self.events.is_empty()
            && self.registry.is_empty()
    }

    /// Passes on what the fleet has to tell. `action` is what an operator just did, if anything.
    pub(crate) fn propagate(&mut self, action: Option<&Action<'_>>) {
        self.fleet.drain_stale(|agent, resource| self.agents.verdict_changed(agent, resource));
        for (resource, from) in self.fleet.take_cut_offs() {
            self.alerts.monitor.set_cut_off(&resource, from, self.clock.now());
        }
        let transitions = self.fleet.take_transitions();
        transitions.iter().for_each(|transition| self.remember(transition));
        self.announce(&transitions, action);
    }

    fn remember(&mut self, Transition { resource, breaker, at, .. }: &Transition) {
        self.alerts.monitor.set_open(resource, *breaker != State::Closed, *at);
        if *breaker == State::Closed {
            if self.open.remove(resource) {
                self.unsaved.insert(Arc::clone(resource), None);
            }
        } else if self.open.insert(Arc::clone(resource)) {
            let record = Breaker { since: Some(self.clock.date(*at)) };
            self.unsaved.insert(Arc::clone(resource), Some(record));
        }
    }
}
