//! A fleet breaker trips: from the report that completes its quorum to the last agent.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::fleet::LightFleet;
use super::{FLEETS, POLICY, alone, bare_tonic};
use crate::process::ServerProcess;
use crate::samples::Samples;

/// Each is of another resource.
const TRIPS: usize = 15;
/// The failed calls of each agent.
const FAILED: u64 = 10;
/// For each agent, time for the server to take in the reports that come before the timed one.
const REST: Duration = Duration::from_micros(30);

pub(crate) async fn run() -> anyhow::Result<()> {
    println!("From the report that trips a breaker to the last agent, {TRIPS} times:");
    let mut all = Vec::new();
    for agents in FLEETS {
        let server = ServerProcess::server()?;
        server.apply(POLICY).await?;
        // A quorum is more than half.
        let ours = alone(measure(server, agents, agents / 2)).await?;
        let peer = alone(measure(bare_tonic()?, agents, 0)).await?;
        println!("  {agents} agents\n    Fuseboard:  {ours}\n    bare tonic: {peer}");
        println!("    {:.2} times bare tonic's median", ours.ratio_to(&peer));
        all.push([ours, peer]);
    }
    let [ours, peer] = [0, 1].map(|which| all[1][which].ratio_to(&all[0][which]));
    println!("  Ten times the agents take {ours:.1} times as long; with bare tonic, {peer:.1}");
    Ok(())
}

/// The server gives its verdict when one more than `tolerated` agents have reported failures.
async fn measure(
    server: ServerProcess,
    agents: usize,
    tolerated: usize,
) -> anyhow::Result<Samples> {
    let mut fleet = LightFleet::join(&server, agents, TRIPS, None).await?;
    let mut times = Samples::default();
    for resource in 0..TRIPS {
        fleet.callers[..tolerated]
            .iter()
            .try_for_each(|caller| caller.call(resource..resource + 1, FAILED, FAILED))?;
        sleep(REST * agents as u32).await;
        fleet.check()?;
        let began = Instant::now();
        fleet.callers[tolerated].call(resource..resource + 1, FAILED, FAILED)?;
        fleet.deliveries.wait_for(agents).await?;
        times.add(began.elapsed());
    }
    Ok(times)
}
