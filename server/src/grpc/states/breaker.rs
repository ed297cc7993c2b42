//! Sentences on why a fleet breaker is in its state.

use std::collections::BTreeMap;

use fuseboard_core::fleet::{Cause, Status};
use fuseboard_core::link::Counts;
use fuseboard_core::policy::BreakerRules;
use fuseboard_core::{State, Time};

use crate::events::Episode;
use crate::words::{seconds, std_duration};

/// The most groups of callers in one sentence.
const MAX_GROUPS: usize = 5;

/// Names the callers that an open breaker binds, if it spares others. Takes each voter's service,
/// its zone and whether it is spared.
pub(super) fn whose_trouble<'a>(
    voters: impl Iterator<Item = (&'a str, &'a str, bool)>,
) -> Option<String> {
    let (mut groups, mut all_spared) = (BTreeMap::<_, (usize, usize)>::new(), 0);
    for (service, zone, spared) in voters {
        let (bound, all) = groups.entry((service, zone)).or_default();
        (*bound, *all) = (*bound + usize::from(!spared), *all + 1);
        all_spared += usize::from(spared);
    }
    let mut groups: Vec<_> = groups.into_iter().filter(|(_, (bound, _))| *bound > 0).collect();
    groups.sort_by_key(|(_, (bound, _))| std::cmp::Reverse(*bound));
    let named = groups.iter().take(MAX_GROUPS).map(|((service, zone), (bound, all))| {
        let zone = if zone.is_empty() { String::new() } else { format!(" in zone `{zone}`") };
        format!("{bound} of {all} of `{service}`{zone}")
    });
    let more = (groups.len() > MAX_GROUPS).then(|| "and more".to_owned());
    let list = named.chain(more).collect::<Vec<_>>().join(", ");
    (all_spared > 0 && !groups.is_empty()).then(|| {
        format!(
            "Some callers still succeed, so the trouble is with these: {list}. The breaker binds only them, and lets {all_spared} more call on."
        )
    })
}

/// The reasons, the most important first.
pub(super) fn reasons(status: &Status, episode: Option<&Episode>, now: Time) -> Vec<String> {
    let mut reasons = match (status.rules, status.breaker) {
        (None, _) if !status.covered => {
            vec!["No policy on the server covers it, so the fleet never trips.".to_owned()]
        }
        (None, _) => vec![
            "Its policy has no breaker with `scope: fleet`, so the fleet never trips.".to_owned(),
        ],
        (Some(_), State::Closed) if status.force.is_some() => {
            vec!["Beneath the force, the fleet breaker is closed, and judges no call until the force ends.".to_owned()]
        }
        (Some(rules), State::Closed) => why_closed(status, &rules, now),
        (Some(rules), _) => why_open(status, episode, &rules, now),
    };
    if status.locally_open > 0 && status.breaker == State::Closed {
        reasons.push(format!(
            "{} of {} callers have opened their own breakers.",
            status.locally_open, status.callers
        ));
    }
    reasons
}

fn why_closed(status: &Status, rules: &BreakerRules, now: Time) -> Vec<String> {
    let (calls, minimum) = (status.window.calls, rules.window_minimum());
    let quorum = status.quorum(rules);
    let mut reasons = vec![match status.voters {
        0 => "The fleet breaker is closed, and no caller follows it.".to_owned(),
        1 => {
            "The fleet breaker is closed. It takes two callers to trip it, and only one follows it."
                .to_owned()
        }
        voters => format!(
            "The fleet breaker is closed: {} of {voters} callers suffer, and it takes {quorum} to trip it.",
            status.suffering
        ),
    }];
    if calls < minimum {
        reasons.push(format!(
            "Its window holds {calls} of the {minimum} calls that it takes to judge."
        ));
    } else {
        let margin = match status.failure_rate_to_trip(rules) {
            needed if needed > rules.failure_rate + 0.5 => {
                format!(" With the margin for chance, a trip takes {needed:.0}% failures.")
            }
            _ => String::new(),
        };
        reasons.push(format!("In its window {}.{margin}", rates(status.window, rules)));
    }
    let left = |until: Option<Time>| until.map(|until| seconds(until.since(now)));
    if let Some(left) = left(status.held_until) {
        reasons.push(format!("Nothing trips for another {left}, while agents reconnect."));
    }
    if let Some(left) = left(status.ramp_until) {
        reasons.push(format!("It has recovered, and lets traffic back in over another {left}."));
    }
    reasons
}

fn why_open(
    status: &Status,
    episode: Option<&Episode>,
    rules: &BreakerRules,
    now: Time,
) -> Vec<String> {
    let subject = if status.force.is_some() { "Beneath the force, the" } else { "The" };
    let mut reasons = vec![match episode.and_then(|it| it.trip.as_ref()?.evidence) {
        Some(trip) => {
            let mut then = *rules;
            (then.failure_rate, then.slow_call_rate) = (trip.failure_rate, trip.slow_call_rate);
            then.slow_call = std_duration(trip.slow_call);
            format!(
                "{subject} fleet breaker tripped when {} of {} callers suffered and {}.",
                trip.suffering,
                trip.callers,
                rates(trip.window.unwrap_or_default().into(), &then)
            )
        }
        None => format!("{subject} fleet breaker is open, and its trip is no longer in the log."),
    }];
    if let Some(rounds @ 2..) = episode.map(|it| it.rounds) {
        reasons.push(format!("Since then, {rounds} rounds of probes have failed."));
    }
    if let Some(Cause::ProbesFailed(round)) = status.cause {
        let bad = round.failures.max(round.slow);
        reasons
            .push(format!("The last round of probes failed: {bad} of {} were bad.", round.calls));
    }
    reasons.push(match status.next_probe {
        _ if status.force.is_some() => "It sends no probes until the force ends.".to_owned(),
        Some(at) => format!("The next probes start in {}.", seconds(at.since(now))),
        None if status.voters == 0 => "It waits for a caller to probe with.".to_owned(),
        None => format!("It is probing: the fleet may make {} trial calls.", rules.probes),
    });
    reasons
}

/// The window's failure and slow-call rates, beside their thresholds.
fn rates(window: Counts, rules: &BreakerRules) -> String {
    let BreakerRules { failure_rate, slow_call_rate, .. } = rules;
    let percent = |bad: u64| 100.0 * bad as f64 / window.calls.max(1) as f64;
    let (failed, slow) = (percent(window.failures), percent(window.slow));
    let slow = rules.slow_call.map_or_else(String::new, |limit| {
        format!(", and {slow:.0}% took longer than {limit:?} (threshold {slow_call_rate}%)")
    });
    format!("{failed:.0}% of {} calls failed (threshold {failure_rate}%){slow}", window.calls)
}
