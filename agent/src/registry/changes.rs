//! A discovery as tower's `Discover`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio_stream::Stream;
use tokio_stream::wrappers::WatchStream;
use tower::discover::Change;

use super::{Discovery, Instance};
use crate::directory::Known;

impl Discovery {
    /// A tower `Discover` of the [preferred](Self::preferred) instances, by id. `connect` makes the
    /// service for an instance, and again when its address changes.
    pub fn changes<S, F: FnMut(&Instance) -> S>(&self, connect: F) -> Changes<F> {
        Changes {
            lists: WatchStream::new(self.known.clone()),
            discovery: self.clone(),
            given: BTreeMap::new(),
            owed: Vec::new(),
            connect: Box::new(connect),
        }
    }
}

/// The stream that [`Discovery::changes`] makes. It never ends.
pub struct Changes<F> {
    /// Dropped before `discovery`, which counts the service's followers as it goes.
    lists: WatchStream<Known>,
    discovery: Discovery,
    given: BTreeMap<String, Instance>,
    owed: Vec<Change<String, Instance>>,
    connect: Box<F>,
}

impl<F> Changes<F> {
    fn catch_up(&mut self) {
        let wanted = self.discovery.preferred().into_iter().map(|it| (it.id().to_owned(), it));
        let mut before = std::mem::replace(&mut self.given, wanted.collect());
        let address = |it: &Instance| (it.authority(), it.is_tls());
        for (id, instance) in &self.given {
            if before.remove(id).is_none_or(|old| address(&old) != address(instance)) {
                self.owed.push(Change::Insert(id.clone(), instance.clone()));
            }
        }
        self.owed.extend(before.into_keys().map(Change::Remove));
    }
}

impl<S, F: FnMut(&Instance) -> S> Stream for Changes<F> {
    type Item = Result<Change<String, S>, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        crate::runtime::restart_if_forked();
        loop {
            let change = match self.owed.pop() {
                Some(Change::Insert(id, instance)) => Change::Insert(id, (self.connect)(&instance)),
                Some(Change::Remove(id)) => Change::Remove(id),
                None if ready!(Pin::new(&mut self.lists).poll_next(cx)).is_none() => {
                    return Poll::Ready(None);
                }
                None => {
                    self.catch_up();
                    continue;
                }
            };
            return Poll::Ready(Some(Ok(change)));
        }
    }
}

impl<F> fmt::Debug for Changes<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes")
            .field("service", &self.discovery.service())
            .finish_non_exhaustive()
    }
}
