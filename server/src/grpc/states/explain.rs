//! `States.Explain`: all that bears on one resource's state, with sentences for the person on call.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use fuseboard_core::fleet::{AttemptCounts, CallerStatus, KeyStatus, RECENT, Status};
use fuseboard_core::link::{ByGuard, GuardKind};
use fuseboard_core::policy::{Mode, Policy, PolicySet, Resolved};
use fuseboard_core::{State, Time, name};
use fuseboard_proto::convert::remaining;
use fuseboard_proto::v1::caller_info::Condition;
use fuseboard_proto::v1::{
    self, CallerInfo, ExplainResponse, ForceInfo, KeyTraffic, ResourceStatus, ServiceTraffic,
};

use super::{breaker, throttle};
use crate::describe;
use crate::namespace::{NamespaceState, below};
use crate::words::{percent, seconds};

/// The most callers, and the most services, in one answer.
const MAX_LISTED: usize = 200;
const MAX_CHILDREN: usize = 50;

pub(super) fn explain(state: &mut NamespaceState, resource: &str, now: Time) -> ExplainResponse {
    let names = state.breakers.fleet.names(name::ALL);
    let status = state.status_among(resource, &names, now);
    let rules = state.policies.revision().set().resolve(resource);
    let fleet = state.breakers.fleet.status(resource, now);
    let mut callers = state.breakers.fleet.callers(resource, now);
    let is_unknown =
        resource != name::ALL && !names.iter().any(|name| name::covers(resource, name));

    let guard = if rules.throttle.is_some() { "throttle" } else { "breaker" };
    let mut reasons: Vec<_> = status.notices.iter().map(|notice| format!("{notice}.")).collect();
    reasons.extend(status.force.iter().map(|force| why_forced(resource, guard, force)));
    reasons.extend(
        (!status.trouble.is_empty()).then(|| format!("It is in trouble: {}.", status.trouble)),
    );
    reasons.extend(shadow_mode(
        state.policies.revision().set(),
        resource,
        guard,
        &callers,
        fleet.force.is_some(),
    ));
    let voters = callers.iter().filter(|caller| caller.votes).map(|caller| {
        let spared = fleet.spared.binary_search(&caller.agent).is_ok();
        (&*caller.service, state.agents.zone(caller.agent), spared)
    });
    if rules.throttle.is_none() {
        reasons.extend(breaker::whose_trouble(voters));
        reasons.extend(breaker::reasons(&fleet, state.events.episodes.get(resource), now));
    }

    let mut services = BTreeMap::<_, (u32, AttemptCounts)>::new();
    for caller in &callers {
        let (count, counts) = services.entry(caller.service.to_string()).or_default();
        (*count, *counts) = (*count + 1, counts.plus(caller.recent));
    }
    let mut services: Vec<_> = services.into_iter().collect();
    services.sort_by_key(|(_, (_, counts))| {
        std::cmp::Reverse((counts.refused, counts.failures, counts.shadowed))
    });
    callers.sort_by_key(|caller| {
        (
            !caller.suffers,
            caller.suffering_since.unwrap_or(Time::NEVER),
            caller.local_state == State::Closed,
        )
    });

    let services =
        services.into_iter().take(MAX_LISTED).map(|(service, (callers, counts))| ServiceTraffic {
            service,
            callers,
            successes: counts.successes.into(),
            failures: counts.failures.into(),
            refused: counts.refused.into(),
            shadowed: counts.shadowed.into(),
            shed: counts.shed.into(),
        });
    let services: Vec<_> = services.collect();
    reasons.extend(throttle::reasons(&fleet, &services));
    reasons.extend(present(&fleet));
    reasons.extend(recent_trouble(&fleet));
    reasons.extend(changes(state, &status));
    let keys = state.breakers.fleet.top_keys(resource, now);
    reasons.extend(most_refused(&keys, rules.is_shadowed(GuardKind::KeyLimit)));
    let keys = keys.into_iter().map(|KeyStatus { key, spent, refused, .. }| KeyTraffic {
        key: key.to_string(),
        spent,
        refused,
    });
    let callers = callers.into_iter().take(MAX_LISTED).map(|caller| CallerInfo {
        service: caller.service.to_string(),
        instance: caller.instance.to_string(),
        local_state: v1::State::from(caller.local_state).into(),
        suffering: caller.suffers,
        condition: Condition::from(caller.condition).into(),
        votes: caller.votes,
        window: Some(caller.window.into()),
    });
    let mut children: Vec<_> =
        below(resource, &names).map(|name| state.status_among(name, &names, now)).collect();
    children.retain(|child| child.callers > 0 || child.state() != v1::State::Closed);
    children.sort_by_key(|child| child.concern());
    children.truncate(MAX_CHILDREN);
    let mut parents: Vec<_> =
        name::lineage(resource).filter(|&it| it != resource && it != name::ALL).collect();
    parents.sort_by_key(|parent| parent.len());
    let similar = is_unknown.then(|| name::similar(resource, names.iter().map(|name| &**name)));
    ExplainResponse {
        is_unknown,
        similar: similar.into_iter().flatten().map(str::to_owned).collect(),
        children,
        parents: parents.into_iter().map(str::to_owned).collect(),
        status: Some(status),
        reasons,
        callers: callers.collect(),
        services,
        keys: keys.collect(),
        policy: rules.covered.then(|| (&Policy::from(&rules)).into()),
        revision: state.policies.revision().number(),
    }
}

/// Says that the resource is in shadow mode, if it is, and names the callers that enforce all the same.
fn shadow_mode(
    policies: &PolicySet,
    resource: &str,
    guard: &str,
    callers: &[CallerStatus],
    is_forced: bool,
) -> Option<String> {
    let guard_mode =
        |rules: &Resolved| rules.throttle.map(|it| it.mode).or(rules.breaker.map(|it| it.mode));
    let rules = policies.resolve(resource);
    let is_whole = rules.mode == Mode::Shadow;
    let what = if is_whole {
        "policy"
    } else {
        (guard_mode(&rules) == Some(Mode::Shadow)).then_some(guard)?
    };
    let enforces = |caller: &&CallerStatus| {
        let own = policies.resolve_for(resource, &caller.service, &PolicySet::default());
        // A policy in a service's code shows only in what its agents report.
        let refuses = caller.recent.refused > 0 && !is_forced && (is_whole || !caller.shadow);
        refuses
            || (own.mode != Mode::Shadow && (is_whole || guard_mode(&own) == Some(Mode::Enforce)))
    };
    let services: BTreeSet<_> =
        callers.iter().filter(enforces).map(|caller| &*caller.service).collect();
    Some(match Vec::from_iter(services).join("`, `") {
        none if none.is_empty() => {
            format!("Its {what} is in shadow mode, so only a force makes it refuse.")
        }
        names => format!(
            "Its {what} is in shadow mode, but not for these callers, which enforce it: `{names}`."
        ),
    })
}

/// What becomes of the calls now, whatever a breaker's window last held.
fn present(status: &Status) -> Option<String> {
    let (recent, calls) = (&status.recent, status.recent.calls());
    let [failed, refused] = [recent.failed_calls(), recent.refused.total()];
    let attempts = recent.attempts() - refused;
    let retries = percent(recent.failed(), attempts).filter(|_| recent.retried > 0);
    let retries =
        retries.map(|share| format!(" Before retries, {share} of {attempts} attempts failed."));
    (recent.failed() > 0 || refused > 0).then(|| format!(
        "In the last {}, of {calls} calls, {failed} failed and {refused} were refused. {} of {} callers suffer now.{}",
        seconds(RECENT),
        status.suffering_now,
        status.callers,
        retries.unwrap_or_default()
    ))
}

/// The revision before the trip, and the latest one, for a resource that needs attention.
fn changes(state: &NamespaceState, status: &ResourceStatus) -> Vec<String> {
    let trip = state.events.episodes.get(&status.name).and_then(|episode| episode.trip.as_ref());
    let before = trip.and_then(|trip| Some((trip.change.as_ref()?, trip.at)));
    let latest = state.events.last_change(&status.name).filter(|latest| {
        status.concern() != v1::Concern::Healthy
            && before.is_none_or(|(it, _)| it.revision != latest.revision)
    });
    let now = Some(SystemTime::now().into());
    let before = before.map(|(it, at)| {
        format!(
            "The last change before the trip was revision {}.",
            describe::change(it, at, "earlier")
        )
    });
    let latest = latest
        .map(|it| format!("The latest change is revision {}.", describe::change(&it, now, "ago")));
    before.into_iter().chain(latest).collect()
}

fn why_forced(resource: &str, guard: &str, force: &ForceInfo) -> String {
    let who = if force.who.is_empty() { "An operator" } else { &force.who };
    let what = if force.name == resource {
        "it".to_owned()
    } else {
        format!("`{}`, which covers it,", force.name)
    };
    let did = match force.state() {
        v1::State::Disabled => {
            format!("disabled the {guard} of {what} and so lets every call through")
        }
        _ => format!("forced {what} open"),
    };
    let left = force.remaining.map(|left| Duration::from_secs(remaining(Some(left)).as_secs() + 1));
    let end = left.map_or("until a reset".into(), |left| format!("for another {}", seconds(left)));
    let why =
        if force.message.is_empty() { ".".to_owned() } else { format!(": {}", force.message) };
    format!("{who} {did} {end}{why}")
}

fn recent_trouble(status: &Status) -> Vec<String> {
    let mut classes: Vec<_> = status.recent.failures.iter().collect();
    classes.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let by_guard = |counts: ByGuard| {
        let used = GuardKind::ALL.into_iter().filter(move |&kind| counts[kind] > 0);
        used.map(move |kind| format!("{} {}", counts[kind], kind.as_str())).collect::<Vec<_>>()
    };
    let failures = classes.iter().take(5).map(|(class, count)| format!("{count} {class}"));
    let lists = [
        ("Failures", failures.collect()),
        ("Refusals", by_guard(status.recent.refused)),
        ("Calls that shadow mode would have stopped", by_guard(status.recent.shadowed)),
    ];
    let told = lists.into_iter().filter(|(_, list)| !list.is_empty());
    told.map(|(what, list)| format!("{what} in the last {}: {}.", seconds(RECENT), list.join(", ")))
        .collect()
}

fn most_refused(keys: &[KeyStatus], is_shadowed: bool) -> Option<String> {
    let KeyStatus { key, refused, .. } =
        keys.iter().filter(|it| it.refused > 0).max_by_key(|it| it.refused)?;
    let did = if is_shadowed { "would have refused" } else { "refused" };
    Some(format!(
        "The key limit {did} {refused} calls of `{key}`, the most of any key, in the last 30 to 60 s."
    ))
}
