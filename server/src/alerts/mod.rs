//! Alerts at run time: `core` says when an incident starts and ends, and this tells the receivers.
//!
//! A namespace's [`Incidents`] hand notifications to its [`Outbox`], which stores them and queues
//! them for each receiver. All I/O is in [`AlertSender`], so no receiver can hold up an agent.

mod message;
mod outbox;
mod receiver;
mod sender;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use fuseboard_core::Time;
use fuseboard_core::alerts::{Evidence, Incident, Monitor, Notice, Ranking, Step, Subject};
use fuseboard_proto::v1;
use fuseboard_proto::v1::incident::Tally;
pub(crate) use outbox::Outbox;
use prost_types::Timestamp;
pub use receiver::{Receiver, ReceiverError};
pub(crate) use sender::AlertSender;

/// `core`'s monitor, with the date on which each incident began.
pub(crate) struct Incidents {
    pub(crate) monitor: Monitor,
    since: BTreeMap<Subject, Timestamp>,
    outbox: Arc<Outbox>,
}

impl Incidents {
    pub(crate) fn new(outbox: Arc<Outbox>) -> Self {
        Self { monitor: Monitor::default(), since: BTreeMap::new(), outbox }
    }

    pub(crate) fn restore(&mut self, stored: v1::Incident, now: Time) {
        let ranking = |tallies: &[Tally]| {
            let mut ranking = Ranking::default();
            tallies.iter().for_each(|tally| ranking.add(&tally.name, tally.errors));
            ranking
        };
        let incident = Incident {
            condition: stored.condition.into(),
            notify: stored.notify.into(),
            evidence: Evidence {
                errors: stored.errors,
                classes: ranking(&stored.classes),
                services: ranking(&stored.services),
                resources: ranking(&stored.resources),
            },
            quiet_since: None,
        };
        let subject = Subject { rule: stored.rule.into(), resource: stored.resource.into() };
        self.since.insert(subject.clone(), stored.since.unwrap_or_default());
        self.monitor.restore(subject, incident, now);
    }

    /// Evaluates the rules, and hands each change to the outbox.
    pub(crate) fn tick(&mut self, now: Time) {
        for Notice { subject, step, incident } in self.monitor.tick(now) {
            if step == Step::Started {
                self.since.insert(subject.clone(), SystemTime::now().into());
            }
            self.outbox.submit(step, &self.describe(&subject, &incident));
            if matches!(step, Step::Recovered | Step::Withdrawn) {
                self.since.remove(&subject);
            }
        }
    }

    pub(crate) fn describe(&self, subject: &Subject, incident: &Incident) -> v1::Incident {
        let tallies = |ranking: &Ranking| {
            let top = ranking.top().into_iter();
            top.map(|(name, errors)| Tally { name: name.to_owned(), errors }).collect()
        };
        v1::Incident {
            rule: subject.rule.to_string(),
            resource: subject.resource.to_string(),
            condition: incident.condition.to_string(),
            since: self.since.get(subject).copied(),
            recovering: incident.quiet_since.is_some(),
            errors: incident.evidence.errors,
            classes: tallies(&incident.evidence.classes),
            services: tallies(&incident.evidence.services),
            resources: tallies(&incident.evidence.resources),
            notify: incident.notify.to_vec(),
        }
    }
}
