//! Instances that were cancelled or evicted with an override, which applies again if they return.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Instance, Key};
use crate::Time;

/// How long an override is kept after its instance is cancelled or evicted.
pub const OVERRIDE_KEPT_FOR: Duration = Duration::from_secs(24 * 3_600);
/// The most absent instances whose overrides a namespace keeps. Those that left first go first.
pub const MAX_ABSENT: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Absent {
    instances: BTreeMap<Key, Arc<Instance>>,
    expiries: BTreeSet<(Time, Key)>,
}

impl Absent {
    pub(super) fn instances(&self) -> &BTreeMap<Key, Arc<Instance>> {
        &self.instances
    }

    /// Keeps a removed instance until its `override_until`, if it has an override.
    pub(super) fn keep(&mut self, instance: &Arc<Instance>) {
        self.take(instance.key());
        if let (Some(until), Some(_)) = (instance.override_until, &instance.status_override) {
            self.expiries.insert((until, instance.key().clone()));
            self.instances.insert(instance.key().clone(), Arc::clone(instance));
        }
    }

    pub(super) fn take(&mut self, key: &Key) -> Option<Arc<Instance>> {
        let instance = self.instances.remove(key)?;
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
            dropped.push(key);
        }
        dropped
    }
}
