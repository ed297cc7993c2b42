//! Keeps a running server's tokens, certificates and receivers as its files have them.
//!
//! It compares contents, not times, so swapped links and mounted secrets work as edits do. Two
//! readings must agree, or a file caught half written would revoke tokens.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use fuseboard::{Access, Server};
use tokio::task::spawn_blocking;

use super::{Config, Files, Tokens};
use crate::cli::process::Hangups;

const POLL: Duration = Duration::from_millis(500);

/// What a reading found, or why it failed.
type Reading = Result<(Vec<String>, Tokens), String>;

fn reading(config: &Config) -> (Vec<String>, Tokens) {
    (config.files.texts.clone(), config.tokens.clone())
}

pub(crate) async fn follow(
    config: Option<Config>,
    server: &Server,
    mut hangups: Hangups,
) -> Infallible {
    // A pipe can be read only once.
    let Some(mut good) = config.filter(|it| it.files.config.is_file()) else {
        return pending().await;
    };
    let mut handled: Reading = Ok(reading(&good));
    let (mut previous, mut previous_tokens, mut failed) = (handled.clone(), None, false);
    loop {
        let asked = tokio::time::timeout(POLL, hangups.next()).await.is_ok();
        let path = good.files.config.clone();
        let read = spawn_blocking(move || Config::read(&path)).await;
        let read = read.unwrap_or_else(|error| Err(error.into())).map_err(|why| format!("{why:#}"));
        let now = read.as_ref().map(reading).map_err(Clone::clone);
        let steady = std::mem::replace(&mut previous, now.clone()) == now;
        if asked || (steady && now != handled) {
            handled = now;
            let applied = read.and_then(|config| {
                set_access(server, &config.access, &config.tokens)
                    .map_err(|why| format!("{why:#}"))?;
                server.set_receivers(config.receivers.clone());
                good = config;
                Ok(())
            });
            failed = applied.is_err();
            match applied {
                Ok(()) => tracing::info!("configuration reloaded"),
                Err(why) => tracing::error!(why, "cannot reload; the last good settings stay"),
            }
        }
        // A mistake elsewhere must not keep a token alive whose file has been deleted.
        if failed && let Some(tokens) = read_tokens_again(&good).await {
            let steady = previous_tokens.replace(tokens.clone()).as_ref() == Some(&tokens);
            if (asked || steady)
                && tokens != good.tokens
                && set_access(server, &good.access, &tokens).is_ok()
            {
                good.tokens = tokens;
            }
        }
    }
}

fn set_access(server: &Server, access: &Access, tokens: &Tokens) -> anyhow::Result<()> {
    server.set_access(tokens.add_to(access.clone())?)?;
    tokens.log_revoked();
    Ok(())
}

async fn read_tokens_again(config: &Config) -> Option<Tokens> {
    let mut files = Files { config: config.files.config.clone(), texts: Vec::new() };
    let written = config.tokens.written.clone();
    spawn_blocking(move || Tokens::read(written, &mut files)).await.ok()?.ok()
}
