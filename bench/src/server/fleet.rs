//! Many light agents, each on a connection of its own.

use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::light_agent::{Caller, Calls, LightAgent};
use crate::deliveries::Deliveries;
use crate::process::ServerProcess;

const CONNECTING_AT_ONCE: usize = 64;

pub(super) struct LightFleet {
    pub(super) callers: Vec<Caller>,
    pub(super) deliveries: Deliveries,
    /// From the first connection until the last agent had its snapshot.
    pub(super) joined_in: Duration,
    tasks: JoinSet<anyhow::Result<()>>,
}

impl LightFleet {
    /// Agents with so many resources each. They are idle, unless they are given `calls`.
    pub(super) async fn join(
        server: &ServerProcess,
        agents: usize,
        resources: usize,
        calls: Option<watch::Receiver<Calls>>,
    ) -> anyhow::Result<Self> {
        let (endpoint, deliveries, began) = (server.endpoint()?, Deliveries::new(), Instant::now());
        let (mut callers, mut tasks) = (Vec::new(), JoinSet::new());
        let heard = deliveries.clone();
        let connect = move |number| {
            tokio::spawn(LightAgent::connect(endpoint.clone(), number, resources, heard.clone()))
        };
        let mut joining = stream::iter(0..agents).map(connect).buffer_unordered(CONNECTING_AT_ONCE);
        while let Some(agent) = joining.next().await {
            let agent = agent??;
            callers.push(agent.caller.clone());
            match calls.clone() {
                Some(calls) => tasks.spawn(agent.busy(calls)),
                None => tasks.spawn(agent.idle()),
            };
        }
        deliveries.wait_for(agents).await?;
        let joined_in = began.elapsed();
        // Within a second the server tells them all the report gap for so many.
        tokio::time::sleep(Duration::from_millis(1_500)).await;
        Ok(Self { callers, deliveries, joined_in, tasks })
    }

    /// Fails if an agent has lost its stream, or has heard what nobody waited for.
    pub(super) fn check(&mut self) -> anyhow::Result<()> {
        let ended = self.tasks.try_join_next();
        ensure!(ended.is_none(), "an agent lost its stream: {ended:?}");
        ensure!(self.deliveries.is_empty(), "the agents heard news too early");
        Ok(())
    }
}
