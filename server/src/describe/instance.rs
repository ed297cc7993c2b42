//! What is true of an instance, in words. The commands, the dashboard and the events all use these,
//! so that they cannot disagree.

use std::sync::LazyLock;
use std::time::Duration;

use fuseboard_core::registry::{EndedOverride, Key, Override, Status};
use fuseboard_proto::v1::{Instance, InstanceStatus, InstanceTraffic, Registration};

use crate::words::{attribution, brief, by, count, std_duration, system_time, timestamp};

/// What it registered.
pub fn registration(instance: &Instance) -> &Registration {
    static NONE: LazyLock<Registration> = LazyLock::new(Default::default);
    instance.registration.as_ref().unwrap_or(&NONE)
}

/// A status that only a newer server knows is `unknown`.
pub fn status_name(status: InstanceStatus) -> &'static str {
    status.known().unwrap_or(Status::Unknown).as_str()
}

/// The status in force, or `absent`.
pub fn status(instance: &Instance) -> &'static str {
    if instance.removed { "absent" } else { status_name(instance.status()) }
}

/// Whether callers may pick it at all.
pub fn takes_calls(instance: &Instance) -> bool {
    !instance.removed && instance.status() == InstanceStatus::Up && registration(instance).port != 0
}

/// The status, except that one which is up shows the worst thing that is wrong with it.
pub fn condition(instance: &Instance) -> &'static str {
    let traffic = instance.traffic.unwrap_or_default();
    let troubles = [
        ("no_port", registration(instance).port == 0),
        ("stale", instance.stale),
        ("suspect", instance.suspect),
        ("ejected", traffic.ejected_by > 0),
        ("failing", traffic.failing),
        ("late", instance.late),
    ];
    match status(instance) {
        "up" => troubles.into_iter().find(|&(_, applies)| applies).map_or("up", |(word, _)| word),
        other => other,
    }
}

/// Its traffic, unless nobody reports any: then its figures are unknown, not zero.
pub fn known_traffic(instance: &Instance) -> Option<InstanceTraffic> {
    instance.traffic.filter(|traffic| traffic.callers > 0 || traffic.calls > 0)
}

/// What is wrong with an instance or was done to it, most urgent first.
pub fn notes(instance: &Instance) -> Vec<String> {
    let overridden = instance.status_override.as_ref().map(|it| {
        let until = system_time(it.until).map(timestamp);
        let what = match (it.status(), until) {
            (InstanceStatus::OutOfService, Some(until)) => format!("drained until {until}"),
            (status, Some(until)) => format!("overridden to {} until {until}", status_name(status)),
            (status, None) => format!("overridden to {}", status_name(status)),
        };
        what + &attribution(&it.who, &it.message)
    });
    if let Some(until) = system_time(instance.override_until).map(timestamp) {
        return vec![format!("if it returns by {until}, it is {}", overridden.unwrap_or_default())];
    }
    let own = registration(instance);
    let traffic @ InstanceTraffic { ejected_by, failures, calls, .. } =
        instance.traffic.unwrap_or_default();
    let notes = [
        instance.stale.then(|| "stale: its lease has ended".to_owned()),
        instance.suspect.then(|| "suspect: its agent is gone".to_owned()),
        (own.port == 0).then(|| "no port, so no calls".to_owned()),
        (ejected_by > 0).then(|| {
            format!("ejected by {ejected_by} of {}", count(traffic.callers, "caller", "callers"))
        }),
        (failures > 0 && (traffic.failing || ejected_by > 0)).then(|| {
            let calls = count(calls, "call", "calls");
            format!("{failures} of {calls} failed in the last {}", window(&traffic))
        }),
        (instance.late && !instance.stale).then(|| "late: its renewal is overdue".to_owned()),
        (instance.unconfirmed && !instance.late)
            .then(|| "has not renewed since the server started".to_owned()),
        overridden.map(|note| format!("reports {}; {note}", status_name(own.status()))),
    ];
    notes.into_iter().flatten().collect()
}

fn window(traffic: &InstanceTraffic) -> String {
    let seconds = std_duration(traffic.window).unwrap_or_default().as_secs();
    brief(Duration::from_secs(seconds.max(1)))
}

/// Whose calls the traffic of this instance, and of the others of its service, leaves out.
pub fn blind_spots(instance: &Instance) -> Vec<String> {
    let (service, traffic) =
        (&registration(instance).service, instance.traffic.unwrap_or_default());
    let spots = [
        (traffic.silent_callers > 0).then(|| {
            let watchers = count(traffic.silent_callers, "watcher", "watchers");
            format!(
                "the calls of {watchers} of `{service}` are unknown: agents of release 0.1.0, and \
                 programs that pick instances themselves, do not report them"
            )
        }),
        (traffic.lost_callers > 0).then(|| {
            let callers = count(traffic.lost_callers, "caller", "callers");
            format!(
                "{callers} of `{service}` lost the server in the last {}; one that still runs \
                 and is not back calls by its last list",
                window(&traffic)
            )
        }),
    ];
    spots.into_iter().flatten().collect()
}

/// The event of a new override.
pub(crate) fn override_set(key: &Key, set: &Override) -> String {
    let lasts = set.until.and_then(|until| until.duration_since(set.at).ok());
    let lasts = lasts.map(|lasts| format!(" for {}", brief(lasts))).unwrap_or_default();
    let what = match is_drain(set) {
        true => "drained".to_owned(),
        false => format!("overridden to {}", set.status.as_str()),
    };
    format!("The instance {} is {what}{lasts}{}", key.id(), by(&set.who, &set.message))
}

/// The event of an override that somebody has cleared.
pub(crate) fn override_cleared(key: &Key, cleared: &Override, who: &str, message: &str) -> String {
    format!("{} is cleared{}", subject(key, cleared), by(who, message))
}

/// The event of an override that has ended by itself. It says when its time was up, since the
/// server may have been down then.
pub(crate) fn override_ended(ended: &EndedOverride) -> String {
    let EndedOverride { key, status_override: it, ran_out } = ended;
    let how = match it.until.filter(|_| *ran_out) {
        Some(until) => format!("ran out at {}", timestamp(until)),
        None => "is forgotten, since the instance has left".to_owned(),
    };
    format!("{} {how}. It was set{}", subject(key, it), by(&it.who, &it.message))
}

fn subject(key: &Key, status_override: &Override) -> String {
    match is_drain(status_override) {
        true => format!("The drain of {}", key.id()),
        false => format!("The override of {} to {}", key.id(), status_override.status.as_str()),
    }
}

fn is_drain(status_override: &Override) -> bool {
    status_override.status == Status::OutOfService && status_override.until.is_some()
}
