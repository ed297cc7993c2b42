//! A fleet breaker trips: from the report that completes its quorum to the last agent.

use std::time::{Duration, Instant};

use fuseboard_core::link::Counts;
use tokio::time::sleep;

use super::crowd::Crowd;
use super::{FLEETS, POLICY, alone, bare_tonic};
use crate::samples::Samples;
use crate::subject::Subject;

/// Each is of another resource.
const TRIPS: usize = 15;
const FAILED: Counts = Counts { calls: 10, failures: 10, slow: 0 };
/// For each agent, time for the server to take in the reports that come before the timed one.
const REST: Duration = Duration::from_micros(30);

pub(crate) async fn run() -> anyhow::Result<()> {
    println!("From the report that trips a breaker to the last agent, {TRIPS} times:");
    let mut all = Vec::new();
    for agents in FLEETS {
        let server = Subject::server()?;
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
async fn measure(server: Subject, agents: usize, tolerated: usize) -> anyhow::Result<Samples> {
    let mut crowd = Crowd::join(&server, agents, TRIPS, None).await?;
    let mut times = Samples::default();
    for resource in 0..TRIPS {
        crowd.voices[..tolerated].iter().try_for_each(|voice| voice.report([resource], FAILED))?;
        sleep(REST * agents as u32).await;
        crowd.check()?;
        let began = Instant::now();
        crowd.voices[tolerated].report([resource], FAILED)?;
        crowd.hearings.wait_for(agents).await?;
        times.add(began.elapsed());
    }
    Ok(times)
}
