//! Which instances each document holds. The namespace's lock is held only to copy pointers.

use std::sync::Arc;

use fuseboard_core::registry::{Instance, Registry};

use super::outgoing::{Application, Document, Listed, hash_code};
use super::path;
use super::record::{Record, SECURE_VIP, VIP};
use crate::clock::Clock;
use crate::namespace::Namespace;

const VERSIONS_OF_AN_EPOCH: u64 = 1_000_000_000;
const EPOCHS: u64 = 9_000_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum View {
    All,
    Delta,
    App(Arc<str>),
    Vip(Arc<str>),
    Svip(Arc<str>),
}

/// The registry's version, and the view's document then. An application without instances has none.
pub(super) fn document(namespace: &Arc<Namespace>, view: &View) -> (u64, Option<Document>) {
    let (version, mut hash, mut instances) = namespace.with_state(|state, _| {
        let registry = &state.registry.table;
        let listed = |instance| listed(registry, namespace.context.clock, instance);
        let instances: Vec<_> = match view {
            View::Delta => registry.recent().map(listed).collect(),
            View::App(service) => registry.instances(service, None).map(listed).collect(),
            _ => registry.instances("", None).map(listed).collect(),
        };
        (registry.version(), hash_code(registry.counts()), instances)
    });
    if let View::Vip(name) | View::Svip(name) = view {
        let field = if matches!(view, View::Vip(_)) { VIP } else { SECURE_VIP };
        instances.retain(|listed| {
            let names = Record::of(&listed.instance.registration).texts.remove(field);
            names.unwrap_or_default().split(',').any(|it| it.trim().eq_ignore_ascii_case(name))
        });
        hash = hash_code(instances.iter().map(|listed| (listed.instance.status(), 1)));
    }
    // A stable sort, so that a delta's changes of one application keep their order.
    instances.sort_by(|a, b| a.instance.key().service().cmp(b.instance.key().service()));
    let mut apps = instances
        .chunk_by(|a, b| a.instance.key().service() == b.instance.key().service())
        .map(|app| Application { name: app[0].app(), instance: app.to_vec() });
    if let View::App(_) = view {
        return (version, apps.next().map(Document::Application));
    }
    let delta = versions_delta(namespace.context.meta.epoch, version).to_string();
    (version, Some(Document::Applications { version: delta, hash, application: apps.collect() }))
}

/// Some clients skip a delta whose version they have just seen, so it differs after a change and
/// after a restart. None relies on its order. It wraps below 2^53, which every language can read.
fn versions_delta(epoch: u64, version: u64) -> u64 {
    1 + epoch % EPOCHS * VERSIONS_OF_AN_EPOCH + version % VERSIONS_OF_AN_EPOCH
}

/// The instance with this id in the application, or in any for `""`.
pub(super) fn find(registry: &Registry, clock: Clock, app: &str, id: &str) -> Option<Document> {
    let instance = registry.get(&path::resolve(registry, app, id))?;
    Some(Document::Instance(listed(registry, clock, instance)))
}

fn listed(registry: &Registry, clock: Clock, instance: &Arc<Instance>) -> Listed {
    let renewed_at = registry.renewed_at(instance.key()).unwrap_or(instance.changed_at);
    Listed { instance: Arc::clone(instance), renewed_at, clock }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_delta_is_positive_and_under_2_to_the_53_and_tells_neighbours_apart() {
        for epoch in [0, 1, EPOCHS - 1, EPOCHS, 9_223_373, i64::MAX as u64] {
            for version in [0, VERSIONS_OF_AN_EPOCH - 1, u64::MAX - 1] {
                let number = versions_delta(epoch, version);
                assert!((1..1 << 53).contains(&number), "{number}");
                assert_ne!(number, versions_delta(epoch, version + 1));
                assert_ne!(number, versions_delta(epoch + 1, version));
            }
        }
    }
}
