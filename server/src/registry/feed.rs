//! The registry's side of streams: what agents ask of it, and its news for them and for watchers.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

use fuseboard_core::fleet::AgentId;
use fuseboard_core::registry::{Instance, Key, News, Registration, WatcherId};
use fuseboard_core::{Time, name};
use fuseboard_proto::v1::registry_update::Refusal;
use fuseboard_proto::v1::{self, RegistryRequest, RegistryUpdate};
use prost::Message;

use super::refusal;
use crate::access::Caller;
use crate::clock::Clock;
use crate::namespace::NamespaceState;
use crate::request::fill_page;

/// The most answers that wait for an agent. Its next renewal asks again for any that are dropped.
const MAX_ANSWERS: usize = 1_000;

/// The streams that wait for news.
#[derive(Default)]
pub(crate) struct Feeds {
    last_id: u64,
    waiting: HashMap<WatcherId, Waker>,
}

impl Feeds {
    pub(crate) fn next_id(&mut self) -> WatcherId {
        self.last_id += 1;
        WatcherId(self.last_id)
    }
}

impl NamespaceState {
    /// Does what an agent asks, and adds to the `answers` that it has yet to hear.
    pub(crate) fn serve_registry(
        &mut self,
        (agent, watcher): (AgentId, WatcherId),
        caller: &Caller,
        mut request: RegistryRequest,
        answers: &mut RegistryUpdate,
        now: Time,
    ) {
        let echo = |service: &str, id: &str| {
            let named = name::check(service).and(name::check(id)).is_ok();
            named.then(|| v1::InstanceKey::from(&Key::new(service, id)))
        };
        request.renew.retain(|key| caller.check_service(&key.service).is_ok());
        request.cancel.retain(|key| caller.check_service(&key.service).is_ok());
        for wire in request.register {
            let instance = echo(&wire.service, &wire.id);
            let registered = caller.check_service(&wire.service).and_then(|()| {
                let registration = Registration::try_from(wire).map_err(refusal)?;
                self.registry.register(registration, Some(agent), now).map_err(refusal)
            });
            if let Err(why) = registered
                && answers.refused.len() < MAX_ANSWERS
            {
                answers.refused.push(Refusal { instance, reason: why.message().to_owned() });
            }
        }
        for key in request.renew {
            if !self.registry.renew(&(&key).into(), Some(agent), now)
                && answers.not_found.len() < MAX_ANSWERS
            {
                answers.not_found.extend(echo(&key.service, &key.id));
            }
        }
        for key in &request.cancel {
            self.registry.cancel(&key.into(), Some(agent), now);
        }
        for service in &request.unwatch {
            self.registry.unwatch(watcher, service);
        }
        for service in request.watch.iter().filter(|service| name::check(service).is_ok()) {
            self.registry.watch(watcher, service);
        }
    }

    /// A watcher's next news. If there is none, `waker` is woken when there is.
    pub(crate) fn poll_news(&mut self, watcher: WatcherId, waker: &Waker) -> Poll<News> {
        let news = self.registry.news(watcher);
        if news.is_none() {
            self.feeds.waiting.insert(watcher, waker.clone());
        }
        news.map_or(Poll::Pending, Poll::Ready)
    }

    pub(crate) fn end_feed(&mut self, watcher: WatcherId) {
        self.registry.forget(watcher);
        self.feeds.waiting.remove(&watcher);
    }

    /// The streams that have got news.
    pub(crate) fn woken_feeds(&mut self) -> impl Iterator<Item = Waker> {
        self.registry.take_woken().into_iter().filter_map(|id| self.feeds.waiting.remove(&id))
    }
}

/// Splits instances into at least one part that fits a message, each with whether more follow.
pub(crate) fn parts(
    instances: Vec<Arc<Instance>>,
    clock: Clock,
) -> impl Iterator<Item = (Vec<v1::Instance>, bool)> + Send {
    let (mut instances, mut more) = (instances.into_iter().peekable(), true);
    std::iter::from_fn(move || {
        more.then_some(())?;
        let mut part = Vec::new();
        more =
            fill_page(&mut instances, 0, |it| part.push_mut(super::wire(&it, clock)).encoded_len());
        Some((part, more))
    })
}
