//! Which state of which store an agent holds, and whether a server's state may replace it.
//!
//! A server may be started on an empty folder, on an old copy of its own, or on some other store.
//! An agent that followed it would lose policies and forces that nobody meant to remove.

/// How many changes a [`Timeline`] remembers.
const TIMELINE_LENGTH: usize = 100;

/// One state of a namespace's policies and forces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// Random, and fixed when the store is made.
    pub store_id: String,
    /// Rises whenever a server takes the namespace over.
    pub epoch: u64,
    /// The revision of the policies.
    pub revision: u64,
    /// How many forces there are.
    pub forces: u32,
    /// When the policies or forces last changed, in Unix nanoseconds. It is 0 if that is unknown.
    pub changed_at: u64,
}

/// What an agent does with a server's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    /// It replaces what the agent holds.
    Follow,
    /// It is from a new store without policies. The agent joins the server, and keeps its own
    /// policies and forces until the store has a revision.
    Keep,
    /// It lacks changes that the agent has seen. The agent takes nothing from this server.
    Refuse,
}

impl Position {
    /// The response of an agent at this position, as far as the two positions alone decide it.
    /// The server knows more, and asks [`Timeline::response`] first.
    pub fn response(&self, server: &Self) -> Response {
        if self.store_id != server.store_id {
            let keeps = server.revision == 0 && (self.revision > 0 || self.forces > 0);
            return if keeps { Response::Keep } else { Response::Follow };
        }
        let is_behind = server.epoch < self.epoch || server.revision < self.revision;
        // With a later change, the server has checked the agent's position against its timeline.
        match is_behind && server.changed_at <= self.changed_at {
            true => Response::Refuse,
            false => Response::Follow,
        }
    }
}

/// The `changed_at` of a namespace's latest states, oldest first.
///
/// Comparing numbers is not enough: an old copy that takes new writes reaches any revision and
/// epoch, and still lacks the changes made since the copy. Those are missing from its timeline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeline(Vec<u64>);

impl Default for Timeline {
    fn default() -> Self {
        Self(vec![0])
    }
}

impl Timeline {
    /// A timeline as it was stored.
    pub fn new(changes: Vec<u64>) -> Self {
        if changes.is_empty() { Self::default() } else { Self(changes) }
    }

    /// What to store.
    pub fn changes(&self) -> &[u64] {
        &self.0
    }

    /// The oldest state that it remembers. Agents that hold any earlier one follow.
    pub fn start(&self) -> u64 {
        self.0.first().copied().unwrap_or(0)
    }

    /// The current state.
    pub fn latest(&self) -> u64 {
        self.0.last().copied().unwrap_or(0)
    }

    /// The timeline after a change at `unix_nanos`. It rises even if the clock went back.
    pub fn extended(&self, unix_nanos: u64) -> Self {
        let kept = &self.0[self.0.len().saturating_sub(TIMELINE_LENGTH - 1)..];
        Self([kept, &[unix_nanos.max(self.latest().saturating_add(1))]].concat())
    }

    /// A timeline that every agent follows, for a state that an operator has chosen. `seen` holds
    /// the `changed_at` of the states that it replaces, in case a clock was wrong.
    pub fn restarted(unix_nanos: u64, seen: impl IntoIterator<Item = u64>) -> Self {
        Self(vec![seen.into_iter().map(|at| at.saturating_add(1)).fold(unix_nanos, u64::max)])
    }

    /// The response of an agent that holds `held`, to a server at the end of this timeline.
    pub fn response(&self, held: &Position, server: &Position) -> Response {
        let lacks_changes = if held.changed_at < self.start() {
            false
        } else if held.store_id == server.store_id {
            !self.0.contains(&held.changed_at)
        } else {
            let is_unused = server.revision == 0 && server.changed_at == 0;
            !is_unused && held.revision > 0 && server.changed_at < held.changed_at
        };
        if lacks_changes { Response::Refuse } else { held.response(server) }
    }
}

#[cfg(test)]
mod tests {
    use super::Response::{Follow, Keep, Refuse};
    use super::*;

    fn at(store_id: &str, epoch: u64, revision: u64, changed_at: u64) -> Position {
        Position { store_id: store_id.into(), epoch, revision, forces: 0, changed_at }
    }

    /// The response of an agent at epoch 5 and revision 7 of the store `a`, changed at 70.
    fn response(store_id: &str, epoch: u64, revision: u64, changes: &[u64]) -> Response {
        let timeline = Timeline::new(changes.to_vec());
        timeline.response(&at("a", 5, 7, 70), &at(store_id, epoch, revision, timeline.latest()))
    }

    #[test]
    fn the_same_state_and_later_ones_are_followed() {
        assert_eq!(response("a", 5, 7, &[0, 60, 70]), Follow);
        assert_eq!(response("a", 6, 8, &[0, 60, 70, 80]), Follow);
    }

    #[test]
    fn an_earlier_state_is_refused_whatever_its_epoch_and_revision() {
        assert_eq!(response("a", 4, 7, &[0, 60, 70]), Refuse);
        assert_eq!(response("a", 9, 7, &[0, 60]), Refuse, "it lacks a force");
        assert_eq!(response("a", 9, 20, &[0, 60, 80, 90]), Refuse, "it was written to since");
        assert_eq!(response("a", 9, 0, &[0]), Refuse);
    }

    #[test]
    fn another_store_wins_once_it_has_policies_and_a_later_change() {
        assert_eq!(response("b", 1, 0, &[0]), Keep);
        assert_eq!(response("b", 1, 0, &[0, 80]), Keep, "it has only a force");
        assert_eq!(response("b", 1, 3, &[0, 60]), Refuse);
        assert_eq!(response("b", 1, 1, &[0, 80]), Follow);
    }

    #[test]
    fn an_agent_without_policies_follows_any_other_store() {
        for server in [at("b", 1, 0, 0), at("b", 1, 3, 60)] {
            let timeline = Timeline::new(vec![0, server.changed_at]);
            assert_eq!(timeline.response(&at("a", 5, 0, 70), &server), Follow);
        }
        let forced = Position { forces: 1, ..at("a", 5, 0, 70) };
        assert_eq!(Timeline::new(vec![0, 60]).response(&forced, &at("b", 1, 3, 60)), Follow);
    }

    #[test]
    fn a_restarted_timeline_is_followed_even_if_the_clock_is_behind() {
        assert_eq!(response("a", 1, 2, Timeline::restarted(10, [70]).changes()), Follow);
    }

    #[test]
    fn a_timeline_is_bounded_and_agents_from_before_its_start_follow() {
        let long = (0..500).fold(Timeline::new(vec![70]), |timeline, _| timeline.extended(0));
        assert_eq!((long.changes().len(), long.latest()), (TIMELINE_LENGTH, 570));
        assert_eq!(response("a", 5, 507, long.changes()), Follow);
    }
}
