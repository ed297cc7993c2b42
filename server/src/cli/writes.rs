//! What the commands that write policies share: their options, and the wait for the agents.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use fuseboard_core::policy::PolicyFile;
use fuseboard_core::revision::{Adoption, DEFAULT_OWNER, Lag, Progress};
use fuseboard_proto::v1::ApplyRequest;
use tonic::{Code, Response, Status};

use super::connection::{Connection, RequestError, who};
use super::output::{self, Escaped};
use super::{queries, values};
use crate::words::count;

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);
/// `fuseboard agents` lists the rest.
const MAX_LISTED_AGENTS: usize = 50;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The team or pipeline to act for; others' policies are left alone
    #[arg(long, env = "FUSEBOARD_OWNER", value_name = "NAME")]
    #[arg(default_value = DEFAULT_OWNER, value_parser = values::name)]
    pub(super) owner: String,
    /// Go ahead even where a name belongs to another owner
    #[arg(long)]
    pub(super) take_over: bool,
    /// Why, stored with the revision
    #[arg(long, short, value_name = "TEXT")]
    pub(super) message: Option<String>,
    /// Fail unless this is still the latest revision
    #[arg(long, value_name = "N")]
    pub(super) if_revision: Option<u64>,
    #[command(flatten)]
    pub(super) wait: Wait,
}

#[derive(clap::Args)]
pub(super) struct Wait {
    /// Wait until the agents have it, or fail and name those that do not [default: 30s]
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = values::duration)]
    pub(super) wait: Option<Option<Duration>>,
}

impl Wait {
    /// With `--wait`, waits until every agent has applied `revision`.
    pub(super) async fn for_agents(
        &self,
        server: &Connection,
        revision: u64,
    ) -> anyhow::Result<()> {
        queries::show_warnings(server).await;
        let Some(limit) = self.wait.map(|limit| limit.unwrap_or(DEFAULT_WAIT)) else {
            return Ok(());
        };
        let (start, mut adoption) = (Instant::now(), Adoption::new(revision));
        let connected = loop {
            let (_, agents) = (queries::agents(server).await).with_context(|| {
                format!("revision {revision} is stored, but who has it is unknown")
            })?;
            let connected = agents.len();
            adoption.observe(agents.into_iter().map(|agent| {
                let refused = agent.refused.map(|ack| (ack.revision, ack.refusal));
                let progress =
                    Progress { obeyed: agent.revision, refused, unknown_keys: agent.unknown_keys };
                ((agent.service, agent.instance), progress)
            }));
            if adoption.is_settled() || start.elapsed() >= limit {
                break connected;
            }
            tokio::time::sleep(POLL).await;
        };
        if !adoption.lacking().is_empty() {
            bail!("revision {revision} is stored, but {}", describe_lagging(&adoption));
        }
        match connected {
            0 => output::warnf!("no agent is connected to the namespace `{}`", server.namespace),
            _ => output::notef!(
                "{} revision {revision}.",
                count(connected, "agent has", "agents have")
            ),
        }
        Ok(())
    }
}

/// Awaits the response to a write or its dry run, and adds advice to an ownership conflict.
pub(super) async fn send<T>(
    server: &Connection,
    dry_run: bool,
    request: impl Future<Output = Result<Response<T>, Status>>,
) -> anyhow::Result<T> {
    let response = match dry_run {
        true => server.read(request).await.map_err(Into::into),
        false => server.write(request).await,
    };
    response.map_err(|error| match error.downcast_ref() {
        Some(RequestError::Refused { code: Code::FailedPrecondition, .. }) => {
            anyhow!("{error}\nName its owner with --owner, or go ahead with --take-over.")
        }
        _ => error,
    })
}

fn describe_lagging(adoption: &Adoption<(String, String)>) -> String {
    let lacking = adoption.lacking();
    let mut lines = vec![format!("{} it:", count(lacking.len(), "agent lacks", "agents lack"))];
    lines.extend(lacking.iter().take(MAX_LISTED_AGENTS).map(|((service, instance), lag)| {
        let why = match lag {
            Lag::Behind(revision) => format!("still on revision {revision}"),
            Lag::Refused(why) => format!("refused it: {}", Escaped(why)),
            Lag::TooOld(keys) => Escaped(&values::too_old(keys)).to_string(),
            Lag::Gone => "disconnected without it".to_owned(),
        };
        format!("  {} {}: {why}", Escaped(service), Escaped(instance))
    }));
    if lacking.len() > MAX_LISTED_AGENTS {
        let more = lacking.len() - MAX_LISTED_AGENTS;
        lines.push(format!("  and {more} more; see `fuseboard agents`"));
    }
    lines.join("\n")
}

/// A plain request to apply `file`.
pub(crate) fn apply_request(server: &Connection, file: &PolicyFile) -> ApplyRequest {
    ApplyRequest {
        namespace: server.namespace.clone(),
        policies: file.policies.iter().map(|(name, it)| (name.clone(), it.into())).collect(),
        alerts: file.alerts.iter().map(|(name, it)| (name.clone(), it.into())).collect(),
        who: who(),
        capabilities: fuseboard_core::policy::keys::capabilities(),
        ..Default::default()
    }
}
