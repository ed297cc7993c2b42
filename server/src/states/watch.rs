//! Watch streams: a snapshot, then every event in order.
//!
//! A watcher subscribes and takes its snapshot under one hold of the namespace's lock, so nothing
//! falls between them. One whose queue fills is unsubscribed; it reads what it has, and begins anew.

use std::collections::VecDeque;
use std::sync::Arc;

use fuseboard_core::name;
use fuseboard_proto::v1::watch_response::{Kind, Snapshot};
use fuseboard_proto::v1::{StateEvent, WatchResponse};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tonic::Status;

use crate::namespace::Namespace;
use crate::request::{self, fill_page};

/// How far a watcher may fall behind.
const QUEUED_EVENTS: usize = 1_024;

/// Those who watch one namespace, each with the name that it watches.
#[derive(Default)]
pub(crate) struct Watchers(Vec<(Arc<str>, mpsc::Sender<Arc<StateEvent>>)>);

impl Watchers {
    pub(super) fn send(&mut self, event: StateEvent) {
        let event = Arc::new(event);
        self.0.retain(|(prefix, queue)| {
            // A force or a reset above the watched name shows in the events of the names below it.
            !name::covers(prefix, &event.resource) || queue.try_send(Arc::clone(&event)).is_ok()
        });
    }

    fn subscribe(&mut self, prefix: &Arc<str>) -> mpsc::Receiver<Arc<StateEvent>> {
        self.0.retain(|(_, queue)| !queue.is_closed());
        let (queue, events) = mpsc::channel(QUEUED_EVENTS);
        self.0.push((Arc::clone(prefix), queue));
        events
    }
}

struct Watch {
    namespace: Arc<Namespace>,
    prefix: Arc<str>,
    feed: Feed,
    _permit: OwnedSemaphorePermit,
}

/// One subscription: the parts of its snapshot that are not yet sent, and all that came after.
struct Feed {
    snapshot: VecDeque<Snapshot>,
    events: mpsc::Receiver<Arc<StateEvent>>,
}

impl Feed {
    fn begin(namespace: &Arc<Namespace>, prefix: &Arc<str>, resync: bool) -> Self {
        let (statuses, events) = namespace.with_state(|state, now| {
            let names = state.fleet.names(prefix);
            let statuses: Vec<_> = names.iter().map(|name| state.status(name, now)).collect();
            (statuses, state.watchers.subscribe(prefix))
        });
        let mut statuses = statuses.into_iter().peekable();
        let mut snapshot = VecDeque::new();
        while snapshot.back().is_none_or(|part: &Snapshot| part.more) {
            let mut resources = Vec::new();
            let more =
                fill_page(&mut statuses, 0, |status| resources.push_mut(status).encoded_len());
            snapshot.push_back(Snapshot { resources, more, resync });
        }
        Self { snapshot, events }
    }
}

impl Watch {
    async fn next(&mut self) -> Result<Kind, Status> {
        loop {
            if let Some(part) = self.feed.snapshot.pop_front() {
                return Ok(Kind::Snapshot(part));
            }
            let event =
                self.namespace.context.stopping.run_until_cancelled(self.feed.events.recv());
            match event.await.ok_or_else(request::stopping)? {
                Some(event) => return Ok(Kind::Event(Arc::unwrap_or_clone(event))),
                None => self.feed = Feed::begin(&self.namespace, &self.prefix, true),
            }
        }
    }
}

pub(super) fn stream(
    namespace: Arc<Namespace>,
    prefix: &str,
    permit: OwnedSemaphorePermit,
) -> BoxStream<'static, Result<WatchResponse, Status>> {
    let prefix = prefix.into();
    let feed = Feed::begin(&namespace, &prefix, false);
    let watch = Watch { namespace, prefix, feed, _permit: permit };
    let next = |mut watch: Watch| async move {
        let kind = watch.next().await?;
        Ok(Some((WatchResponse { kind: Some(kind) }, watch)))
    };
    stream::try_unfold(watch, next).boxed()
}
