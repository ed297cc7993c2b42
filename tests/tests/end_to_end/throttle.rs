//! Real agents share a throttle through a real server, in front of a dependency that fills up.

use std::time::{Duration, Instant};

use fuseboard_agent::{Agent, Guard, State};
use fuseboard_proto::v1;
use fuseboard_tests::{Plane, until};

const POLICY: &str = "policies: { db: { timeout: 1s, throttle: {}, callers: { checkout: { priority: critical } } } }";
/// The calls a second that the dependency serves. It fails the rest.
const CAPACITY: f64 = 400.0;
/// The calls a second of `checkout` and of each other service.
const CALM: [f64; 3] = [50.0, 50.0, 50.0];
const OVERLOAD: [f64; 3] = [50.0, 1_000.0, 1_000.0];

/// Three services and their dependency. Calls are made whenever the test asks for them.
struct World {
    agents: Vec<Agent>,
    guards: Vec<Guard>,
    last: Instant,
    due: [f64; 3],
    tokens: f64,
    is_down: bool,
    /// For each service, the calls wanted and those that reached the dependency.
    counts: [(u32, u32); 3],
}

impl World {
    /// One in which the fleet has seen a few healthy seconds.
    async fn healthy(plane: &Plane) -> Self {
        plane.apply(POLICY).await;
        let mut agents = Vec::new();
        for service in ["checkout", "web", "search"] {
            agents.push(plane.agent(service).await);
        }
        let guards = agents.iter().map(|agent| agent.guard("db").unwrap()).collect();
        let (due, tokens, is_down, counts) = Default::default();
        let mut world = Self { agents, guards, last: Instant::now(), due, tokens, is_down, counts };
        until("the dependency has served for a while", async || {
            world.call(CALM);
            world.counts[0].1 > 400
        })
        .await;
        assert!(world.counts.iter().all(|(wanted, ran)| wanted == ran));
        world
    }

    async fn throttled(plane: &Plane) -> Self {
        let mut world = Self::healthy(plane).await;
        world.run_until(plane, OVERLOAD, State::Throttled).await;
        world
    }

    /// Makes the calls that are due at these rates. A stalled test makes no burst of them.
    fn call(&mut self, rates: [f64; 3]) {
        let elapsed = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        for _ in 0..elapsed.min(Duration::from_millis(500)).as_millis() {
            self.tokens = (self.tokens + CAPACITY / 1e3).min(CAPACITY / 20.0);
            for (service, guard) in self.guards.iter().enumerate() {
                self.due[service] += rates[service] / 1e3;
                if self.due[service] < 1.0 {
                    continue;
                }
                self.due[service] -= 1.0;
                self.counts[service].0 += 1;
                let Ok(permit) = guard.try_acquire() else { continue };
                self.counts[service].1 += 1;
                if self.tokens < 1.0 || self.is_down {
                    permit.failure("http.503");
                } else {
                    self.tokens -= 1.0;
                    permit.success();
                }
            }
        }
    }

    async fn run_until(&mut self, plane: &Plane, rates: [f64; 3], state: State) {
        until(&format!("the server and its agents are {state}"), async || {
            self.call(rates);
            self.agents.iter().all(Agent::is_connected)
                && self.guards.iter().all(|guard| guard.state() == state)
                && plane.status("db").await.state() == v1::State::from(state)
        })
        .await;
    }
}

#[tokio::test]
async fn a_fleet_throttles_an_overload_and_stops_when_it_ends() {
    let plane = Plane::start().await;
    let mut world = World::throttled(&plane).await;
    world.counts = Default::default();
    until("the overload has lasted", async || {
        world.call(OVERLOAD);
        world.counts[0].0 > 200
    })
    .await;
    let [critical, normal, _] = world.counts;
    assert!(critical.1 * 10 > critical.0 * 9 && normal.1 * 2 < normal.0, "{:?}", world.counts);
    world.run_until(&plane, CALM, State::Closed).await;
}

#[tokio::test]
async fn the_level_holds_through_a_restart_of_the_server() {
    let mut plane = Plane::start().await;
    let mut world = World::throttled(&plane).await;
    world.counts = Default::default();
    let calls = until("the restart has ended", async || {
        world.call(OVERLOAD);
        false
    });
    tokio::select! {
        () = plane.restart() => {}
        () = calls => {}
    }
    world.run_until(&plane, OVERLOAD, State::Throttled).await;
    // Long enough for the old level to lapse, and for the new server to take over.
    until("the overload has lasted", async || {
        world.call(OVERLOAD);
        world.counts[0].0 > 500
    })
    .await;
    let (wanted, ran) = world.counts[1];
    // Without a level all would run. A busy machine moves the level, so the bound is loose.
    assert!(ran * 4 < wanted * 3, "{:?}", world.counts);
}

#[tokio::test]
async fn an_outage_keeps_its_start_through_a_restart_of_the_server() {
    let mut plane = Plane::start().await;
    let mut world = World::healthy(&plane).await;
    world.is_down = true;
    world.run_until(&plane, CALM, State::Open).await;
    let since = plane.status("db").await.since;
    plane.restart().await;
    assert_ne!(plane.status("db").await.concern(), v1::Concern::Healthy);
    world.run_until(&plane, CALM, State::Open).await;
    assert_eq!(plane.status("db").await.since, since);
    world.is_down = false;
    world.run_until(&plane, CALM, State::Closed).await;
}
