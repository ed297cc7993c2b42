//! One policy changes, is synced to disk, and must reach every agent.

use std::time::Instant;

use fuseboard_proto::v1::policies_client::PoliciesClient;
use tokio::time::sleep;

use super::crowd::Crowd;
use super::{REST, alone, etcd};
use crate::hearings::Hearings;
use crate::samples::Samples;
use crate::subject::{Subject, apply_request};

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
    let server = Subject::server()?;
    let mut client = PoliciesClient::new(server.connect().await?);
    client.apply(apply_request(&policy(0))?).await?;
    let mut crowd = Crowd::join(&server, AGENTS, 10, None).await?;
    let mut times = Samples::default();
    for change in 1..=CHANGES {
        let (request, began) = (apply_request(&policy(change))?, Instant::now());
        client.apply(request).await?;
        crowd.hearings.wait_for(AGENTS).await?;
        times.add(began.elapsed());
        sleep(REST).await;
    }
    crowd.check()?;
    Ok(times)
}

async fn peer() -> anyhow::Result<Samples> {
    let (server, hearings) = (etcd::start().await?, Hearings::new());
    let channel = server.connect().await?;
    etcd::put(channel.clone(), policy(0)).await?;
    for _ in 0..AGENTS {
        etcd::watch(server.connect().await?, hearings.clone()).await?;
    }
    let mut times = Samples::default();
    for change in 1..=CHANGES {
        let began = Instant::now();
        etcd::put(channel.clone(), policy(change)).await?;
        hearings.wait_for(AGENTS).await?;
        times.add(began.elapsed());
        sleep(REST).await;
    }
    Ok(times)
}
