//! How one agent's breaker follows the fleet's verdicts, and what it reports.

use fuseboard_core::State::{Closed, HalfOpen, Open};
use fuseboard_core::guard::Outcome::{Abandoned, Success};
use fuseboard_core::link::{Counts, Generation, Phase, Verdict};

use crate::rig::{FAILURE, Rig, ms};

fn hear(rig: &Rig, counter: u64, phase: Phase) {
    rig.guard.follow(
        Verdict { generation: Generation { epoch: 1, counter }, phase, ..Verdict::default() },
        Default::default(),
        rig.now,
    );
}

fn open() -> Phase {
    Phase::Open { retry_after: ms(5_000), lifetime: ms(7_000) }
}

fn leases(leases: u32) -> Phase {
    Phase::HalfOpen { leases, lifetime: ms(2_000) }
}

#[test]
fn a_bad_call_asks_once_for_an_early_report_and_a_good_one_never() {
    let rig = Rig::new("breaker: {}");
    rig.calls(30, Success);
    assert!(!rig.guard.has_events());
    let asked = [(); 3].map(|()| rig.calls(1, FAILURE) == 1 && rig.guard.take_events().report_soon);
    assert_eq!(asked, [true, false, false]);
    assert_eq!(rig.report().evidence, Counts { calls: 33, failures: 3, slow: 0 });
    assert_eq!(rig.guard.take_report(rig.now), None);
}

#[test]
fn only_leased_calls_probe_and_each_lease_is_used_once() {
    let rig = Rig::new("breaker: {}");
    hear(&rig, 2, leases(0));
    assert_eq!((rig.calls(5, Success), rig.state()), (0, HalfOpen));
    hear(&rig, 2, leases(2));
    assert_eq!((rig.calls(1, FAILURE), rig.calls(5, Abandoned)), (1, 1));
    hear(&rig, 2, leases(2));
    assert_eq!(rig.calls(5, Success), 0, "a renewal is not a new offer");
    let report = rig.report();
    assert_eq!(
        (report.probes_taken, report.probes_returned, report.evidence),
        (2, 1, Counts::one(true, false))
    );
}

#[test]
fn calls_of_an_old_generation_feed_only_the_traffic() {
    let rig = Rig::new("breaker: { minimum_calls: 2 }");
    let late = [rig.admit().unwrap(), rig.admit().unwrap()];
    rig.calls(1, FAILURE);
    hear(&rig, 1, open());
    hear(&rig, 3, Phase::Closed);
    late.into_iter().for_each(|ticket| rig.finish(ticket, FAILURE));
    let report = rig.report();
    assert_eq!(
        (report.generation.counter, report.evidence.calls, report.traffic.failed()),
        (3, 0, 3)
    );
    assert_eq!(rig.state(), Closed);
}

#[test]
fn the_local_breaker_starts_afresh_when_the_fleet_closes_but_not_when_the_server_restarts() {
    let rig = Rig::new("breaker: { minimum_calls: 1, open_for: 1m }");
    rig.calls(1, FAILURE);
    rig.guard.reconnect(rig.now);
    hear(&rig, 0, Phase::Closed);
    assert_eq!((rig.state(), rig.report().local_state), (Open, Open));
    hear(&rig, 1, open());
    hear(&rig, 3, Phase::Closed);
    assert_eq!(rig.state(), Closed);
}

#[test]
fn a_verdict_lapses_and_the_local_breaker_probes_within_a_second() {
    let mut rig = Rig::new("breaker: { probes: 2 }");
    hear(&rig, 1, open());
    assert_eq!(rig.at(6_999).calls(9, Success), 0);
    assert_eq!(rig.at(8_000).calls(9, FAILURE), 2);
    assert_eq!(rig.at(13_001).calls(9, Success), 9);
    assert_eq!(rig.report().evidence.calls, 0);
}

#[test]
fn a_breaker_of_its_own_heeds_only_a_reset() {
    let rig = Rig::new("breaker: { minimum_calls: 1, scope: agent }");
    hear(&rig, 1, open());
    assert_eq!(rig.calls(9, FAILURE), 1);
    hear(&rig, 3, Phase::Closed);
    let report = rig.report();
    assert_eq!((rig.state(), report.solo, report.evidence.calls), (Open, true, 0));
    let reset = Verdict {
        generation: Generation { epoch: 1, counter: 4 },
        reset_at: 4,
        ..Verdict::default()
    };
    rig.guard.follow(reset, Default::default(), rig.now);
    assert_eq!(rig.calls(9, FAILURE), 1);
    rig.guard.follow(reset, Default::default(), rig.now);
    assert_eq!(rig.state(), Open, "one reset closed it twice");
}

#[test]
fn leaving_an_open_fleet_does_not_close_the_breaker() {
    let mut rig = Rig::new("breaker: {}");
    hear(&rig, 1, open());
    rig.configure("breaker: { scope: agent }");
    assert_eq!((rig.at(5_000).calls(1, Success), rig.at(6_001).calls(1, Success)), (0, 1));
}

#[test]
fn a_new_stream_hears_the_state_and_none_of_the_old_counts() {
    let rig = Rig::new("breaker: {}");
    rig.calls(5, FAILURE);
    hear(&rig, 2, leases(1));
    let probe = rig.admit().unwrap();
    rig.guard.reconnect(rig.now);
    let report = rig.guard.take_report(rig.now).unwrap();
    assert_eq!((report.traffic.attempts(), report.probes_taken), (0, 0));
    hear(&rig, 2, leases(1));
    rig.finish(probe, FAILURE);
    assert_eq!(rig.calls(2, Success), 1);
    assert_eq!(rig.report().evidence, Counts::good(1));
}

#[test]
fn a_window_needs_the_margin_only_while_a_fleet_pools_its_calls() {
    let cases = [("fleet", true, 65), ("fleet", false, 50), ("agent", true, 50)];
    for (scope, pooled, failures) in cases {
        let rig = Rig::new(&format!("breaker: {{ scope: {scope} }}"));
        rig.guard.follow(Verdict { pooled, ..Verdict::default() }, Default::default(), rig.now);
        rig.calls(100, Success);
        assert_eq!(rig.calls(100, FAILURE), failures, "{scope}, pooled: {pooled}");
    }
}

#[test]
fn nothing_that_shadow_mode_decided_outlives_it() {
    for by_fleet in [false, true] {
        for next in ["breaker: {}", "breaker: { scope: agent }"] {
            let rig = Rig::new("mode: shadow, breaker: {}");
            rig.calls(20, FAILURE);
            if by_fleet {
                hear(&rig, 1, open());
            }
            assert_eq!(rig.state(), Open);
            rig.configure(next);
            assert_eq!(rig.calls(30, Success), 30);
            let report = rig.report();
            assert_eq!((report.shadow, report.evidence.failures), (false, 0));
        }
    }
}

#[test]
fn only_a_new_stream_hears_that_the_latest_calls_succeeded() {
    for (outcome, bound, succeeding) in
        [(Success, false, true), (FAILURE, false, false), (Success, true, false)]
    {
        let rig = Rig::new("breaker: {}");
        rig.calls(3, outcome);
        if bound {
            rig.report();
            hear(&rig, 1, open());
        }
        rig.guard.reconnect(rig.now);
        assert_eq!([rig.report().succeeding, rig.report().succeeding], [succeeding, false]);
    }
}
