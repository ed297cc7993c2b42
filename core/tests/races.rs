//! Every interleaving of the fast paths with their locks, under loom:
//!
//! `cargo test --features fuseboard-core/loom --test races`
#![cfg(test)]

use std::task::Waker;
use std::time::Duration;

use fuseboard_core::breaker::{Change, Circuit, Clock, Observer, Outcome};
use fuseboard_core::bulkhead::{Bulkhead, Entry, Slot};
use fuseboard_core::link::{Counts, Generation, Phase, Verdict};
use fuseboard_core::policy::{BreakerRules, BulkheadRules, Resolved, Window};
use fuseboard_core::{State, Time};
use loom::sync::Arc;
use loom::thread;

const FAILURE: Outcome<'_> = Outcome::Error("error");

struct Deaf;

impl Observer for Deaf {
    fn changed(&self, _: Change) {}
}

/// A time in seconds, and a lane.
struct At(u64, usize);

impl Clock for At {
    fn now(&self) -> Time {
        Time::from_millis(self.0 * 1_000)
    }

    fn lane(&self) -> usize {
        self.1
    }
}

fn circuit(window: u32) -> Arc<Circuit<Deaf>> {
    let rules =
        BreakerRules { window: Window::Calls(window), probes: 1, ..BreakerRules::default() };
    let circuit = Circuit::new(Deaf, 2, 0);
    circuit.configure(&Resolved { breaker: Some(rules), ..Resolved::default() }, Time::ZERO);
    Arc::new(circuit)
}

fn call(circuit: &Circuit<Deaf>, at: &At, outcome: Outcome<'_>) -> bool {
    circuit.admit(at).map(|ticket| circuit.finish(ticket, outcome, at)).is_ok()
}

/// Runs `other` beside `this`, and returns both results.
fn race<T: 'static, A: 'static, B>(
    subject: &Arc<T>,
    other: impl FnOnce(&T) -> A + 'static,
    this: impl FnOnce() -> B,
) -> (A, B) {
    let shared = Arc::clone(subject);
    let other = thread::spawn(move || other(&shared));
    let this = this();
    (other.join().unwrap(), this)
}

#[test]
fn a_success_that_fills_the_window_beside_a_failure_still_trips() {
    loom::model(|| {
        let circuit = circuit(2);
        race(
            &circuit,
            |it| call(it, &At(0, 0), Outcome::Success),
            || call(&circuit, &At(0, 1), FAILURE),
        );
        assert!(circuit.admit(&At(0, 0)).is_err());
    });
}

#[test]
fn a_success_is_reported_exactly_once() {
    loom::model(|| {
        let circuit = circuit(10);
        let reported =
            || circuit.take_report(Time::ZERO).map_or(0, |report| report.traffic.successes);
        let (_, early) = race(
            &circuit,
            |it| call(it, &At(0, 0), Outcome::Success),
            || {
                call(&circuit, &At(0, 0), Outcome::Success);
                reported()
            },
        );
        assert_eq!(early + reported(), 2);
    });
}

#[test]
fn a_late_success_never_lands_in_a_newer_generation() {
    loom::model(|| {
        let circuit = circuit(10);
        let old = circuit.admit(&At(0, 0)).unwrap();
        let reset = Verdict {
            generation: Generation { epoch: 1, counter: 1 },
            reset_at: 1,
            phase: Phase::Closed,
        };
        race(
            &circuit,
            |it| it.finish(old, Outcome::Success, &At(0, 0)),
            || circuit.follow(reset, Time::ZERO),
        );
        let report = circuit.take_report(Time::ZERO).unwrap();
        assert_eq!((report.evidence, report.traffic.successes), (Counts::default(), 1));
    });
}

#[test]
fn one_probe_is_admitted_once() {
    loom::model(|| {
        let circuit = circuit(1);
        call(&circuit, &At(0, 0), FAILURE);
        let (one, other) =
            race(&circuit, |it| it.admit(&At(6, 0)).is_ok(), || circuit.admit(&At(6, 1)).is_ok());
        assert!(one != other);
        assert_eq!(circuit.state(At(6, 0).now()), State::HalfOpen);
    });
}

#[test]
fn a_verdict_that_is_being_renewed_lets_nothing_through() {
    loom::model(|| {
        let circuit = circuit(10);
        let wait = Duration::from_secs(5);
        let open = Verdict {
            phase: Phase::Open { retry_after: wait, lifetime: wait },
            ..Verdict::default()
        };
        circuit.follow(open, Time::ZERO);
        let (admitted, ()) = race(
            &circuit,
            |it| it.admit(&At(1, 0)).is_ok(),
            || circuit.follow(open, At(1, 0).now()),
        );
        assert!(!admitted);
    });
}

fn limit_to(bulkhead: &Bulkhead, max_concurrent: u32) {
    let max_wait = Duration::from_secs(1);
    bulkhead.configure(Some(BulkheadRules { max_concurrent, max_wait, ..Default::default() }));
}

fn bulkhead(max_concurrent: u32) -> Arc<Bulkhead> {
    let bulkhead = Bulkhead::default();
    limit_to(&bulkhead, max_concurrent);
    Arc::new(bulkhead)
}

fn slot(bulkhead: &Bulkhead) -> Option<Slot> {
    match bulkhead.enter(false, false, &Time::ZERO) {
        Entry::Admitted(slot) => Some(slot),
        _ => None,
    }
}

#[test]
fn the_last_slot_is_taken_once() {
    loom::model(|| {
        let bulkhead = bulkhead(1);
        let (one, other) = race(&bulkhead, slot, || slot(&bulkhead));
        assert!(one.is_some() != other.is_some());
    });
}

#[test]
fn a_slot_that_is_freed_as_a_call_joins_the_queue_goes_to_that_call() {
    loom::model(|| {
        let bulkhead = bulkhead(1);
        let held = slot(&bulkhead).unwrap();
        let ((), entry) = race(
            &bulkhead,
            |it| it.release(held, true, &Time::ZERO),
            || bulkhead.enter(true, false, &Time::ZERO),
        );
        assert!(slot(&bulkhead).is_none());
        match entry {
            Entry::Queued(place, _) => {
                assert!(bulkhead.claim(place, Waker::noop(), &Time::ZERO).is_ok());
            }
            entry => assert!(matches!(entry, Entry::Admitted(_))),
        }
    });
}

#[test]
fn a_change_of_limit_loses_no_call_that_comes_or_goes() {
    loom::model(|| {
        let bulkhead = bulkhead(2);
        let held = slot(&bulkhead).unwrap();
        let swap = move |it: &Bulkhead| {
            it.release(held, true, &Time::ZERO);
            slot(it)
        };
        assert!(race(&bulkhead, swap, || limit_to(&bulkhead, 3)).0.is_some());
        assert_eq!(std::iter::from_fn(|| slot(&bulkhead)).take(9).count(), 2);
    });
}
