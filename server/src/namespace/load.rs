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
    host: &NamespaceContext,
    name: &str,
    store: &dyn Store,
) -> Result<(Log, NamespaceState), StoreError> {
    let (mut log, mut live) = (Log::default(), NamespaceState::new(host, name));
    let mut changes = Vec::new();
    if let Some(number) = Log::head(store).await? {
        let content;
        (log, content) = Log::read(store, number).await?;
        changes.extend(log.written_at());
        live.publish(Arc::new(Published::load(name, number, content)?), host.clock.now());
    }
    for incident in records::load::<Incident>(store).await?.into_values() {
        live.alerts.restore(incident, host.clock.now());
    }
    for (alert, rule) in live.published.revision.alerts() {
        if let Err(error) = host.outbox.check(alert, &rule.value) {
            tracing::warn!(namespace = name, %error, "a stored alert rule cannot notify");
        }
    }
    for resource in records::load::<Breaker>(store).await?.keys() {
        live.restore(resource, host.clock.now());
    }
    for (resource, record) in records::load::<Force>(store).await? {
        changes.extend(record.at);
        live.forces.insert(resource, record, host.clock);
    }
    live.timeline = super::timeline::load(store, changes).await?;
    live.forces_changed(host.clock.now());
    live.events = EventLog::load(records::load::<StateEvent>(store).await?);
    for (key, record) in records::load::<Instance>(store).await? {
        registry::stored::restore(&mut live.registry, &key, record, host.clock)?;
    }
    // What was loaded is no news.
    live.fleet.take_transitions();
    Ok((log, live))
}
