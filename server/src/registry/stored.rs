//! An instance as a record: what it said, its override, and whether its stream broke.

use fuseboard_core::registry::{Instance, Key, Registration, Registry};
use fuseboard_proto::v1;
use prost::Message;

use crate::StoreError;
use crate::clock::Clock;
use crate::store::{Op, decode, records, stored};

/// Stores the instance, or removes its record. An absent one is stored only for its override.
pub(crate) fn set(key: &Key, instance: Option<&Instance>, clock: Clock) -> Op {
    let instance = instance.filter(|it| !it.removed || it.status_override.is_some());
    let record = instance.map(|instance| stored::Instance {
        registration: v1::Registration::from(&*instance.registration).encode_to_vec().into(),
        status_override: (instance.status_override.as_deref())
            .map(|overridden| v1::InstanceOverride::from(overridden).encode_to_vec().into()),
        eureka: instance.registration.eureka.clone(),
        suspect: instance.suspect,
        override_until: super::override_until(instance, clock),
    });
    records::set(&format!("{}\0{}", key.service(), key.id()), record.as_ref())
}

pub(crate) fn restore(
    registry: &mut Registry,
    name: &str,
    record: stored::Instance,
    clock: Clock,
) -> Result<(), StoreError> {
    let wire: v1::Registration = decode(name, record.registration)?;
    let mut registration = Registration::try_from(wire)
        .map_err(|why| StoreError::Damaged(format!("the instance {name:?}: {why}")))?;
    registration.eureka = record.eureka;
    let overridden =
        record.status_override.map(|overridden| decode::<v1::InstanceOverride>(name, overridden));
    let overridden = overridden.transpose()?.map(Into::into);
    match (record.override_until, overridden) {
        (None, overridden) => {
            registry.restore(registration, overridden, record.suspect, clock.now())
        }
        (Some(until), Some(overridden)) => {
            registry.restore_absent(registration, overridden, clock.moment(until), clock.now());
        }
        (Some(_), None) => {
            return Err(StoreError::Damaged(format!(
                "the instance {name:?} has lost its override"
            )));
        }
    }
    Ok(())
}
