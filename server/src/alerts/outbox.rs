//! The notifications that wait for each receiver, and those that are not yet stored.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuseboard_core::alerts::Step;
use fuseboard_core::policy::{AlertRule, PolicyError};
use fuseboard_proto::v1;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tonic::Status;

use super::Receiver;
use super::message::{self, Id, Notification};
use super::receiver::Failure;
use crate::store::stored::{self, notice::Event};
use crate::store::{Op, Store, StoreError, decode, records};

/// The most that wait for one receiver. The oldest make room.
const MAX_PENDING: usize = 20_000;
/// Alertmanager ignores an end that is still ahead by its own clock, so ends are repeated too, for
/// this long and up to this many.
const REPEAT_ENDS_FOR: Duration = Duration::from_mins(15);
const MAX_REPEATED_ENDS: usize = 1_000;

pub(crate) struct Outbox {
    namespace: String,
    pub(super) receivers: watch::Receiver<BTreeMap<String, Receiver>>,
    /// Tells the sender that there may be something to send.
    pub(super) ready: watch::Sender<()>,
    /// Tells the sender that there is something to store.
    pub(super) changed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    latest: Id,
    /// Notifications up to here have been through the store, and may be sent.
    released: Id,
    queues: BTreeMap<String, Queue>,
    unsaved: BTreeMap<Record, Op>,
    /// The latest of each incident that lasts.
    firing: BTreeMap<String, Arc<Notification>>,
    /// The latest ends, oldest first.
    ended: VecDeque<(Instant, Arc<Notification>)>,
}

/// Notices sort first, so that a crash within a write repeats a message and does not lose it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Record {
    Notice(Id, String),
    Incident(String),
}

#[derive(Default)]
struct Queue {
    pending: BTreeMap<Id, Arc<Notification>>,
    dropped: u64,
    last_error: String,
}

impl Outbox {
    pub(crate) fn new(
        namespace: &str,
        receivers: &watch::Sender<BTreeMap<String, Receiver>>,
        epoch: u64,
    ) -> Self {
        let state = State { latest: (epoch, 0), released: (epoch, 0), ..State::default() };
        Self {
            namespace: namespace.to_owned(),
            receivers: receivers.subscribe(),
            ready: watch::Sender::default(),
            changed: Notify::new(),
            state: state.into(),
        }
    }

    /// Posts a test message to a receiver, at once.
    pub(crate) async fn send_test(&self, name: &str) -> Result<(), Status> {
        let receiver = self.receiver(name).map_err(Status::not_found)?;
        let posted = receiver.post(&message::test(receiver.kind, &self.namespace)).await;
        posted.map_err(|Failure { why, .. }| {
            Status::failed_precondition(format!("`{name}` did not take the message: {why}"))
        })
    }

    /// Refuses a rule that names a receiver which this server lacks.
    pub(crate) fn check(&self, name: &str, rule: &AlertRule) -> Result<(), PolicyError> {
        let found = rule.notify.iter().try_for_each(|receiver| self.receiver(receiver).map(drop));
        found.map_err(|why| PolicyError::new(why).within("notify").within(name).within("alerts"))
    }

    pub(super) fn receiver(&self, receiver: &str) -> Result<Receiver, String> {
        let receivers = self.receivers.borrow();
        receivers.get(receiver).cloned().ok_or_else(|| {
            let known: Vec<_> = receivers.keys().take(20).map(String::as_str).collect();
            let advice = match known.is_empty() {
                true => "name it under `receivers` in the file for `serve --config`".to_owned(),
                false => format!("it has {}", known.join(", ")),
            };
            format!("the server has no receiver `{receiver}`; {advice}")
        })
    }

    /// Loads what earlier servers left unsent. Those for a removed receiver await its return.
    pub(crate) async fn load(&self, store: &dyn Store) -> Result<(), StoreError> {
        for (key, notice) in records::load::<stored::Notice>(store).await? {
            let notification = Notification {
                id: (notice.epoch, notice.count),
                namespace: self.namespace.clone(),
                event: notice.event(),
                at: notice.at.unwrap_or_default(),
                incident: decode(&key, notice.incident)?,
            };
            let mut state = self.state.lock();
            // A backup brings the epochs of another store.
            state.latest = state.latest.max(notification.id);
            state.released = state.latest;
            let queue = state.queues.entry(notice.receiver).or_default();
            queue.pending.insert(notification.id, Arc::new(notification));
        }
        for incident in records::load::<v1::Incident>(store).await?.into_values() {
            let notification = self.notification(Id::default(), Event::Firing, &incident);
            self.state.lock().firing.insert(record_name(&incident), notification);
        }
        Ok(())
    }

    fn notification(&self, id: Id, event: Event, incident: &v1::Incident) -> Arc<Notification> {
        let (namespace, at) = (self.namespace.clone(), SystemTime::now().into());
        Arc::new(Notification { id, namespace, event, at, incident: incident.clone() })
    }

    pub(super) fn submit(&self, step: Step, incident: &v1::Incident) {
        let namespace = &*self.namespace;
        let v1::Incident { rule, resource, errors, .. } = incident;
        let mut state = self.state.lock();
        let name = record_name(incident);
        let lasts = matches!(step, Step::Started | Step::Grew);
        let op = records::set(&name, lasts.then_some(incident));
        if lasts {
            let notification = self.notification(Id::default(), Event::Firing, incident);
            state.firing.insert(name.clone(), notification);
        } else {
            state.firing.remove(&name);
        }
        state.unsaved.insert(Record::Incident(name), op);
        self.changed.notify_one();
        let event = match step {
            Step::Grew => return,
            Step::Started => Event::Firing,
            Step::Recovered => Event::Recovered,
            Step::Withdrawn => Event::Withdrawn,
        };
        tracing::info!(namespace, rule, resource, errors, "alert {}", event.as_str());
        state.latest.1 = state.latest.1.wrapping_add(1);
        let notification = self.notification(state.latest, event, incident);
        if !lasts {
            state.ended.push_back((Instant::now(), Arc::clone(&notification)));
            if state.ended.len() > MAX_REPEATED_ENDS {
                state.ended.pop_front();
            }
        }
        for receiver in &incident.notify {
            match self.receiver(receiver) {
                Ok(_) => state.enqueue(receiver, &notification),
                Err(error) => tracing::error!(namespace, rule, error, "an alert is not sent"),
            }
        }
    }

    /// Stores what has changed, then lets it be sent. A failing disk does not silence an alert.
    pub(super) async fn save(&self, store: &dyn Store) -> Result<(), StoreError> {
        let (unsaved, latest) = {
            let mut state = self.state.lock();
            (std::mem::take(&mut state.unsaved), state.latest)
        };
        let saved = store.write_all(unsaved.values().cloned().collect()).await;
        let mut state = self.state.lock();
        if saved.is_err() {
            let newer = std::mem::replace(&mut state.unsaved, unsaved);
            state.unsaved.extend(newer);
            // Removals must not pile up for ever. One that is lost only repeats a message.
            if state.unsaved.len() > MAX_PENDING {
                state.unsaved.retain(|_, op| matches!(op, Op::Put(..)));
            }
        }
        state.released = latest;
        self.ready.send_replace(());
        saved
    }

    /// What the next message holds: the oldest notification, and more of its kind, but
    /// nothing that would overtake an earlier one of the same incident.
    pub(super) fn next(&self, receiver: &str, most: usize) -> Vec<Arc<Notification>> {
        let state = self.state.lock();
        let queue = state.queues.get(receiver).into_iter();
        let mut ready = queue
            .flat_map(|queue| queue.pending.range(..=state.released))
            .map(|(_, notification)| notification)
            .peekable();
        let Some(&first) = ready.peek() else { return Vec::new() };
        let mut seen = HashSet::new();
        let alike = ready.filter(|notification| {
            seen.insert((&notification.incident.rule, &notification.incident.resource))
                && notification.event == first.event
        });
        alike.take(most).cloned().collect()
    }

    /// The current state of each firing or recently ended incident that this receiver was told of.
    pub(super) fn repeats(&self, receiver: &str) -> Vec<Arc<Notification>> {
        let state = self.state.lock();
        let recent = state.ended.iter().rev().filter(|(at, _)| at.elapsed() < REPEAT_ENDS_FOR);
        // What still waits must arrive in its order, so a repeat does not overtake it.
        let waiting = state.queues.get(receiver).into_iter().flat_map(|it| it.pending.values());
        let mut seen: HashSet<_> =
            waiting.map(|notification| record_name(&notification.incident)).collect();
        (state.firing.values().chain(recent.map(|(_, notification)| notification)))
            .filter(|notification| notification.incident.notify.iter().any(|name| name == receiver))
            .filter(|notification| seen.insert(record_name(&notification.incident)))
            .cloned()
            .collect()
    }

    /// Notes how a post ended, and forgets the notifications that need no further one.
    pub(super) fn record_attempt(
        &self,
        receiver: &str,
        done: &[Arc<Notification>],
        error: Option<&str>,
    ) {
        let mut state = self.state.lock();
        done.iter().for_each(|notification| state.record(receiver, notification.id, None));
        let queue = state.queues.entry(receiver.to_owned()).or_default();
        done.iter().for_each(|notification| drop(queue.pending.remove(&notification.id)));
        queue.dropped += error.map_or(0, |_| done.len() as u64);
        queue.last_error = error.unwrap_or_default().to_owned();
        self.changed.notify_one();
    }

    pub(crate) fn statuses(&self) -> Vec<v1::ReceiverStatus> {
        let (state, idle) = (self.state.lock(), Queue::default());
        let status = |(name, receiver): (&String, &Receiver)| {
            let queue = state.queues.get(name).unwrap_or(&idle);
            v1::ReceiverStatus {
                name: name.clone(),
                kind: receiver.kind.as_str().to_owned(),
                pending: queue.pending.len() as u32,
                dropped: queue.dropped,
                last_error: queue.last_error.clone(),
            }
        };
        self.receivers.borrow().iter().map(status).collect()
    }
}

fn record_name(incident: &v1::Incident) -> String {
    format!("{}\0{}", incident.rule, incident.resource)
}

impl State {
    fn enqueue(&mut self, receiver: &str, notification: &Arc<Notification>) {
        let record = stored::Notice {
            receiver: receiver.to_owned(),
            epoch: notification.id.0,
            count: notification.id.1,
            event: notification.event.into(),
            at: Some(notification.at),
            incident: notification.incident.encode_to_vec().into(),
        };
        self.record(receiver, notification.id, Some(&record));
        let queue = self.queues.entry(receiver.to_owned()).or_default();
        queue.pending.insert(notification.id, Arc::clone(notification));
        if queue.pending.len() > MAX_PENDING
            && let Some((oldest, _)) = queue.pending.pop_first()
        {
            queue.dropped += 1;
            self.record(receiver, oldest, None);
        }
    }

    fn record(&mut self, receiver: &str, id: Id, record: Option<&stored::Notice>) {
        let name = format!("{receiver}\0{:020}\0{:020}", id.0, id.1);
        let op = records::set(&name, record);
        self.unsaved.insert(Record::Notice(id, receiver.to_owned()), op);
    }
}
