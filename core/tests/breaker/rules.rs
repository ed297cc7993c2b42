//! The local breaker's rules beyond those of the recorded traces.

use fuseboard_core::State::{Closed, Disabled, ForcedOpen, HalfOpen, Open};
use fuseboard_core::Time;
use fuseboard_core::guard::Outcome::{self, Abandoned, Success};
use fuseboard_core::link::{Force, Forced, GuardKind};

use crate::rig::{FAILURE, Rig, ms};

#[test]
fn a_probe_that_never_answers_fails_at_its_timeout() {
    let mut rig =
        Rig::new("breaker: { minimum_calls: 1, probes: 1, open_for: 5s, probe_timeout: 2s }");
    rig.calls(1, FAILURE);
    let hung = rig.at(6_000).admit().unwrap();
    assert!(rig.at(7_999).admit().is_err());
    assert_eq!(rig.at(12_000).admit().unwrap_err().retry_after(), Some(ms(1_000)));
    let _next = rig.at(13_001).admit().unwrap();
    rig.finish(hung, Success);
    assert_eq!(rig.state(), HalfOpen);
    assert_eq!(rig.history(), [(0, Open), (6_000, HalfOpen), (8_000, Open), (13_001, HalfOpen)]);
}

#[test]
fn a_call_that_outlives_its_state_decides_nothing() {
    for outcome in [Success, FAILURE] {
        let mut rig = Rig::new("breaker: { minimum_calls: 1, probes: 1, open_for: 5s }");
        let (old, older) = (rig.admit().unwrap(), rig.admit().unwrap());
        rig.at(1_000).calls(1, FAILURE);
        let probe = rig.at(7_000).admit().unwrap();
        rig.at(8_000).finish(old, outcome);
        assert_eq!(rig.history(), [(1_000, Open), (7_000, HalfOpen)]);
        rig.finish(probe, Success);
        rig.finish(older, outcome);
        assert_eq!(rig.state(), Closed);
        rig.calls(1, FAILURE);
        assert_eq!(rig.state(), Open, "an old success diluted the new window");
    }
}

#[test]
fn ignored_probes_give_their_slots_back() {
    let mut rig =
        Rig::new("failures: { ignore: [cancelled] }, breaker: { minimum_calls: 2, probes: 2 }");
    rig.calls(2, FAILURE);
    assert_eq!(rig.at(6_000).calls(2, Outcome::Error("cancelled")), 2);
    assert_eq!(rig.state(), HalfOpen);
    assert_eq!(rig.calls(2, Success), 2);
    assert_eq!(rig.state(), Closed);
}

#[test]
fn an_error_that_is_not_recorded_is_a_success() {
    let rig = Rig::new(
        "failures: { record: [http.5*], ignore: [http.501] }, breaker: { minimum_calls: 4 }",
    );
    rig.calls(2, Outcome::Error("http.404"));
    rig.calls(9, Outcome::Error("http.501"));
    rig.calls(1, Outcome::Error("http.503"));
    assert_eq!(rig.state(), Closed);
    rig.calls(1, Outcome::Error("http.500"));
    assert_eq!(rig.state(), Open);
    let traffic = rig.report().traffic;
    assert_eq!((traffic.successes, traffic.ignored, traffic.failed()), (2, 9, 2));
}

#[test]
fn every_cycle_opens_on_the_same_failure() {
    let mut rig =
        Rig::new("breaker: { window_calls: 5, minimum_calls: 10, probes: 1, open_for: 1s }");
    for cycle in [0, 10_000, 20_000] {
        assert_eq!(rig.at(cycle).calls(9, FAILURE), 5);
        assert_eq!(rig.at(cycle + 1_001).calls(9, FAILURE), 1);
        assert_eq!(rig.state(), Open);
        assert_eq!(rig.at(cycle + 2_002).calls(1, Success), 1);
        assert_eq!(rig.state(), Closed);
    }
}

#[test]
fn a_new_policy_keeps_the_state_and_the_end_of_the_wait() {
    let policy = "breaker: { minimum_calls: 1, open_for: 30s }";
    let mut rig = Rig::new(policy);
    rig.calls(1, FAILURE);
    rig.at(10_000);
    for next in [
        policy,
        &format!("timeout: 3s, {policy}"),
        "breaker: { window: 5s, scope: agent, open_for: 1m }",
    ] {
        rig.configure(next);
        assert_eq!(rig.admit().unwrap_err().retry_after(), Some(ms(20_000)));
    }
    assert_eq!(rig.history(), [(0, Open)]);
}

#[test]
fn a_running_wait_is_never_longer_than_the_present_policy_allows() {
    let mut rig = Rig::new("breaker: { minimum_calls: 1, probes: 1, open_for: 10m }");
    rig.calls(1, FAILURE);
    rig.at(1_000).configure("breaker: { minimum_calls: 1, probes: 1, open_multiplier: 10 }");
    assert_eq!(rig.admit().unwrap_err().retry_after(), Some(ms(4_000)));
    assert_eq!(rig.at(6_000).calls(9, FAILURE), 1);
    rig.configure("breaker: { minimum_calls: 1, probes: 1, open_multiplier: 2, ramp: 10m }");
    assert_eq!(rig.admit().unwrap_err().retry_after(), Some(ms(10_000)));
    assert!(rig.at(16_001).calls(100, Success) < 20);
    rig.configure("breaker: {}");
    assert_eq!(rig.calls(100, Success), 100, "the ramp outlived its policy");
}

#[test]
fn fewer_probes_end_a_round_that_already_has_enough() {
    let mut rig = Rig::new("breaker: { minimum_calls: 3, probes: 3 }");
    rig.calls(3, FAILURE);
    rig.at(6_000).calls(2, Success);
    rig.configure("breaker: { minimum_calls: 3, probes: 1 }");
    assert_eq!(rig.state(), Closed);
}

#[test]
fn an_abandoned_call_counts_only_if_it_was_already_slow() {
    let mut rig = Rig::new("breaker: { minimum_calls: 1, slow_call: 1s }");
    let (quick, slow) = (rig.admit().unwrap(), rig.admit().unwrap());
    rig.at(1_000).finish(quick, Abandoned);
    assert_eq!(rig.state(), Closed);
    rig.at(1_001).finish(slow, Abandoned);
    assert_eq!(rig.state(), Open);
}

#[test]
fn a_ramp_admits_a_share_that_rises_from_a_tenth() {
    let mut rig = Rig::new("breaker: { minimum_calls: 1, probes: 1, ramp: 10s }");
    assert_eq!(rig.calls(100, Success), 100, "only a recovery ramps");
    rig.calls(100, FAILURE);
    rig.at(6_000).calls(1, Success);
    for (at, share) in [(6_000, 100), (11_000, 550), (15_000, 910), (16_000, 1_000)] {
        assert!(rig.at(at).calls(1_000, Success).abs_diff(share) <= 1, "at {at} ms");
    }
}

#[test]
fn shadow_mode_decides_and_counts_but_refuses_nothing() {
    let mut rig = Rig::new("mode: shadow, breaker: { minimum_calls: 2, probes: 1 }");
    assert_eq!(rig.calls(10, FAILURE), 10);
    let report = rig.report();
    assert_eq!(
        (report.traffic.shadowed[GuardKind::Breaker], report.traffic.refused.total()),
        (8, 0)
    );
    assert_eq!((report.evidence.calls, report.traffic.failed()), (2, 10));
    let probe = rig.at(6_000).admit().unwrap();
    rig.calls(10, FAILURE);
    rig.finish(probe, Success);
    assert_eq!(rig.history(), [(0, Open), (6_000, HalfOpen), (6_000, Closed)]);
}

#[test]
fn an_override_beats_the_most_specific_force_which_beats_the_rest() {
    let mut rig = Rig::new("breaker: { minimum_calls: 1 }");
    let force = |state, until| Force { state, until: Time::from_millis(until) };
    rig.guard.set_forces(
        [force(Forced::Disabled, 1_000), force(Forced::Open, 2_000)].into_iter(),
        rig.now,
    );
    assert_eq!((rig.calls(50, FAILURE), rig.calls(50, Success), rig.state()), (50, 50, Disabled));
    rig.guard.set_override(Some(Forced::Open), rig.now);
    assert_eq!((rig.admit().unwrap_err().retry_after(), rig.state()), (None, ForcedOpen));
    rig.guard.set_override(None, rig.now);
    let straggler = rig.admit().unwrap();
    assert_eq!(rig.at(1_000).admit().unwrap_err().retry_after(), Some(ms(1_000)));
    rig.at(2_000).finish(straggler, FAILURE);
    assert_eq!((rig.state(), rig.report().evidence.calls), (Closed, 0));
    assert_eq!(rig.calls(2, FAILURE), 1, "the window took calls made under a force");
}

#[test]
fn a_force_needs_no_breaker_section() {
    let rig = Rig::new("timeout: 1s");
    rig.guard.set_forces([Force { state: Forced::Open, until: Time::NEVER }].into_iter(), rig.now);
    assert_eq!((rig.calls(3, Success), rig.report().traffic.refused[GuardKind::Breaker]), (0, 3));
}

#[test]
fn sampled_latencies_stand_for_all_the_calls() {
    let mut rig = Rig::new("breaker: {}");
    for call in 0..10_240 {
        let ticket = rig.at(call * 20).admit().unwrap();
        rig.at(call * 20 + 20).finish(ticket, Success);
    }
    let traffic = rig.report().traffic;
    assert_eq!(traffic.successes, 10_240);
    assert_eq!(traffic.latency.buckets().map(|(_, calls)| calls).collect::<Vec<_>>(), [10_240]);
    assert_eq!(traffic.latency.percentile(50.0).unwrap().as_millis(), 20);
}
