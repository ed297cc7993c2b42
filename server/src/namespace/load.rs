//! A namespace from its records. All are read first, so that no agent is served a part of one.

use std::sync::Arc;

use fuseboard_proto::v1::{Incident, StateEvent};

use super::{NamespaceContext, NamespaceState};
use crate::policies::Published;
use crate::states::EventLog;
use crate::store::revisions::Log;
use crate::store::stored::{Breaker, Force, Instance};
use crate::store::{Store, records};
use crate::{StoreError, registry};

pub(crate) async fn read(
    context: &NamespaceContext,
    name: &str,
    store: &dyn Store,
) -> Result<(Log, NamespaceState), StoreError> {
    let (mut log, mut state) = (Log::default(), NamespaceState::new(context, name));
    let mut changes = Vec::new();
    if let Some(number) = Log::head(store).await? {
        let content;
        (log, content) = Log::read(store, number).await?;
        changes.extend(log.written_at());
        state.publish(Arc::new(Published::load(name, number, content)?), context.clock.now());
    }
    for incident in records::load::<Incident>(store).await?.into_values() {
        state.alerts.restore(incident, context.clock.now());
    }
    for (alert, rule) in state.published.revision.alerts() {
        if let Err(error) = context.outbox.check(alert, &rule.value) {
            tracing::warn!(namespace = name, %error, "a stored alert rule cannot notify");
        }
    }
    for resource in records::load::<Breaker>(store).await?.keys() {
        state.restore(resource, context.clock.now());
    }
    for (resource, record) in records::load::<Force>(store).await? {
        changes.extend(record.at);
        state.forces.insert(resource, record, context.clock);
    }
    state.timeline = super::timeline::load(store, changes).await?;
    state.forces_changed(context.clock.now());
    state.events = EventLog::load(records::load::<StateEvent>(store).await?);
    for (key, record) in records::load::<Instance>(store).await? {
        registry::stored::restore(&mut state.registry, &key, record, context.clock)?;
    }
    // What was loaded is no news.
    state.fleet.take_transitions();
    Ok((log, state))
}
