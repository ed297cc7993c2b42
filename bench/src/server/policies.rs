//! How time and memory grow with the policies of a namespace.

use std::fmt::Write;
use std::time::{Duration, Instant};

use fuseboard_proto::v1::ApplyRequest;
use fuseboard_proto::v1::policies_client::PoliciesClient;
use tokio::time::sleep;

use super::fleet::LightFleet;
use super::{REST, alone, resource};
use crate::process::{ServerProcess, apply_request};
use crate::samples::Samples;

const SIZES: [usize; 2] = [500, 5_000];
const AGENTS: usize = 100;
const CHANGES: usize = 9;

struct Cost {
    /// What the first apply adds to the server's resident memory, in MiB.
    memory: f64,
    times: [(&'static str, Duration); 3],
}

pub(crate) async fn run() -> anyhow::Result<()> {
    let [few, many] = SIZES;
    println!("With {few} policies and with {many}, and {AGENTS} agents:");
    let (few, many) = (alone(measure(few)).await?, alone(measure(many)).await?);
    for ((what, few), (_, many)) in few.times.into_iter().zip(many.times) {
        println!("  {what}: {few:.1?} and {many:.1?}, {:.1} times", many.div_duration_f64(few));
    }
    let (few, many) = (few.memory, many.memory);
    println!("  the server's memory: {few:.1} MiB and {many:.1} MiB, {:.1} times", many / few);
    Ok(())
}

/// Gives so many policies a value that they have in no other version.
fn request(policies: usize, version: usize) -> anyhow::Result<ApplyRequest> {
    let mut text = "policies:\n".to_owned();
    for name in (0..policies).map(resource) {
        let timeout = 1_000 + version;
        writeln!(text, "  {name}: {{ timeout: {timeout}ms, breaker: {{ failure_rate: 40 }} }}")?;
    }
    apply_request(&text)
}

async fn measure(policies: usize) -> anyhow::Result<Cost> {
    let server = ServerProcess::server()?;
    let mut client = PoliciesClient::new(server.connect().await?);
    client.apply(request(1, 0)?).await?;
    let empty = server.memory()?;
    client.apply(request(policies, 0)?).await?;
    let memory = server.memory()?.saturating_sub(empty) as f64 / 1_048_576.0;

    let mut fleet = LightFleet::join(&server, AGENTS, 10, None).await?;
    let (mut one, mut all, mut version) = (Samples::default(), Samples::default(), 0);
    for (changed, times) in [(1, &mut one), (policies, &mut all)] {
        for _ in 0..CHANGES {
            version += 1;
            let (request, began) = (request(changed, version)?, Instant::now());
            client.apply(request).await?;
            fleet.deliveries.wait_for(AGENTS).await?;
            times.add(began.elapsed());
            sleep(REST).await;
        }
    }
    fleet.check()?;
    let times = [
        ("all agents connect", fleet.joined_in),
        ("a change of one reaches all", one.percentile(50)),
        ("a change of all reaches all", all.percentile(50)),
    ];
    Ok(Cost { memory, times })
}
