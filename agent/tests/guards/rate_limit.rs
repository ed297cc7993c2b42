//! The rate limit in a call's path, and shadow mode over every guard.

use fuseboard_agent::{GuardKind, State};
use futures_util::future::join_all;
use tokio::time::{advance, timeout};

use crate::rig::{Backend, file, guarded, ms, refused_by, room};

#[tokio::test(start_paused = true)]
async fn calls_wait_their_turn_for_a_bounded_time() {
    let (_, db) =
        guarded("rate_limit: { limit: 5, per: 1s, burst: 1, scope: agent, max_wait: 500ms }");
    let backend = Backend::new();
    let results = join_all((0..5).map(|_| db.call(backend.answer(0, Ok("up"))))).await;
    assert_eq!(backend.calls(), [0, 200, 400]);
    assert_eq!(
        results.into_iter().filter_map(refused_by).collect::<Vec<_>>(),
        [GuardKind::RateLimit; 2]
    );
}

#[tokio::test(start_paused = true)]
async fn a_token_comes_back_from_a_dropped_waiter_and_from_a_full_bulkhead() {
    let (_, db) = guarded(
        "rate_limit: { limit: 1, per: 1s, scope: agent, max_wait: 5s }, bulkhead: { max_concurrent: 1 }",
    );
    let (backend, busy) = (Backend::new(), db.try_acquire().unwrap());
    timeout(ms(10), db.call(backend.answer(0, Ok("up")))).await.unwrap_err();
    assert_eq!(refused_by(db.call(backend.answer(0, Ok("up"))).await), Some(GuardKind::Bulkhead));
    drop(busy);
    db.call(backend.answer(0, Ok("up"))).await.unwrap();
    assert_eq!(backend.calls(), [1_000]);
}

#[tokio::test(start_paused = true)]
async fn refusals_are_neither_failures_nor_retried() {
    let limits =
        ["rate_limit: { limit: 20, per: 1s, scope: agent }", "bulkhead: { max_concurrent: 10 }"];
    for (limit, kind) in limits.into_iter().zip([GuardKind::RateLimit, GuardKind::Bulkhead]) {
        let (_, db) =
            guarded(&format!("breaker: {{ minimum_calls: 1 }}, retry: {{ budget: off }}, {limit}"));
        advance(ms(5_000)).await;
        let backend = Backend::new();
        let results =
            join_all((0..1_000).map(|_| db.call_repeatable(|| backend.answer(9, Ok("up"))))).await;
        assert_eq!(
            results.into_iter().filter_map(refused_by).filter(|&by| by == kind).count(),
            990
        );
        assert_eq!((backend.calls().len(), db.state()), (10, State::Closed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_policy_is_no_gift_of_tokens() {
    let policy = "rate_limit: { limit: 100, per: 1m, scope: agent }";
    let (agent, db) = guarded(policy);
    advance(ms(60_000)).await;
    assert_eq!(room(&db), 50);
    for next in [policy, &format!("timeout: 1s, {policy}"), &policy.replace("100", "900")] {
        agent.set_defaults(&file(next)).unwrap();
        assert_eq!(room(&db), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_refuses_delays_cuts_short_and_hedges_nothing() {
    let limits = [
        "rate_limit: { limit: 1, per: 1m, scope: agent }",
        "bulkhead: { max_concurrent: 1, max_wait: 1m }",
    ];
    for limit in limits {
        let (_, db) = guarded(&format!(
            "mode: shadow, deadline: 1s, hedge: {{ after: 1ms }}, breaker: {{ minimum_calls: 2 }}, {limit}"
        ));
        let backend = Backend::new();
        let results =
            join_all((0..9).map(|_| db.call_repeatable(|| backend.answer(2_000, Ok("late")))))
                .await;
        assert!(results.iter().all(Result::is_ok));
        assert_eq!(backend.calls(), [0; 9]);
        assert_eq!(
            db.state(),
            State::Closed,
            "calls that it would have refused reached the window"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn ten_calls_that_come_together_pass_a_limit_of_twenty() {
    // An agent without a server is its whole fleet.
    for scope in ["agent", "fleet", "fleet, strict: true"] {
        let (_, db) = guarded(&format!("rate_limit: {{ limit: 20, per: 1s, scope: {scope} }}"));
        assert_eq!(room(&db), 10);
        advance(ms(5_000)).await;
        assert_eq!(room(&db), 10);
    }
}
