//! `fuseboard apply`: sends policy files to the server, and shows what they change.
//!
//! The server says what each policy was in the same step that replaces it, so the difference
//! shown is the one that was made, whoever else is writing.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use fuseboard_core::policy::PolicyFile;
use fuseboard_proto::v1::ApplyRequest;

use super::applied::Applied;
use super::connection::{Connection, Target, who};
use super::output::Output;
use super::{policy_files, rollout, values};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard apply policies.yaml --dry-run
  fuseboard apply policies.yaml --message 'Shorter timeouts' --wait
  fuseboard apply billing/ --owner billing --prune --wait=2m")]
pub(crate) struct Args {
    /// Policy files, folders of them, or - for standard input; all are applied, or none
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show the difference, also after inheritance, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run: exit with 3 if there is a difference
    #[arg(long, requires = "dry_run")]
    exit_code: bool,
    /// Also delete the owner's policies and alert rules that the files lack
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    write: rollout::Options,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

/// It has an exit status of its own, so that a check for drift can tell it from a failure.
#[derive(Debug, thiserror::Error)]
#[error("the files differ from the server's policies")]
pub(super) struct Differs;

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let file = policy_files::load(&args.paths).map_err(|error| {
        let mut missing =
            args.paths.iter().filter(|path| !path.exists()).flat_map(|it| it.to_str());
        match missing.find(|path| values::duration(path).is_ok()) {
            Some(time) => anyhow!("{error:#}\nA time to wait is written --wait={time}."),
            None => error,
        }
    })?;
    // A generator that failed leaves just such input.
    ensure!(
        !(args.prune && file.policies.is_empty() && file.alerts.is_empty()),
        "the files hold nothing, so --prune would delete all that `{0}` owns; \
         `fuseboard rollback 0 --owner {0}` does that",
        args.write.owner
    );
    let server = args.target.connect().await?;
    let request = ApplyRequest {
        expected_revision: args.write.if_revision,
        dry_run: args.dry_run,
        prune: args.prune,
        owner: args.write.owner.clone(),
        take_over: args.write.take_over,
        message: args.write.message(),
        ..request(&server, &file)
    };
    let answer = rollout::send(&server, args.dry_run, server.policies().apply(request)).await?;
    let applied = Applied::new(answer, &file, args.dry_run)?;
    let printed = args.output.print(&applied, || applied.describe());
    // The verdict stands even if nobody read the difference to its end.
    ensure!(!(args.exit_code && applied.differs()), Differs);
    if !args.dry_run {
        args.write.wait(&server, applied.revision).await?;
    }
    printed
}

/// A plain request to apply `file`.
pub(crate) fn request(server: &Connection, file: &PolicyFile) -> ApplyRequest {
    ApplyRequest {
        namespace: server.namespace.clone(),
        policies: file.policies.iter().map(|(name, it)| (name.clone(), it.into())).collect(),
        alerts: file.alerts.iter().map(|(name, it)| (name.clone(), it.into())).collect(),
        who: who(),
        ..Default::default()
    }
}
