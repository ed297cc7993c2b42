//! What operators see of agents: the list, and warnings about those that do not obey.

use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, UNIX_EPOCH};

use fuseboard_core::Time;
use fuseboard_core::fleet::{AgentId, Fleet};
use fuseboard_core::link::{Position, Response};
use fuseboard_core::name::DEFAULT_NAMESPACE;
use fuseboard_proto::v1::{Ack, AgentInfo, ListAgentsRequest, ListAgentsResponse};

use super::{AgentSessions, Session};
use crate::policies::PolicyState;
use crate::request::keyed_page;
use crate::words;

/// An agent that holds a later state than this server's, and so takes nothing from it. It has no
/// stream, and stays listed for as long as it keeps trying.
pub(crate) struct RefusingAgent {
    pub(super) info: AgentInfo,
    pub(crate) held: Position,
    pub(crate) until: Time,
}

/// Why an agent at `held` refuses a server at `server`.
pub(super) fn refusal_reason(held: &Position, server: &Position) -> String {
    let other = held.store_id != server.store_id;
    let what = if other { "another, older store" } else { "an earlier state of its store" };
    let (server, held) = (describe_position(server), describe_position(held));
    format!("the server has {what} ({server}), which lacks changes that agents hold ({held})")
}

fn describe_position(position: &Position) -> String {
    let Position { revision, forces, changed_at, .. } = *position;
    let mut text = format!("revision {revision}");
    match forces {
        0 => {}
        1 => text += " and 1 force",
        _ => text += &format!(" and {forces} forces"),
    }
    if changed_at > 0 {
        let date = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(changed_at));
        text += &format!(" of {date}");
    }
    text
}

/// A view of a namespace's agents, beside what they should obey.
pub(crate) struct AgentList<'a> {
    pub(crate) agents: &'a AgentSessions,
    pub(crate) policies: &'a PolicyState,
    pub(crate) fleet: &'a Fleet,
}

impl AgentList<'_> {
    /// A page takes time in proportion to its own length, since both sources are kept in order.
    pub(crate) fn page(&self, request: &ListAgentsRequest) -> ListAgentsResponse {
        let after = (Excluded(request.page_token.as_str()), Unbounded);
        let refusing = self.agents.refusing.range::<str, _>(after);
        let refusing = refusing.map(|(key, agent)| (key, self.describe_refusing(agent)));
        let connected = self.agents.after(after.0);
        let connected = connected.map(|(key, id, session)| (key, self.describe(id, session)));

        let gone =
            self.agents.gone.range::<str, _>(after).map(|(key, (info, _))| (key, info.clone()));
        let (agents, last) = match request.gone {
            true => keyed_page(gone, request.page_size),
            false => keyed_page(refusing.chain(connected), request.page_size),
        };
        let next_page_token = last.cloned().unwrap_or_default();
        ListAgentsResponse { agents, next_page_token, revision: self.policies.revision().number() }
    }

    fn describe(&self, id: AgentId, session: &Session) -> AgentInfo {
        let mut info = session.info.clone();
        info.resources = self.fleet.named_by(id).len() as u32;
        info.unknown_keys = self.unknown_keys(id, session).map(str::to_owned).collect();
        info.canary = self.agents.canaries.contains(&id);
        if let Some(held) = self.kept_by(session) {
            let refusal = format!("it keeps {}, from another store", describe_position(held));
            info.refused = Some(Ack { revision: 0, refusal });
        }
        info
    }

    fn describe_refusing(&self, agent: &RefusingAgent) -> AgentInfo {
        // After `accept` it is merely behind, until its next try.
        let refused = self.is_refused_by(&agent.held).then(|| Ack {
            revision: self.policies.revision().number(),
            refusal: refusal_reason(&agent.held, &self.policies.position()),
        });
        AgentInfo { refused, ..agent.info.clone() }
    }

    fn is_refused_by(&self, held: &Position) -> bool {
        self.policies.timeline.response(held, &self.policies.position()) == Response::Refuse
    }

    fn kept_by<'a>(&self, session: &'a Session) -> Option<&'a Position> {
        session.kept.as_deref().filter(|_| self.policies.revision().number() == 0)
    }

    /// The keys that are set for an agent's calls, and that it is too old to obey.
    fn unknown_keys(&self, id: AgentId, session: &Session) -> impl Iterator<Item = &'static str> {
        session.unknown_keys.iter().copied().filter(move |key| {
            let uses = self.policies.published.key_uses();
            let names = self.fleet.named_by(id);
            names.iter().any(|name| uses.applies(key, &session.info.service, name))
        })
    }

    fn refusing_agents(&self) -> impl Iterator<Item = &Position> {
        self.agents.refusing.values().map(|it| &it.held).filter(|held| self.is_refused_by(held))
    }

    fn keeping_agents(&self) -> impl Iterator<Item = &Position> {
        self.agents.after(Unbounded).filter_map(|(_, _, session)| self.kept_by(session))
    }

    /// How many agents refuse this server, or keep another store's policies.
    pub(crate) fn not_following(&self) -> usize {
        self.refusing_agents().chain(self.keeping_agents()).count()
    }

    /// What the operator must know about agents that do not obey this server, and what to do.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let accept = match &*self.agents.namespace {
            DEFAULT_NAMESPACE => "fuseboard accept".to_owned(),
            name => format!("fuseboard accept --namespace {name}"),
        };
        let mut warnings = Vec::new();

        if let Some((count, held)) = count_and_latest(self.refusing_agents()) {
            warnings.push(format!(
                "This server is refused by {count}, because {}. No change or force reaches \
                 such an agent. Start the server on its current data, or run `{accept}` to make \
                 every agent take this state and drop its own.",
                refusal_reason(held, &self.policies.position())
            ));
        }
        if let Some((count, held)) = count_and_latest(self.keeping_agents()) {
            warnings.push(format!(
                "This server has a new store without policies. What another store held, {}, is \
                 kept by {count}. Kept forces are not shown here, and `reset` does not lift them, \
                 but a new force overrules them. If the server has the wrong data folder or etcd prefix, start it \
                 on the right one. Otherwise run `fuseboard restore` or `fuseboard apply`, which \
                 replace what is kept, or `{accept}`, which drops it.",
                describe_position(held)
            ));
        }
        let all = self.agents.after(Unbounded);
        let too_old = all.filter(|(_, id, it)| self.unknown_keys(*id, it).next().is_some());
        if let count @ 1.. = too_old.count() {
            warnings.push(format!(
                "Some policy keys are ignored by {} too old to know them. `fuseboard agents` shows \
                 which to upgrade.",
                words::count(count, "agent", "agents")
            ));
        }
        warnings
    }
}

fn count_and_latest<'a>(all: impl Iterator<Item = &'a Position>) -> Option<(String, &'a Position)> {
    let all: Vec<_> = all.collect();
    Some((
        words::count(all.len(), "agent", "agents"),
        all.into_iter().max_by_key(|held| (held.changed_at, held.revision))?,
    ))
}
