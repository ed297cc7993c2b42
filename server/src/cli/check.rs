//! `fuseboard check`: validates policy files without a server.

use std::path::PathBuf;

use fuseboard_core::policy::PolicySet;

use super::output::{self, Output, count};
use super::policy_files;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard check policies/
  fuseboard check billing.yaml --partial")]
pub(crate) struct Args {
    /// Policy files, folders of them, or - for standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The files are only a part of a namespace, and may inherit required keys from the rest
    #[arg(long)]
    partial: bool,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let file = match args.partial {
        true => policy_files::load(&args.paths)?,
        false => {
            let (file, set) = policy_files::load_complete(&args.paths)?;
            warn_of_overruled_limits(&set);
            file
        }
    };
    args.output.print(&file, || {
        let policies = count(file.policies.len(), "policy", "policies");
        format!("ok: {policies}, {}", count(file.alerts.len(), "alert", "alerts"))
    })
}

/// Only a whole namespace can be judged, since any other policy may change the caller's `scope`.
fn warn_of_overruled_limits(set: &PolicySet) {
    output::warn_of_each(set.overruled_limits().map(|(name, service)| {
        format!(
            "`{name}` has a fleet limit, so `limit`, `per` and `strict` do nothing for the caller \
             `{service}`; add `scope: agent` there to give it a limit of its own"
        )
    }));
}
