//! `fuseboard accept`: makes agents take the server's state, although they hold a later one.

use fuseboard_proto::v1::AcceptRequest;
use serde_json::json;

use super::connection::{Target, who};
use super::output::Output;
use super::rollout::Wait;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard accept --message 'Back to the copy of last night' --wait")]
pub(crate) struct Args {
    /// Why, stored with the revision
    #[arg(long, short, value_name = "TEXT")]
    message: Option<String>,
    #[command(flatten)]
    wait: Wait,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = args.target.connect().await?;
    let request = AcceptRequest {
        namespace: server.namespace.clone(),
        message: args.message.unwrap_or_default(),
        who: who(),
    };
    let revision = server.write(server.policies().accept(request)).await?.revision;
    let printed = args.output.print(&json!({"revision": revision}), || {
        format!("Every agent will take this server's policies and forces, as revision {revision}.")
    });
    args.wait.for_agents(&server, revision).await?;
    printed
}
