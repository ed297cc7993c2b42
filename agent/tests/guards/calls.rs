//! Timeouts, retries and fallbacks around a call.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use fuseboard_agent::{Error, Outcome, State};

use crate::rig::{Backend, Reply, file, guarded, ms};

const STEADY: &str = "retry: { max_attempts: 4, wait: 100ms, jitter: 0, budget: off }";

#[tokio::test(start_paused = true)]
async fn a_repeatable_call_backs_off_and_a_plain_one_runs_once() {
    let (_, db) = guarded(STEADY);
    let (repeated, plain) = (Backend::new(), Backend::new());
    assert_eq!(db.call(plain.answer(0, Err("down"))).await, Err(Error::Call("down")));
    assert_eq!(
        db.call_repeatable(|| repeated.answer(0, Err("down"))).await,
        Err(Error::Call("down"))
    );
    assert_eq!((plain.calls(), repeated.calls()), (vec![0], vec![0, 100, 300, 700]));
}

#[tokio::test(start_paused = true)]
async fn each_attempt_has_its_own_timeout() {
    let (_, db) = guarded(&format!("timeout: 1s, {STEADY}"));
    let (backend, mut delays) = (Backend::new(), [5_000, 5_000, 900].into_iter());
    assert_eq!(
        db.call_repeatable(|| backend.answer(delays.next().unwrap(), Ok("up"))).await,
        Ok("up")
    );
    assert_eq!(backend.calls(), [0, 1_100, 2_300]);
}

#[tokio::test(start_paused = true)]
async fn an_ok_that_is_called_a_failure_is_retried_and_the_last_is_returned() {
    let (_, db) = guarded(STEADY);
    let backend = Backend::new();
    let call =
        db.call_repeatable(|| backend.answer(0, Ok("busy"))).classify(|_| Outcome::failure("busy"));
    assert_eq!((call.await, backend.calls().len()), (Ok("busy"), 4));
}

#[tokio::test(start_paused = true)]
async fn only_recorded_classes_that_the_policy_lists_are_retried() {
    let (_, db) = guarded(
        "failures: { ignore: [http.504] }, retry: { on: [http.5*], except: [http.501], budget: off }",
    );
    for (class, attempts) in [("http.503", 3), ("http.501", 1), ("http.504", 1), ("connect", 1)] {
        let backend = Backend::new();
        let call = db
            .call_repeatable(|| backend.answer(0, Err(class)))
            .classify(|_| Outcome::failure(class));
        assert_eq!(
            (call.await, backend.calls().len()),
            (Err(Error::Call(class)), attempts),
            "{class}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_breaker_that_opens_between_attempts_ends_the_call() {
    let (_, db) = guarded(&format!("breaker: {{ minimum_calls: 2 }}, {STEADY}"));
    let backend = Backend::new();
    let call = db.call_repeatable(|| backend.answer(0, Err("down"))).fallback(|why| async move {
        assert!(matches!(why.cause(), Error::Refused(_)));
        assert_eq!(
            (why.last_error(), why.attempts(), why.is_exhausted()),
            (Some(&"down"), 2, false)
        );
        Ok("cached")
    });
    assert_eq!((call.await, backend.calls()), (Ok("cached"), vec![0, 100]));
}

#[tokio::test(start_paused = true)]
async fn a_new_policy_reaches_a_call_in_flight() {
    let (agent, db) = guarded(STEADY);
    let backend = Backend::new();
    let attempt = || {
        if backend.calls().len() == 1 {
            agent.set_defaults(&file("retry: off")).unwrap();
        }
        backend.answer(0, Err("down"))
    };
    db.call_repeatable(attempt).await.unwrap_err();
    assert_eq!(backend.calls(), [0, 100]);
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_cuts_short_and_repeats_nothing_but_counts_the_timeout() {
    let (_, db) =
        guarded(&format!("mode: shadow, timeout: 1s, breaker: {{ minimum_calls: 1 }}, {STEADY}"));
    let backend = Backend::new();
    assert_eq!(db.call_repeatable(|| backend.answer(3_000, Ok("late"))).await, Ok("late"));
    assert_eq!(db.state(), State::Open);
    assert_eq!(
        db.call_repeatable(|| backend.answer(0, Err("down"))).await,
        Err(Error::Call("down"))
    );
    assert_eq!(backend.calls(), [0, 3_000]);
}

#[tokio::test]
async fn a_call_can_be_spawned() {
    let (_, db) = guarded(STEADY);
    let task = tokio::spawn(async move {
        db.call_repeatable(|| async { Reply::Err("gone") })
            .classify(|_| Outcome::success())
            .fallback(|why| async move { Err(why.into_error()) })
            .await
    });
    assert_eq!(task.await.unwrap(), Err(Error::Call("gone")));
}

#[test]
fn a_timeout_fires_under_an_executor_that_is_not_tokio() {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (_, db) = guarded("timeout: 5ms");
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut call = pin!(db.call(pending::<Reply>()));
    let error = loop {
        match call.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => break result.unwrap_err(),
            Poll::Pending => thread::park(),
        }
    };
    assert_eq!(error.to_string(), "the call to `db` passed its timeout of 5ms");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_never_starts_a_wait_that_it_cannot_finish() {
    let (_, db) =
        guarded("deadline: 1s, retry: { max_attempts: 5, wait: 300ms, multiplier: 1, jitter: 0 }");
    let backend = Backend::new();
    assert_eq!(
        db.call_repeatable(|| backend.answer(300, Err("down"))).await,
        Err(Error::Call("down"))
    );
    assert_eq!((backend.calls(), backend.elapsed()), (vec![0, 600], 900));
}

#[tokio::test(start_paused = true)]
async fn the_shorter_deadline_cuts_an_attempt_short_as_a_failure() {
    for (callers, ends) in [(5_000, 1_000), (700, 700)] {
        let (_, db) = guarded(&format!(
            "deadline: 1s, timeout: 2s, breaker: {{ minimum_calls: 1 }}, {STEADY}"
        ));
        db.try_acquire().unwrap().success();
        let backend = Backend::new();
        let result =
            db.call_repeatable(|| backend.answer(9_000, Ok("late"))).deadline(ms(callers)).await;
        assert!(
            matches!(result, Err(Error::Timeout(cut)) if cut.is_deadline() && cut.limit() == ms(ends))
        );
        assert_eq!((backend.elapsed(), db.state()), (ends.into(), State::Open));
    }
}

#[tokio::test(start_paused = true)]
async fn a_delay_that_the_dependency_asks_for_is_kept_or_ends_the_call() {
    let cases = [
        ("", 2_000, vec![0, 2_000]),
        ("", 10, vec![0, 100]),
        ("", 11_000, vec![0]),
        ("deadline: 1m,", 11_000, vec![0, 11_000]),
    ];
    for (deadline, asked, calls) in cases {
        let (_, db) = guarded(&format!("{deadline} retry: {{ max_attempts: 2, jitter: 0 }}"));
        let backend = Backend::new();
        let busy = |_: &Reply| Outcome::failure("busy").retry_after(ms(asked));
        db.call_repeatable(|| backend.answer(0, Err("busy"))).classify(busy).await.unwrap_err();
        assert_eq!(backend.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_stops_retries_and_is_not_exhaustion() {
    let (_, db) = guarded("retry: { max_attempts: 2, budget: { percent: 10, min_per_second: 0 } }");
    let (backend, mut exhausted) = (Backend::new(), 0);
    for _ in 0..200 {
        let call = db.call_repeatable(|| backend.answer(0, Err("down")));
        exhausted += usize::from(
            call.fallback(|why| async move { Ok(if why.is_exhausted() { "yes" } else { "no" }) })
                .await
                == Ok("yes"),
        );
    }
    assert!((19..=21).contains(&exhausted), "{exhausted}");
    assert_eq!(backend.calls().len(), 200 + exhausted);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_can_tell_a_timeout_from_an_error_from_an_open_breaker() {
    let (_, stock) = guarded("timeout: 3s, breaker: { minimum_calls: 1, probes: 1 }");
    let backend = Backend::new();
    let ask = |delay, reply| {
        stock.call(backend.answer(delay, reply)).fallback(|why| async move {
            Ok(match why.cause() {
                Error::Timeout(_) => "sold out (slow)",
                Error::Refused(_) => "sold out (open)",
                _ => "sold out (broken)",
            })
        })
    };
    assert_eq!((ask(4_000, Ok("7 left")).await, backend.elapsed()), (Ok("sold out (slow)"), 3_000));
    assert_eq!(ask(0, Ok("7 left")).await, Ok("sold out (open)"));
    tokio::time::advance(ms(5_001)).await;
    assert_eq!(ask(0, Err("down")).await, Ok("sold out (broken)"));
    assert_eq!(backend.calls().len(), 2);
}
