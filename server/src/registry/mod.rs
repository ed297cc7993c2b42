//! The registry at run time: its gRPC service, the agents' use of it, and its stored records.

mod feed;
mod service;
pub(crate) mod stored;

use std::sync::Arc;
use std::time::SystemTime;

pub(crate) use feed::{Feeds, parts};
use fuseboard_core::registry::{self, Instance, Key, Override, Refused};
use fuseboard_proto::v1;
pub(crate) use service::RegistryService;
use tonic::Status;

use crate::clock::Clock;
use crate::namespace::{Namespace, WriteGuard};
use crate::request::{self, Author, store_failure};

/// Sets an override, or clears it for `None`, once that is on disk.
pub(crate) async fn set_override(
    namespace: &Arc<Namespace>,
    _: &WriteGuard,
    key: &Key,
    status: Option<registry::Status>,
    Author { who, message }: Author,
) -> Result<Arc<Instance>, Status> {
    let missing = || not_found(key, &namespace.name);
    let overridden = status.map(|status| Override { status, who, message, at: SystemTime::now() });
    let known = namespace.with_state(|state, _| state.registry.known(key).cloned());
    let mut instance = Arc::unwrap_or_clone(known.ok_or_else(missing)?);
    instance.status_override = overridden.clone().map(Arc::new);
    let record = stored::set(key, Some(&instance), namespace.context.clock);
    namespace.context.store().write_all(vec![record]).await.map_err(store_failure)?;
    let set = namespace.with_state(|state, now| state.registry.set_override(key, overridden, now));
    let (service, id, status) = (key.service(), key.id(), status.map(|it| it.as_str()));
    tracing::info!(namespace = &*namespace.name, service, id, status, "override changed");
    set.ok_or_else(missing)
}

pub(crate) fn wire(instance: &Instance, clock: Clock) -> v1::Instance {
    v1::Instance {
        override_until: override_until(instance, clock),
        ..v1::Instance::new(instance, clock.date(instance.registered_at))
    }
}

fn override_until(instance: &Instance, clock: Clock) -> Option<prost_types::Timestamp> {
    instance.override_until.map(|until| (SystemTime::now() + until.since(clock.now())).into())
}

pub(crate) fn not_found(key: &Key, namespace: &str) -> Status {
    request::not_found(format!("`{}` has no instance `{}`", key.service(), key.id()), namespace)
}

pub(crate) fn refusal(refused: impl Into<Refused>) -> Status {
    match refused.into() {
        Refused::Invalid(why) => Status::invalid_argument(why.to_string()),
        full => Status::resource_exhausted(full.to_string()),
    }
}
