//! The registry's part of the stream: what the server has yet to hear, and what it says.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fuseboard_core::Time;
use fuseboard_core::balance::{Instance, Mirror};
use fuseboard_core::link::Position;
use fuseboard_core::registry::{Key, Registration, Status, service_name};
use fuseboard_proto::v1::{self, RegistryRequest, RegistryUpdate};

use crate::Event;
use crate::guard::Signals;
use crate::registry::Directory;

/// The largest registrations take 256 KiB.
const REGISTRATIONS_PER_REQUEST: usize = 32;

pub(super) struct Registrar {
    directory: Arc<Directory>,
    /// What a server may hold. It outlasts a stream, so that the next can cancel what is gone.
    told: BTreeMap<Key, Told>,
    /// What this stream watches.
    mirrors: HashMap<Arc<str>, Mirror>,
    /// The store that last listed instances, to this process or the one that wrote the cache.
    store_id: Option<String>,
    /// When the agent last met a store that may not know the instances that the one before did.
    replaced_at: Option<Time>,
    /// Whether callers have got a new list since this was last cleared.
    pub(super) lists_changed: bool,
    /// When [`Self::request`] next has work.
    pub(super) due: Time,
}

#[derive(Default)]
struct Told {
    /// `None` if it must register again.
    sent: Option<Arc<Registration>>,
    renew_at: Time,
}

impl Registrar {
    pub(super) fn new(directory: Arc<Directory>, cached: Option<&Position>) -> Self {
        Self {
            directory,
            told: BTreeMap::new(),
            mirrors: HashMap::new(),
            store_id: cached.map(|position| position.store_id.clone()),
            replaced_at: None,
            lists_changed: false,
            due: Time::ZERO,
        }
    }

    /// A new stream knows nothing of an earlier one.
    pub(super) fn reconnect(&mut self, welcome: &v1::Welcome, now: Time) {
        let earlier = self.store_id.replace(welcome.store_id.clone());
        if welcome.replaced || earlier.is_some_and(|id| id != welcome.store_id) {
            self.replaced_at = Some(now);
        }
        self.directory.set_offline(false);
        self.told.values_mut().for_each(|told| told.sent = None);
        self.mirrors.clear();
        self.due = Time::ZERO;
    }

    /// What the server should hear now.
    pub(super) fn request(&mut self, now: Time) -> Option<RegistryRequest> {
        if now < self.due {
            return None;
        }
        self.due = Time::NEVER;
        let mut request = RegistryRequest::default();
        self.list(&mut request, now);
        self.watch(&mut request, now);
        (request != RegistryRequest::default()).then_some(request)
    }

    fn list(&mut self, request: &mut RegistryRequest, now: Time) {
        let own = self.directory.own.lock();
        let gone = self.told.extract_if(.., |key, _| !own.contains_key(key));
        request.cancel.extend(gone.map(|(key, _)| (&key).into()));
        for (key, registration) in own.iter() {
            let told = self.told.entry(key.clone()).or_default();
            if told.sent.as_ref() != Some(registration) {
                if request.register.len() == REGISTRATIONS_PER_REQUEST {
                    self.due = now;
                    continue;
                }
                request.register.push((&**registration).into());
                told.sent = Some(Arc::clone(registration));
                told.renew_at = now + registration.renews_after();
            } else if now >= told.renew_at {
                request.renew.push(key.into());
                told.renew_at = now + registration.renews_after();
            }
            self.due = self.due.min(told.renew_at);
        }
    }

    fn watch(&mut self, request: &mut RegistryRequest, now: Time) {
        let watched = self.directory.watched.lock();
        let gone = self.mirrors.extract_if(|service, _| !watched.contains_key(service));
        request.unwatch.extend(gone.map(|(service, _)| service.to_string()));
        for (service, callers) in watched.iter() {
            let known = callers.borrow().clone();
            let mirror = self.mirrors.entry(Arc::clone(service)).or_insert_with(|| {
                request.watch.push(service.to_string());
                let earlier = known.clone().or_else(|| self.directory.cached(service));
                let kept = earlier.zip(self.replaced_at);
                kept.map(|(list, since)| Mirror::keeping(&list, since)).unwrap_or_default()
            });
            if let Some(list) = mirror.take(known.as_deref(), now) {
                callers.send_replace(Some(list));
                self.directory.forget_cached(service);
                self.lists_changed = true;
            }
            self.due = self.due.min(mirror.due());
        }
    }

    /// Cancels everything, for an agent that stops.
    pub(super) fn last_request(&mut self) -> Option<RegistryRequest> {
        let cancel: Vec<_> = std::mem::take(&mut self.told).keys().map(Into::into).collect();
        (!cancel.is_empty()).then(|| RegistryRequest { cancel, ..Default::default() })
    }

    /// Callers get what it brings at the next [`Self::request`].
    pub(super) fn hear(&mut self, update: RegistryUpdate, signals: &Signals) {
        self.due = Time::ZERO;
        if let Some(mirror) = self.mirrors.get_mut(&*update.snapshot_of) {
            mirror.start_over();
        }
        for wire in update.instances {
            let status = wire.status().known().unwrap_or(Status::Unknown);
            let v1::Instance { registration: Some(own), suspect, stale, removed, .. } = wire else {
                continue;
            };
            if let Some(mirror) = self.mirrors.get_mut(&service_name(&own.service)) {
                let id = own.id.clone();
                // An instance that cannot be read cannot be called.
                let own = Registration::try_from(own).ok().filter(|_| !removed);
                mirror.change(&id, own.map(|own| Instance::new(own, status, suspect, stale)));
            }
        }
        for key in &update.not_found {
            if let Some(told) = self.told.get_mut(&key.into()) {
                told.sent = None;
            }
        }
        // The next renewal of a refused instance is not found, and so it tries again.
        for v1::registry_update::Refusal { instance, reason } in update.refused {
            let v1::InstanceKey { service, id } = instance.unwrap_or_default();
            tracing::error!(service, id, reason, "the server refused a registration");
            signals.tell(Event::RegistrationRefused { service, id, reason });
        }
    }
}
