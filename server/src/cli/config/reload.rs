//! Keeps a running server's tokens, certificates and receivers as its files have them.
//!
//! It compares contents, not times, so swapped links and mounted secrets work as edits do. Two
//! readings must agree, or a file caught half written would revoke tokens.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use fuseboard::{Access, Server};
use tokio::task::spawn_blocking;

use super::{Config, Tokens};
use crate::cli::process::Hangups;

const POLL: Duration = Duration::from_millis(500);

/// What tells one reading from another.
fn reading(config: &Config) -> (Vec<String>, Vec<String>, Tokens) {
    (config.files.texts.clone(), config.mistakes.clone(), config.tokens.clone())
}

pub(crate) async fn follow(
    config: Option<Config>,
    server: &Server,
    mut hangups: Hangups,
) -> Infallible {
    // A pipe can be read only once.
    let Some(mut in_force) = config.filter(|it| it.files.config.is_file()) else {
        return pending().await;
    };
    let (mut handled, mut previous) = (reading(&in_force), reading(&in_force));
    loop {
        let asked = tokio::time::timeout(POLL, hangups.next()).await.is_ok();
        let last = in_force.clone();
        let Ok(config) = spawn_blocking(move || last.read_again()).await else { continue };
        let now = reading(&config);
        let steady = std::mem::replace(&mut previous, now.clone()) == now;
        if asked || (steady && now != handled) {
            handled = now;
            in_force = apply(server, config, in_force.access);
        }
    }
}

/// Returns what is in force afterwards.
fn apply(server: &Server, mut config: Config, last: Access) -> Config {
    let set = |access| anyhow::Ok(server.set_access(config.tokens.add_to(access)?)?);
    if let Err(why) = set(config.access.clone()) {
        // A change of TLS that needs a restart must not hold up the tokens.
        let refusals = [Some(why), set(last.clone()).err()];
        config.mistakes.extend(refusals.iter().flatten().map(|why| format!("{why:#}")));
        config.access = last;
    }
    server.set_receivers(config.receivers.clone());
    config.tokens.log_revoked();
    if config.mistakes.is_empty() {
        tracing::info!("configuration reloaded");
    } else {
        let why = config.mistakes.join("; ");
        tracing::error!(why, "cannot reload everything; what failed keeps its last good settings");
    }
    config
}
