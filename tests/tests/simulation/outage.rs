//! How many bad calls reach a dependency that is down for a minute.

use fuseboard_core::State;

use crate::figure::{SIZES, Size, check};
use crate::world::{Dependency, FLEET, LOCAL, Tally, World};

const QUIET: Size = (100, 1.0);

fn outage(breaker: &str, size: Size, dependency: Dependency, seed: u64) -> Tally {
    World::warm(breaker, size, seed).run_with(dependency, 60.0)
}

/// Holds the fleet to `most`, and shows that the scenario is one that local breakers lose.
fn compare(label: &str, size: Size, dependency: Dependency, most: f64, local_least: f64) {
    let bad = |breaker, seed| outage(breaker, size, dependency, seed).bad.into();
    check(&format!("{label}, local: failed calls"), size, local_least.., |seed| bad(LOCAL, seed));
    check(&format!("{label}: failed calls"), size, ..=most, |seed| bad(FLEET, seed));
}

#[test]
fn a_quiet_fleet_spares_a_dead_dependency() {
    compare("outage", QUIET, Dependency::DEAD, 150.0, 5_000.0);
}

#[test]
fn a_quiet_fleet_opens_within_a_second_and_a_half() {
    check("outage: seconds to open", QUIET, ..=1.5, |seed| {
        World::warm(FLEET, QUIET, seed).run_with(Dependency::DEAD, 5.0).seconds_until(State::Open)
    });
}

#[test]
fn a_small_fleet_spares_a_dead_dependency() {
    compare("outage", (10, 10.0), Dependency::DEAD, 160.0, 700.0);
}

#[test]
fn a_busy_fleet_spares_a_dead_dependency() {
    compare("outage", (100, 10.0), Dependency::DEAD, 1_000.0, 7_000.0);
}

#[test]
fn a_large_fleet_spares_a_dead_dependency() {
    compare("outage", (1_000, 1.0), Dependency::DEAD, 1_000.0, 50_000.0);
}

#[test]
fn failures_that_take_two_seconds_trip_the_fleet() {
    compare("2 s timeouts", QUIET, Dependency::TIMING_OUT, 375.0, 5_000.0);
}

#[test]
fn a_dependency_that_fails_most_calls_trips_the_fleet() {
    compare("70% fail", QUIET, Dependency::failing(0.7), 450.0, 3_900.0);
}

#[test]
fn a_time_window_trips_once_most_of_it_is_bad() {
    // Six of its ten seconds must fail, at 100 calls a second.
    for size in SIZES {
        check("outage, 10 s window: failed calls", size, ..=750.0, |seed| {
            outage("{ window: 10s }", size, Dependency::DEAD, seed).bad.into()
        });
    }
}

#[test]
fn slow_calls_trip_the_fleet_and_slow_probes_keep_it_open() {
    for size in SIZES {
        check("2 s calls, half may be slow: slow calls", size, ..=375.0, |seed| {
            let breaker = "{ slow_call: 1s, slow_call_rate: 50 }";
            let tally = outage(breaker, size, Dependency::SLOW, seed);
            assert_eq!(tally.seconds_until(State::Closed), f64::INFINITY);
            tally.bad.into()
        });
    }
}

#[test]
fn a_fleet_that_grows_in_an_outage_probes_no_more_than_before() {
    check("grown from 5 in an outage: failed calls in 40 s", (200, 1.0), ..=40.0, |seed| {
        let mut world = World::warm(FLEET, (5, 1.0), seed);
        assert_eq!(world.run_with(Dependency::DEAD, 90.0).trips(), 1.0);
        world.add_agents((195, 1.0));
        let bad = world.run(40.0).bad;
        world.run_with(Dependency::WELL, 8.0);
        assert_eq!(world.agents_in(State::Closed), 200);
        bad.into()
    });
}

#[test]
fn a_dependency_that_dies_while_the_healthy_are_spared_binds_them_too() {
    for size in SIZES {
        check("60% sick, then an outage: failed calls", size, ..=150.0, |seed| {
            let mut world = World::warm(FLEET, size, seed);
            world.sicken(size.0 * 6 / 10);
            assert_eq!(world.run(30.0).trips(), 1.0);
            let bad = world.run_with(Dependency::DEAD, 60.0).bad;
            assert_eq!(world.agents_in(State::Closed), 0, "seed {seed}");
            bad.into()
        });
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let [first, second] = [7, 7].map(|seed| outage(FLEET, (10, 10.0), Dependency::DEAD, seed));
    assert!(!first.transitions.is_empty());
    assert_eq!((first.bad, first.transitions), (second.bad, second.transitions));
}
