//! Why a resource is in its state, in sentences for the person on call.

use std::time::Duration;

use fuseboard_core::fleet::{Cause, RECENT, Status};
use fuseboard_core::link::{ByGuard, Counts, GuardKind};
use fuseboard_core::policy::BreakerRules;
use fuseboard_core::{State, Time};

/// The reasons, the most telling first. Who forced a state is not known here.
pub(super) fn reasons(status: &Status, now: Time) -> Vec<String> {
    let beneath = if status.force.is_some() { "Beneath the force, the" } else { "The" };
    let mut reasons = match (status.rules, status.breaker) {
        (None, _) if !status.covered => {
            vec!["No policy on the server covers it, so the fleet never trips.".to_owned()]
        }
        (None, _) => vec![
            "Its policy has no breaker with `scope: fleet`, so the fleet never trips.".to_owned(),
        ],
        (Some(rules), State::Closed) => why_closed(status, beneath, &rules, now),
        (Some(rules), _) => why_open(status, beneath, &rules, now),
    };
    if status.locally_open > 0 && status.breaker == State::Closed {
        reasons.push(format!(
            "{} of {} callers have cut themselves off with their own breakers.",
            status.locally_open, status.callers
        ));
    }
    reasons.extend(recent_trouble(status));
    reasons
}

fn why_closed(status: &Status, the: &str, rules: &BreakerRules, now: Time) -> Vec<String> {
    let (calls, minimum) = (status.window.calls, rules.window_minimum());
    let quorum = status.quorum(rules);
    let mut reasons = vec![match status.voters {
        0 => format!("{the} fleet breaker is closed, and no caller follows it."),
        1 => format!(
            "{the} fleet breaker is closed. It takes two callers to trip it, and there is one."
        ),
        voters => format!(
            "{the} fleet breaker is closed: {} of {voters} callers suffer, and it takes {quorum} to trip it.",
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
        reasons.push(format!("In its window {}.{margin}", shares(status.window, rules)));
    }
    if let Some(until) = status.held_until {
        reasons.push(format!(
            "Nothing trips for another {}, while agents reconnect.",
            seconds(until.since(now))
        ));
    }
    if let Some(until) = status.ramp_until {
        reasons.push(format!(
            "It has recovered, and lets traffic back in over another {}.",
            seconds(until.since(now))
        ));
    }
    reasons
}

fn why_open(status: &Status, the: &str, rules: &BreakerRules, now: Time) -> Vec<String> {
    let mut reasons = vec![match status.trip {
        Some(trip) => format!(
            "{the} fleet breaker tripped when {} of {} callers suffered and {}.",
            trip.suffering,
            trip.callers,
            shares(trip.window, rules)
        ),
        None => format!("{the} fleet breaker was open when the server last stopped."),
    }];
    if let Some(Cause::ProbesFailed(round)) = status.cause {
        let bad = round.failures.max(round.slow);
        reasons
            .push(format!("The last round of probes failed: {bad} of {} were bad.", round.calls));
    }
    reasons.push(match status.next_probe {
        Some(at) => format!("The next probes start in {}.", seconds(at.since(now))),
        None if status.voters == 0 => "It waits for a caller to probe with.".to_owned(),
        None => format!("It is probing: the fleet may make {} trial calls.", rules.probes),
    });
    reasons
}

fn recent_trouble(status: &Status) -> Vec<String> {
    let mut classes: Vec<_> = status.recent.failures.iter().collect();
    classes.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let by_guard = |counts: ByGuard| {
        let used = GuardKind::ALL.into_iter().filter(move |&kind| counts[kind] > 0);
        used.map(move |kind| format!("{} {}", counts[kind], kind.as_str())).collect::<Vec<_>>()
    };
    let lists = [
        (
            "Failures",
            classes.iter().take(5).map(|(class, count)| format!("{count} {class}")).collect(),
        ),
        ("Refusals", by_guard(status.recent.refused)),
        ("Calls that shadow mode would have stopped", by_guard(status.recent.shadowed)),
    ];
    let told = lists.into_iter().filter(|(_, list)| !list.is_empty());
    told.map(|(what, list)| format!("{what} in the last {}: {}.", seconds(RECENT), list.join(", ")))
        .collect()
}

/// What was seen against the thresholds.
fn shares(window: Counts, rules: &BreakerRules) -> String {
    let percent = |bad: u64| 100.0 * bad as f64 / window.calls.max(1) as f64;
    let slow = rules.slow_call.map_or_else(String::new, |limit| {
        format!(
            ", and {:.0}% took longer than {limit:?} (threshold {}%)",
            percent(window.slow),
            rules.slow_call_rate
        )
    });
    format!(
        "{:.0}% of {} calls failed (threshold {}%){slow}",
        percent(window.failures),
        window.calls,
        rules.failure_rate
    )
}

fn seconds(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs(time.as_secs_f64().ceil() as u64)).to_string()
}
