//! One policy changes, is synced to disk, and must reach every agent.

use std::time::Instant;

use fuseboard_proto::v1::policies_client::PoliciesClient;
use tokio::time::sleep;

use super::fleet::LightFleet;
use super::{REST, alone, etcd};
use crate::deliveries::Deliveries;
use crate::process::{ServerProcess, apply_request};
use crate::samples::Samples;

const AGENTS: usize = 1_000;
const CHANGES: usize = 50;

pub(crate) async fn run() -> anyhow::Result<()> {
    println!("From a durable write to the last of {AGENTS} listeners, {CHANGES} times:");
    let (ours, peer) = (alone(fuseboard()).await?, alone(peer()).await?);
    println!("  Fuseboard: {ours}\n  etcd:      {peer}");
    println!("  {:.2} times etcd's median", ours.ratio_to(&peer));
    Ok(())
}

fn policy(change: usize) -> String {
    format!("policies: {{ shop: {{ breaker: {{ window_calls: {} }} }} }}", 100 + change)
}

async fn fuseboard() -> anyhow::Result<Samples> {
    let server = ServerProcess::server()?;
    let mut client = PoliciesClient::new(server.connect().await?);
    client.apply(apply_request(&policy(0))?).await?;
    let mut fleet = LightFleet::join(&server, AGENTS, 10, None).await?;
    let mut times = Samples::default();
    for change in 1..=CHANGES {
        let (request, began) = (apply_request(&policy(change))?, Instant::now());
        client.apply(request).await?;
        fleet.deliveries.wait_for(AGENTS).await?;
        times.add(began.elapsed());
        sleep(REST).await;
    }
    fleet.check()?;
    Ok(times)
}

async fn peer() -> anyhow::Result<Samples> {
    let (server, deliveries) = (etcd::start().await?, Deliveries::new());
    let channel = server.connect().await?;
    etcd::put(channel.clone(), policy(0)).await?;
    for _ in 0..AGENTS {
        etcd::watch(server.connect().await?, deliveries.clone()).await?;
    }
    let mut times = Samples::default();
    for change in 1..=CHANGES {
        let began = Instant::now();
        etcd::put(channel.clone(), policy(change)).await?;
        deliveries.wait_for(AGENTS).await?;
        times.add(began.elapsed());
        sleep(REST).await;
    }
    Ok(times)
}
