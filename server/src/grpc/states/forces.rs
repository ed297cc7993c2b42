//! Forces and resets. Both are on disk before they are acknowledged.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuseboard_core::Time;
use fuseboard_core::link::Forced;
use fuseboard_proto::v1::{Cause, ResourceStatus};
use tonic::Status;

use crate::events::Action;
use crate::namespace::{Namespace, NamespaceState};
use crate::policies;
use crate::request::{self, Author, store_failure};
use crate::store::{records, stored};

pub(super) async fn force(
    namespace: Arc<Namespace>,
    resource: String,
    state: Forced,
    lasts: Option<Duration>,
    author: Author,
) -> Result<ResourceStatus, Status> {
    let write = namespace.write(|namespace, guard| async move {
        let _guard = guard;
        let expired =
            namespace.with_state(|state, now| state.policies.forces.make_room(&resource, now))?;
        let at = SystemTime::now();
        let record = stored::Force {
            disabled: state == Forced::Disabled,
            until: lasts.map(|lasts| (at + lasts).into()),
            at: Some(at.into()),
            who: author.who.clone(),
            message: author.message.clone(),
        };
        let ops = expired.iter().map(|name| records::set::<stored::Force>(name, None));
        let timeline = namespace.with_state(|state, _| state.policies.extended_timeline());
        let ops = ops
            .chain([records::set(&resource, Some(&record)), policies::timeline_record(&timeline)]);
        namespace.context.store().write_all(ops.collect()).await.map_err(store_failure)?;

        Ok(as_operator(&namespace, &resource, Cause::Forced, &author, |state, now| {
            expired.iter().for_each(|name| state.policies.forces.remove(name));
            state.policies.forces.insert(resource.clone(), record, namespace.context.clock);
            state.policies.timeline = timeline;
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
        let (forced, known, timeline) = namespace.with_state(|state, _| {
            let forced = state.policies.forces.record(&resource).is_some();
            let known = !state.breakers.fleet.names(&resource).is_empty()
                || state.policies.drills.on(&resource).next().is_some();
            (forced, known, state.policies.extended_timeline())
        });
        if forced {
            let removal = records::set::<stored::Force>(&resource, None);
            let ops = vec![removal, policies::timeline_record(&timeline)];
            namespace.context.store().write_all(ops).await.map_err(store_failure)?;
        } else if !known {
            return Err(request::not_found(
                format!("nothing at or below `{resource}` has a caller, a policy or a force"),
                &namespace.name,
            ));
        }
        let status = as_operator(&namespace, &resource, Cause::Reset, &author, |state, now| {
            state.end_drills(Some((&resource, &author)), now);
            state.breakers.fleet.reset(&resource, now);
            if forced {
                state.policies.forces.remove(&resource);
                state.policies.timeline = timeline;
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
fn as_operator(
    namespace: &Arc<Namespace>,
    resource: &str,
    cause: Cause,
    author: &Author,
    change: impl FnOnce(&mut NamespaceState, Time),
) -> ResourceStatus {
    namespace.with_state(|state, now| {
        // Transitions that were already due are not the operator's.
        state.breakers.fleet.tick(now);
        state.propagate(None);
        change(state, now);
        let after = state.breakers.fleet.state(resource, now).into();
        state.propagate(Some(&Action { resource, cause, author, state: after, at: now }));
        state.status(resource, now)
    })
}
