//! What waits to go to the server: the latest answer, one request to the registry, and at most one
//! round of reports.

use std::collections::VecDeque;

use fuseboard_core::Time;
use fuseboard_core::link::Due;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::{Ack, AgentMessage, RegistryRequest, Report, Reports};
use prost::Message;

use crate::table::Table;

/// Well under gRPC's usual cap of 4 MiB.
const MESSAGE_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    /// An answer that is not due yet, and when it is.
    held: Option<(Time, Ack)>,
    ack: Option<Ack>,
    pub(super) registry: Option<RegistryRequest>,
    reports: VecDeque<Report>,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.ack.is_none() && self.registry.is_none() && self.reports.is_empty()
    }

    /// An answer to a later revision says all that an unsent one would have.
    pub(super) fn hold_answer(&mut self, ack: Ack, until: Time) {
        self.held = Some((until, ack));
    }

    pub(super) fn answer_at(&self) -> Time {
        self.held.as_ref().map_or(Time::NEVER, |&(until, _)| until)
    }

    pub(super) fn release_answer(&mut self) {
        self.ack = self.held.take().map(|(_, ack)| ack).or(self.ack.take());
    }

    /// Takes the reports that are due from their guards.
    pub(super) fn gather(&mut self, table: &Table, due: Due) {
        let urgent = table.signals().take_urgent();
        let guards = match due {
            Due::Urgent => urgent.iter().filter_map(|name| table.find(name)).collect(),
            Due::All => {
                table.sweep();
                table.guards()
            }
        };
        let report =
            |guard: &crate::Guard| Some(Report::new(guard.name().to_owned(), guard.take_report()?));
        self.reports.extend(guards.iter().filter_map(report));
    }

    /// Takes the last reports, which give the shares back.
    pub(super) fn gather_last(&mut self, table: &Table) {
        let report = |guard: &crate::Guard| {
            let usage = guard.allowances().leave(table.now());
            let report = guard.circuit().take_report_with(usage, table.now())?;
            Some(Report::new(guard.name().to_owned(), report))
        };
        self.reports.extend(table.guards().iter().filter_map(report));
    }

    pub(super) fn pop(&mut self) -> Option<AgentMessage> {
        let urgent = self.ack.take().map(Kind::Ack);
        let kind = urgent.or_else(|| self.registry.take().map(Kind::Registry)).or_else(|| {
            let (mut reports, mut bytes) = (Vec::new(), 0);
            while let Some(report) = self.reports.pop_front_if(|_| bytes < MESSAGE_BYTES) {
                bytes += report.encoded_len();
                reports.push(report);
            }
            (!reports.is_empty()).then_some(Kind::Reports(Reports { reports }))
        })?;
        Some(AgentMessage { kind: Some(kind) })
    }
}
