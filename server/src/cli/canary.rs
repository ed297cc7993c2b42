//! How commands show a rollout, and follow one to its end.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use fuseboard_proto::v1::rollout::{Group, Phase};
use fuseboard_proto::v1::{ListRolloutsRequest, Rollout};
use serde_json::{Value, json};

use super::connection::{CommonOptions, Connection, RequestError};
use super::output::{self, Escaped};
use super::values::{self, brief, or_dash};
use crate::words::{count, enum_value};

const POLL: Duration = Duration::from_millis(250);
const PROGRESS_EVERY: Duration = Duration::from_secs(5);
/// A rollout outlives a restart of the server, and so does the wait for it.
const SERVER_AWAY_FOR: Duration = Duration::from_mins(2);

/// Newest first.
pub(super) async fn list(server: &Connection) -> Result<Vec<Rollout>, RequestError> {
    let request = ListRolloutsRequest { namespace: server.namespace.clone() };
    Ok(server.read(server.rollouts().list(request)).await?.rollouts)
}

pub(super) fn state(rollout: &Rollout) -> String {
    enum_value(rollout.phase().as_str_name())
}

pub(super) fn view(rollout: &Rollout) -> Value {
    let change = rollout.change.clone().unwrap_or_default();
    let group = |group: Option<Group>| {
        let Group { agents, calls, successes } = group.unwrap_or_default();
        json!({"agents": agents, "calls": calls, "successes": successes})
    };
    json!({
        "id": rollout.id,
        "state": state(rollout),
        "reason": reason(rollout),
        "percent": rollout.percent,
        "bake": values::std_duration(rollout.bake).map(values::exact),
        "remaining": values::std_duration(rollout.remaining).map(values::exact),
        "started_at": values::system_time(change.at).map(values::timestamp),
        "ended_at": values::system_time(rollout.ended_at).map(values::timestamp),
        "who": change.who,
        "message": change.message,
        "changes": change.changes.iter().map(|it| &it.name).collect::<Vec<_>>(),
        "revision": (rollout.phase() == Phase::Promoted).then_some(change.revision),
        "canary": group(rollout.canary),
        "control": group(rollout.control),
    })
}

/// The server's reason, or the figures so far.
pub(super) fn reason(rollout: &Rollout) -> String {
    if rollout.phase() != Phase::Baking {
        return rollout.reason.clone();
    }
    let [canary, control] = [rollout.canary, rollout.control].map(|group| {
        let Group { agents, calls, successes } = group.unwrap_or_default();
        let calls = values::percent(successes, calls)
            .map(|part| format!(" ({part} of {calls} calls succeeded)"));
        count(agents, "agent", "agents") + &calls.unwrap_or_default()
    });
    let left = or_dash(values::std_duration(rollout.remaining).map(brief));
    format!("on {canary} beside {control}, with {left} left")
}

pub(super) fn describe(rollout: &Rollout) -> String {
    let revision = rollout.change.as_ref().map_or(0, |change| change.revision);
    let (stands, then) = match rollout.phase() {
        Phase::Baking | Phase::Unspecified => ("is baking".to_owned(), ""),
        Phase::Held => (
            "is held".to_owned(),
            "\nThe canary keeps the change until `fuseboard rollout promote` or `fuseboard rollout abort`.",
        ),
        Phase::Promoted => (format!("was promoted to revision {revision}"), ""),
        Phase::RolledBack => ("was rolled back".to_owned(), ""),
    };
    format!("Rollout {} {stands}: {}.{then}", rollout.id, Escaped(&reason(rollout)))
}

/// Shows a rollout's progress until its bake is over, or the `limit` has passed. The connection is renewed
/// if it is lost.
pub(super) async fn follow(
    options: &CommonOptions,
    server: &mut Connection,
    mut rollout: Rollout,
    limit: Option<Duration>,
) -> anyhow::Result<Rollout> {
    let (began, id) = (Instant::now(), rollout.id);
    let (mut shown, mut heard) = (None::<Instant>, began);
    while rollout.phase() == Phase::Baking && limit.is_none_or(|limit| began.elapsed() < limit) {
        if shown.is_none_or(|at| at.elapsed() >= PROGRESS_EVERY && at <= heard) {
            output::note(describe(&rollout));
            shown = Some(Instant::now());
        }
        tokio::time::sleep(POLL).await;
        match list(server).await {
            Ok(all) => {
                rollout = all
                    .into_iter()
                    .find(|it| it.id == id)
                    .with_context(|| format!("the server has no rollout {id}"))?;
                heard = Instant::now();
            }
            Err(RequestError::Indeterminate(why)) if heard.elapsed() >= SERVER_AWAY_FOR => {
                bail!(
                    "{why}\nThe rollout goes on when the server is back; `fuseboard rollout` shows it."
                )
            }
            Err(RequestError::Indeterminate(_)) => {
                if let Ok(again) = options.connect().await {
                    *server = again;
                }
            }
            Err(refused) => return Err(refused.into()),
        }
    }
    Ok(rollout)
}
