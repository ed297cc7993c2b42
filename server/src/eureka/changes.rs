//! Writes to the registry: which record wins, and what a call on the status route changes.

use std::sync::Arc;

use fuseboard_core::registry::{
    ANONYMOUS, Instance, Key, Registration, Status, StatusCaller, StatusEffect,
};

use super::incoming::{Sent, timestamp};
use super::record::{Record, ZONE, status_name, status_named};
use super::{Refusal, path};
use crate::Role;
use crate::namespace::{Namespace, Turn};
use crate::registry::{refusal, set_override};
use crate::request::{Scope, store_failure};

pub(super) fn register(scope: &Scope, sent: Sent) -> Result<(), Refusal> {
    let Sent { registration: mut new, dirty } = sent;
    scope.caller.check_service(new.key.service())?;
    scope.namespace.step(|live, now| {
        if let Some(old) = live.registry.get(&new.key).map(|known| &*known.registration)
            && dirty.is_some()
            && dirty < last_dirty(old)
        {
            new = old.clone();
        }
        live.registry.register(new, None, now).map_err(refusal)?;
        Ok(())
    })
}

fn last_dirty(of: &Registration) -> Option<u64> {
    Record::sent(of)?.dirty
}

/// The instance that a path names, which the caller may change.
pub(super) struct Target {
    scope: Scope,
    key: Key,
}

/// A call on the status route.
#[derive(Clone, Copy)]
pub(super) enum StatusCall {
    Put(Status),
    /// With the status to leave, if the call names one.
    Delete(Option<Status>),
}

impl StatusCall {
    pub(super) fn put(value: Option<&str>) -> Result<Self, Refusal> {
        status(value.unwrap_or_default()).map(Self::Put)
    }

    pub(super) fn delete(value: Option<&str>) -> Result<Self, Refusal> {
        value.map(status).transpose().map(Self::Delete)
    }
}

impl Target {
    pub(super) fn new(scope: &Scope, app: &str, id: &str) -> Result<Self, Refusal> {
        scope.caller.check_service(app)?;
        let key = scope.namespace.step(|live, _| path::resolve(&live.registry, app, id));
        Ok(Self { scope: scope.clone(), key })
    }

    /// [`Refusal::Unknown`] also asks a client for the newer record or the status that it has.
    pub(super) fn renew(&self, dirty: Option<&str>) -> Result<(), Refusal> {
        let dirty = timestamp(dirty)?;
        let renewed = self.scope.namespace.step(|live, now| {
            let known = live.registry.get(&self.key).filter(|it| it.status() != Status::Unknown);
            known.cloned().filter(|_| live.registry.renew(&self.key, None, now))
        });
        let stored = last_dirty(&renewed.ok_or(Refusal::Unknown)?.registration);
        found(stored.is_none() || dirty <= stored)
    }

    pub(super) fn cancel(&self) -> Result<(), Refusal> {
        let Self { scope, key } = self;
        found(scope.namespace.step(|live, now| live.registry.cancel(key, None, now)))
    }

    pub(super) fn add_metadata(&self, entries: &[(String, String)]) -> Result<(), Refusal> {
        self.amend(|own| {
            own.metadata.extend(entries.iter().cloned());
            if entries.iter().any(|(key, _)| key == ZONE) {
                own.zone = Record::of(own).zone(&own.metadata);
            }
        })
    }

    /// Every client library sends its `lastDirtyTimestamp` on this route, and a person seldom does.
    pub(super) async fn change_status(
        self,
        call: StatusCall,
        dirty: Option<&str>,
    ) -> Result<(), Refusal> {
        let caller = match (self.scope.caller.role(), self.scope.caller.name(), dirty) {
            (Role::Agent, ..) => StatusCaller::Agent,
            (_, Some(_), _) => StatusCaller::Operator,
            (_, None, Some(_)) => StatusCaller::AnonymousClient,
            (_, None, None) => StatusCaller::Anonymous,
        };
        // In one turn, so that no override is set between the decision and the write.
        let namespace = Arc::clone(&self.scope.namespace);
        let write = |namespace: Arc<Namespace>, turn| async move {
            let changed = self.write_status(&turn, call, caller).await;
            // A client does not repeat this call, so a crash must not lose it.
            if changed.is_ok() {
                namespace.save_states(&turn).await.map_err(store_failure)?;
            }
            Ok(changed)
        };
        namespace.write(write).await?
    }

    async fn write_status(
        &self,
        turn: &Turn,
        call: StatusCall,
        caller: StatusCaller,
    ) -> Result<(), Refusal> {
        let Self { scope, key } = self;
        let known = scope.namespace.step(|live, _| live.registry.known(key).cloned());
        let instance = known.ok_or(Refusal::Unknown)?;
        let author = scope.author(ANONYMOUS, "")?;
        let write = |status| set_override(&scope.namespace, turn, key, status, author);
        // Nothing would ask any other instance to report again, so it keeps its status.
        let reports_here = !instance.removed && Record::sent(&instance.registration).is_some();
        match (caller.effect(&instance), call) {
            (StatusEffect::Report, _) => self.report_own(&instance, call)?,
            (StatusEffect::ReportAndClear, _) => {
                self.report_own(&instance, call)?;
                write(None).await?;
            }
            (StatusEffect::Override, StatusCall::Put(status)) => {
                // As in Eureka, it takes effect even while the instance reports `STARTING`.
                if write(Some(status)).await?.status() != status && reports_here {
                    self.amend(|own| own.status = status)?;
                }
            }
            (StatusEffect::Override, StatusCall::Delete(left)) => {
                if instance.status_override.is_some() {
                    if reports_here {
                        self.amend(|own| own.status = left.unwrap_or(Status::Unknown))?;
                    }
                    write(None).await?;
                }
            }
            (StatusEffect::Refuse, _) => {
                return Err(Refusal::Conflict(
                    "an operator has overridden this instance; change or clear the override with \
                     `fuseboard instances` or the dashboard",
                ));
            }
        }
        Ok(())
    }

    fn report_own(&self, instance: &Instance, call: StatusCall) -> Result<(), Refusal> {
        found(!instance.removed)?;
        if Record::sent(&instance.registration).is_none() {
            return Err(Refusal::Conflict(
                "this instance did not register through the Eureka API; it must report its \
                 status where it registered",
            ));
        }
        self.amend(|own| match call {
            StatusCall::Put(status) | StatusCall::Delete(Some(status)) => own.status = status,
            StatusCall::Delete(None) if own.status == Status::Up => {}
            // Its next heartbeat then makes it register, with the status that it has.
            StatusCall::Delete(None) => own.status = Status::Unknown,
        })
    }

    fn amend(&self, amend: impl FnOnce(&mut Registration)) -> Result<(), Refusal> {
        let Self { scope, key } = self;
        let known = scope.namespace.step(|live, now| live.registry.amend(key, amend, now));
        found(known.map_err(refusal)?)
    }
}

fn found(known: bool) -> Result<(), Refusal> {
    known.then_some(()).ok_or(Refusal::Unknown)
}

fn status(value: &str) -> Result<Status, Refusal> {
    status_named(value).ok_or_else(|| {
        let all = Status::ALL.map(status_name).join(", ");
        Refusal::Invalid(format!("value: it must be one of {all}, and this is {value:?}"))
    })
}
