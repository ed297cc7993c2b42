//! `fuseboard get`: the server's policies, as a file that `apply` takes.

use anyhow::Context;
use fuseboard_core::policy::{PolicyFile, PolicySet};
use fuseboard_proto::v1::GetRequest;
use tonic::Code;

use super::connection::{Connection, Target};
use super::failure::Failure;
use super::output::{self, Format, Output};
use super::values;

/// How often to start again when a write comes between two pages.
const RESTARTS: u32 = 5;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard get > policies.yaml
  fuseboard get payments/Charge --resolved --service checkout
  fuseboard get payments --revision 41")]
pub(crate) struct Args {
    /// Only the policy and the alert rule of this name
    #[arg(value_parser = values::name)]
    name: Option<String>,
    /// Show what agents obey: inherited values and defaults too. NAME may be any covered name
    #[arg(long)]
    resolved: bool,
    /// With --resolved: as the agents of this service obey it, with its `callers` entries
    #[arg(long, requires = "resolved", value_name = "NAME", value_parser = values::name)]
    service: Option<String>,
    /// As it was in this revision
    #[arg(long, value_name = "N")]
    revision: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let server = args.target.connect().await?;
    let request = GetRequest {
        name: args.name.unwrap_or_default(),
        resolved: args.resolved,
        revision: args.revision,
        service: args.service.unwrap_or_default(),
        ..Default::default()
    };
    let (revision, file) = fetch(&server, request).await?;
    match args.output.format {
        Format::Table => output::print(format!("# revision {revision}\n{}", output::yaml(&file)?)),
        Format::Yaml | Format::Json => args.output.print(&file, String::new),
    }
}

/// The namespace's policies, to resolve names with.
pub(crate) async fn policies(server: &Connection) -> anyhow::Result<PolicySet> {
    let (_, file) = fetch(server, GetRequest::default()).await?;
    Ok(file.to_set()?)
}

/// All pages of one revision.
async fn fetch(server: &Connection, mut request: GetRequest) -> anyhow::Result<(u64, PolicyFile)> {
    let unreadable = |name: &str| format!("cannot read `{name}` as the server sent it");
    request.namespace.clone_from(&server.namespace);
    let mut file = PolicyFile::default();
    let mut restarts = 0;
    loop {
        let page = match server.read(server.policies().get(request.clone())).await {
            Err(Failure::Refused { code: Code::Aborted, .. }) if restarts < RESTARTS => {
                restarts += 1;
                request.page_token.clear();
                file = PolicyFile::default();
                continue;
            }
            page => page?,
        };
        for (name, policy) in page.policies {
            let policy = policy.try_into().with_context(|| unreadable(&name))?;
            file.policies.insert(name, policy);
        }
        for (name, alert) in page.alerts {
            let alert = alert.try_into().with_context(|| unreadable(&name))?;
            file.alerts.insert(name, alert);
        }
        if page.next_page_token.is_empty() {
            return Ok((page.revision, file));
        }
        request.page_token = page.next_page_token;
    }
}
