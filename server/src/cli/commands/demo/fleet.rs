//! A hundred real agents in a namespace of their own, all calling one dependency.

use std::ops::Sub;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use fuseboard_agent::credentials::Credentials;
use fuseboard_agent::{Agent, Error, Guard, Outcome};
use fuseboard_core::State;
use fuseboard_core::policy::PolicyFile;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::dependency::Dependency;
use crate::cli::connection::Connection;
use crate::cli::rollout;

pub(super) const AGENTS: usize = 100;
/// The size of the default window, which a service that has run for a while would have filled.
const WARM_CALLS: u32 = 100;
const WARMING_AT_ONCE: usize = 8;
const START_TIMEOUT: Duration = Duration::from_secs(20);
const ALERTS: &str = "
alerts:
  payment-errors:
    resource: payments
    errors: { more_than: 20, within: 10s }
    notify: [pager]";

pub(super) struct Fleet {
    agents: Vec<Agent>,
    guards: Vec<Guard>,
    pub(super) dependency: Arc<Dependency>,
    refused: Arc<AtomicU64>,
    traffic: JoinSet<()>,
}

/// What has become of a fleet's calls.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub(super) struct Calls {
    #[serde(rename = "failed_calls")]
    pub(super) failed: u64,
    #[serde(rename = "refused_calls")]
    pub(super) refused: u64,
    #[serde(rename = "successful_calls")]
    pub(super) served: u64,
}

impl Sub for Calls {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            failed: self.failed - earlier.failed,
            refused: self.refused - earlier.refused,
            served: self.served - earlier.served,
        }
    }
}

impl Fleet {
    /// Applies a default breaker of this scope and an alert rule in the namespace of the same name,
    /// and connects the agents.
    pub(super) async fn start(server: &str, scope: &str) -> anyhow::Result<Self> {
        let policy =
            format!("policies: {{ payments: {{ breaker: {{ scope: {scope} }} }} }}\n{ALERTS}");
        let connection =
            Connection::open(&server.parse()?, &Credentials::default(), scope, START_TIMEOUT)
                .await?;
        let request = rollout::apply_request(&connection, &PolicyFile::parse(&policy, "the demo")?);
        connection.write(connection.policies().apply(request)).await?;

        let (mut agents, mut guards) = (Vec::new(), Vec::new());
        for number in 1..=AGENTS {
            let agent = Agent::builder("checkout")
                .server(server)
                .credentials(Credentials::default())
                .namespace(scope)
                .instance(format!("checkout-{number:03}"))
                .no_cache()
                .start()?;
            guards.push(agent.guard("payments")?);
            agents.push(agent);
        }
        let ready = timeout(START_TIMEOUT, join_all(agents.iter().map(Agent::ready)));
        ready.await.context("the demo's agents did not connect")?;
        let dependency = Arc::new(Dependency::start().await?);
        Ok(Self { agents, guards, dependency, refused: Arc::default(), traffic: JoinSet::new() })
    }

    /// Fills every agent's window with real calls, or as much of it as `deadline` allows.
    /// Returns the calls that each agent made.
    pub(super) async fn warm(&self, deadline: Instant) -> u32 {
        let mut rounds = 0;
        while rounds < WARM_CALLS && Instant::now() < deadline {
            let each = |guard| call(guard, &self.dependency, &self.refused);
            stream::iter(&self.guards).for_each_concurrent(WARMING_AT_ONCE, each).await;
            rounds += 1;
        }
        rounds
    }

    /// Has every agent call about once a second, out of step with the others, until the stop.
    pub(super) fn start_traffic(&mut self) {
        for guard in &self.guards {
            let guard = guard.clone();
            let (dependency, refused) = (Arc::clone(&self.dependency), Arc::clone(&self.refused));
            self.traffic.spawn(async move {
                sleep(Duration::from_millis(fastrand::u64(0..1_000))).await;
                loop {
                    call(&guard, &dependency, &refused).await;
                    sleep(Duration::from_millis(fastrand::u64(750..1_250))).await;
                }
            });
        }
    }

    pub(super) fn calls(&self) -> Calls {
        Calls {
            failed: self.dependency.health.failed.load(Relaxed),
            refused: self.refused.load(Relaxed),
            served: self.dependency.health.served.load(Relaxed),
        }
    }

    /// How many agents' breakers are open or probing.
    pub(super) fn open(&self) -> usize {
        self.guards.iter().filter(|guard| guard.state() != State::Closed).count()
    }

    pub(super) async fn stop(mut self) {
        self.traffic.shutdown().await;
        join_all(self.agents.iter().map(Agent::shutdown)).await;
    }
}

async fn call(guard: &Guard, dependency: &Dependency, refused: &AtomicU64) {
    let call = guard.call(dependency.call()).classify(|response| match response {
        Ok(status) if status.is_success() => Outcome::success(),
        Ok(status) => Outcome::failure(format!("http.{}", status.as_u16())),
        Err(_) => Outcome::failure("connect"),
    });
    if let Err(Error::Refused(_)) = call.await {
        refused.fetch_add(1, Relaxed);
    }
}
