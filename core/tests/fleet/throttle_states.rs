//! What a fleet throttle announces, and what it shows in a status.

use std::collections::BTreeSet;
use std::time::Duration;

use fuseboard_core::fleet::{AgentId, Cause, Transition};
use fuseboard_core::link::{Admissions, Level, Load, Report, ThrottleReport, Traffic};
use fuseboard_core::throttle::Symptom;
use fuseboard_core::{State, Tier};

use crate::{Bench, DB};

const CAPACITY: u64 = 100;

/// One agent that calls a dependency with a queue.
struct Queue {
    bench: Bench,
    waiting: u64,
}

impl Queue {
    /// It has been healthy for long enough to know the usual latency.
    fn new() -> Self {
        let mut queue = Self { bench: Bench::new("throttle: {}", 1), waiting: 0 };
        (0..10).for_each(|_| queue.second(60));
        queue
    }

    fn level(&self) -> Level {
        let verdict = self.bench.fleet.verdict(AgentId(0), DB, self.bench.now);
        verdict.throttle.and_then(|it| it.level).unwrap_or(Level::FULL)
    }

    fn second(&mut self, calls: u64) {
        let (wanted, level) = ([calls / 5, calls / 2, calls * 3 / 10, 0], self.level());
        let admitted = Tier::ALL.map(|it| (wanted[it as usize] as f64 * level.share(it)) as u64);
        let offered = self.waiting + admitted.iter().sum::<u64>();
        self.waiting = offered.saturating_sub(CAPACITY);
        let load = Load {
            admissions: Admissions { wanted, admitted },
            successes: offered.min(CAPACITY),
            running: self.waiting + 1,
            latency: Duration::from_millis(10 + 1_000 * self.waiting / CAPACITY),
            ..Load::default()
        };
        let throttle = ThrottleReport { load: Some(load), succeeded: true, ..Default::default() };
        self.bench.send(0, Report { throttle: Some(throttle), ..Report::default() });
        self.bench.wait(1_000);
    }
}

#[test]
fn a_level_that_moves_makes_one_transition_at_each_end_and_nothing_to_store() {
    let mut queue = Queue::new();
    let mut levels = BTreeSet::new();
    for second in 0..300 {
        queue.second(200 + second % 7 * 30);
        levels.insert(queue.level().get().to_bits());
    }
    assert!(levels.len() > 20, "{}", levels.len());
    (0..30).for_each(|_| queue.second(60));

    let transitions = queue.bench.fleet.take_transitions();
    let changes: Vec<_> = transitions.iter().map(|it| (it.to, it.cause)).collect();
    let overloaded = Cause::Overloaded(Some(Symptom::Queue));
    assert_eq!(changes, [(State::Throttled, overloaded), (State::Closed, Cause::LimitLifted)]);
    assert!(!transitions.iter().any(Transition::is_stored_open));
    assert_eq!(transitions[0].findings.and_then(|it| it.capacity).map(f64::round), Some(100.0));
}

#[test]
fn a_status_keeps_the_first_symptom_until_the_limit_goes() {
    let mut queue = Queue::new();
    assert_eq!(queue.bench.status().onset, None);
    (0..30).for_each(|_| queue.second(300));
    let status = queue.bench.status();
    let [onset, now] = [status.onset, status.throttle].map(|it| it.expect("findings").latency);
    assert!(onset > Duration::from_secs(1) && now < onset, "{onset:?}, {now:?}");

    queue.bench.fleet.reset(DB, queue.bench.now);
    assert_eq!((queue.bench.state(), queue.bench.status().onset), (State::Closed, None));
}

/// A second's report of an agent that wants 20 calls, and has cut itself off.
fn cut_off() -> Report {
    let admissions = Admissions { wanted: [0, 20, 0, 0], ..Admissions::default() };
    let traffic = Traffic { admissions, ..Traffic::default() };
    Report {
        local_state: State::Open,
        traffic,
        throttle: Some(ThrottleReport::default()),
        ..Report::default()
    }
}

#[test]
fn the_fleet_takes_over_an_outage_that_every_caller_found_alone() {
    let mut bench = Bench::new("throttle: {}", 100);
    bench.fleet = fuseboard_core::fleet::Fleet::new(2, bench.now);
    bench.apply("throttle: {}");
    (0..100).for_each(|agent| bench.fleet.connect(AgentId(agent), "web", "pod", bench.now));
    for second in 0..6 {
        assert_eq!(bench.state(), State::Closed, "after {second} s, agents may yet reconnect");
        (0..100).for_each(|agent| bench.send(agent, cut_off()));
        bench.wait(1_000);
    }
    assert_eq!(bench.state(), State::Open);
    let verdict = bench.fleet.verdict(AgentId(0), DB, bench.now).throttle.expect("a verdict");
    let probes = 2_000.0 * verdict.probe_share.expect("an outage");
    assert!((0.5..3.0).contains(&probes), "{probes} probes a second");
}

#[test]
fn callers_that_are_cut_off_are_no_outage_while_one_succeeds_now_and_then() {
    let mut bench = Bench::new("throttle: {}", 10);
    for second in 0..30 {
        let mut traffic = Traffic::default();
        match second % 5 {
            0 => traffic.successes = 1,
            _ => traffic.add_failures("connect", 6),
        }
        bench.send(0, Report { traffic, ..Report::default() });
        (1..10).for_each(|agent| bench.send(agent, cut_off()));
        bench.wait(1_000);
        assert_eq!(bench.state(), State::Closed);
    }
}

#[test]
fn a_caller_that_does_not_share_the_throttle_starts_no_outage() {
    for throttle in [None, Some(ThrottleReport { shadow: true, ..ThrottleReport::default() })] {
        let mut bench = Bench::new("throttle: {}", 1);
        for _ in 0..30 {
            bench.send(0, Report { throttle, ..cut_off() });
            bench.wait(1_000);
            assert_eq!(bench.state(), State::Closed);
        }
    }
}
