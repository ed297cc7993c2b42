//! A namespace's connected agents, and what each has yet to hear.
//!
//! Nothing is queued for an agent. A change marks it as behind, and its message is made from the
//! latest state when its connection can take one. So a slow agent costs a few flags and one name
//! for each of its guards.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use fuseboard_core::fleet::AgentId;
use fuseboard_core::link::{MIN_REPORT_GAP, Position, Response};
use fuseboard_core::policy::keys;
use fuseboard_core::registry::WatcherId;
use fuseboard_core::{Time, name};
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::{
    self, Ack, AgentInfo, Hello, RegistryRequest, RegistryUpdate, ServerMessage, Welcome,
};
use tokio::sync::oneshot;
use tonic::Status;

use super::gap::report_gap;
use super::outbound::Update;
use super::{list, refusing};
use crate::access::Caller;
use crate::namespace::NamespaceState;
use crate::request::MAX_MESSAGE_BYTES;

pub(crate) struct AgentSessions {
    sessions: HashMap<AgentId, Session>,
    /// By their keys in the list of agents.
    ordered: BTreeMap<String, AgentId>,
    by_process: HashMap<u64, AgentId>,
    last_id: u64,
    gap: Duration,
    servers: Arc<[String]>,
    /// Streams to wake once the namespace's lock is released.
    wakers: Vec<Waker>,
}

pub(super) struct Session {
    pub(super) info: AgentInfo,
    /// The policy keys that it is too old to obey.
    pub(super) unknown_keys: Vec<&'static str>,
    /// What it holds from another store, and keeps for as long as this one has no revision.
    pub(super) kept: Option<Box<Position>>,
    process_id: u64,
    connection: u64,
    /// Dropping it tells the stream that it was replaced.
    _current: oneshot::Sender<()>,
    /// Present while the stream waits for news.
    waker: Option<Waker>,
    /// The last revision sent, and what became of it.
    sent: u64,
    ack: AckState,
    stale_verdicts: HashSet<Arc<str>>,
    stale_forces: bool,
    stale_gap: bool,
    stale_servers: bool,
    /// Present once it has used the registry: its place there, and the answers that it is owed.
    registry: Option<Box<(WatcherId, RegistryUpdate)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum AckState {
    /// No other revision goes out meanwhile: a difference to one that is refused would be wrong.
    Awaited,
    Accepted,
    Refused,
}

impl Default for AgentSessions {
    fn default() -> Self {
        let (sessions, ordered, by_process, servers, wakers) = Default::default();
        Self { sessions, ordered, by_process, last_id: 0, gap: MIN_REPORT_GAP, servers, wakers }
    }
}

impl AgentSessions {
    /// The agents in the order of their list, each with its key there.
    pub(super) fn after(
        &self,
        key: Bound<&str>,
    ) -> impl Iterator<Item = (&String, AgentId, &Session)> + use<'_> {
        let keys = self.ordered.range::<str, _>((key, Bound::Unbounded));
        keys.filter_map(|(key, id)| Some((key, *id, self.sessions.get(id)?)))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sessions.is_empty()
    }

    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.wakers)
    }

    pub(crate) fn policies_changed(&mut self) {
        self.mark_all(|_| {});
    }

    pub(crate) fn forces_changed(&mut self) {
        self.mark_all(|session| session.stale_forces = true);
    }

    pub(crate) fn verdict_changed(&mut self, agent: AgentId, resource: &Arc<str>) {
        if let Some(session) = self.sessions.get_mut(&agent) {
            session.stale_verdicts.insert(Arc::clone(resource));
            self.wakers.extend(session.waker.take());
        }
    }

    /// Sets the gap between reports from the number of agents on the whole server.
    pub(crate) fn follow_load(&mut self, agents: usize) {
        let gap = report_gap(self.gap, agents);
        if std::mem::replace(&mut self.gap, gap) != gap {
            self.mark_all(|session| session.stale_gap = true);
        }
    }

    pub(crate) fn follow_servers(&mut self, servers: &Arc<[String]>) {
        if self.servers != *servers {
            self.servers = Arc::clone(servers);
            self.mark_all(|session| session.stale_servers = true);
        }
    }

    fn mark_all(&mut self, mark: impl Fn(&mut Session)) {
        for session in self.sessions.values_mut() {
            mark(session);
            self.wakers.extend(session.waker.take());
        }
    }
}

impl NamespaceState {
    /// Adds an agent in place of its process's older stream, and returns its snapshot.
    pub(super) fn connect(
        &mut self,
        hello: &Hello,
        current: oneshot::Sender<()>,
        now: Time,
    ) -> Result<(AgentId, Update), Status> {
        if let Some(&other) = self.agents.by_process.get(&hello.process_id) {
            if self
                .agents
                .sessions
                .get(&other)
                .is_some_and(|session| session.connection > hello.connection)
            {
                return Err(super::inbound::replaced());
            }
            self.disconnect(other, now);
        }
        let mut info = AgentInfo {
            service: hello.service.clone(),
            instance: hello.instance.clone(),
            version: hello.version.clone(),
            ..AgentInfo::default()
        };
        let (held, position) = (hello.held.clone().map(Position::from), self.position());
        let response =
            held.as_ref().map_or(Response::Follow, |held| self.timeline.response(held, &position));
        let refusing_key = list::key(Response::Refuse, &info, hello.process_id);
        if let Some(held) = held.as_ref().filter(|_| response == Response::Refuse) {
            let why = refusing::reason(held, &position);
            if self.refusing.add(refusing_key, info, held.clone(), now) {
                let (namespace, Hello { service, instance, .. }) = (&*self.name, hello);
                tracing::warn!(namespace, service, instance, why, "an agent refuses this server");
            }
            return Err(Status::failed_precondition(format!("{why}; see `fuseboard status`")));
        }
        self.refusing.0.remove(&refusing_key);
        let welcome = Welcome {
            replaced: held.as_ref().is_some_and(|held| held.changed_at < self.timeline.start()),
            store_id: position.store_id,
            epoch: position.epoch,
        };

        self.agents.last_id += 1;
        let id = AgentId(self.agents.last_id);
        self.fleet.connect(id, &hello.service, &hello.instance, now);
        hello.resources.iter().for_each(|resource| self.fleet.name(id, resource, now));

        info.connected_at = Some(self.clock.date(now));
        self.agents.ordered.insert(list::key(Response::Follow, &info, id.0), id);
        let session = Session {
            info,
            unknown_keys: keys::unknown_to(&hello.capabilities),
            kept: held.filter(|_| response == Response::Keep).map(Box::new),
            process_id: hello.process_id,
            connection: hello.connection,
            _current: current,
            waker: None,
            sent: self.published.revision.number(),
            ack: AckState::Awaited,
            stale_verdicts: HashSet::new(),
            stale_forces: false,
            stale_gap: false,
            stale_servers: false,
            registry: None,
        };
        self.agents.sessions.insert(id, session);
        // Clients that leave the id out are not one process.
        self.agents.by_process.extend((hello.process_id != 0).then_some((hello.process_id, id)));

        let verdicts = self.fleet.snapshot(id, now).into_iter();
        let message = ServerMessage {
            welcome: Some(welcome),
            changed_at: position.changed_at,
            forces: Some(v1::ForceList::new(self.forces.forces(), now)),
            verdicts: verdicts
                .map(|(name, verdict)| v1::Verdict::new(name.to_string(), verdict))
                .collect(),
            report_gap: Some(duration(self.agents.gap)),
            servers: self.agents.servers.to_vec(),
            ..ServerMessage::default()
        };
        Ok((
            id,
            Update { policies: Some((Arc::clone(&self.published), None)), message, news: None },
        ))
    }

    pub(super) fn disconnect(&mut self, id: AgentId, now: Time) {
        if let Some(session) = self.agents.sessions.remove(&id) {
            self.agents.by_process.remove(&session.process_id);
            self.agents.ordered.remove(&list::key(Response::Follow, &session.info, id.0));
            self.fleet.disconnect(id, now);
            if let Some(registry) = session.registry {
                let broke = !self.is_stopping();
                self.registry.disconnect(id, broke, now);
                self.end_feed(registry.0);
            }
        }
    }

    pub(super) fn use_registry(
        &mut self,
        id: AgentId,
        caller: &Caller,
        request: RegistryRequest,
        now: Time,
    ) {
        let Some(mut session) = self.agents.sessions.remove(&id) else { return };
        let first = session.registry.is_none();
        let new = || Box::new((self.feeds.next_id(), RegistryUpdate::default()));
        let (watcher, answers) = &mut **session.registry.get_or_insert_with(new);
        self.serve_registry((id, *watcher), caller, request, answers, now);
        if first || *answers != RegistryUpdate::default() {
            self.agents.wakers.extend(session.waker.take());
        }
        self.agents.sessions.insert(id, session);
    }

    /// Takes an agent's answer to the revision that it was last sent.
    pub(super) fn acknowledge(&mut self, id: AgentId, Ack { revision, refusal }: Ack) {
        let session = self.agents.sessions.get_mut(&id);
        let Some(session) =
            session.filter(|session| session.ack == AckState::Awaited && session.sent == revision)
        else {
            return;
        };
        if refusal.is_empty() {
            (session.ack, session.info.revision, session.info.refused) =
                (AckState::Accepted, revision, None);
        } else {
            let refusal = refusal[..refusal.floor_char_boundary(MAX_MESSAGE_BYTES)]
                .replace(|c| !name::is_printable(c), " ");
            let AgentInfo { service, instance, .. } = &session.info;
            let namespace = &*self.name;
            tracing::warn!(namespace, service, instance, revision, refusal, "revision refused");
            (session.ack, session.info.refused) =
                (AckState::Refused, Some(Ack { revision, refusal }));
        }
        if revision != self.published.revision.number() {
            self.agents.wakers.extend(session.waker.take());
        }
    }

    /// All that the agent has yet to hear. If that is nothing, `waker` is woken when it changes.
    pub(super) fn poll_update(&mut self, id: AgentId, waker: &Waker, now: Time) -> Poll<Update> {
        let Some(session) = self.agents.sessions.get_mut(&id) else { return Poll::Pending };
        let latest = self.published.revision.number();
        let policies = (session.ack != AckState::Awaited && session.sent != latest).then(|| {
            let held = (session.ack == AckState::Accepted).then_some(session.sent);
            (session.sent, session.ack) = (latest, AckState::Awaited);
            (Arc::clone(&self.published), held)
        });
        let verdicts = std::mem::take(&mut session.stale_verdicts).into_iter();
        let changed = policies.is_some() || session.stale_forces;
        let message = ServerMessage {
            changed_at: if changed { self.timeline.latest() } else { 0 },
            forces: std::mem::take(&mut session.stale_forces)
                .then(|| v1::ForceList::new(self.forces.forces(), now)),
            verdicts: verdicts
                .map(|name| {
                    v1::Verdict::new(name.to_string(), self.fleet.verdict(id, &name, now))
                        .with_shares(self.fleet.shares(id, &name))
                })
                .collect(),
            report_gap: std::mem::take(&mut session.stale_gap).then(|| duration(self.agents.gap)),
            servers: if std::mem::take(&mut session.stale_servers) {
                self.agents.servers.to_vec()
            } else {
                Vec::new()
            },
            registry: (session.registry.as_mut().map(|registry| std::mem::take(&mut registry.1)))
                .filter(|answers| *answers != RegistryUpdate::default()),
            ..ServerMessage::default()
        };
        if policies.is_some() || message != ServerMessage::default() {
            return Poll::Ready(Update { policies, message, news: None });
        }
        session.waker = Some(waker.clone());
        let Some(watcher) = session.registry.as_ref().map(|registry| registry.0) else {
            return Poll::Pending;
        };
        self.poll_news(watcher, waker).map(|news| Update { policies, message, news: Some(news) })
    }
}
