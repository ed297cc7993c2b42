//! How several commands show a resource's status and the registry's health.

use std::collections::BTreeMap;
use std::time::Duration;

use fuseboard_core::latency::Histogram;
use fuseboard_core::link::Admissions;
use fuseboard_core::{ByTier, Tier};
use fuseboard_proto::v1::throttle_status::Symptom;
use fuseboard_proto::v1::{self, RegistryHealth, ResourceStatus, ThrottleStatus};
use serde::Serialize;
use serde_json::{Value, json};

use super::output;
use super::values::{self, brief, or_dash};
use crate::describe::{self, throttle_rates};
use crate::words::{count, enum_value};

/// A resource in JSON and YAML.
pub(crate) fn view(status: &ResourceStatus) -> Value {
    json!({
        "name": status.name,
        "state": values::state(status.state()),
        "since": values::system_time(status.since).map(values::timestamp),
        "concern": enum_value(status.concern().as_str_name()),
        "trouble": Some(&status.trouble).filter(|trouble| !trouble.is_empty()),
        "below": status.below,
        "has_policy": status.has_policy,
        "callers": status.callers,
        "suffering": status.suffering,
        "locally_open": status.locally_open,
        "next_probe_in": values::std_duration(status.retry_after).map(values::exact),
        "force": status.force.as_ref().map(|force| json!({
            "name": force.name,
            "remaining": values::std_duration(force.remaining).map(values::exact),
            "who": force.who,
            "message": force.message,
        })),
        "drills": status.drills.iter().map(drill_view).collect::<Value>(),
        "notices": status.notices,
        "traffic": Traffic::of(status),
        "throttle": status.throttle.as_ref().map(throttle_view),
    })
}

fn drill_view(info: &v1::DrillInfo) -> Value {
    let v1::Drill { resource, service, fault, remaining } = info.drill.clone().unwrap_or_default();
    let (fail, delay) = match fault {
        Some(v1::drill::Fault::FailPercent(percent)) => (Some(percent), None),
        Some(v1::drill::Fault::Delay(delay)) => (None, Some(delay)),
        None => (None, None),
    };
    json!({
        "name": resource,
        "service": Some(service).filter(|service| !service.is_empty()),
        "fail_percent": fail,
        "delay": values::std_duration(delay).map(values::exact),
        "remaining": values::std_duration(remaining).map(values::exact),
        "who": info.who,
        "message": info.message,
    })
}

/// A throttle in JSON and YAML. The server has no figures of one with `scope: agent`.
pub(crate) fn throttle_view(throttle: &ThrottleStatus) -> Value {
    let is_fleet = throttle.scope() != v1::policy::Scope::Agent;
    let round = |figure: f64| (figure * 100.0).round() / 100.0;
    let known = |figure: f64| is_fleet.then(|| round(figure));
    let [wanted, admitted] = throttle_rates(throttle).map(|rates| rates.map(round));
    json!({
        "mode": if throttle.shadow { "shadow" } else { "enforce" },
        "scope": if is_fleet { "fleet" } else { "agent" },
        "level": throttle.level.map(round),
        "limit": throttle.limit.map(round),
        "capacity": throttle.capacity.map(round),
        "demand": known(throttle.demand),
        "by_priority": is_fleet.then(|| by_priority(wanted, admitted)),
        "symptom": match throttle.symptom() {
            Symptom::Queue => Some("queue"),
            Symptom::Failures => Some("failures"),
            Symptom::Unspecified => None,
        },
        "in_trial": throttle.in_trial,
        "latency": values::std_duration(throttle.latency).map(values::exact),
        "usual_latency": values::std_duration(throttle.usual_latency).map(values::exact),
        "failure_rate": known(throttle.failure_rate),
        "usual_failure_rate": known(throttle.usual_failure_rate),
    })
}

fn by_priority<T: Serialize>(wanted: ByTier<T>, admitted: ByTier<T>) -> Value {
    let each = Tier::ALL.into_iter().zip(wanted.into_iter().zip(admitted));
    each.map(|(tier, (wanted, admitted))| {
        (tier.as_str(), json!({"wanted": wanted, "admitted": admitted}))
    })
    .collect()
}

/// The attempts that met a throttle lately, by priority. Empty if there were none.
pub(crate) fn admissions_table(status: &ResourceStatus) -> String {
    let Admissions { wanted, admitted } = status.recent().admissions;
    let rows = Tier::ALL.into_iter().filter(|&tier| wanted[tier as usize] > 0).map(|tier| {
        let (wanted, admitted) = (wanted[tier as usize], admitted[tier as usize]);
        let shed = or_dash(values::percent(wanted.saturating_sub(admitted), wanted));
        [tier.as_str().to_owned(), wanted.to_string(), admitted.to_string(), shed]
    });
    output::table(["PRIORITY", "WANTED", "ADMITTED", "SHED"], rows)
}

/// The callers' recent traffic. A call that is retried is one call, and several attempts.
#[derive(Serialize)]
struct Traffic {
    #[serde(serialize_with = "as_text")]
    over: Duration,
    calls: u64,
    failed: u64,
    attempts: u64,
    failed_attempts: u64,
    failed_by_class: BTreeMap<String, u64>,
    slow: u64,
    refused: u64,
    shadowed: u64,
    #[serde(serialize_with = "admissions_view")]
    by_priority: Option<Admissions>,
    #[serde(skip)]
    latency: Histogram,
}

fn as_text<S: serde::Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&values::exact(*duration))
}

fn admissions_view<S: serde::Serializer>(
    admissions: &Option<Admissions>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    admissions.map(|it| by_priority(it.wanted, it.admitted)).serialize(serializer)
}

impl Traffic {
    fn of(status: &ResourceStatus) -> Self {
        let recent = status.recent();
        let refused = recent.refused.total();
        Self {
            over: values::std_duration(status.traffic_span).unwrap_or_default(),
            calls: recent.calls().saturating_sub(refused),
            failed: recent.failed_calls(),
            attempts: recent.attempts().saturating_sub(refused),
            failed_attempts: recent.failed(),
            slow: recent.slow,
            refused,
            shadowed: recent.shadowed.total(),
            by_priority: status.traffic.as_ref().and_then(|it| it.admissions).map(Into::into),
            failed_by_class: recent.failures.into_iter().collect(),
            latency: recent.latency,
        }
    }

    fn per_second(&self, calls: u64) -> f64 {
        calls as f64 / self.over.as_secs_f64().max(1.0)
    }
}

pub(crate) fn table(resources: &[ResourceStatus]) -> String {
    let mut resources: Vec<_> = resources.iter().collect();
    resources.sort_by_key(|status| status.concern());
    output::table(
        ["RESOURCE", "STATE", "FOR", "CALLERS", "CALLS/S", "FAILED", "REFUSED/S", "P99", "NOTES"],
        resources.into_iter().map(|status| {
            let traffic = Traffic::of(status);
            [
                status.name.clone(),
                values::state(status.state()).to_owned(),
                values::age(values::system_time(status.since)),
                status.callers.to_string(),
                values::rate(traffic.per_second(traffic.calls)),
                or_dash(values::percent(traffic.failed, traffic.calls)),
                values::rate(traffic.per_second(traffic.refused)),
                or_dash(traffic.latency.percentile(99.0).map(brief)),
                describe::notes(status).join("; "),
            ]
        }),
    )
}

pub(super) fn health_view(health: &RegistryHealth) -> Value {
    json!({
        "instances": health.instances,
        "late": health.late,
        "stale": health.stale,
        "self_preservation": health.self_preservation,
        "self_preservation_limit": values::std_duration(health.self_preservation_limit).map(values::exact),
    })
}

pub(super) fn warn_of_self_preservation(health: &RegistryHealth) {
    if health.self_preservation {
        output::warnf!(
            "self-preservation is on: {} of {} are late to renew. The network may be at fault, so \
             each stays listed for up to {} past its lease",
            health.late,
            count(health.instances, "instance", "instances"),
            or_dash(values::std_duration(health.self_preservation_limit).map(brief)),
        );
    }
}
