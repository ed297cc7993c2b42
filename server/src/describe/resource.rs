//! What an operator must know about a resource, beside its state and figures.

use fuseboard_core::{ByTier, Tier};
use fuseboard_proto::v1::{self, ResourceStatus, ThrottleStatus};

use crate::words::{self, brief, count};

/// Short notes, the most urgent first.
pub fn notes(status: &ResourceStatus) -> Vec<String> {
    let traffic = status.recent();
    let span = words::std_duration(status.traffic_span).unwrap_or_default().as_secs_f64().max(1.0);
    let commonest = traffic.failures.iter().max_by_key(|(_, calls)| *calls);
    let (throttle, state) = (status.throttle.unwrap_or_default(), status.state());
    let limits = state == v1::State::Throttled;
    let shedding = Some(traffic.admissions).filter(|it| limits || it.admitted != it.wanted);
    let rates =
        shedding.map(|it| [it.wanted, it.admitted].map(|it| it.map(|calls| calls as f64 / span)));
    let shadowed = traffic.shadowed.total() as usize;
    let notes = [
        status.force.as_ref().map(|force| describe_force(&status.name, force)),
        (!status.trouble.is_empty()).then(|| format!("in trouble: {}", status.trouble)),
        (status.throttle.is_some() && state == v1::State::Open).then(|| "outage".to_owned()),
        throttle.capacity.filter(|_| limits).map(|it| format!("capacity {}/s", words::rate(it))),
        (limits && throttle.in_trial).then(|| "in a trial".to_owned()),
        rates.and_then(|rates| admissions(rates, throttle.shadow)),
        words::std_duration(status.retry_after).map(|wait| format!("probes in {}", brief(wait))),
        (status.suffering > 0).then(|| format!("{} suffering", status.suffering)),
        (status.locally_open > 0).then(|| format!("{} open locally", status.locally_open)),
        words::percent(traffic.failed(), traffic.attempts() - traffic.refused.total())
            .filter(|_| traffic.retried > 0)
            .map(|share| format!("{share} of attempts fail before retries")),
        // An unclassified error says no more than the share that failed.
        commonest
            .filter(|(class, _)| class != "error")
            .map(|(class, _)| format!("top error {class}")),
        (shadowed > 0).then(|| {
            format!("shadow mode would have stopped {}", count(shadowed, "call", "calls"))
        }),
        (status.below > 0 && status.troubled_below == 0)
            .then(|| format!("{} below", count(status.below, "name", "names"))),
        (!status.has_policy).then(|| "no policy".to_owned()),
        (status.callers == 0 && status.below == 0).then(|| "no callers".to_owned()),
    ];
    status.notices.iter().cloned().chain(notes.into_iter().flatten()).collect()
}

fn describe_force(resource: &str, force: &v1::ForceInfo) -> String {
    let through =
        if force.name == resource { String::new() } else { format!(" with {}", force.name) };
    let end = match words::std_duration(force.remaining) {
        Some(remaining) => format!("for {} more", brief(remaining)),
        None => "until reset".to_owned(),
    };
    format!("forced{through} {end}{}", words::attribution(&force.who, &force.message))
}

/// The attempts a second that are wanted, and those that the level admits.
pub fn throttle_rates(throttle: &ThrottleStatus) -> [ByTier<f64>; 2] {
    [throttle.wanted, throttle.admitted].map(|rates| rates.unwrap_or_default().into())
}

/// `admits 18/18 critical, 30/45 normal calls a second`, unless none is wanted.
pub(super) fn admissions([wanted, admitted]: [ByTier<f64>; 2], shadow: bool) -> Option<String> {
    // A smoothed rate never quite returns to zero.
    let tiers = Tier::ALL.into_iter().filter(|&tier| wanted[tier as usize] >= 0.05).map(|tier| {
        let [wanted, admitted] = [wanted, admitted].map(|it| words::rate(it[tier as usize]));
        format!("{admitted}/{wanted} {}", tier.as_str())
    });
    let tiers = tiers.collect::<Vec<_>>().join(", ");
    let admits = if shadow { "would admit" } else { "admits" };
    (!tiers.is_empty()).then(|| format!("{admits} {tiers} calls a second"))
}
