//! A local copy of one service's instances, built from a stream's snapshot and changes.
//!
//! A server with a new store lists no instance until that instance registers again. So the
//! instances that an earlier store listed are retained for one lease, within which each renews.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Instance;
use crate::Time;
use crate::link::RECONNECT_CAP;
use crate::registry::MAX_INSTANCES_OF_A_SERVICE;

/// One stream's list of a service's instances.
#[derive(Debug, Default)]
pub struct Mirror {
    /// `None` before the snapshot.
    listed: Option<BTreeMap<String, Instance>>,
    /// Instances of an earlier store that this one has not mentioned, each with its expiry.
    retained: BTreeMap<String, (Instance, Time)>,
    changed: bool,
}

impl Mirror {
    /// For a stream whose store was first seen at `since`, when callers knew of `instances`.
    pub fn keeping(instances: &[Instance], since: Time) -> Self {
        let retain = |instance: &Instance| {
            let until = since + instance.registration().lease + RECONNECT_CAP;
            (instance.id().to_owned(), (instance.clone(), until))
        };
        Self { retained: instances.iter().map(retain).collect(), ..Self::default() }
    }

    /// Begins a snapshot, whose instances follow as changes.
    pub fn start_over(&mut self) {
        (self.listed, self.changed) = (Some(BTreeMap::new()), true);
    }

    /// Lists an instance, or with `None` removes it.
    pub fn change(&mut self, id: &str, instance: Option<Instance>) {
        let Some(listed) = &mut self.listed else { return };
        listed.remove(id);
        self.retained.remove(id);
        if let Some(instance) = instance.filter(|_| listed.len() < MAX_INSTANCES_OF_A_SERVICE) {
            listed.insert(id.to_owned(), instance);
        }
        self.changed = true;
    }

    /// The list that should replace the callers' `known` one now, if any should.
    pub fn take(&mut self, known: Option<&[Instance]>, now: Time) -> Option<Arc<[Instance]>> {
        self.changed |= self.retained.extract_if(.., |_, (_, until)| *until <= now).count() > 0;
        if !std::mem::take(&mut self.changed) && known.is_some() {
            return None;
        }
        let retained = self.retained.values().map(|(instance, _)| instance);
        let mut list: Vec<_> = self.listed.as_ref()?.values().chain(retained).cloned().collect();
        list.sort_by(|a, b| a.id().cmp(b.id()));
        list.truncate(MAX_INSTANCES_OF_A_SERVICE);
        (known != Some(&list)).then(|| list.into())
    }

    /// When the next retained instance expires.
    pub fn due(&self) -> Time {
        self.retained.values().map(|&(_, until)| until).min().unwrap_or(Time::NEVER)
    }
}
