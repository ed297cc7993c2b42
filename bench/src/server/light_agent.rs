//! A light agent: real guards and a stream of its own, without the agent crate's policy updates,
//! registry and cache, so that 10,000 fit beside their server.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Context;
use fuseboard_core::guard::{Guard, Outcome};
use fuseboard_core::link::{Ack, Generation, Pacer, Report};
use fuseboard_core::policy::{PolicySet, Resolved};
use fuseboard_core::{State, Time};
use fuseboard_proto::convert::from_duration;
use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::verdict::Phase;
use fuseboard_proto::v1::{self, AgentMessage, Hello, Reports, ServerMessage};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;
use tonic::transport::Endpoint;

use super::{POLICY, resource};
use crate::deliveries::Deliveries;

/// For each resource of a busy agent. Its own breakers would take 2.5 s to open.
pub(super) const CALLS_A_SECOND: f64 = 20.0;
/// The calls of a report are spread over these latencies, in milliseconds.
const LATENCIES: [u64; 4] = [10, 13, 16, 20];

/// What becomes of the calls of every agent.
#[derive(Clone, Copy)]
pub(super) enum Calls {
    NotYet,
    Healthy,
    /// The dependency can serve half of the calls that are wanted, and fails any more.
    Overloaded,
    FailingSince(Instant),
}

static RULES: LazyLock<Resolved> =
    LazyLock::new(|| PolicySet::parse(POLICY, "bench").unwrap_or_default().resolve(&resource(0)));

/// The agent's guards, and its way to the server.
#[derive(Clone)]
pub(super) struct Caller {
    messages: mpsc::UnboundedSender<AgentMessage>,
    guards: Arc<[Guard]>,
    /// That of each resource's latest verdict.
    generations: Arc<[Mutex<Generation>]>,
    started: Instant,
}

impl Caller {
    fn time(&self, at: Instant) -> Time {
        Time::ZERO + (at - self.started)
    }

    fn send(&self, kind: Kind) -> anyhow::Result<()> {
        Ok(self.messages.send(AgentMessage { kind: Some(kind) })?)
    }

    /// Replaces the rules of all its guards, which begin as those of [`POLICY`].
    pub(super) fn configure(&self, rules: &Resolved) {
        let now = self.time(Instant::now());
        self.guards.iter().for_each(|guard| guard.configure(rules.clone(), now));
    }

    /// How many of its guards are limiting.
    pub(super) fn throttled(&self) -> usize {
        let now = self.time(Instant::now());
        self.guards.iter().filter(|guard| guard.state(now) == State::Throttled).count()
    }

    /// Makes so many calls to each of these resources, of which the last `failures` fail, and reports.
    pub(super) fn call(
        &self,
        resources: std::ops::Range<usize>,
        calls: u64,
        failures: u64,
    ) -> anyhow::Result<()> {
        self.call_with(resources, calls, |nth, _| nth + failures < calls)
    }

    /// `succeeds` gets the number of an admitted call, and how many before it have succeeded.
    ///
    /// The resources all get the same calls, so one guard takes them and reports for all. Else the
    /// two million calls a second of 10,000 agents would take the server's cores.
    fn call_with(
        &self,
        resources: std::ops::Range<usize>,
        calls: u64,
        succeeds: impl Fn(u64, u64) -> bool,
    ) -> anyhow::Result<()> {
        let now = self.time(Instant::now());
        let (guard, mut served) = (&self.guards[resources.start], 0);
        for (nth, millis) in (0..calls).zip(LATENCIES.into_iter().cycle()) {
            if let Ok(permits) = guard.try_acquire(&now) {
                let outcome = if succeeds(nth, served) {
                    served += 1;
                    Outcome::Success
                } else {
                    Outcome::Error("connect")
                };
                guard.finish(permits, outcome, &(now + Duration::from_millis(millis)));
            }
        }
        guard.tick(now);
        let Some(report) = guard.take_report(now) else { return Ok(()) };
        let reports = resources.map(|number| {
            let generation = *self.generations[number].lock();
            v1::Report::new(resource(number), Report { generation, ..report.clone() })
        });
        self.send(Kind::Reports(Reports { reports: reports.collect() }))
    }
}

pub(super) struct LightAgent {
    pub(super) caller: Caller,
    news: Streaming<ServerMessage>,
    deliveries: Deliveries,
    open: usize,
    pacer: Pacer,
}

impl LightAgent {
    /// Connects, and takes the snapshot. Each revision and each open verdict is one delivery.
    pub(super) async fn connect(
        server: Endpoint,
        number: usize,
        resources: usize,
        deliveries: Deliveries,
    ) -> anyhow::Result<Self> {
        let (messages, sent) = mpsc::unbounded_channel();
        let guards = (0..resources).map(|_| Guard::new(1, number as u64)).collect::<Arc<[_]>>();
        guards.iter().for_each(|guard| guard.configure(RULES.clone(), Time::ZERO));
        let generations = guards.iter().map(|_| Mutex::default()).collect();
        let caller = Caller { messages, guards, generations, started: Instant::now() };
        caller.send(Kind::Hello(Hello {
            service: format!("service-{}", number % 50),
            instance: format!("instance-{number}"),
            resources: (0..resources).map(resource).collect(),
            ..Hello::default()
        }))?;
        let mut client = AgentsClient::new(server.connect().await?);
        let mut news = client.attach(UnboundedReceiverStream::new(sent)).await?.into_inner();
        let first = news.message().await?.context("no snapshot came")?;
        // The ticks of a fleet are spread over the second.
        let pacer = Pacer::new(Time::from_millis(number as u64 * 617 % 1_000));
        let mut agent = Self { caller, news, deliveries, open: 0, pacer };
        agent.hear(first)?;
        Ok(agent)
    }

    fn hear(&mut self, message: ServerMessage) -> anyhow::Result<()> {
        let Caller { guards, generations, .. } = &self.caller;
        let now = self.caller.time(Instant::now());
        if let Some(gap) = message.report_gap.and_then(from_duration) {
            self.pacer.set_gap(gap);
        }
        if let Some(update) = message.policies.filter(|_| !message.more) {
            self.deliveries.add(1);
            let ack = Ack { revision: update.revision, refusal: None };
            self.pacer.acknowledge(ack, message.welcome.is_some(), now);
        }
        let phases = message.verdicts.iter().map(|verdict| &verdict.phase);
        let opened = phases.filter(|phase| matches!(phase, Some(Phase::Open(_)))).count();
        for (name, verdict) in message.verdicts.into_iter().map(v1::Verdict::into_parts) {
            let number: usize = name.rsplit('-').next().unwrap_or_default().parse()?;
            if let Some((guard, generation)) = guards.get(number).zip(generations.get(number)) {
                *generation.lock() = verdict.generation;
                guard.follow(verdict, Default::default(), now);
            }
        }
        self.open += opened;
        self.deliveries.add(opened);
        Ok(())
    }

    /// Hears one message, or sends the acknowledgement that falls due first. Safe to cancel.
    async fn listen(&mut self) -> anyhow::Result<()> {
        let ack_at = self.pacer.ack_at();
        tokio::select! {
            message = self.news.message() => self.hear(message?.context("the stream ended")?),
            () = sleep(ack_at.since(self.caller.time(Instant::now()))), if ack_at != Time::NEVER => {
                self.pacer.poll_ack(ack_at).map_or(Ok(()), |ack| self.caller.send(Kind::Ack(ack.into())))
            }
        }
    }

    /// Listens, and makes no calls.
    pub(super) async fn idle(mut self) -> anyhow::Result<()> {
        loop {
            self.listen().await?;
        }
    }

    /// Listens, and reports at the pace of a real agent until all its resources are open.
    pub(super) async fn busy(mut self, mut calls: watch::Receiver<Calls>) -> anyhow::Result<()> {
        while matches!(*calls.borrow_and_update(), Calls::NotYet) {
            tokio::select! {
                heard = self.listen() => heard?,
                changed = calls.changed() => changed?,
            }
        }
        let (began, resources) = (Instant::now(), self.caller.guards.len());
        let calls_by = |at: Instant| ((at - began).as_secs_f64() * CALLS_A_SECOND) as u64;
        let mut reported = 0;
        while self.open < resources {
            let (phase, now) = (*calls.borrow(), Instant::now());
            let (made, mut failures, mut first_failure) = (calls_by(now), 0, Duration::MAX);
            if let Calls::FailingSince(since) = phase {
                failures = made - calls_by(since).max(reported);
                match failures {
                    0 => {
                        first_failure = Duration::from_secs_f64((made + 1) as f64 / CALLS_A_SECOND)
                    }
                    _ => self.pacer.hurry(),
                }
            }
            if self.pacer.poll(Time::ZERO + (now - began)).is_some() {
                if matches!(phase, Calls::Overloaded) {
                    let has_room = |nth, served| served <= nth / 2;
                    self.caller.call_with(0..resources, made - reported, has_room)?;
                } else {
                    self.caller.call(0..resources, made - reported, failures)?;
                }
                reported = made;
                continue;
            }
            let due = self.pacer.wake_at().since(Time::ZERO);
            tokio::select! {
                heard = self.listen() => heard?,
                changed = calls.changed() => changed?,
                () = sleep_until(began + first_failure.min(due)) => {}
            }
        }
        self.idle().await
    }
}
