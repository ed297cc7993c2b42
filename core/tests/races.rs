//! Every interleaving of the fast paths with their locks, under loom:
//!
//! `cargo test --features fuseboard-core/loom --test races`
#![cfg(test)]

use std::task::Waker;
use std::time::Duration;

use fuseboard_core::guard::{Call, Guard, Outcome, Permits, Step};
use fuseboard_core::link::{Counts, Generation, Phase, Verdict};
use fuseboard_core::policy::{BreakerRules, BulkheadRules, Resolved, Window};
use fuseboard_core::{Clock, State, Time};
use loom::sync::Arc;
use loom::thread;

const FAILURE: Outcome<'_> = Outcome::Error("error");

/// A time in seconds, and a thread.
struct At(u64, usize);

impl Clock for At {
    fn now(&self) -> Time {
        Time::from_millis(self.0 * 1_000)
    }

    fn thread(&self) -> usize {
        self.1
    }
}

fn breaker(window: u32) -> Arc<Guard> {
    let rules =
        BreakerRules { window: Window::Calls(window), probes: 1, ..BreakerRules::default() };
    let guard = Guard::new(2, 0);
    guard.configure(Resolved { breaker: Some(rules), ..Resolved::default() }, Time::ZERO);
    Arc::new(guard)
}

fn call(guard: &Guard, at: &At, outcome: Outcome<'_>) -> bool {
    guard.try_acquire(at).map(|permits| guard.finish(permits, outcome, at)).is_ok()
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
        let guard = breaker(2);
        race(
            &guard,
            |it| call(it, &At(0, 0), Outcome::Success),
            || call(&guard, &At(0, 1), FAILURE),
        );
        assert!(guard.try_acquire(&At(0, 0)).is_err());
    });
}

#[test]
fn a_success_is_reported_exactly_once() {
    loom::model(|| {
        let guard = breaker(10);
        let reported =
            || guard.take_report(Time::ZERO).map_or(0, |report| report.traffic.successes);
        let (_, early) = race(
            &guard,
            |it| call(it, &At(0, 0), Outcome::Success),
            || {
                call(&guard, &At(0, 0), Outcome::Success);
                reported()
            },
        );
        assert_eq!(early + reported(), 2);
    });
}

#[test]
fn a_late_success_never_lands_in_a_newer_generation() {
    loom::model(|| {
        let guard = breaker(10);
        let old = guard.try_acquire(&At(0, 0)).unwrap();
        let reset = Verdict {
            generation: Generation { epoch: 1, counter: 1 },
            reset_at: 1,
            ..Verdict::default()
        };
        race(
            &guard,
            |it| it.finish(old, Outcome::Success, &At(0, 0)),
            || guard.follow(reset, Default::default(), Time::ZERO),
        );
        let report = guard.take_report(Time::ZERO).unwrap();
        assert_eq!((report.evidence, report.traffic.successes), (Counts::default(), 1));
    });
}

#[test]
fn one_probe_is_admitted_once() {
    loom::model(|| {
        let guard = breaker(1);
        call(&guard, &At(0, 0), FAILURE);
        let (one, other) = race(
            &guard,
            |it| it.try_acquire(&At(6, 0)).is_ok(),
            || guard.try_acquire(&At(6, 1)).is_ok(),
        );
        assert!(one != other);
        assert_eq!(guard.state(At(6, 0).now()), State::HalfOpen);
    });
}

#[test]
fn a_verdict_that_is_being_renewed_lets_nothing_through() {
    loom::model(|| {
        let guard = breaker(10);
        let wait = Duration::from_secs(5);
        let open = Verdict {
            phase: Phase::Open { retry_after: wait, lifetime: wait },
            ..Verdict::default()
        };
        guard.follow(open, Default::default(), Time::ZERO);
        let (admitted, ()) = race(
            &guard,
            |it| it.try_acquire(&At(1, 0)).is_ok(),
            || guard.follow(open, Default::default(), At(1, 0).now()),
        );
        assert!(!admitted);
    });
}

fn limit_to(guard: &Guard, max_concurrent: u32) {
    let max_wait = Duration::from_secs(1);
    let bulkhead = Some(BulkheadRules { max_concurrent, max_wait, ..Default::default() });
    guard.configure(Resolved { bulkhead, ..Resolved::default() }, Time::ZERO);
}

fn bulkhead(max_concurrent: u32) -> Arc<Guard> {
    let guard = Guard::new(1, 0);
    limit_to(&guard, max_concurrent);
    Arc::new(guard)
}

fn slot(guard: &Guard) -> Option<Permits> {
    guard.try_acquire(&Time::ZERO).ok()
}

#[test]
fn the_last_slot_is_taken_once() {
    loom::model(|| {
        let guard = bulkhead(1);
        let (one, other) = race(&guard, slot, || slot(&guard));
        assert!(one.is_some() != other.is_some());
    });
}

#[test]
fn a_slot_that_is_freed_as_a_call_joins_the_queue_goes_to_that_call() {
    loom::model(|| {
        let (guard, mut call) = (bulkhead(1), Call::new(false));
        let held = slot(&guard).unwrap();
        let mut runs =
            || matches!(call.poll(&guard, || false, Waker::noop(), &Time::ZERO), Step::Run(_));
        let (_, ran) = race(&guard, |it| it.finish(held, Outcome::Success, &Time::ZERO), &mut runs);
        assert!(slot(&guard).is_none());
        assert!(ran || runs());
    });
}

#[test]
fn a_change_of_limit_loses_no_call_that_comes_or_goes() {
    loom::model(|| {
        let guard = bulkhead(2);
        let held = slot(&guard).unwrap();
        let swap = move |it: &Guard| {
            it.finish(held, Outcome::Success, &Time::ZERO);
            slot(it)
        };
        assert!(race(&guard, swap, || limit_to(&guard, 3)).0.is_some());
        assert_eq!(std::iter::from_fn(|| slot(&guard)).take(9).count(), 2);
    });
}
