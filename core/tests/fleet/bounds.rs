//! What is kept stays bounded, and no report can break the fleet.

use fuseboard_core::fleet::{CALLER_MEMORY, MAX_RESOURCES};
use fuseboard_core::link::{MAX_RESOURCES_PER_AGENT, OVERFLOW_RESOURCE, Traffic};

use super::*;

fn successes(successes: u64) -> Report {
    Report { traffic: Traffic { successes, ..Traffic::default() }, ..Report::default() }
}

#[test]
fn names_past_an_agents_bound_count_together_unless_they_have_a_policy() {
    let Bench { mut fleet, now, .. } = Bench::new("breaker: {}", 1);
    for n in 1..MAX_RESOURCES_PER_AGENT + 7 {
        fleet.report(AgentId(0), &format!("orders/{n}"), &successes(1), now);
    }
    fleet.report(AgentId(0), "db", &successes(1), now);
    let overflow = fleet.status(OVERFLOW_RESOURCE, now);
    assert_eq!((overflow.total.successes, overflow.rules), (7, None));
    assert_eq!(fleet.status("db", now).callers, 1);
    fleet.disconnect(AgentId(0), now);
    assert_eq!(fleet.names("*"), ["db".into()]);
}

#[test]
fn a_name_that_does_not_fit_counts_as_its_nearest_parent_and_leaves_that_breaker_alone() {
    let Bench { mut fleet, now, .. } = Bench::new("breaker: {}", 1);
    (1..MAX_RESOURCES_PER_AGENT).for_each(|n| fleet.name(AgentId(0), &n.to_string(), now));
    let open = Report { local_state: State::Open, ..successes(1) };
    for name in ["db/main/x/y", "db/main/\n", "db/other"] {
        fleet.report(AgentId(0), name, &open, now);
    }
    let [main, db] = [DB, "db"].map(|name| fleet.status(name, now));
    assert_eq!((main.total.successes, main.voters, main.suffering), (2, 1, 0));
    assert_eq!((db.total.successes, db.voters), (1, 0));
    assert_eq!(fleet.callers(DB, now)[0].local_state, State::Closed);
}

#[test]
fn an_agents_idle_names_make_room_for_new_ones() {
    let Bench { mut fleet, now, .. } = Bench::new("breaker: {}", 1);
    (1..MAX_RESOURCES_PER_AGENT).for_each(|n| fleet.name(AgentId(0), &n.to_string(), now));
    fleet.report(AgentId(0), DB, &successes(1), now + CALLER_MEMORY / 2);
    fleet.name(AgentId(0), "db/new", now + CALLER_MEMORY);
    assert_eq!(fleet.names("*"), ["db", DB, "db/new"].map(Arc::from));
}

#[test]
fn the_idle_names_of_other_agents_make_room_in_a_full_namespace() {
    let Bench { mut fleet, now, .. } = Bench::new("timeout: 1s", 31);
    (0..MAX_RESOURCES as u64).for_each(|n| fleet.name(AgentId(n % 30), &n.to_string(), now));
    fleet.name(AgentId(30), "db/new", now + CALLER_MEMORY);
    assert_eq!(fleet.names("*"), [OVERFLOW_RESOURCE, "db", "db/new"].map(Arc::from));
}

#[test]
fn a_caller_that_was_idle_gets_its_verdict_again_since_its_guard_may_be_new() {
    let mut bench = Bench::new("breaker: {}", 1);
    bench.stale();
    bench.wait(360_000);
    for resent in [vec![0], vec![]] {
        bench.send(0, successes(1));
        assert_eq!(bench.stale(), resent);
    }
}

#[test]
fn a_namespace_holds_a_bounded_number_of_resources() {
    let Bench { mut fleet, now, .. } = Bench::new("timeout: 1s", 30);
    for n in 0..MAX_RESOURCES as u64 + 100 {
        fleet.name(AgentId(n % 30), &n.to_string(), now);
    }
    assert_eq!(fleet.names("*").len(), MAX_RESOURCES + ["db", OVERFLOW_RESOURCE].len());
    assert_eq!(fleet.next_tick(), Time::NEVER);
}

#[test]
fn traffic_is_kept_without_a_breaker_and_only_the_last_ten_seconds_are_recent() {
    let mut bench = Bench::new("timeout: 1s", 1);
    for _ in 0..60 {
        bench.wait(1_000);
        bench.send(0, successes(3));
    }
    let status = bench.status();
    assert_eq!((status.recent.successes, status.total.successes), (30, 180));
}

#[test]
fn any_order_of_nonsense_keeps_the_counts_true() {
    let policies = [
        "breaker: { open_for: 1s, probe_timeout: 1s, ramp: 2s }",
        "breaker: { window: 2s, probes: 7, minimum_calls: 1, slow_call: 1s }",
        "breaker: { probes: 1 }, callers: { batch: { breaker: off } }",
        "breaker: off",
    ];
    let mut causes = std::collections::BTreeSet::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut bench = Bench::new(policies[0], 5);
    for _ in 0..30_000 {
        let agent = random.u64(..5);
        let [calls, failures, slow, taken, returned] =
            [(); 5].map(|()| [0, 0, 1, 30, u64::MAX][random.usize(..5)]);
        match random.u32(..200) {
            0 => bench.apply(policies[random.usize(..4)]),
            1 => bench.fleet.disconnect(AgentId(agent), bench.now),
            2..6 => bench.fleet.connect(AgentId(agent), "batch", "pod", bench.now),
            6..40 => bench.wait(random.u64(..40).pow(2)),
            40 => bench.wait(400_000),
            _ => bench.send(
                agent,
                Report {
                    local_state: [State::Closed, State::Open, State::Disabled][random.usize(..3)],
                    solo: random.u8(..10) == 0,
                    evidence: Counts { calls, failures, slow },
                    probes_taken: taken as u32,
                    probes_returned: returned as u32,
                    ..successes(calls)
                },
            ),
        }
        let (status, callers) = (bench.status(), bench.fleet.callers(DB, bench.now));
        let voters = || callers.iter().filter(|caller| caller.votes);
        assert_eq!(status.voters, voters().count());
        assert_eq!(status.suffering, voters().filter(|c| c.suffering_since.is_some()).count());
        assert!(status.window.failures <= status.window.calls);
        assert!(callers.iter().map(|c| c.window.calls).sum::<u64>() <= status.window.calls);
        causes.extend(bench.fleet.take_transitions().iter().map(|change| change.cause.as_str()));
    }
    assert!(causes.contains("probes_failed") && causes.contains("probes_succeeded"), "{causes:?}");
}
