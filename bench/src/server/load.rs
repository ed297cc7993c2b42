//! What a fleet of busy agents costs its server, and how soon an outage of everything trips.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::fleet::LightFleet;
use super::light_agent::{CALLS_A_SECOND, Calls};
use super::{FLEETS, POLICY, alone, bare_tonic};
use crate::process::ServerProcess;

const RESOURCES: usize = 10;
const WARM_UP: Duration = Duration::from_secs(3);
const LENGTH: Duration = Duration::from_secs(5);

struct Cost {
    joined_in: Duration,
    /// Resident memory beyond that of the server without agents, in KiB.
    memory: f64,
    cores: f64,
}

/// A server whose agents are all busy.
struct BusyFleet {
    server: ServerProcess,
    fleet: LightFleet,
    calls: watch::Sender<Calls>,
    empty_memory: u64,
}

pub(crate) async fn run() -> anyhow::Result<()> {
    println!("Agents with {RESOURCES} resources, each called {CALLS_A_SECOND} times a second:");
    let mut all = Vec::new();
    for agents in FLEETS {
        let (ours, trip, memory_after) = alone(async move {
            let server = ServerProcess::server()?;
            server.apply(POLICY).await?;
            let mut scene = BusyFleet::new(server, agents).await?;
            anyhow::Ok((scene.cost().await?, scene.outage().await?, scene.memory()?))
        })
        .await?;
        let peer = alone(async move { BusyFleet::new(bare_tonic()?, agents).await?.cost().await });
        let peer = peer.await?;

        println!("  {agents} agents");
        for (name, Cost { joined_in, memory, cores }) in
            [("Fuseboard: ", &ours), ("bare tonic:", &peer)]
        {
            let (each, micros) = (memory / agents as f64, cores * 1e6 / agents as f64);
            println!(
                "    {name} {each:.1} KiB an agent, {cores:.2} cores ({micros:.0} µs a report); \
                 all connected, idle, in {joined_in:.2?}"
            );
        }
        println!("    Beside bare tonic: {}", ours.ratios_to(&peer));
        println!(
            "    In an outage, every agent has every verdict after {trip:.2?}; then {:.1} KiB an agent",
            memory_after / agents as f64
        );
        all.push(ours);
    }
    println!("  Ten times the agents: {}", all[1].ratios_to(&all[0]));
    Ok(())
}

impl Cost {
    fn ratios_to(&self, other: &Self) -> String {
        format!(
            "{:.2} times the memory, {:.2} the processor time, {:.2} the time to connect",
            self.memory / other.memory,
            self.cores / other.cores,
            self.joined_in.div_duration_f64(other.joined_in)
        )
    }
}

impl BusyFleet {
    async fn new(server: ServerProcess, agents: usize) -> anyhow::Result<Self> {
        let (empty_memory, calls) = (server.memory()?, watch::Sender::new(Calls::NotYet));
        let fleet = LightFleet::join(&server, agents, RESOURCES, Some(calls.subscribe())).await?;
        calls.send(Calls::Healthy)?;
        sleep(WARM_UP).await;
        Ok(Self { server, fleet, calls, empty_memory })
    }

    fn memory(&self) -> anyhow::Result<f64> {
        Ok(self.server.memory()?.saturating_sub(self.empty_memory) as f64 / 1024.0)
    }

    async fn cost(&mut self) -> anyhow::Result<Cost> {
        let (before, began) = (self.server.processor_time()?, Instant::now());
        sleep(LENGTH).await;
        let used = self.server.processor_time()?.saturating_sub(before);
        let cores = used.div_duration_f64(began.elapsed());
        self.fleet.check()?;
        Ok(Cost { joined_in: self.fleet.joined_in, memory: self.memory()?, cores })
    }

    /// From the first failure until every agent knows that all its resources are open.
    async fn outage(&self) -> anyhow::Result<Duration> {
        let began = Instant::now();
        self.calls.send(Calls::FailingSince(began))?;
        self.fleet.deliveries.wait_for(self.fleet.callers.len() * RESOURCES).await?;
        Ok(began.elapsed())
    }
}
