//! The list of registered instances, with those in doubt first.

use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use fuseboard_core::Time;
use fuseboard_core::registry::{Instance, Status};
use serde_json::{Value, json};

use super::listing::{ListQuery, ROWS};
use super::{Answer, Api, view};

pub(super) async fn list(api: Api, query: Query<ListQuery>) -> Answer {
    // Pages of `Registry.List` would copy every instance's metadata each second, to show 50.
    let (mut all, absent, health, now) = api.namespace.with_state(|state, now| {
        let all: Vec<_> = state.registry.instances("", None).cloned().collect();
        let absent: Vec<_> = state.registry.absent("", None).cloned().collect();
        (all, absent, state.registry.health(), now)
    });
    let services = all.chunk_by(|a, b| a.key().service() == b.key().service()).count();
    let up = all.iter().filter(|it| it.status() == Status::Up).count();
    let doubtful = all.iter().filter(|it| it.stale || it.suspect).count();
    all.sort_by_cached_key(|it| {
        (!it.stale, !it.suspect, it.status() == Status::Up, it.status_override.is_none())
    });
    all.extend(absent);
    Ok(Json(json!({
        "list": query.page(all, ROWS, words).map(|it| row(&it, now)),
        "services": services,
        "up": up,
        "not_up": health.instances - up,
        "doubtful": doubtful,
        "preservation": view::preservation(health),
    })))
}

/// What the filter searches.
fn words(instance: &Arc<Instance>) -> String {
    let own = &instance.registration;
    let mark = |word, applies| if applies { word } else { "" };
    [
        own.key.service(),
        own.key.id(),
        &own.authority(),
        &own.zone,
        instance.status().as_str(),
        mark("stale", instance.stale),
        mark("suspect", instance.suspect),
        mark("absent", instance.removed),
        mark("overridden", instance.status_override.is_some()),
    ]
    .join(" ")
}

fn row(instance: &Instance, now: Time) -> Value {
    let own = &instance.registration;
    json!({
        "service": own.key.service(),
        "id": own.key.id(),
        "status": instance.status().as_str(),
        "reported": own.status.as_str(),
        "override": instance.status_override.as_ref().map(|it| json!({
            "status": it.status.as_str(),
            "who": it.who,
            "message": it.message,
        })),
        "suspect": instance.suspect,
        "stale": instance.stale,
        "kept_for": instance.override_until.map(|until| until.since(now).as_secs()),
        "address": own.authority(),
        "zone": own.zone,
        "metadata": own.metadata,
        "age": now.since(instance.registered_at).as_secs(),
    })
}
