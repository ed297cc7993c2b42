//! The server under a fleet of agents, beside etcd and beside the least that tonic can do.

pub(crate) mod apply;
mod etcd;
mod fleet;
mod light_agent;
pub(crate) mod load;
pub(crate) mod policies;
pub(crate) mod verdict;

use std::process::Command;
use std::time::Duration;

use tokio::runtime::Runtime;

use crate::process::ServerProcess;

/// The sizes of fleet that are compared.
const FLEETS: [usize; 2] = [1_000, 10_000];
/// Every agent's resources lie below this name, and stay open once they have tripped.
const POLICY: &str = "policies: { shop: { breaker: { open_for: 5m } } }";
/// Time for the acknowledgements of one change, before the next.
const REST: Duration = Duration::from_millis(100);

fn resource(number: usize) -> String {
    format!("shop/method-{number}")
}

fn bare_tonic() -> anyhow::Result<ServerProcess> {
    ServerProcess::start(Command::new(std::env::current_exe()?.with_file_name("bare-tonic")))
}

/// Runs one measurement on a runtime of its own, so that its sockets are closed before the next.
async fn alone<T: Send + 'static>(
    measure: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(|| Runtime::new()?.block_on(measure)).await?
}
