//! A namespace's past events: the newest in memory, and written to the store right behind.

use std::collections::{BTreeMap, VecDeque};

use fuseboard_core::name;
use fuseboard_proto::v1::StateEvent;

use crate::store::{Op, records};

const MAX_EVENTS: usize = 100_000;

#[derive(Default)]
pub(crate) struct EventLog {
    /// Each with its number, oldest first.
    events: VecDeque<(u64, StateEvent)>,
    stored: Stored,
}

/// The numbers that the store may hold: from the first, up to but not including the second.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Stored(u64, u64);

impl EventLog {
    pub(crate) fn load(records: BTreeMap<String, StateEvent>) -> Self {
        let numbered =
            records.into_iter().filter_map(|(key, event)| Some((key.parse().ok()?, event)));
        let mut log = Self { events: numbered.collect(), ..Self::default() };
        log.stored = log.held();
        log
    }

    fn held(&self) -> Stored {
        let (first, last) = (self.events.front(), self.events.back());
        Stored(first.map_or(0, |(number, _)| *number), last.map_or(0, |(number, _)| number + 1))
    }

    pub(super) fn push(&mut self, event: StateEvent) {
        self.events.push_back((self.held().1, event));
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(crate) fn is_saved(&self) -> bool {
        self.stored == self.held()
    }

    /// The writes that bring the store up to date, and what to tell [`Self::saved`] after them.
    pub(crate) fn unsaved(&self) -> (Vec<Op>, Stored) {
        let (Stored(oldest, end), held) = (self.stored, self.held());
        let set = |number: u64, event| records::set::<StateEvent>(&format!("{number:020}"), event);
        let new = self.events.range(self.events.partition_point(|(number, _)| *number < end)..);
        let dropped = (oldest..held.0.min(end)).map(|number| set(number, None));
        (dropped.chain(new.map(|(number, event)| set(*number, Some(event)))).collect(), held)
    }

    pub(crate) fn saved(&mut self, stored: Stored) {
        self.stored = stored;
    }

    /// The events at or below `prefix` with numbers under `before`, newest first.
    pub(super) fn newest(
        &self,
        prefix: &str,
        before: u64,
    ) -> impl Iterator<Item = &(u64, StateEvent)> {
        let older =
            self.events.range(..self.events.partition_point(|(number, _)| *number < before));
        older.rev().filter(move |(_, event)| name::covers(prefix, &event.resource))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_and_store_keep_only_the_newest_events() {
        let mut log = EventLog::default();
        let mut push_and_save = |events| {
            (0..events).for_each(|_| log.push(StateEvent::default()));
            let (ops, stored) = log.unsaved();
            log.saved(stored);
            let deletes = ops.iter().filter(|op| matches!(op, Op::Delete(_))).count();
            (ops.len() - deletes, deletes, log.events.len())
        };
        assert_eq!(push_and_save(5), (5, 0, 5));
        assert_eq!(push_and_save(MAX_EVENTS + 7), (MAX_EVENTS, 5, MAX_EVENTS));
        assert_eq!(push_and_save(3), (3, 3, MAX_EVENTS));
        assert_eq!(push_and_save(0), (0, 0, MAX_EVENTS));
    }
}
