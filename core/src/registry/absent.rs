//! Instances that were cancelled or evicted with an override, which applies again if they return.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::ids::Ids;
use super::{Instance, Key, Override, Status};
use crate::Time;

/// How long an override is kept after its instance is cancelled or evicted.
pub const OVERRIDE_KEPT_FOR: Duration = Duration::from_secs(24 * 3_600);
/// The most absent instances whose overrides a namespace keeps. Those that left first go first.
pub const MAX_ABSENT: usize = 10_000;

/// Whether an override outlasts its instance, which only one that takes it out of service does.
/// `Unknown` is Eureka's word for no override.
pub(super) fn is_kept(word: &Override) -> bool {
    !matches!(word.status, Status::Up | Status::Unknown)
}

#[derive(Debug, Default)]
pub(super) struct Absent {
    instances: BTreeMap<Key, Arc<Instance>>,
    expiries: BTreeSet<(Time, Key)>,
    ids: Ids,
}

impl Absent {
    pub(super) fn instances(&self) -> &BTreeMap<Key, Arc<Instance>> {
        &self.instances
    }

    pub(super) fn ids(&self) -> &Ids {
        &self.ids
    }

    /// Keeps a removed instance until its `override_until`, if its override [is kept](is_kept).
    pub(super) fn keep(&mut self, instance: &Arc<Instance>) {
        self.take(instance.key());
        if let Some(until) = instance.override_until
            && instance.status_override.as_deref().is_some_and(is_kept)
        {
            self.ids.insert(instance.key());
            self.expiries.insert((until, instance.key().clone()));
            self.instances.insert(instance.key().clone(), Arc::clone(instance));
        }
    }

    pub(super) fn take(&mut self, key: &Key) -> Option<Arc<Instance>> {
        let instance = self.instances.remove(key)?;
        self.ids.remove(key);
        self.expiries.remove(&(instance.override_until?, key.clone()));
        Some(instance)
    }

    pub(super) fn next_expiry(&self) -> Time {
        self.expiries.first().map_or(Time::NEVER, |&(until, _)| until)
    }

    /// Drops the overrides that have expired or are over the bound, and returns their keys.
    pub(super) fn trim(&mut self, now: Time) -> Vec<Key> {
        let mut dropped = Vec::new();
        while (self.next_expiry() <= now || self.expiries.len() > MAX_ABSENT)
            && let Some((_, key)) = self.expiries.pop_first()
        {
            self.instances.remove(&key);
            self.ids.remove(&key);
            dropped.push(key);
        }
        dropped
    }
}
