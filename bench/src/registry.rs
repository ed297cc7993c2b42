//! One instance changes, and every watcher of its service must hear.

use std::time::{Duration, Instant};

use anyhow::Context;
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::registry_client::RegistryClient;
use fuseboard_proto::v1::{RegisterRequest, Registration, WatchInstancesRequest};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::process::ServerProcess;
use crate::samples::Samples;

const SERVICES: usize = 500;
const CHANGES: u32 = 300;

pub(crate) async fn run() -> anyhow::Result<()> {
    println!("From a change in the registry to its last watcher, {CHANGES} times:");
    for (instances, watchers) in [(1_000, 1), (10_000, 1), (1_000, 1_000), (10_000, 1_000)] {
        let (times, cost) = measure(instances, watchers).await?;
        println!(
            "  {instances:>5} instances, {watchers:>4} watching: {times}; server time {cost:.1?}"
        );
    }
    Ok(())
}

/// The times to the last watcher, and the server's processor time for one change.
async fn measure(instances: usize, watchers: usize) -> anyhow::Result<(Samples, Duration)> {
    let server = ServerProcess::server()?;
    let mut registry = RegistryClient::new(server.connect().await?);
    for number in 0..instances {
        registry.register(instance(number, 0)).await?;
    }
    let (heard, mut deliveries) = mpsc::unbounded_channel();
    let mut tasks = JoinSet::new();
    for _ in 0..watchers {
        let request = WatchInstancesRequest { service: "service-0".into(), ..Default::default() };
        let mut news =
            RegistryClient::new(server.connect().await?).watch(request).await?.into_inner();
        news.message().await?.context("no snapshot came")?;
        let heard = heard.clone();
        tasks.spawn(async move {
            while let Ok(Some(_)) = news.message().await
                && heard.send(Instant::now()).is_ok()
            {}
        });
    }

    let (mut times, before) = (Samples::default(), server.processor_time()?);
    for change in 1..=CHANGES {
        let began = Instant::now();
        registry.register(instance(0, change)).await?;
        let mut last = began;
        for _ in 0..watchers {
            last = last.max(deliveries.recv().await.context("the watchers have gone")?);
        }
        times.add(last - began);
        // Each change then has a disk write of its own, and none waits behind the last.
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok((times, server.processor_time()?.saturating_sub(before) / CHANGES))
}

fn instance(number: usize, version: u32) -> RegisterRequest {
    let registration = Registration {
        service: format!("service-{}", number % SERVICES),
        id: format!("instance-{number}"),
        host: format!("host-{number}.example"),
        port: 8080,
        metadata: [("version".to_owned(), version.to_string())].into(),
        lease: Some(duration(Duration::from_hours(1))),
        ..Registration::default()
    };
    RegisterRequest { registration: Some(registration), ..Default::default() }
}
