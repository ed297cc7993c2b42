//! `fuseboard agents`: who is connected, and whether each obeys the latest policies.

use fuseboard_proto::v1::{AgentInfo, ListAgentsRequest};
use serde_json::json;

use super::connection::{Connection, Target};
use super::output::{self, Output};
use super::values::{self, or_dash};
use super::warnings;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard agents
  fuseboard agents --namespace staging -o json")]
pub(crate) struct Args {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = args.target.connect().await?;
    let (revision, agents) = list(&server).await?;
    if agents.is_empty() {
        output::note(format_args!(
            "No agent is connected to the namespace `{}`.",
            server.namespace
        ));
    }
    let views: Vec<_> = agents.iter().map(view).collect();
    let whole =
        json!({"revision": revision, "agents": views, "warnings": warnings::show(&server).await});
    args.output.print(&whole, || table(&agents, revision))
}

/// The latest revision, and every connected agent.
pub(super) async fn list(server: &Connection) -> anyhow::Result<(u64, Vec<AgentInfo>)> {
    let mut request =
        ListAgentsRequest { namespace: server.namespace.clone(), ..Default::default() };
    let mut agents = Vec::new();
    loop {
        let page = server.read(server.agents().list(request.clone())).await?;
        agents.extend(page.agents);
        if page.next_page_token.is_empty() {
            return Ok((page.revision, agents));
        }
        request.page_token = page.next_page_token;
    }
}

pub(super) fn too_old(keys: &[String]) -> String {
    format!("too old for `{}`", keys.join("`, `"))
}

fn view(agent: &AgentInfo) -> serde_json::Value {
    let refused = agent.refused.as_ref();
    json!({
        "service": agent.service,
        "instance": agent.instance,
        "revision": agent.revision,
        "refused": refused.map(|ack| json!({"revision": ack.revision, "reason": ack.refusal})),
        "unknown_keys": agent.unknown_keys,
        "resources": agent.resources,
        "version": agent.version,
        "connected_at": values::moment(agent.connected_at).map(values::timestamp),
    })
}

fn table(agents: &[AgentInfo], latest: u64) -> String {
    if agents.is_empty() {
        return String::new();
    }
    output::table(
        ["SERVICE", "INSTANCE", "REVISION", "RESOURCES", "CONNECTED", "VERSION", "NOTES"],
        agents.iter().map(|agent| {
            [
                agent.service.clone(),
                or_dash(Some(agent.instance.clone())),
                agent.revision.to_string(),
                agent.resources.to_string(),
                values::age(values::moment(agent.connected_at)),
                or_dash(Some(agent.version.clone())),
                match &agent.refused {
                    Some(ack) => format!("refused revision {}: {}", ack.revision, ack.refusal),
                    None if !agent.unknown_keys.is_empty() => too_old(&agent.unknown_keys),
                    None if agent.revision < latest => format!("behind revision {latest}"),
                    None => String::new(),
                },
            ]
        }),
    )
}
