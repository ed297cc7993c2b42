//! One stream, from the hello to its end.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fuseboard_core::Time;
use fuseboard_core::cause::root_cause;
use fuseboard_core::link::{Pacer, REPORT_TICK};
use fuseboard_proto::convert::remaining;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::{self, AgentMessage, ServerMessage};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use tonic::transport::Uri;

use super::inbox::Inbox;
use super::outbox::Outbox;
use super::{FAREWELL, Link};
use crate::Event;
use crate::registry::LINGER;

/// A server that answers pings but sends no snapshot is given up after this.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(30);

impl Link {
    /// Runs a stream until the agent stops, or says why it ended sooner.
    pub(super) async fn stream(&mut self, server: &Uri) -> Result<(), String> {
        let mut stopped = pin!(self.remote.stopped());
        let table = Arc::clone(&self.remote.table);
        let (sender, mut inbox, snapshot) = tokio::select! {
            opened = timeout(SNAPSHOT_TIMEOUT, self.open(server)) => opened.map_err(|_| "no snapshot came")??,
            () = &mut stopped => return Ok(()),
        };
        let mut outbox = Outbox::default();
        self.registrar.reconnect();
        // A random phase keeps a fleet that connected together from reporting together.
        let mut pacer = Pacer::new(table.now() + REPORT_TICK.mul_f64(fastrand::f64()));
        self.apply(server, snapshot, &mut inbox, &mut outbox, &mut pacer);
        tracing::info!(%server, "connected to the Fuseboard server");
        table.signals().set_connected(true);
        // It comes last, so that whoever waited for it hears no event from before.
        self.remote.ready.send_replace(true);

        loop {
            // While the server does not read, counts stay in the guards, where they are bounded.
            if outbox.is_empty()
                && let Some(due) = pacer.poll(table.now())
            {
                outbox.gather(&table, due);
            }
            if outbox.registry.is_none() {
                outbox.registry = self.registrar.request(table.now());
            }
            tokio::select! {
                message = inbox.next() => self.apply(server, message?, &mut inbox, &mut outbox, &mut pacer),
                slot = sender.reserve(), if !outbox.is_empty() => match (slot, outbox.pop()) {
                    (Ok(slot), Some(message)) => slot.send(message),
                    // The server has stopped reading for good, and its answer says why.
                    _ => return Err(inbox.end().await),
                },
                () = sleep(outbox.answer_at().since(table.now())) => outbox.release_answer(),
                () = table.signals().hurry.notified() => pacer.hurry(),
                () = sleep(pacer.wake_at().since(table.now())), if outbox.is_empty() => {}
                () = self.remote.directory.changed.notified() => self.registrar.due = Time::ZERO,
                () = sleep(self.registrar.due.since(table.now())), if outbox.registry.is_none() => {}
                () = &mut stopped => break,
            }
        }

        outbox.release_answer();
        outbox.gather_last(&table);
        let cancel = self.registrar.last_request();
        let linger = sleep(if cancel.is_some() { LINGER } else { Duration::ZERO });
        let farewell = async move {
            while let Some(message) = outbox.pop() {
                let _ = sender.send(message).await;
            }
            if let Some(cancel) = cancel {
                let _ = sender.send(AgentMessage { kind: Some(Kind::Registry(cancel)) }).await;
            }
            drop(sender);
            inbox.end().await
        };
        let _ = timeout(FAREWELL, farewell).await;
        linger.await;
        Ok(())
    }

    async fn open(
        &mut self,
        server: &Uri,
    ) -> Result<(mpsc::Sender<AgentMessage>, Inbox, ServerMessage), String> {
        let (endpoint, bearer) = self.servers.prepare(server).await?;
        let mut client = AgentsClient::with_interceptor(self.servers.channel(&endpoint), bearer);
        self.hello.connection += 1;
        let resources =
            self.remote.table.guards().iter().map(|guard| guard.name().to_owned()).collect();
        let hello = Kind::Hello(v1::Hello { resources, ..self.hello.clone() });
        let (sender, receiver) = mpsc::channel(1);
        let _ = sender.try_send(AgentMessage { kind: Some(hello) });
        let patience = self.servers.patience().unwrap_or(SNAPSHOT_TIMEOUT);
        let answer = timeout(patience, client.attach(ReceiverStream::new(receiver))).await;
        let answer = answer.map_err(|_| "no answer came")?;
        let messages: Streaming<_> = answer.map_err(|status| describe(&status))?.into_inner();

        let mut inbox = Inbox::new(messages);
        let snapshot = inbox.next().await?;
        let welcome =
            snapshot.welcome.as_ref().ok_or("the server's first message is not a snapshot")?;
        if let Some(known) = &self.welcome
            && known.store_id == welcome.store_id
            && known.epoch > welcome.epoch
        {
            return Err(format!(
                "the server is at epoch {}, and this agent has seen {}",
                welcome.epoch, known.epoch
            ));
        }
        let is_empty = snapshot.policies.as_ref().is_none_or(|update| update.revision == 0);
        if is_empty && self.welcome.as_ref().is_some_and(|it| it.store_id != welcome.store_id) {
            tracing::warn!("the server has a new store with no policies, which replace any held");
        }
        self.welcome = Some(welcome.clone());
        Ok((sender, inbox, snapshot))
    }

    fn apply(
        &mut self,
        server: &Uri,
        message: ServerMessage,
        inbox: &mut Inbox,
        outbox: &mut Outbox,
        pacer: &mut Pacer,
    ) {
        self.servers.learn(server, &message.servers);
        let table = &self.remote.table;
        let ServerMessage { welcome, policies, forces, verdicts, report_gap, registry, .. } =
            message;
        let forces = forces.or_else(|| welcome.as_ref().map(|_| v1::ForceList::default()));
        let worth_caching = policies.is_some() || forces.is_some();
        if report_gap.is_some() {
            pacer.set_gap(remaining(report_gap));
        }
        if let Some(update) = policies {
            let revision = update.revision;
            let obeyed = inbox.policies(update).and_then(|set| table.set_policies(revision, set));
            let refusal = obeyed.err().map(|why| why.to_string());
            if let Some(reason) = refusal.clone() {
                tracing::error!(
                    revision,
                    "these policies are refused, and the last good ones stay: {reason}"
                );
                table.signals().tell(Event::PoliciesRefused { revision, reason });
            } else {
                tracing::debug!(revision, "policies applied");
                table.signals().tell(Event::PoliciesApplied { revision });
            }
            let ack = v1::Ack { revision, refusal: refusal.unwrap_or_default() };
            outbox.hold_answer(ack, table.now() + pacer.answer_delay(welcome.is_some()));
        }
        if let Some(forces) = forces {
            table.set_forces(forces.into_forces(table.now()));
        }
        let verdicts = verdicts.into_iter();
        match welcome {
            Some(welcome) => table.reconnect(welcome.epoch, verdicts.map(v1::Verdict::into_parts)),
            None => verdicts.for_each(|wire| {
                let (shares, (name, verdict)) = (wire.shares(), wire.into_parts());
                table.follow(&name, verdict, shares);
            }),
        }
        if let Some(update) = registry {
            self.registrar.hear(update, table.signals());
        }
        if let Some(cache) = self.cache.as_ref().filter(|_| worth_caching) {
            cache.save(table);
        }
    }
}

pub(super) fn describe(status: &tonic::Status) -> String {
    status.source().map_or_else(
        || format!("{:?}: {}", status.code(), status.message().escape_debug()),
        root_cause,
    )
}
