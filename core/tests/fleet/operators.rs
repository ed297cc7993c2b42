//! Changes of policy, forces, resets and restarts.

use std::time::Duration;

use fuseboard_core::link::{Force, Forced, Forces};

use super::*;

fn changes(bench: &mut Bench) -> Vec<(State, State, &'static str)> {
    let of_db = bench.fleet.take_transitions().into_iter().filter(|t| &*t.resource == DB);
    of_db.map(|change| (change.to, change.breaker, change.cause.as_str())).collect()
}

fn force(bench: &mut Bench, state: Forced, until: Time) {
    bench.fleet.set_forces(Forces([("db".to_owned(), Force { state, until })].into()), bench.now);
}

#[test]
fn a_new_policy_keeps_the_state_and_only_losing_the_breaker_closes_it() {
    let mut bench = Bench::open("breaker: {}", 2);
    let before = bench.fleet.verdict(AgentId(0), DB, bench.now);
    bench.apply("breaker: { window: 1m, failure_rate: 90, open_for: 1m }");
    assert_eq!(bench.fleet.verdict(AgentId(0), DB, bench.now), before);
    bench.apply("breaker: { scope: agent }");
    assert_eq!(changes(&mut bench)[1..], [(State::Closed, State::Closed, "policy_changed")]);
}

#[test]
fn a_resized_window_keeps_its_newest_calls_and_another_kind_starts_empty() {
    let mut bench = Bench::new("breaker: {}", 2);
    for _ in 0..10 {
        bench.calls(0, Counts::good(10));
        bench.wait(1_000);
    }
    bench.apply("breaker: { window_calls: 30 }");
    assert_eq!(bench.status().window.calls, 30);
    bench.apply("breaker: { window: 1m }");
    assert_eq!(bench.status().window.calls, 0);
}

#[test]
fn a_forced_resource_records_nothing_until_the_force_expires() {
    let mut bench = Bench::new("breaker: {}", 2);
    let until = bench.now + Duration::from_secs(60);
    force(&mut bench, Forced::Disabled, until);
    (0..2).for_each(|agent| bench.calls(agent, failures(100)));
    assert_eq!(bench.fleet.status("db/future", bench.now).state, State::Disabled);
    bench.wait(60_000);
    assert_eq!(bench.status().window.calls, 0);
    let closed = State::Closed;
    assert_eq!(
        changes(&mut bench),
        [(State::Disabled, closed, "forced"), (closed, closed, "force_expired")]
    );
    assert_eq!(bench.fleet.names("*"), ["db".into(), DB.into()]);
}

#[test]
fn a_reset_under_a_force_tells_the_store_that_the_breaker_closed() {
    let mut bench = Bench::open("breaker: {}", 2);
    force(&mut bench, Forced::Open, Time::NEVER);
    bench.fleet.reset(DB, bench.now);
    assert_eq!(changes(&mut bench)[2..], [(State::ForcedOpen, State::Closed, "reset")]);
}

#[test]
fn a_reset_reaches_local_breakers_below_its_name_and_no_others() {
    let mut bench = Bench::new("breaker: { scope: agent }", 2);
    bench.fleet.name(AgentId(1), "dbx", bench.now);
    bench.stale();
    assert_eq!(bench.fleet.reset("db", bench.now), 1);
    let reset_at =
        [DB, "dbx"].map(|name| bench.fleet.verdict(AgentId(1), name, bench.now).reset_at);
    assert_eq!((reset_at, bench.stale()), ([1, 0], vec![0, 1]));
}

#[test]
fn a_restored_breaker_is_in_every_snapshot_until_nobody_has_wanted_it_for_long() {
    let mut bench = Bench::new("breaker: {}", 0);
    bench.fleet.restore(DB, bench.now);
    bench.fleet.restore("no-policy", bench.now);
    bench.fleet.connect(AgentId(9), "web", "pod", bench.now);
    let snapshot = bench.fleet.snapshot(AgentId(9), bench.now);
    assert!(
        matches!(&snapshot[..], [(name, v)] if &**name == DB && matches!(v.phase, Phase::Open { .. }))
    );
    let causes: Vec<_> = bench.fleet.take_transitions().iter().map(|t| t.cause.as_str()).collect();
    assert_eq!(causes, ["restored", "policy_changed"]);
    bench.wait(300_000);
    assert_eq!(changes(&mut bench)[1..], [(State::Closed, State::Closed, "unused")]);
    assert_eq!(bench.fleet.names("*"), ["db".into()]);
}

#[test]
fn the_end_of_a_force_does_not_let_the_whole_fleet_probe_at_once() {
    let mut bench = Bench::open("breaker: { probes: 3, open_for: 5s }", 100);
    let until = bench.now + Duration::from_millis(60_500);
    force(&mut bench, Forced::Open, until);
    bench.wait(60_500);
    assert_eq!((bench.state(), bench.holders().len()), (State::HalfOpen, 3));
    bench.wait(1_000);
    assert_eq!(bench.holders().len(), 12);
}

#[test]
fn a_force_above_a_policy_without_callers_shows_in_that_policys_transitions() {
    let mut bench = Bench::new("breaker: {}", 0);
    let force = Force { state: Forced::Open, until: bench.now + Duration::from_secs(1) };
    bench.fleet.set_forces(Forces([("*".to_owned(), force)].into()), bench.now);
    bench.wait(1_000);
    let of_db = bench.fleet.take_transitions().into_iter().filter(|t| &*t.resource == "db");
    assert_eq!(of_db.map(|t| t.to).collect::<Vec<_>>(), [State::ForcedOpen, State::Closed]);
}

#[test]
fn a_running_wait_is_never_longer_than_the_present_policy_allows() {
    let mut bench = Bench::open("breaker: { open_for: 10m }", 2);
    bench.wait(1_000);
    bench.stale();
    bench.apply("breaker: {}");
    assert_eq!(bench.stale(), [0, 1]);
    assert!(
        matches!(bench.phase(0), Phase::Open { retry_after, .. } if retry_after.as_secs() == 4)
    );
    bench.wait(4_000);
    assert_eq!(bench.state(), State::HalfOpen);
}

#[test]
fn a_trip_in_shadow_mode_shows_but_is_not_stored_and_ends_with_that_mode() {
    for next in ["breaker: {}", "timeout: 1s"] {
        let mut bench = Bench::open("mode: shadow, breaker: {}", 2);
        assert!(matches!(bench.phase(0), Phase::Open { .. }));
        assert!(!bench.fleet.take_transitions().pop().unwrap().is_stored_open());
        bench.apply(next);
        assert_eq!((bench.phase(0), bench.status().window.calls), (Phase::Closed, 0));
        assert_eq!(changes(&mut bench), [(State::Closed, State::Closed, "policy_changed")]);
    }
}

#[test]
fn a_breaker_in_shadow_mode_is_not_restored() {
    let mut bench = Bench::new("mode: shadow, breaker: {}", 2);
    bench.fleet.restore(DB, bench.now);
    assert_eq!(bench.state(), State::Closed);
}
