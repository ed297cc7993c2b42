//! What operators see of agents: the list, and warnings about those that do not obey.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use fuseboard_core::fleet::AgentId;
use fuseboard_core::link::{Position, Response};
use fuseboard_core::name::DEFAULT_NAMESPACE;
use fuseboard_proto::v1::{Ack, AgentInfo, ListAgentsRequest, ListAgentsResponse};
use prost::Message;

use super::refusing::{self, RefusingAgent};
use super::roster::Session;
use crate::namespace::{Namespace, NamespaceState};
use crate::request::fill_page;

/// A page takes time in proportion to its own length, since both sources are kept in order.
pub(crate) fn list(namespace: &Arc<Namespace>, request: &ListAgentsRequest) -> ListAgentsResponse {
    namespace.with_state(|state, _| {
        let after = (Excluded(request.page_token.as_str()), Unbounded);
        let refusing = state.refusing.0.range::<str, _>(after);
        let refusing = refusing.map(|(key, agent)| (key, state.describe_refusing(agent)));
        let connected = state.agents.after(after.0);
        let connected = connected.map(|(key, id, session)| (key, state.describe(id, session)));

        let (mut agents, mut last) = (Vec::new(), "");
        let mut all = refusing.chain(connected).peekable();
        let more = fill_page(&mut all, request.page_size, |(key, agent)| {
            last = key;
            agents.push_mut(agent).encoded_len()
        });
        let next_page_token = if more { last.to_owned() } else { String::new() };
        ListAgentsResponse { agents, next_page_token, revision: state.published.revision.number() }
    })
}

/// An agent's place in the list. Those that refuse the server come first, and a tab sorts before
/// all that a name can hold.
pub(super) fn key(response: Response, agent: &AgentInfo, number: u64) -> String {
    let group = u8::from(response != Response::Refuse);
    format!("{group}\t{}\t{}\t{number:020}", agent.service, agent.instance)
}

impl NamespaceState {
    fn describe(&self, id: AgentId, session: &Session) -> AgentInfo {
        let mut info = session.info.clone();
        info.resources = self.fleet.named_by(id).len() as u32;
        info.unknown_keys = self.unknown_keys(id, session).map(str::to_owned).collect();
        if let Some(held) = self.kept_by(session) {
            let refusal = format!("it keeps {}, from another store", refusing::describe(held));
            info.refused = Some(Ack { revision: 0, refusal });
        }
        info
    }

    fn describe_refusing(&self, agent: &RefusingAgent) -> AgentInfo {
        // After `accept` it is merely behind, until its next try.
        let refused = self.is_refused_by(&agent.held).then(|| Ack {
            revision: self.published.revision.number(),
            refusal: refusing::reason(&agent.held, &self.position()),
        });
        AgentInfo { refused, ..agent.info.clone() }
    }

    fn is_refused_by(&self, held: &Position) -> bool {
        self.timeline.response(held, &self.position()) == Response::Refuse
    }

    fn kept_by<'a>(&self, session: &'a Session) -> Option<&'a Position> {
        session.kept.as_deref().filter(|_| self.published.revision.number() == 0)
    }

    /// The keys that are set for an agent's calls, and that it is too old to obey.
    fn unknown_keys(&self, id: AgentId, session: &Session) -> impl Iterator<Item = &'static str> {
        session.unknown_keys.iter().copied().filter(move |key| {
            let uses = self.published.key_uses();
            self.fleet
                .named_by(id)
                .iter()
                .any(|name| uses.applies(key, &session.info.service, name))
        })
    }

    fn refusing_agents(&self) -> impl Iterator<Item = &Position> {
        self.refusing.positions().filter(|held| self.is_refused_by(held))
    }

    fn keeping_agents(&self) -> impl Iterator<Item = &Position> {
        self.agents.after(Unbounded).filter_map(|(_, _, session)| self.kept_by(session))
    }

    /// How many agents refuse this server, or keep another store's policies.
    pub(crate) fn agents_not_following(&self) -> usize {
        self.refusing_agents().chain(self.keeping_agents()).count()
    }

    /// What the operator must know about agents that do not obey this server, and what to do.
    pub(crate) fn agent_warnings(&self) -> Vec<String> {
        let accept = match &*self.name {
            DEFAULT_NAMESPACE => "fuseboard accept".to_owned(),
            name => format!("fuseboard accept --namespace {name}"),
        };
        let mut warnings = Vec::new();

        if let Some((count, held)) = count_and_latest(self.refusing_agents()) {
            warnings.push(format!(
                "This server is refused by {count}, because {}. No change or force reaches \
                 such an agent. Start the server on its current data, or run `{accept}` to make \
                 every agent take this state and drop its own.",
                refusing::reason(held, &self.position())
            ));
        }
        if let Some((count, held)) = count_and_latest(self.keeping_agents()) {
            warnings.push(format!(
                "This server has a new store without policies. What another store held, {}, is \
                 kept by {count}. Kept forces are not shown here, and `reset` does not lift them, \
                 but a new force overrules them. If the server has the wrong data folder or etcd prefix, start it \
                 on the right one. Otherwise run `fuseboard restore` or `fuseboard apply`, which \
                 replace what is kept, or `{accept}`, which drops it.",
                refusing::describe(held)
            ));
        }
        let too_old = self
            .agents
            .after(Unbounded)
            .filter(|(_, id, session)| self.unknown_keys(*id, session).next().is_some());
        if let count @ 1.. = too_old.count() {
            warnings.push(format!(
                "Some policy keys are ignored by {} too old to know them. `fuseboard agents` shows \
                 which to upgrade.",
                agents(count)
            ));
        }
        warnings
    }
}

fn count_and_latest<'a>(all: impl Iterator<Item = &'a Position>) -> Option<(String, &'a Position)> {
    let all: Vec<_> = all.collect();
    Some((agents(all.len()), all.into_iter().max_by_key(|held| (held.changed_at, held.revision))?))
}

fn agents(count: usize) -> String {
    format!("{count} agent{}", if count == 1 { "" } else { "s" })
}
