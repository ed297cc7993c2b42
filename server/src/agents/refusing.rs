//! Agents that hold a later state than this server's, and so take nothing from it.
//!
//! They have no stream. Each stays listed for as long as it keeps trying.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use fuseboard_core::Time;
use fuseboard_core::link::{Position, RECONNECT_CAP};
use fuseboard_proto::v1::AgentInfo;

const MAX_LISTED: usize = 20_000;
const LISTED_FOR: Duration = RECONNECT_CAP.saturating_mul(3);

/// By their keys in the list of agents.
#[derive(Default)]
pub(crate) struct Refusing(pub(super) BTreeMap<String, RefusingAgent>);

pub(super) struct RefusingAgent {
    pub(super) info: AgentInfo,
    pub(super) held: Position,
    until: Time,
}

impl Refusing {
    /// True if the agent was not listed yet.
    pub(super) fn add(&mut self, key: String, info: AgentInfo, held: Position, now: Time) -> bool {
        (self.0.len() < MAX_LISTED || self.0.contains_key(&key))
            && self.0.insert(key, RefusingAgent { info, held, until: now + LISTED_FOR }).is_none()
    }

    pub(crate) fn expire(&mut self, now: Time) {
        self.0.retain(|_, agent| now < agent.until);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What they hold.
    pub(crate) fn positions(&self) -> impl Iterator<Item = &Position> {
        self.0.values().map(|agent| &agent.held)
    }
}

/// Why an agent at `held` refuses a server at `server`.
pub(super) fn reason(held: &Position, server: &Position) -> String {
    let other = held.store_id != server.store_id;
    let what = if other { "another, older store" } else { "an earlier state of its store" };
    let (server, held) = (describe(server), describe(held));
    format!("the server has {what} ({server}), which lacks changes that agents hold ({held})")
}

pub(super) fn describe(position: &Position) -> String {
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
