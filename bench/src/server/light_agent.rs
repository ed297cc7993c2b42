//! An agent's side of the wire, without its guards, so that 10,000 fit beside their server.

use std::time::Duration;

use anyhow::Context;
use fuseboard_core::link::{Counts, Generation, Pacer, Report};
use fuseboard_core::{Time, latency};
use fuseboard_proto::convert::from_duration;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::verdict::Phase;
use fuseboard_proto::v1::{self, Ack, AgentMessage, Hello, Reports, ServerMessage};
use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;
use tonic::transport::Endpoint;

use super::resource;
use crate::hearings::Hearings;

/// For each resource of a busy agent. Its own breakers would take 2.5 s to open.
pub(super) const CALLS_A_SECOND: f64 = 20.0;
/// The calls of a report are spread over these latencies, in milliseconds.
const LATENCIES: [u64; 4] = [10, 13, 16, 20];

/// What becomes of the calls of every agent.
#[derive(Clone, Copy)]
pub(super) enum Calls {
    NotYet,
    Healthy,
    FailingSince(Instant),
}

/// The agent's way to the server.
#[derive(Clone)]
pub(super) struct Voice {
    messages: mpsc::UnboundedSender<AgentMessage>,
    epoch: u64,
}

impl Voice {
    fn send(&self, kind: Kind) -> anyhow::Result<()> {
        Ok(self.messages.send(AgentMessage { kind: Some(kind) })?)
    }

    /// Reports the same counts for each of these resources, none of which has tripped before.
    pub(super) fn report(
        &self,
        resources: impl IntoIterator<Item = usize>,
        evidence: Counts,
    ) -> anyhow::Result<()> {
        let generation = Generation { epoch: self.epoch, counter: 0 };
        let mut report = Report { generation, evidence, ..Report::default() };
        report.traffic.successes = evidence.calls - evidence.failures;
        if evidence.failures > 0 {
            report.traffic.add_failures("connect", evidence.failures);
        }
        for millis in LATENCIES.into_iter().cycle().take(evidence.calls as usize) {
            report.traffic.latency.add(latency::bucket(Duration::from_millis(millis)), 1);
        }
        let one = |number| v1::Report::new(resource(number), report.clone());
        self.send(Kind::Reports(Reports { reports: resources.into_iter().map(one).collect() }))
    }
}

pub(super) struct LightAgent {
    pub(super) voice: Voice,
    news: Streaming<ServerMessage>,
    hearings: Hearings,
    resources: usize,
    open: usize,
    has_snapshot: bool,
    pacer: Pacer,
    born: Instant,
}

impl LightAgent {
    /// Connects, and takes the snapshot. Each revision and each open verdict is one hearing.
    pub(super) async fn connect(
        server: Endpoint,
        number: usize,
        resources: usize,
        hearings: Hearings,
    ) -> anyhow::Result<Self> {
        let (messages, sent) = mpsc::unbounded_channel();
        let mut voice = Voice { messages, epoch: 0 };
        voice.send(Kind::Hello(Hello {
            service: format!("service-{}", number % 50),
            instance: format!("instance-{number}"),
            resources: (0..resources).map(resource).collect(),
            ..Hello::default()
        }))?;
        let mut client = AgentsClient::new(server.connect().await?);
        let mut news = client.attach(UnboundedReceiverStream::new(sent)).await?.into_inner();
        let first = news.message().await?.context("no snapshot came")?;
        voice.epoch = first.welcome.as_ref().context("no welcome came")?.epoch;
        // The ticks of a fleet are spread over the second.
        let pacer = Pacer::new(Time::from_millis(number as u64 * 617 % 1_000));
        let mut agent = Self {
            voice,
            news,
            hearings,
            resources,
            open: 0,
            has_snapshot: false,
            pacer,
            born: Instant::now(),
        };
        agent.hear(first)?;
        Ok(agent)
    }

    fn hear(&mut self, message: ServerMessage) -> anyhow::Result<()> {
        if let Some(gap) = message.report_gap.and_then(from_duration) {
            self.pacer.set_gap(gap);
        }
        if let Some(update) = message.policies.filter(|_| !message.more) {
            self.hearings.add(1);
            let ack = Kind::Ack(Ack { revision: update.revision, ..Ack::default() });
            match self.pacer.answer_delay(!std::mem::replace(&mut self.has_snapshot, true)) {
                Duration::ZERO => self.voice.send(ack)?,
                delay => {
                    let voice = self.voice.clone();
                    tokio::spawn(sleep(delay).map(move |()| voice.send(ack)));
                }
            }
        }
        let phases = message.verdicts.iter().map(|verdict| &verdict.phase);
        let opened = phases.filter(|phase| matches!(phase, Some(Phase::Open(_)))).count();
        self.open += opened;
        self.hearings.add(opened);
        Ok(())
    }

    /// Listens, and makes no calls.
    pub(super) async fn idle(mut self) -> anyhow::Result<()> {
        while let Some(message) = self.news.message().await? {
            self.hear(message)?;
        }
        Ok(())
    }

    /// Listens, and reports at the pace of a real agent until all its resources are open.
    pub(super) async fn busy(mut self, mut calls: watch::Receiver<Calls>) -> anyhow::Result<()> {
        while matches!(*calls.borrow_and_update(), Calls::NotYet) {
            tokio::select! {
                message = self.news.message() => self.hear(message?.context("the stream ended")?)?,
                changed = calls.changed() => changed?,
            }
        }
        self.born = Instant::now();
        let mut reported = self.born;
        while self.open < self.resources {
            let failing_since = match *calls.borrow() {
                Calls::NotYet | Calls::Healthy => None,
                Calls::FailingSince(since) => Some(since),
            };
            if failing_since.is_some() {
                self.pacer.hurry();
            }
            let now = Instant::now();
            if self.pacer.poll(Time::ZERO + (now - self.born)).is_some() {
                let since = |at: Instant| ((now - at).as_secs_f64() * CALLS_A_SECOND).ceil() as u64;
                let failures = failing_since.map_or(0, |at| since(at.max(reported)));
                let counts = Counts { calls: since(reported), failures, slow: 0 };
                self.voice.report(0..self.resources, counts)?;
                reported = now;
                continue;
            }
            tokio::select! {
                message = self.news.message() => self.hear(message?.context("the stream ended")?)?,
                changed = calls.changed() => changed?,
                () = sleep_until(self.born + self.pacer.wake_at().since(Time::ZERO)) => {}
            }
        }
        self.idle().await
    }
}
