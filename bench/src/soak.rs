//! Agents come and go for a long time, and the server's memory and store must level off.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fuseboard_agent::registry::{Discovery, Listing, Registration};
use fuseboard_agent::{Agent, Guard};
use fuseboard_proto::v1::policies_client::PoliciesClient;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tonic::transport::Channel;

use crate::process::{ServerProcess, apply_request};

const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_CHANGE: usize = 50;
/// Each agent calls in one tick of this many, as it moves up the queue.
const TICKS_PER_CALL: usize = 50;
const SERVICES: usize = 50;
const RESOURCES: usize = 20;
/// The revisions that a server keeps. They are written first, so that the history is full.
const HISTORY: usize = 1_000;
const MIB: f64 = 1_048_576.0;
/// How much the last quarter's mean may pass the quarter's before it.
const MEMORY_GROWTH: f64 = 1.05;
const STORE_GROWTH: f64 = 1.25;
const MAX_STORE_MIB: f64 = 64.0;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long it runs. The first half is for warming up
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..100_000))]
    minutes: u64,
    /// How many agents are connected at a time
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u16).range(1..=20_000))]
    agents: u16,
}

/// One process of the fleet.
struct Member {
    agent: Agent,
    guard: Guard,
    _registry: (Listing, Discovery),
}

impl Member {
    fn join(url: &str, number: usize) -> anyhow::Result<Self> {
        let service = |number| format!("service-{}", number % SERVICES);
        let builder = Agent::builder(service(number)).no_cache().server(url).namespace("default");
        let agent = builder.instance(format!("instance-{number}")).start()?;
        let listing = agent.register(Registration::new(format!("host-{number}.invalid"), 80))?;
        listing.up();
        let discovery = agent.discover(&service(number + 1))?;
        // A name that goes with its agent, and that the server must forget.
        agent.count_error(&format!("own/{number}"), "error");
        let guard = agent.guard(&format!("shared/{}", number % RESOURCES))?;
        Ok(Self { agent, guard, _registry: (listing, discovery) })
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = ServerProcess::server()?;
    let mut policies = PoliciesClient::new(server.connect().await?);
    let mut revision = 0;
    for _ in 0..HISTORY {
        revision = change(&mut policies, revision).await?;
    }
    let mut joined = usize::from(args.agents);
    let fleet = (0..joined).map(|number| Member::join(&server.url, number));
    let mut fleet = fleet.collect::<anyhow::Result<VecDeque<_>>>()?;

    let (began, length) = (Instant::now(), Duration::from_mins(args.minutes));
    let (mut memory, mut store, mut calls, mut refused) = (Vec::new(), Vec::new(), 0, 0);
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for tick in (0..).take_while(|_| began.elapsed() < length) {
        ticks.tick().await;
        // Half say goodbye, and half are just dropped.
        if let Some(leaver) = fleet.pop_front().filter(|_| tick % 2 == 0) {
            tokio::spawn(async move { leaver.agent.shutdown().await });
        }
        fleet.push_back(Member::join(&server.url, joined)?);
        joined += 1;

        let dead = format!("shared/{}", began.elapsed().as_secs() / 30 % RESOURCES as u64);
        for Member { guard, .. } in fleet.iter().step_by(TICKS_PER_CALL) {
            calls += 1;
            match guard.try_acquire() {
                Ok(permit) if guard.name() == dead => permit.failure("connect"),
                Ok(permit) => permit.success(),
                Err(_) => refused += 1,
            }
        }
        if tick % TICKS_PER_CHANGE == 0 {
            revision = change(&mut policies, revision).await?;
        }
        while memory.len() as u64 <= began.elapsed().as_secs() {
            let now = (server.memory()? as f64 / MIB, server.store_size()? as f64 / MIB);
            if memory.len() % 30 == 0 {
                let connected = fleet.iter().filter(|member| member.agent.is_connected()).count();
                let (second, (memory, store)) = (memory.len(), now);
                println!(
                    "{second:>5} s: {connected} agents, memory {memory:.1} MiB, store {store:.1} MiB"
                );
            }
            memory.push(now.0);
            store.push(now.1);
        }
    }

    println!("{joined} agents joined; {calls} calls, {refused} refused; revision {revision}");
    let caught_up = async {
        while fleet.iter().any(|member| member.agent.revision() != Some(revision)) {
            sleep(TICK).await;
        }
    };
    timeout(Duration::from_mins(1), caught_up).await.context("an agent lacks the last revision")?;
    let (memory_growth, store_growth) = (growth("memory", &memory), growth("store", &store));
    ensure!(memory_growth <= MEMORY_GROWTH, "the server's memory is still growing");
    ensure!(store_growth <= STORE_GROWTH, "the store is still growing");
    ensure!(
        store.iter().all(|&size| size <= MAX_STORE_MIB),
        "the store passed {MAX_STORE_MIB} MiB"
    );
    Ok(())
}

/// Prints the means of the last two quarters, and gives their ratio.
fn growth(what: &str, samples: &[f64]) -> f64 {
    let quarter = samples.len() / 4;
    let mean = |skip| samples.iter().rev().skip(skip).take(quarter).sum::<f64>() / quarter as f64;
    let (before, last) = (mean(quarter), mean(0));
    println!("{what}: {before:.1} MiB in the third quarter, {last:.1} MiB in the last");
    last / before
}

/// Writes the revision after this one.
async fn change(client: &mut PoliciesClient<Channel>, revision: u64) -> anyhow::Result<u64> {
    let window = 20 + revision % 50;
    let text = format!("policies: {{ shared: {{ breaker: {{ window_calls: {window} }} }} }}");
    Ok(client.apply(apply_request(&text)?).await?.into_inner().revision)
}
