//! The breaker under dropped futures, threads and listeners.

use std::sync::Barrier;
use std::thread;

use fuseboard_agent::{Authority, Error, Event, Forced, Guard, GuardKind, State};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{advance, sleep, timeout};

use crate::rig::{Backend, guarded, ms};

#[tokio::test(start_paused = true)]
async fn a_dropped_probe_frees_its_slot_and_records_nothing() {
    let (_, db) = guarded("breaker: { minimum_calls: 1, probes: 1 }");
    let backend = Backend::new();
    db.try_acquire().unwrap().failure("error");
    advance(ms(5_001)).await;
    timeout(ms(10), db.call(backend.answer(1_000, Err("down")))).await.unwrap_err();
    drop(db.call(backend.answer(0, Err("down"))));
    assert_eq!(db.state(), State::HalfOpen);
    assert_eq!(db.call(backend.answer(0, Ok("up"))).await, Ok("up"));
    assert_eq!(db.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_panics_frees_its_slot() {
    let (_, db) = guarded("breaker: { minimum_calls: 1, probes: 1 }");
    db.try_acquire().unwrap().failure("error");
    advance(ms(5_001)).await;
    let guard = db.clone();
    let bug = async { Ok::<(), ()>(()).map(|()| std::panic::resume_unwind(Box::new("bug"))) };
    assert!(
        tokio::spawn(async move { guard.call::<_, (), ()>(bug).await })
            .await
            .unwrap_err()
            .is_panic()
    );
    db.try_acquire().unwrap().success();
    assert_eq!(db.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_crowd_at_the_end_of_the_wait_gets_exactly_the_probes() {
    let (_, db) = guarded("breaker: { minimum_calls: 3, probes: 3 }");
    (0..3).for_each(|_| db.try_acquire().unwrap().failure("error"));
    advance(ms(5_001)).await;
    let (runtime, start) = (Handle::current(), Barrier::new(8));
    let crowd = || {
        let _paused_clock = runtime.enter();
        start.wait();
        (0..25).map(|_| db.try_acquire()).collect::<Vec<_>>()
    };
    let answers: Vec<_> = thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(crowd))
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    assert_eq!((answers.len(), answers.iter().flatten().count()), (200, 3));
}

#[tokio::test(start_paused = true)]
async fn callers_that_give_up_early_are_not_failures_but_timeouts_are() {
    let (_, db) = guarded("timeout: 1s, breaker: { minimum_calls: 10 }");
    let backend = Backend::new();
    for _ in 0..20 {
        timeout(ms(50), db.call(backend.answer(200, Ok("late")))).await.unwrap_err();
    }
    for _ in 0..10 {
        assert_eq!(db.state(), State::Closed);
        assert!(matches!(
            db.call(backend.answer(60_000, Ok("never"))).await,
            Err(Error::Timeout(_))
        ));
    }
    assert_eq!(db.state(), State::Open);
}

/// Starts a call every 20 ms, and says how many the guard refused. `plan` gives the milliseconds that
/// the nth takes, and those after which its caller drops it.
async fn refusals(db: &Guard, calls: u64, mut plan: impl FnMut(u64) -> (u64, u64)) -> usize {
    let mut running = JoinSet::new();
    for nth in 0..calls {
        let (db, (takes, patience)) = (db.clone(), plan(nth));
        running.spawn(async move {
            let result =
                timeout(ms(patience), db.call(Backend::new().answer(takes, Ok("up")))).await;
            matches!(result, Ok(Err(Error::Refused(_))))
        });
        sleep(ms(20)).await;
    }
    running.join_all().await.into_iter().filter(|&refused| refused).count()
}

const HANGS: u64 = 3_600_000;

#[tokio::test(start_paused = true)]
async fn a_hung_dependency_opens_the_breaker_though_its_callers_give_up_first() {
    for healthy_calls in [0, 3_000] {
        let (_, db) = guarded("timeout: 2s, breaker: {}");
        assert_eq!(refusals(&db, healthy_calls, |nth| (20 + nth % 60, 1_000)).await, 0);
        let refused = refusals(&db, 1_500, |_| (HANGS, 984)).await;
        println!("after {healthy_calls} healthy calls, {refused} of 1,500 were refused");
        assert!(refused > 1_000, "{refused}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_healthy_dependency_stays_closed_however_early_its_callers_give_up() {
    let mut random = fastrand::Rng::with_seed(1);
    for (policy, usual) in [("timeout: 2s", 50), ("timeout: 1m", 8_000), ("timeout: off", 3_000)] {
        let (_, db) = guarded(&format!("{policy}, breaker: {{}}"));
        // Three callers of four give up at any moment before the usual answer.
        let plan = |nth| {
            let takes = random.u64(usual / 2..usual * 3 / 2);
            (takes, if nth % 4 == 0 { HANGS } else { random.u64(1..usual) })
        };
        assert_eq!(refusals(&db, 3_000, plan).await, 0, "{policy}");
        assert_eq!(refusals(&db, 3_000, |_| (usual, usual / 3)).await, 0, "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_tiny_deadline_counts_as_nothing() {
    let (_, db) = guarded("timeout: 2s, breaker: { minimum_calls: 1, failure_rate: 1 }");
    let backend = Backend::new();
    for _ in 0..2 {
        for _ in 0..1_000 {
            let result = db.call(backend.answer(50, Ok("up"))).deadline(ms(5)).await;
            assert!(matches!(result, Err(Error::Timeout(_))));
        }
        assert_eq!(db.call(backend.answer(50, Ok("up"))).await, Ok("up"));
    }
}

#[tokio::test(start_paused = true)]
async fn permits_that_are_dropped_late_count_in_a_busy_process_too() {
    let (_, db) = guarded("breaker: { window_calls: 10, minimum_calls: 10 }");
    (0..5_000).for_each(|_| db.try_acquire().unwrap().success());
    for _ in 0..6 {
        let _permit = db.try_acquire().unwrap();
        advance(ms(1_000)).await;
    }
    assert_eq!(db.state(), State::Open);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_says_which_guard_and_when_to_try_again() {
    let (_, db) = guarded("breaker: { minimum_calls: 1 }");
    db.try_acquire().unwrap().failure("error");
    advance(ms(800)).await;
    let refusal = db.try_acquire().unwrap_err();
    assert_eq!((refusal.guard(), refusal.retry_after()), (GuardKind::Breaker, Some(ms(4_200))));
    assert_eq!(
        refusal.to_string(),
        "the call to `db` was refused: its breaker is open; try again in 4.2s"
    );
}

#[tokio::test]
async fn a_listener_that_blocks_holds_up_no_call() {
    let (agent, db) = guarded("breaker: { minimum_calls: 1, open_for: 1h }");
    let (mut events, guard) = (agent.events(), db.clone());
    let (saw, seen) = tokio::sync::oneshot::channel();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let runtime = Handle::current();
    let listener = thread::spawn(move || {
        let event = runtime.block_on(events.recv()).unwrap();
        saw.send((event, guard.state())).unwrap();
        released.recv().unwrap();
        runtime.block_on(events.recv()).unwrap()
    });
    db.try_acquire().unwrap().failure("error");
    let (event, state) = seen.await.unwrap();
    assert!(matches!(event, Event::StateChanged { to: State::Open, by: Authority::Local, .. }));
    assert_eq!(state, State::Open);
    assert!((0..100).all(|_| db.try_acquire().is_err()));

    (0..150).flat_map(|_| [Some(Forced::Disabled), None]).for_each(|state| db.set_override(state));
    release.send(()).unwrap();
    assert_eq!(listener.join().unwrap(), Event::Missed(300 - 256));
}

#[test]
fn an_owned_permit_reports_from_another_thread() {
    let (_, db) = guarded("breaker: { minimum_calls: 1 }");
    let permit = db.try_acquire().unwrap().into_owned();
    thread::spawn(move || permit.failure("connect")).join().unwrap();
    assert_eq!(db.state(), State::Open);
}

#[tokio::test]
async fn an_ignored_permit_frees_its_slot_and_stays_out_of_the_window() {
    let policy = "policies:
      db: { breaker: { window_calls: 2, minimum_calls: 2 }, bulkhead: { max_concurrent: 1 } }";
    let guard = fuseboard_agent::Agent::local(policy).unwrap().guard("db").unwrap();
    guard.try_acquire().unwrap().failure("connect");
    (0..3).for_each(|_| guard.try_acquire().unwrap().ignored());
    guard.try_acquire().unwrap().success();
    assert_eq!(guard.try_acquire().unwrap_err().guard(), GuardKind::Breaker);
}
