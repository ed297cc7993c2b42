//! Losing the server, and agents finding their way back to a new one, one by one.

use fuseboard_core::State;

use crate::figure::{SIZES, check};
use crate::world::{Dependency, FLEET, World};

#[test]
fn local_breakers_take_over_from_a_lost_server_and_recover() {
    let size = (100, 1.0);
    check("server lost 20 s into the outage: failed calls", size, ..=1_800.0, |seed| {
        let mut world = World::warm(FLEET, size, seed);
        let before = world.run_with(Dependency::DEAD, 20.0).bad;
        world.kill_server();
        let after = world.run(40.0).bad;
        world.run_with(Dependency::WELL, 40.0);
        assert_eq!(world.agents_in(State::Closed), 100, "seed {seed}");
        (before + after).into()
    });
}

#[test]
fn the_first_agents_back_after_a_restart_are_no_majority() {
    for size in SIZES {
        check("restart, the 40% sick back first: healthy calls refused", size, ..=0.0, |seed| {
            let (mut world, sick) = (World::warm(FLEET, size, seed), size.0 * 4 / 10);
            world.kill_server();
            (sick..size.0).for_each(|healthy| world.cut_off(healthy, true));
            world.sicken(sick);
            world.start_server();
            let early = world.run(1.0).healthy_refused;
            (sick..size.0).for_each(|healthy| world.cut_off(healthy, false));
            (early + world.run(30.0).healthy_refused).into()
        });
    }
}

#[test]
fn an_open_fleet_stays_open_through_a_restart() {
    for size in SIZES {
        check("1 s restart in an outage: failed calls in 30 s", size, ..=150.0, |seed| {
            let mut world = World::warm(FLEET, size, seed);
            let outage = 20.0 + world.some_seconds(10.0);
            world.run_with(Dependency::DEAD, outage);
            world.kill_server();
            let down = world.run(1.0).bad;
            world.start_server();
            let tally = world.run(29.0);
            assert_eq!(tally.seconds_until(State::Closed), f64::INFINITY);
            world.run_with(Dependency::WELL, 10.0);
            assert_eq!(world.agents_in(State::Closed), size.0, "seed {seed}");
            (down + tally.bad).into()
        });
    }
}

#[test]
fn an_outage_that_began_without_a_server_trips_the_fleet_once_all_are_back() {
    for size in SIZES {
        check(
            "outage began with no server: seconds from its start to open",
            size,
            5.0..=8.0,
            |seed| {
                let mut world = World::warm(FLEET, size, seed);
                world.kill_server();
                world.run_with(Dependency::DEAD, 30.0);
                world.start_server();
                world.run(30.0).seconds_until(State::Open)
            },
        );
    }
}

#[test]
fn healthy_agents_that_come_back_after_the_sick_have_tripped_the_fleet_call_on() {
    for size in SIZES {
        check(
            "restart, the healthy back 20 s late: % of their calls refused",
            size,
            ..1.0,
            |seed| {
                let (mut world, sick) = (World::warm(FLEET, size, seed), size.0 * 4 / 10);
                world.kill_server();
                (sick..size.0).for_each(|healthy| world.cut_off(healthy, true));
                world.sicken(sick);
                world.start_server();
                world.pass(20.0);
                (sick..size.0).for_each(|healthy| world.cut_off(healthy, false));
                world.run(60.0).healthy_lost()
            },
        );
    }
}

#[test]
fn a_restart_does_not_bind_the_healthy_with_a_sick_majority() {
    for size in SIZES {
        check("restart with 60% sick: % of healthy calls refused", size, ..1.0, |seed| {
            let mut world = World::warm(FLEET, size, seed);
            world.sicken(size.0 * 6 / 10);
            assert_eq!(world.run(30.0).trips(), 1.0);
            world.kill_server();
            world.pass(1.0);
            world.start_server();
            world.run(60.0).healthy_lost()
        });
    }
}
