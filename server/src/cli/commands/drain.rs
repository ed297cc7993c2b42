//! `fuseboard drain`: takes an instance out of service for a time, and waits for its calls to end.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::{
    Instance, InstanceStatus, InstanceTraffic, Registration, SetOverrideRequest,
};
use serde_json::json;

use super::instances::{list, view, warn_if_none_is_up};
use crate::cli::connection::{CommonOptions, Connection, who};
use crate::cli::output::{self, Escaped};
use crate::cli::values;
use crate::describe::instance::{blind_spots, registration, status_name};
use crate::words::{attribution, brief, count, system_time, timestamp};

const DEFAULT_WAIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard drain payments pay-2 --for 1h --message 'New kernel' --wait
  fuseboard instances payments pay-2 --clear-override")]
pub(crate) struct Args {
    /// The service
    #[arg(value_parser = values::name)]
    service: String,
    /// The id of its instance
    #[arg(value_parser = values::name)]
    instance: String,
    /// How long it gets no calls, such as 1h; `instances --clear-override` ends that sooner
    #[arg(long = "for", value_name = "DURATION", value_parser = values::duration)]
    duration: Duration,
    /// Why, for whoever finds it later
    #[arg(long, short, value_name = "TEXT")]
    message: Option<String>,
    /// Wait until no agent calls it, or fail and say why [default: 1m]
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = values::duration)]
    wait: Option<Option<Duration>>,
    #[command(flatten)]
    common: CommonOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = args.common.connect().await?;
    let request = SetOverrideRequest {
        namespace: server.namespace.clone(),
        service: args.service,
        id: args.instance,
        change: Some(Some(InstanceStatus::OutOfService).into()),
        who: who(),
        message: args.message.unwrap_or_default(),
        lasts: Some(duration(args.duration)),
    };
    let response = server.write(server.registry().set_override(request)).await?;
    let instance = response.instance.unwrap_or_default();
    let Registration { service, id, .. } = registration(&instance);
    let until = instance.status_override.as_ref().and_then(|it| system_time(it.until));
    let until = until.with_context(|| {
        format!(
            "the server is too old to end a drain, so {id} is out of service until you run \
             `fuseboard instances {service} {id} --clear-override`"
        )
    })?;
    args.common.output.print(&json!({"instances": [view(&instance)]}), || {
        let (lasts, until) = (brief(args.duration), timestamp(until));
        format!("{id} of {service} is drained for {lasts}, until {until}.")
    })?;
    if let Some(it) = response.replaced {
        let (status, author) = (status_name(it.status()), attribution(&it.who, &it.message));
        output::warnf!("this replaces an override to {status}{}", Escaped(&author));
    }
    warn_if_none_is_up(&server, service).await;
    match args.wait {
        Some(limit) => wait(&server, &instance, limit.unwrap_or(DEFAULT_WAIT)).await,
        None => Ok(()),
    }
}

/// Waits until every agent that reports has heard of the drain, and has no call in flight.
async fn wait(server: &Connection, drained: &Instance, limit: Duration) -> anyhow::Result<()> {
    let (Registration { service, id, .. }, start) = (registration(drained), Instant::now());
    loop {
        let instance = find(server, service, id)
            .await
            .with_context(|| format!("{id} is drained, but who still calls it is unknown"))?;
        let instance = instance.filter(|it| it.status_override == drained.status_override);
        let Some(instance) = instance else {
            bail!("the drain of {id} ran out or was changed during the wait");
        };
        let traffic = instance.traffic.unwrap_or_default();
        let obstacles = obstacles(&traffic);
        if obstacles.is_empty() {
            match traffic.callers {
                0 => output::notef!("No connected agent reports calls to `{service}`."),
                callers => output::notef!(
                    "{} heard of the drain, and no call to {id} is in flight.",
                    count(callers, "calling agent has", "calling agents have")
                ),
            }
            blind_spots(&instance).into_iter().for_each(output::warn);
            output::note("Eureka clients, and agents without a connection, cannot be seen.");
            return Ok(());
        }
        ensure!(
            start.elapsed() < limit,
            "{id} is drained, but after {} {}",
            brief(limit),
            obstacles.join(", and ")
        );
        tokio::time::sleep(POLL).await;
    }
}

/// Why the instance may still get calls from agents that report.
fn obstacles(traffic: &InstanceTraffic) -> Vec<String> {
    let &InstanceTraffic { in_flight, unaware_callers: unaware, settling, .. } = traffic;
    let obstacles = [
        (in_flight > 0).then(|| format!("{} in flight", count(in_flight, "call is", "calls are"))),
        (unaware > 0).then(|| {
            format!(
                "{} not confirmed it",
                count(unaware, "calling agent has", "calling agents have")
            )
        }),
        settling.then(|| "callers may have yet to reconnect to the restarted server".to_owned()),
    ];
    obstacles.into_iter().flatten().collect()
}

/// The instance, registered or absent. It may leave and return between two lists, hence the third.
async fn find(server: &Connection, service: &str, id: &str) -> anyhow::Result<Option<Instance>> {
    for absent in [false, true, false] {
        let (all, _) = list(server, service, absent).await?;
        if let Some(found) = all.into_iter().find(|it| registration(it).id == id) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
