//! `fuseboard inject`: begins a drill.

use std::time::Duration;

use fuseboard_core::name;
use fuseboard_proto::convert::duration;
use fuseboard_proto::v1::drill::Fault;
use fuseboard_proto::v1::{Drill, InjectRequest};

use crate::cli::connection::{CommonOptions, who};
use crate::cli::output;
use crate::cli::{resources, values};
use crate::words::count;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("fault").required(true))]
#[command(after_help = "Examples:
  fuseboard inject payments --fail 30% --service checkout --for 5m --message 'Game day'
  fuseboard inject search --delay 200ms --for 1m
  fuseboard reset payments")]
pub(crate) struct Args {
    /// The name whose calls are harmed, with every name below it
    #[arg(value_parser = values::name)]
    resource: String,
    /// Fail this part of the attempts, such as 30%, before they reach the dependency
    #[arg(long, group = "fault", value_name = "PERCENT", value_parser = values::percentage)]
    fail: Option<f64>,
    /// Delay every attempt by this long, with its timeout running
    #[arg(long, group = "fault", value_name = "DURATION", value_parser = values::duration)]
    delay: Option<Duration>,
    /// Only the calls of this service
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    service: Option<String>,
    /// How long the drill lasts, such as 5m; `fuseboard reset` ends it sooner
    #[arg(long = "for", value_name = "DURATION", value_parser = values::duration)]
    duration: Duration,
    /// Why, for whoever is paged
    #[arg(long, short, value_name = "TEXT")]
    message: Option<String>,
    #[command(flatten)]
    common: CommonOptions,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = args.common.connect().await?;
    let drill = Drill {
        resource: args.resource.clone(),
        service: args.service.unwrap_or_default(),
        fault: args.fail.map(Fault::FailPercent).or(args.delay.map(duration).map(Fault::Delay)),
        remaining: Some(duration(args.duration)),
    };
    let (namespace, message) = (server.namespace.clone(), args.message.unwrap_or_default());
    let request = InjectRequest { namespace, drill: Some(drill), message, who: who() };
    let response = server.write(server.states().inject(request)).await?;
    args.common.output.print(&resources::view(&response.status.unwrap_or_default()), || {
        let (agents, lasts) =
            (count(response.agents, "agent", "agents"), values::brief(args.duration));
        format!(
            "A drill is on for {0} in {agents}, for {lasts}. `fuseboard reset {1}` ends it sooner.",
            args.resource,
            if args.resource == name::ALL { "'*'" } else { &args.resource },
        )
    })?;
    if response.too_old > 0 {
        output::warnf!(
            "{} too old to take part",
            count(response.too_old, "agent is", "agents are")
        );
    } else if response.agents == 0 {
        output::warn(
            "no connected agent makes such calls; `fuseboard status` lists the names in use",
        );
    }
    Ok(())
}
