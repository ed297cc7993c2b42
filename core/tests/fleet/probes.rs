//! Probes: who is offered one, how they end, and what their results decide.

use std::time::Duration;

use super::*;

const GOOD: Counts = Counts { calls: 1, failures: 0, slow: 0 };
const RUNNING: Counts = Counts { calls: 0, failures: 0, slow: 0 };

fn half_open(policy: &str, agents: u64) -> Bench {
    let mut bench = Bench::open(policy, agents);
    bench.wait(5_000);
    bench
}

#[test]
fn unused_offers_widen_each_second_and_are_withdrawn_once_taken() {
    let mut bench = half_open("breaker: {}", 200);
    for offers in [3, 12] {
        assert_eq!(bench.holders(), (100..100 + offers).collect::<Vec<_>>());
        bench.wait(1_000);
    }
    bench.stale();
    [110, 120, 130].into_iter().for_each(|agent| bench.probe(agent, RUNNING));
    assert_eq!(bench.holders(), [110, 120, 130]);
    assert_eq!(bench.stale().len(), 45);
}

#[test]
fn a_round_ends_as_soon_as_it_is_certain_and_a_failed_one_grows_the_wait() {
    let mut bench = half_open("breaker: { open_multiplier: 2 }", 20);
    (10..12).for_each(|agent| bench.probe(agent, failures(1)));
    let (retry_after, lifetime) = (Duration::from_secs(10), Duration::from_secs(12));
    assert_eq!(bench.phase(0), Phase::Open { retry_after, lifetime });
    bench.wait(10_000);
    assert_eq!(bench.holders(), [13, 14, 15]);
    (13..15).for_each(|agent| bench.probe(agent, GOOD));
    assert_eq!((bench.state(), bench.status().suffering), (State::Closed, 0));
    assert_eq!(bench.fleet.next_tick(), Time::NEVER);
}

#[test]
fn a_probe_that_never_answers_fails_at_its_timeout() {
    let mut bench = half_open("breaker: { probes: 1, probe_timeout: 2s }", 2);
    bench.wait(300);
    bench.probe(1, RUNNING);
    bench.wait(1_999);
    assert_eq!(bench.state(), State::HalfOpen);
    bench.wait(1);
    assert_eq!(bench.state(), State::Open);
}

#[test]
fn a_lease_is_free_again_when_it_is_returned_or_its_agent_goes() {
    let mut bench = half_open("breaker: { probes: 1 }", 6);
    bench.send(3, Report { probes_taken: 1, probes_returned: 1, ..Report::default() });
    bench.probe(4, RUNNING);
    assert_eq!(bench.holders(), [3, 4]);
    bench.fleet.disconnect(AgentId(4), bench.now);
    bench.probe(5, GOOD);
    assert_eq!(bench.state(), State::Closed);
}

#[test]
fn those_that_suffered_longest_probe_last_and_can_only_close_the_breaker() {
    let mut bench = half_open("breaker: { probes: 1 }", 2);
    for result in [failures(1), GOOD] {
        let before = bench.phase(0);
        bench.wait(4_999);
        assert_eq!(bench.phase(0), before);
        bench.wait(1);
        assert_ne!(bench.phase(0), before);
        bench.probe(0, result);
    }
    let states: Vec<_> = bench.fleet.take_transitions().iter().map(|change| change.to).collect();
    assert_eq!(states, [State::Open, State::HalfOpen, State::Closed]);
}

#[test]
fn results_without_a_lease_decide_nothing() {
    let mut bench = half_open("breaker: {}", 20);
    bench.probe(19, Counts::good(100));
    bench.calls(10, Counts::good(100));
    bench.send(11, Report { probes_taken: 100, evidence: Counts::good(100), ..Report::default() });
    assert_eq!(bench.state(), State::HalfOpen);
}

#[test]
fn a_half_open_verdict_is_renewed_with_half_its_lifetime_left() {
    let mut bench = half_open("breaker: {}", 2);
    for _ in 0..10 {
        assert_eq!(bench.stale(), [0, 1]);
        assert!(
            matches!(bench.phase(0), Phase::HalfOpen { lifetime, .. } if lifetime.as_secs() == 2)
        );
        bench.wait(1_000);
    }
}

#[test]
fn after_a_relapse_it_takes_two_rounds_in_a_row_to_close() {
    let pass_round = |bench: &mut Bench| {
        let offered = bench.holders().into_iter().rev().take(2).collect::<Vec<_>>();
        offered.into_iter().for_each(|agent| bench.probe(agent, GOOD));
        bench.state()
    };
    for (healthy_for, after_one_round) in [(4_999, State::HalfOpen), (5_000, State::Closed)] {
        let mut bench = half_open("breaker: {}", 200);
        assert_eq!(pass_round(&mut bench), State::Closed);
        bench.wait(healthy_for);
        (0..200).for_each(|agent| bench.calls(agent, failures(20)));
        bench.wait(5_000);
        assert_eq!(pass_round(&mut bench), after_one_round);
        assert_eq!(pass_round(&mut bench), State::Closed);
    }
}
