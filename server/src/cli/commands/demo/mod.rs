//! `fuseboard demo`: the same outage for two fleets, one sharing a breaker and one not.
//!
//! The server, the agents and the HTTP calls are real. [`outage`] can be run repeatedly.

mod dependency;
mod fleet;
mod timeline;

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fuseboard::{Options, Receiver, Server};
use tokio::time::{Instant, interval_at, sleep, sleep_until};

use self::dependency::Dependency;
use self::fleet::{AGENTS, Calls, Fleet};
use self::timeline::{Sample, Timeline};
use crate::cli::output::Output;
use crate::cli::{process, values};

/// Both ends of every agent's link, and room for the dependencies and the store.
const OPEN_FILES: u64 = 4 * AGENTS as u64 + 100;
/// Starting and warming end by this time. With the seconds below, that keeps a run under 40 s.
const MAX_SETUP: Duration = Duration::from_secs(8);
/// A server trips nothing in its first five seconds, while agents may still be reconnecting.
const MIN_SETUP: Duration = Duration::from_secs(3);
const HEALTHY_SECONDS: u64 = 3;
const OUTAGE_SECONDS: u64 = 18;
/// An upper limit. The demo ends sooner once both fleets have had a whole good second.
const RECOVERY_SECONDS: u64 = 8;
/// With `--serve`, the quiet time between two outages.
const INTERVAL: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard demo
  fuseboard demo -o json")]
pub(crate) struct Args {
    /// Repeat the outage behind the dashboard until Ctrl-C
    #[arg(long)]
    serve: bool,
    /// The loopback address of the demo's server; port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:0", value_parser = values::listen_address)]
    listen: SocketAddr,
    #[command(flatten)]
    output: Output,
}

/// What one outage cost each fleet.
#[derive(serde::Serialize)]
struct OutageResult {
    fleet: Calls,
    local: Calls,
    agents: usize,
    outage: String,
    /// Whether every agent of both fleets was calling again at the end.
    recovered: bool,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let listen = args.listen;
    ensure!(listen.ip().to_canonical().is_loopback(), "{listen} is not a loopback address");
    let open_files = process::raise_open_files().context("cannot raise the limit on open files")?;
    ensure!(open_files >= OPEN_FILES, "the demo needs {OPEN_FILES} open files, not {open_files}");
    let interrupted = process::stop_signal()?;
    let started = Instant::now();
    let data = tempfile::tempdir().context("cannot make a folder for the demo's server")?;
    // A healthy dependency answers 200 to any request, so it can serve as the webhook.
    let receiver = Dependency::start().await?;
    let webhook = Receiver::webhook(&receiver.url.to_string())?;
    let options = Options::new(data.path()).listen(listen).receiver("pager", webhook);
    let server = Server::start(options).await?;
    let timeline = Timeline(args.output);
    let demo = async {
        let url = format!("http://{}", server.addr());
        let dashboard = format!("Dashboard: {url}/#resources?namespace=fleet");
        if args.serve {
            timeline.say(&format!("{dashboard}\n"))?;
        }
        let [fleet, local] = start_fleets(&url, started, timeline).await?;
        let outcome = loop {
            match outage([&fleet, &local], timeline).await {
                Ok(outcome) if args.serve => args.output.print(&outcome, || summary(&outcome))?,
                last => break last,
            }
            let rest = values::brief(INTERVAL);
            timeline
                .say(&format!("{dashboard}\nAnother outage in {rest}. Ctrl-C ends the demo."))?;
            sleep(INTERVAL).await;
        };
        tokio::join!(fleet.stop(), local.stop());
        outcome
    };
    let outcome = tokio::select! {
        outcome = demo => Some(outcome),
        () = interrupted => None,
    };
    server.stop().await;
    match outcome.transpose()? {
        Some(outcome) => args.output.print(&outcome, || summary(&outcome)),
        None if args.serve => Ok(()),
        None => bail!("interrupted"),
    }
}

/// Starts two fleets with warm windows and steady traffic, alike but for their breaker's scope.
async fn start_fleets(
    server: &str,
    started: Instant,
    timeline: Timeline,
) -> anyhow::Result<[Fleet; 2]> {
    timeline.say(&format!(
        "Two fleets of {AGENTS} agents each call an HTTP dependency, once a second per agent.\n\
             Both have the default breaker: one with `scope: fleet`, one with `scope: agent`.\n\
             Look in from another terminal: fuseboard status --server {server} -n fleet"
    ))?;
    let (mut fleet, mut local) =
        tokio::try_join!(Fleet::start(server, "fleet"), Fleet::start(server, "agent"))?;
    timeline.say("\nWarming the agents' windows with real calls...")?;
    let deadline = started + MAX_SETUP;
    let (first, second) = tokio::join!(fleet.warm(deadline), local.warm(deadline));
    timeline.say(&format!("Every agent has made {} good calls.", first.min(second)))?;
    fleet.start_traffic();
    local.start_traffic();
    sleep_until(started + MIN_SETUP).await;
    Ok([fleet, local])
}

/// Runs healthy for a while, breaks both dependencies, heals them, and waits for recovery.
async fn outage(fleets: [&Fleet; 2], timeline: Timeline) -> anyhow::Result<OutageResult> {
    const SECOND: Duration = Duration::from_secs(1);
    const HEALS_AT: u64 = HEALTHY_SECONDS + OUTAGE_SECONDS;

    let set_down =
        |down| fleets.iter().for_each(|it| it.dependency.health.down.store(down, Relaxed));
    let start = fleets.map(Fleet::calls);
    let mut previous = start;
    let mut recovered = false;
    let mut ticks = interval_at(Instant::now() + SECOND, SECOND);
    timeline.header()?;
    for second in 1..=HEALS_AT + RECOVERY_SECONDS {
        ticks.tick().await;
        if matches!(second, HEALTHY_SECONDS | HEALS_AT) {
            set_down(second == HEALTHY_SECONDS);
        }
        let now = fleets.map(Fleet::calls);
        let samples = [0, 1].map(|index| Sample {
            this_second: now[index] - previous[index],
            so_far: now[index] - start[index],
            open: fleets[index].open(),
        });
        previous = now;
        recovered = second > HEALS_AT && samples.iter().all(|sample| sample.open == 0);
        let settled = recovered && samples.iter().all(|sample| sample.this_second.refused == 0);
        timeline.second(second, samples)?;
        match second {
            HEALTHY_SECONDS => timeline.event("the dependency fails")?,
            HEALS_AT => timeline.event("the dependency heals")?,
            _ if settled => break,
            _ => {}
        }
    }
    Ok(OutageResult {
        fleet: previous[0] - start[0],
        local: previous[1] - start[1],
        agents: AGENTS,
        outage: format!("{OUTAGE_SECONDS}s"),
        recovered,
    })
}

fn summary(outcome: &OutageResult) -> String {
    let (fleet, local) = (outcome.fleet.failed, outcome.local.failed);
    let share = values::percent(fleet, local).map(|share| format!("  ({share} as many)"));
    format!(
        "\nFailed calls that each dependency counted in its outage of {OUTAGE_SECONDS} s:\n  \
         local breakers alone  {local:>5}\n  one fleet breaker     {fleet:>5}{}\n{}",
        share.unwrap_or_default(),
        if outcome.recovered { "" } else { "Some breakers were still open when the demo ended." },
    )
}
