//! Forces and resets. Both are on disk before they are acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuseboard_core::Time;
use fuseboard_core::link::{Force, Forced, Forces};
use fuseboard_proto::v1::{Cause, ResourceStatus};
use tonic::Status;

use super::Action;
use crate::clock::Clock;
use crate::namespace::{Namespace, NamespaceState, timeline};
use crate::request::{Author, store_failure};
use crate::store::{records, stored};

/// Every agent gets all of a namespace's forces in one message.
const MAX_FORCES: usize = 1_000;

/// A namespace's forces, each with who set it and why. An expired one stays until the next is set.
#[derive(Default)]
pub(crate) struct ForceRecords {
    forces: Forces,
    records: BTreeMap<String, stored::Force>,
}

impl ForceRecords {
    pub(crate) fn forces(&self) -> &Forces {
        &self.forces
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn record(&self, name: &str) -> Option<&stored::Force> {
        self.records.get(name)
    }

    pub(crate) fn insert(&mut self, name: String, record: stored::Force, clock: Clock) {
        let state = if record.disabled { Forced::Disabled } else { Forced::Open };
        let until = record.until.map_or(Time::NEVER, |date| clock.moment(date));
        self.forces.0.insert(name.clone(), Force { state, until });
        self.records.insert(name, record);
    }

    fn remove(&mut self, name: &str) {
        self.forces.0.remove(name);
        self.records.remove(name);
    }

    /// The other names whose forces have expired, or an error if `name` has no room even then.
    fn make_room(&self, name: &str, now: Time) -> Result<Vec<String>, Status> {
        let others = self.forces.0.iter().filter(|&(other, _)| other != name);
        let (active, expired): (Vec<_>, Vec<_>) = others.partition(|(_, force)| now < force.until);
        if active.len() >= MAX_FORCES {
            return Err(Status::resource_exhausted(format!(
                "a namespace holds at most {MAX_FORCES} forces; force a name above them instead"
            )));
        }
        Ok(expired.into_iter().map(|(name, _)| name.clone()).collect())
    }
}

pub(super) async fn force(
    namespace: Arc<Namespace>,
    resource: String,
    state: Forced,
    lasts: Option<Duration>,
    author: Author,
) -> Result<ResourceStatus, Status> {
    let write = namespace.write(|namespace, guard| async move {
        let _guard = guard;
        let expired = namespace.with_state(|state, now| state.forces.make_room(&resource, now))?;
        let at = SystemTime::now();
        let record = stored::Force {
            disabled: state == Forced::Disabled,
            until: lasts.map(|lasts| (at + lasts).into()),
            at: Some(at.into()),
            who: author.who.clone(),
            message: author.message.clone(),
        };
        let set = |name: &String, record| records::set(name, record);
        let ops = expired.iter().map(|name| set(name, None)).chain([set(&resource, Some(&record))]);
        let timeline = namespace.with_state(|state, _| state.extended_timeline());
        let ops = ops.chain([timeline::record(&timeline)]);
        namespace.context.store().write_all(ops.collect()).await.map_err(store_failure)?;

        Ok(act(&namespace, &resource, Cause::Forced, &author, |state, now| {
            expired.iter().for_each(|name| state.forces.remove(name));
            state.forces.insert(resource.clone(), record, state.clock);
            state.timeline = timeline;
            state.forces_changed(now);
        }))
    });
    write.await
}

pub(super) async fn reset(
    namespace: Arc<Namespace>,
    resource: String,
    author: Author,
) -> Result<ResourceStatus, Status> {
    let write = namespace.write(|namespace, guard| async move {
        let (forced, known) = namespace.with_state(|state, _| {
            (state.forces.record(&resource).is_some(), !state.fleet.names(&resource).is_empty())
        });
        let timeline = namespace.with_state(|state, _| state.extended_timeline());
        if forced {
            let removal = records::set::<stored::Force>(&resource, None);
            namespace
                .context
                .store()
                .write_all(vec![removal, timeline::record(&timeline)])
                .await
                .map_err(store_failure)?;
        } else if !known {
            return Err(crate::request::not_found(
                format!("nothing at or below `{resource}` has a caller, a policy or a force"),
                &namespace.name,
            ));
        }
        let status = act(&namespace, &resource, Cause::Reset, &author, |state, now| {
            state.fleet.reset(&resource, now);
            if forced {
                state.forces.remove(&resource);
                state.timeline = timeline;
                state.forces_changed(now);
            }
        });
        // Or a restart would open the breakers again.
        namespace.save_states(&guard).await.map_err(store_failure)?;
        Ok(status)
    });
    write.await
}

/// Makes an operator's change, so that its events, and no others, carry the operator's name.
fn act(
    namespace: &Arc<Namespace>,
    resource: &str,
    cause: Cause,
    author: &Author,
    change: impl FnOnce(&mut NamespaceState, Time),
) -> ResourceStatus {
    namespace.with_state(|state, now| {
        state.fleet.tick(now);
        state.propagate(None);
        change(state, now);
        let status = state.status(resource, now);
        state.propagate(Some(&Action { resource, cause, author, state: status.state(), at: now }));
        status
    })
}
