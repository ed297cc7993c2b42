//! The registry's part of the stream: what the server has yet to hear, and what it says.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fuseboard_core::Time;
use fuseboard_core::balance::{Instance, Mirror};
use fuseboard_core::link::Position;
use fuseboard_core::registry::{Key, Registration, Status, service_name};
use fuseboard_proto::v1::{self, RegistryRequest, RegistryUpdate};

use crate::Event;
use crate::directory::Directory;
use crate::events::Notifier;

/// The largest registrations take 256 KiB.
const REGISTRATIONS_PER_REQUEST: usize = 32;

pub(super) struct Registrar {
    /// What a server may hold. It outlasts a stream, so that the next can cancel what is gone.
    sent: BTreeMap<Key, Sent>,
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
struct Sent {
    /// `None` if it must register again.
    registration: Option<Arc<Registration>>,
    renew_at: Time,
}

impl Registrar {
    pub(super) fn new(cached: Option<&Position>) -> Self {
        Self {
            sent: BTreeMap::new(),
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
        self.sent.values_mut().for_each(|sent| sent.registration = None);
        self.mirrors.clear();
        self.due = Time::ZERO;
    }

    /// What the server should hear now.
    pub(super) fn request(&mut self, directory: &Directory, now: Time) -> Option<RegistryRequest> {
        if now < self.due {
            return None;
        }
        self.due = Time::NEVER;
        let mut request = RegistryRequest::default();
        self.list(directory, &mut request, now);
        self.watch(directory, &mut request, now);
        (request != RegistryRequest::default()).then_some(request)
    }

    fn list(&mut self, directory: &Directory, request: &mut RegistryRequest, now: Time) {
        let own = directory.own.lock();
        let gone = self.sent.extract_if(.., |key, _| !own.contains_key(key));
        request.cancel.extend(gone.map(|(key, _)| (&key).into()));
        for (key, registration) in own.iter() {
            let sent = self.sent.entry(key.clone()).or_default();
            if sent.registration.as_ref() != Some(registration) {
                if request.register.len() == REGISTRATIONS_PER_REQUEST {
                    self.due = now;
                    continue;
                }
                request.register.push((&**registration).into());
                sent.registration = Some(Arc::clone(registration));
                sent.renew_at = now + registration.renews_after();
            } else if now >= sent.renew_at {
                request.renew.push(key.into());
                sent.renew_at = now + registration.renews_after();
            }
            self.due = self.due.min(sent.renew_at);
        }
    }

    fn watch(&mut self, directory: &Directory, request: &mut RegistryRequest, now: Time) {
        let watched = directory.watched.lock();
        let gone = self.mirrors.extract_if(|service, _| !watched.contains_key(service));
        request.unwatch.extend(gone.map(|(service, _)| service.to_string()));
        for (service, callers) in watched.iter() {
            let known = callers.borrow().clone();
            let mirror = self.mirrors.entry(Arc::clone(service)).or_insert_with(|| {
                request.watch.push(service.to_string());
                let earlier = known.clone().or_else(|| directory.cached(service));
                let kept = earlier.zip(self.replaced_at);
                kept.map(|(list, since)| Mirror::keeping(&list, since)).unwrap_or_default()
            });
            if let Some(list) = mirror.take(known.as_deref(), now) {
                callers.send_replace(Some(list));
                directory.forget_cached(service);
                self.lists_changed = true;
            }
            self.due = self.due.min(mirror.due());
        }
    }

    /// Cancels everything, for an agent that stops.
    pub(super) fn last_request(&mut self) -> Option<RegistryRequest> {
        let cancel: Vec<_> = std::mem::take(&mut self.sent).keys().map(Into::into).collect();
        (!cancel.is_empty()).then(|| RegistryRequest { cancel, ..Default::default() })
    }

    /// Callers get what it brings at the next [`Self::request`].
    pub(super) fn hear(&mut self, update: RegistryUpdate, notifier: &Notifier) {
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
            if let Some(sent) = self.sent.get_mut(&key.into()) {
                sent.registration = None;
            }
        }
        // The next renewal of a refused instance is not found, and so it tries again.
        for v1::registry_update::Refusal { instance, reason } in update.refused {
            let v1::InstanceKey { service, id } = instance.unwrap_or_default();
            tracing::error!(service, id, reason, "the server refused a registration");
            notifier.send(Event::RegistrationRefused { service, id, reason });
        }
    }
}
