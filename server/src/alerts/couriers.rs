//! The tasks that empty the outbox: one for the store, and one for each receiver.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until};

use super::outbox::Notification;
use super::receiver::{Failure, Kind};
use super::{Receiver, message};
use crate::StoreError;
use crate::namespace::NamespaceContext;

/// Lets alerts that fire together share a message.
const GATHER: Duration = Duration::from_millis(250);
/// Slack takes about one message a second.
const PACE: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_mins(1);
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// How long a stop waits for the answer to a post, which the next server would have to repeat.
const GRACE: Duration = Duration::from_secs(3);
/// Alertmanager forgets its alerts when it restarts, and expects to hear them again.
const REPEAT: Duration = Duration::from_secs(30);

pub(crate) struct AlertSender(Arc<NamespaceContext>);

impl AlertSender {
    pub(crate) async fn load(context: Arc<NamespaceContext>) -> Result<Self, StoreError> {
        context.outbox.load(context.store()).await?;
        Ok(Self(context))
    }

    /// Works until the namespace closes, then stores all that is left.
    pub(crate) async fn run(self) {
        join(self.keep_saving(), self.keep_delivering()).await;
        self.save().await;
    }

    async fn keep_saving(&self) {
        while self.unless_stopping(self.0.outbox.changed.notified()).await {
            if !self.save().await {
                self.unless_stopping(sleep(PACE)).await;
                self.0.outbox.changed.notify_one();
            }
        }
    }

    async fn save(&self) -> bool {
        let saved = self.0.outbox.save(self.0.store()).await;
        saved.inspect_err(|error| tracing::error!(%error, "alerts are not stored")).is_ok()
    }

    /// Keeps one delivery going for each receiver, as they come, change and go.
    async fn keep_delivering(&self) {
        let mut receivers = self.0.outbox.receivers.clone();
        let (mut deliveries, mut running) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            for (name, receiver) in receivers.borrow_and_update().clone() {
                if running.insert(name.clone()) {
                    deliveries.push(async move {
                        self.deliver(&name, &receiver).await;
                        name
                    });
                }
            }
            tokio::select! {
                biased;
                () = self.0.stopping.cancelled() => break,
                Some(name) = deliveries.next() => drop(running.remove(&name)),
                Ok(()) = receivers.changed() => {}
            }
        }
        deliveries.count().await;
    }

    /// Works until the namespace closes or the receiver is replaced. A post under way is finished.
    async fn deliver(&self, name: &str, receiver: &Receiver) {
        let outbox = &self.0.outbox;
        let mut ready = outbox.ready.subscribe();
        let (mut pause, mut backoff) = (Duration::ZERO, PACE);
        let (repeats, mut repeat_at) = (receiver.kind == Kind::Alertmanager, Instant::now());
        while self.unless_replaced(name, receiver, sleep(pause)).await {
            if repeats && repeat_at <= Instant::now() {
                self.repeat(name, receiver).await;
                repeat_at = Instant::now() + REPEAT;
            }
            let news = outbox.next(name, message::capacity(receiver.kind));
            if news.is_empty() {
                let work = async {
                    tokio::select! {
                        _ = ready.changed() => {}
                        () = sleep_until(repeat_at), if repeats => {}
                    }
                };
                self.unless_replaced(name, receiver, work).await;
                pause = GATHER;
                continue;
            }
            let Some(posted) = self.post(receiver, &news).await else { return };
            let error = posted.as_ref().err().map(|failure| &*failure.why);
            if let Some(asked) = posted.as_ref().err().and_then(|failure| failure.retry_after) {
                pause = asked.clamp(backoff, MAX_RETRY_AFTER);
                backoff = MAX_BACKOFF.min(2 * backoff);
                tracing::warn!(receiver = name, error, ?pause, "an alert will be sent again");
                outbox.record_attempt(name, &[], error);
            } else {
                (pause, backoff) = (PACE, PACE);
                if error.is_some() {
                    tracing::error!(
                        receiver = name,
                        error,
                        alerts = news.len(),
                        "alerts are given up"
                    );
                }
                outbox.record_attempt(name, &news, error);
            }
        }
    }

    /// A repeat that fails is not tried again, since the next one says all that it did.
    async fn repeat(&self, name: &str, receiver: &Receiver) {
        for news in self.0.outbox.repeats(name).chunks(message::capacity(receiver.kind)) {
            let Some(posted) = self.post(receiver, news).await else { return };
            let error = posted.err().map(|failure| failure.why);
            self.0.outbox.record_attempt(name, &[], error.as_deref());
            if error.is_some() {
                return tracing::warn!(receiver = name, error, "alerts could not be repeated");
            }
        }
    }

    /// `None` if the namespace closed before the answer came.
    async fn post(
        &self,
        receiver: &Receiver,
        news: &[Arc<Notification>],
    ) -> Option<Result<(), Failure>> {
        let body = message::about(receiver.kind, news);
        let too_late = async {
            self.0.stopping.cancelled().await;
            sleep(GRACE).await;
        };
        if self.0.stopping.is_cancelled() {
            return None;
        }
        tokio::select! {
            posted = receiver.post(&body) => Some(posted),
            () = too_late => None,
        }
    }

    async fn unless_replaced(
        &self,
        name: &str,
        receiver: &Receiver,
        wait: impl Future<Output = ()>,
    ) -> bool {
        let mut receivers = self.0.outbox.receivers.clone();
        let replaced = async {
            let _ = receivers
                .wait_for(|all| !all.get(name).is_some_and(|now| now.is_same(receiver)))
                .await;
        };
        tokio::select! {
            biased;
            () = replaced => false,
            waited = self.unless_stopping(wait) => waited,
        }
    }

    async fn unless_stopping(&self, wait: impl Future<Output = ()>) -> bool {
        self.0.stopping.run_until_cancelled(wait).await.is_some()
    }
}
