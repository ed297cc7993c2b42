//! The bulkhead's slots and queue, alone and behind the breaker.

use std::future::pending;

use fuseboard_agent::{GuardKind, State};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{advance, sleep, timeout};

use crate::rig::{Backend, Reply, file, guarded, ms, refused_by, room};

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_and_served_in_order_and_waiting_is_not_slowness() {
    let (_, db) = guarded(
        "timeout: 150ms, breaker: { minimum_calls: 1, slow_call: 120ms, slow_call_rate: 1 },
         bulkhead: { max_concurrent: 1, max_wait: 1s, max_queue: 3 }",
    );
    let (backend, db) = (&Backend::new(), &db);
    let arrive = |at| async move {
        sleep(ms(at)).await;
        (refused_by(db.call(backend.answer(100, Ok("up"))).await), backend.elapsed())
    };
    let ended = join_all([4, 3, 2, 1, 0].map(arrive)).await;
    assert_eq!(
        ended,
        [(Some(GuardKind::Bulkhead), 4), (None, 400), (None, 300), (None, 200), (None, 100)]
    );
    assert_eq!(db.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn waiters_that_time_out_or_leave_and_calls_that_die_leave_every_slot_free() {
    let (_, db) = guarded("bulkhead: { max_concurrent: 2, max_wait: 50ms }");
    let hang = || db.call(pending::<Reply>());
    let busy = [db.try_acquire().unwrap(), db.try_acquire().unwrap()];
    let waited = join_all((0..100).map(|_| hang())).await;
    assert!(waited.into_iter().all(|result| refused_by(result) == Some(GuardKind::Bulkhead)));
    timeout(ms(10), join_all((0..100).map(|_| hang()))).await.unwrap_err();

    let mut served = Box::pin(hang());
    assert!(served.as_mut().now_or_never().is_none());
    drop((busy, served));
    (0..10).for_each(|_| assert!(hang().now_or_never().is_none()));
    let guard = db.clone();
    let bug = || -> std::future::Ready<Reply> { std::panic::resume_unwind(Box::new("bug")) };
    tokio::spawn(async move { guard.call_repeatable(bug).await }).await.unwrap_err();
    assert_eq!(room(&db), 2);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_another_guard_refuses_is_not_used_up() {
    let limits = [
        ("bulkhead: { max_concurrent: 1 }", GuardKind::Bulkhead),
        ("rate_limit: { limit: 1, per: 1m, scope: agent }", GuardKind::RateLimit),
    ];
    for (limit, kind) in limits {
        let (agent, db) = guarded("breaker: { minimum_calls: 1, probes: 1 }");
        let doomed = db.try_acquire().unwrap();
        agent
            .set_defaults(&file(&format!("breaker: {{ minimum_calls: 1, probes: 1 }}, {limit}")))
            .unwrap();
        let busy = db.try_acquire().unwrap();
        doomed.failure("error");
        advance(ms(5_001)).await;
        assert_eq!((db.try_acquire().unwrap_err().guard(), db.state()), (kind, State::HalfOpen));
        drop(busy);
        advance(ms(60_000)).await;
        db.try_acquire().unwrap().success();
        assert_eq!(db.state(), State::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_does_not_run_once_the_breaker_has_opened() {
    let (_, db) =
        guarded("breaker: { minimum_calls: 1 }, bulkhead: { max_concurrent: 1, max_wait: 1s }");
    let backend = Backend::new();
    let call = || db.call(backend.answer(100, Err("down")));
    let (_, waiter) = tokio::join!(biased; call(), call());
    assert_eq!((refused_by(waiter), backend.calls().len()), (Some(GuardKind::Breaker), 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_limit_counts_the_calls_in_flight_and_serves_the_queue() {
    let limit = |n| format!("bulkhead: {{ max_concurrent: {n}, max_wait: 1m }}");
    let (agent, db) = guarded(&limit(5));
    let mut busy: Vec<_> = (0..4).map(|_| db.try_acquire().unwrap()).collect();
    agent.set_defaults(&file(&format!("timeout: 9s, {}", limit(5)))).unwrap();
    assert_eq!(room(&db), 1);
    agent.set_defaults(&file(&limit(2))).unwrap();
    busy.truncate(2);
    assert_eq!(room(&db), 0);

    let backend = Backend::new();
    let raise = async {
        sleep(ms(70)).await;
        agent.set_defaults(&file(&limit(3))).unwrap();
    };
    assert_eq!(tokio::join!(db.call(backend.answer(0, Ok("up"))), raise).0, Ok("up"));
    assert_eq!(backend.calls(), [70]);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_a_wait_in_the_queue() {
    let (_, db) = guarded("deadline: 200ms, bulkhead: { max_concurrent: 1, max_wait: 1m }");
    let (_busy, backend) = (db.try_acquire().unwrap(), Backend::new());
    assert_eq!(refused_by(db.call(backend.answer(0, Ok("up"))).await), Some(GuardKind::Bulkhead));
    assert_eq!(backend.elapsed(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_comes_at_the_deadline_starts_no_attempt() {
    let (_, db) = guarded("deadline: 100ms, bulkhead: { max_concurrent: 1, max_wait: 1s }");
    let backend = Backend::new();
    let call = || db.call(backend.answer(900, Ok("late")));
    let (_, second, third) = tokio::join!(biased; call(), call(), call());
    assert_eq!([refused_by(second), refused_by(third)], [Some(GuardKind::Bulkhead); 2]);
    assert_eq!((backend.calls(), room(&db)), (vec![0], 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_is_not_refused_once_the_policy_is_in_shadow_mode() {
    let policy = "bulkhead: { max_concurrent: 1, max_wait: 1s }";
    let (agent, db) = guarded(policy);
    let _held = db.try_acquire().unwrap();
    let mut waiting = std::pin::pin!(db.call(async { Reply::Ok("up") }));
    assert!(waiting.as_mut().now_or_never().is_none());
    agent.set_defaults(&file(&format!("mode: shadow, {policy}"))).unwrap();
    assert_eq!(refused_by(waiting.await), None);
}
