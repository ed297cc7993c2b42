//! The command line. Commands translate between a terminal and the API, and hold no rules.
//!
//! Results go to standard output, and everything else to standard error. The exit status is 0,
//! 1 for a failure, or 2 for wrong usage.

mod accept;
mod agents;
mod alerts;
mod applied;
mod apply;
mod backup;
mod backup_file;
mod call_log;
mod check;
mod cluster;
mod completions;
mod config;
mod connection;
mod delete;
mod demo;
mod difference;
mod events;
mod explain;
mod failure;
mod force;
mod get;
mod history;
mod import;
mod input;
mod instances;
mod log_queue;
mod logging;
mod output;
mod policy_files;
mod process;
mod proxy;
mod proxy_routes;
mod replay;
mod rollback;
mod rollout;
mod serve;
mod status;
#[cfg(test)]
mod tests;
mod values;
mod warnings;
mod watch;

use std::process::ExitCode;
use std::thread::available_parallelism;

use clap::{Parser, Subcommand};
use tokio::runtime::Builder;

/// One set of circuit breakers for a whole fleet of services.
#[derive(Parser)]
#[command(name = "fuseboard", version, max_term_width = 100)]
#[command(after_help = "Examples:
  fuseboard demo
  fuseboard serve
  fuseboard apply policies.yaml --wait
  fuseboard status
  fuseboard rollback 41 --wait")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::Args),
    /// Guard the HTTP and gRPC calls of a service in any language, as its sidecar
    Proxy(proxy::Args),
    /// Watch an outage hit a fleet with a shared breaker, and one without
    Demo(demo::Args),
    /// Validate policy files or folders, without a server
    Check(check::Args),
    /// Show what policy files change, and apply them
    Apply(apply::Args),
    /// Print the server's policies as a file that `apply` takes
    Get(get::Args),
    /// Remove a policy
    Delete(delete::Args),
    /// Show who changed which policies, when and why
    History(history::Args),
    /// Return an owner's policies to an earlier revision
    Rollback(rollback::Args),
    /// Show every breaker, its callers and its traffic
    Status(status::Args),
    /// Say why a resource is in its state, and who is affected
    Explain(explain::Args),
    /// Print past changes of state, forces and resets
    Events(events::Args),
    /// Print the current states, then each change as it happens
    Watch(watch::Args),
    /// Hold a breaker open, or disable it
    Force(force::ForceArgs),
    /// Remove a force, and close the breaker
    Reset(force::ResetArgs),
    /// List the alerts that are firing, or send a test message
    Alerts(alerts::Args),
    /// List the connected agents, and the revision that each obeys
    Agents(agents::Args),
    /// List the registered instances of services, or override the status of one
    Instances(instances::Args),
    /// Save all that the server stores to a file
    Backup(backup::BackupArgs),
    /// Replace what the server stores with a backup
    Restore(backup::RestoreArgs),
    /// Make agents take the server's state, although they hold a later one
    Accept(accept::Args),
    /// Show what a policy's breaker would have done to a log of calls
    Replay(replay::Args),
    /// Print a script that completes commands and options in a shell
    Completions(completions::Args),
    /// Turn Resilience4j or Hystrix configuration into a policy file
    Import(import::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(args).await,
            Self::Proxy(args) => proxy::run(args).await,
            Self::Demo(args) => demo::run(args).await,
            Self::Check(args) => check::run(args),
            Self::Apply(args) => apply::run(args).await,
            Self::Get(args) => get::run(args).await,
            Self::Delete(args) => delete::run(args).await,
            Self::History(args) => history::run(args).await,
            Self::Rollback(args) => rollback::run(args).await,
            Self::Completions(args) => completions::run(args),
            Self::Status(args) => status::run(args).await,
            Self::Explain(args) => explain::run(args).await,
            Self::Events(args) => events::run(args).await,
            Self::Watch(args) => watch::run(args).await,
            Self::Force(args) => force::force(args).await,
            Self::Reset(args) => force::reset(args).await,
            Self::Alerts(args) => alerts::run(args).await,
            Self::Agents(args) => agents::run(args).await,
            Self::Instances(args) => instances::run(args).await,
            Self::Backup(args) => backup::backup(args).await,
            Self::Restore(args) => backup::restore(args).await,
            Self::Accept(args) => accept::run(args).await,
            Self::Import(args) => import::run(args),
            Self::Replay(args) => replay::run(args),
        }
    }
}

/// Runs the command that the process was started with.
pub(crate) fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => {
            output::error(&error);
            if error.is::<apply::Differs>() { ExitCode::from(3) } else { ExitCode::FAILURE }
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let is_one_core = available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut runtime = match command {
        // This scheduler reads all that is ready before it writes, and so wakes its peers less often.
        Command::Proxy(_) if is_one_core => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(command.run());
    // Dropping the runtime would wait for a name lookup that hangs.
    runtime.shutdown_background();
    result
}
