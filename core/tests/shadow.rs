//! Guards in shadow mode beside guards that are enforced, in virtual time.
#![cfg(test)]

use std::task::Waker;

use fuseboard_core::guard::{Call, Guard, Outcome, Step};
use fuseboard_core::link::GuardKind::{self, Breaker, Bulkhead, RateLimit};
use fuseboard_core::link::{Force, Forced, Traffic};
use fuseboard_core::policy::PolicySet;
use fuseboard_core::{State, Time};

const NOW: Time = Time::ZERO;
const FAILURE: Outcome<'_> = Outcome::Error("http.503");
const SHADOW_LIMIT: &str = "rate_limit: {mode: shadow, limit: 1, per: 1h, scope: agent}";

fn guard(policy: &str) -> Guard {
    let policies = PolicySet::parse(&format!("policies: {{db: {{{policy}}}}}"), "test").unwrap();
    let guard = Guard::new(1, 7);
    guard.configure(policies.resolve("db"), NOW);
    guard
}

/// Makes an instant call, and says what refused it.
fn call(guard: &Guard, outcome: Outcome<'_>) -> Option<GuardKind> {
    let finished = guard.try_acquire(&NOW).map(|permits| guard.finish(permits, outcome, &NOW));
    finished.err().map(|refusal| refusal.by)
}

fn poll(call: &mut Call, guard: &Guard) -> Step {
    call.poll(guard, || false, Waker::noop(), &NOW)
}

fn traffic(guard: &Guard) -> Traffic {
    guard.take_report(NOW).unwrap().traffic
}

#[test]
fn a_shadow_rate_limit_leaves_the_breaker_to_judge_and_refuse_every_call() {
    let guard = guard(&format!("{SHADOW_LIMIT}, breaker: {{minimum_calls: 5, scope: agent}}"));
    let refusals: Vec<_> = (0..6).map(|_| call(&guard, FAILURE)).collect();
    assert_eq!(refusals, [None, None, None, None, None, Some(Breaker)]);
    let traffic = traffic(&guard);
    assert_eq!((traffic.shadowed[RateLimit], traffic.refused.total()), (4, 1));
}

#[test]
fn a_shadow_rate_limit_leaves_the_timeout_and_the_bulkhead_to_act() {
    let guard = guard(&format!("{SHADOW_LIMIT}, timeout: 1s, bulkhead: {{max_concurrent: 1}}"));
    call(&guard, Outcome::Success);
    let Step::Run(attempt) = poll(&mut Call::new(false), &guard) else { panic!("it was stopped") };
    assert_eq!(attempt.ends_at(), Time::from_millis(1_000));
    assert_eq!(call(&guard, Outcome::Success), Some(Bulkhead));
    // The call that the bulkhead refused did not run, so it counts only as refused.
    assert_eq!(traffic(&guard).shadowed.total(), 1);
}

#[test]
fn a_call_passes_an_open_shadow_breaker_and_waits_for_an_enforced_slot() {
    let guard = guard(
        "breaker: {mode: shadow, minimum_calls: 1, scope: agent}, \
         bulkhead: {max_concurrent: 1, max_wait: 1s}",
    );
    call(&guard, FAILURE);
    assert_eq!(guard.state(NOW), State::Open);
    let (held, mut waiting) = (guard.try_acquire(&NOW).unwrap(), Call::new(false));
    assert!(matches!(poll(&mut waiting, &guard), Step::Wait(_)));
    guard.finish(held, Outcome::Success, &NOW);
    assert!(matches!(poll(&mut waiting, &guard), Step::Run(_)));
    assert_eq!(call(&guard, Outcome::Success), Some(Bulkhead));
    assert_eq!(traffic(&guard).shadowed[Breaker], 2);
}

#[test]
fn a_call_that_a_shadow_bulkhead_would_refuse_spends_an_enforced_token() {
    let guard = guard(
        "rate_limit: {limit: 1, per: 1h, scope: agent, max_wait: 1h}, \
         bulkhead: {mode: shadow, max_concurrent: 1, max_wait: 1s}",
    );
    let (_held, mut second) = (guard.try_acquire(&NOW).unwrap(), Call::new(false));
    let Step::Wait(turn) = poll(&mut second, &guard) else { panic!("it did not wait") };
    second.handle_timeout(turn);
    assert!(matches!(second.poll(&guard, || false, Waker::noop(), &turn), Step::Run(_)));
    assert_eq!(guard.try_acquire(&turn).unwrap_err().by, RateLimit);
    assert_eq!(guard.take_report(turn).unwrap().traffic.shadowed[Bulkhead], 1);
}

#[test]
fn a_force_and_an_override_act_in_every_mode() {
    let force = Force { state: Forced::Open, until: Time::NEVER };
    for policy in ["mode: shadow", "mode: shadow, breaker: {}", "breaker: {mode: shadow}"] {
        let guard = guard(policy);
        guard.set_forces([force].into_iter(), NOW);
        assert_eq!(call(&guard, Outcome::Success), Some(Breaker), "{policy}");
        guard.set_forces([].into_iter(), NOW);
        assert_eq!(call(&guard, Outcome::Success), None, "{policy}");
        guard.set_override(Some(Forced::Open), NOW);
        assert!(matches!(poll(&mut Call::new(false), &guard), Step::Refused(_)), "{policy}");
        let traffic = traffic(&guard);
        assert_eq!((traffic.refused[Breaker], traffic.shadowed.total()), (2, 0), "{policy}");
    }
}

#[test]
fn a_shadow_timeout_opens_the_shadow_breaker_and_the_call_counts_by_its_own_result() {
    let late = Time::from_millis(10);
    let errors = vec![("http.503".to_owned(), 1)];
    for (outcome, expected) in [(Outcome::Success, (1, vec![])), (FAILURE, (0, errors))] {
        let guard = guard("mode: shadow, timeout: 10ms, breaker: {minimum_calls: 1}");
        let Step::Run(mut attempt) = poll(&mut Call::new(false), &guard) else { panic!() };
        assert!(attempt.handle_timeout(&guard, late, &late).is_none());
        assert_eq!(guard.state(late), State::Open);
        attempt.finish(&guard, outcome, &late);
        let traffic = traffic(&guard);
        assert_eq!(traffic.shadowed[GuardKind::Timeout], 1);
        assert_eq!((traffic.successes, traffic.failures), expected);
    }
}
