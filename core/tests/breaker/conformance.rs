//! Traces recorded from Resilience4j must give the same admissions and transitions.

use std::time::Duration;

use fuseboard_core::Time;
use fuseboard_core::policy::{BreakerRules, Classification, Resolved, Window};
use fuseboard_core::replay::{LoggedCall, replay};
use serde::Deserialize;

#[derive(Deserialize)]
struct Trace {
    config: Config,
    calls: Vec<(u64, u64, String)>,
    admitted: String,
    transitions: Vec<(u64, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Config {
    sliding_window_type: String,
    sliding_window_size: u32,
    minimum_number_of_calls: u32,
    failure_rate_threshold: f64,
    slow_call_rate_threshold: f64,
    slow_call_duration_threshold_ms: u64,
    wait_duration_in_open_state_ms: u64,
    permitted_number_of_calls_in_half_open_state: u32,
    open_backoff_multiplier: Option<f64>,
    open_backoff_max_ms: Option<u64>,
}

fn rules(config: &Config) -> Resolved {
    let breaker = BreakerRules {
        window: match config.sliding_window_type.as_str() {
            "COUNT_BASED" => Window::Calls(config.sliding_window_size),
            _ => Window::Time(Duration::from_secs(config.sliding_window_size.into())),
        },
        minimum_calls: config.minimum_number_of_calls,
        failure_rate: config.failure_rate_threshold,
        slow_call: Some(Duration::from_millis(config.slow_call_duration_threshold_ms)),
        slow_call_rate: config.slow_call_rate_threshold,
        open_for: Duration::from_millis(config.wait_duration_in_open_state_ms),
        open_multiplier: config.open_backoff_multiplier.unwrap_or(1.0),
        max_open_for: Duration::from_millis(config.open_backoff_max_ms.unwrap_or_default()),
        probes: config.permitted_number_of_calls_in_half_open_state,
        probe_timeout: Duration::from_secs(3_600),
        ..BreakerRules::default()
    };
    Resolved { breaker: Some(breaker), ..Resolved::default() }
}

#[test]
fn every_recorded_trace_gives_the_same_admissions_and_transitions() {
    let traces: Vec<_> = include_str!("traces/resilience4j.jsonl").lines().collect();
    assert_eq!(traces.len(), 200);
    for (number, line) in traces.into_iter().enumerate() {
        let trace: Trace = serde_json::from_str(line).unwrap();
        let call = |(start, duration, outcome): &(u64, u64, String)| LoggedCall {
            start: Time::from_millis(*start),
            duration: Duration::from_millis(*duration),
            outcome: match outcome.as_str() {
                "success" => Classification::Success,
                "failure" => Classification::Failure,
                _ => Classification::Ignored,
            },
        };
        let ours = replay(&rules(&trace.config), &trace.calls.iter().map(call).collect::<Vec<_>>());
        let admitted: String =
            ours.admitted.iter().map(|&yes| if yes { '1' } else { '0' }).collect();
        let transitions: Vec<_> = ours
            .transitions
            .iter()
            .map(|(at, state)| (at.as_millis(), state.as_str().to_uppercase()))
            .collect();
        assert_eq!((admitted, transitions), (trace.admitted, trace.transitions), "trace {number}");
    }
}
