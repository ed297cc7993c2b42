//! Hedging and the adaptive bulkhead under seeded Poisson load, in virtual time.
//!
//! `cargo test --test guards load -- --nocapture` prints the figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fuseboard_agent::Guard;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

use crate::rig::{guarded, ms, room};

/// Offers `rate` calls a second, and returns the latencies of those that succeeded, in order.
async fn offer<F>(
    guard: &Guard,
    rate: f64,
    seconds: f64,
    serve: impl Fn(f64) -> F + Clone + Send + 'static,
) -> Vec<Duration>
where
    F: Future<Output = ()> + Send + 'static,
{
    let (began, mut random, mut at, mut calls) =
        (Instant::now(), fastrand::Rng::with_seed(1), 0.0, Vec::new());
    while at < seconds {
        at -= (1.0 - random.f64()).ln() / rate;
        sleep_until(began + Duration::from_secs_f64(at)).await;
        let (guard, serve, mut random) = (guard.clone(), serve.clone(), random.fork());
        calls.push(tokio::spawn(async move {
            let began = Instant::now();
            let attempt = move || futures_util::FutureExt::map(serve(random.f64()), Ok::<_, ()>);
            guard.call_repeatable(attempt).await.ok().map(|()| began.elapsed())
        }));
    }
    let mut latencies: Vec<_> = futures_util::future::join_all(calls)
        .await
        .into_iter()
        .filter_map(Result::unwrap)
        .collect();
    latencies.sort();
    latencies
}

fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[sorted.len() * percent / 100]
}

#[tokio::test(start_paused = true)]
async fn hedging_cuts_the_tail_fivefold_for_a_twentieth_more_calls() {
    let mut found = Vec::new();
    for policy in ["timeout: 5s", "timeout: 5s, hedge: { after: 50ms }"] {
        let sent = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&sent);
        let serve = move |luck: f64| {
            count.fetch_add(1, Relaxed);
            sleep(ms(if luck < 0.02 { 1_000 } else { 10 + (luck * 20.0) as u64 }))
        };
        let latencies = offer(&guarded(policy).1, 100.0, 60.0, serve).await;
        found
            .push((percentile(&latencies, 99), sent.load(Relaxed) as f64 / latencies.len() as f64));
    }
    println!("99th percentile and attempts a call, without and with hedging: {found:.3?}");
    assert!(found[1].0 * 5 <= found[0].0 && found[1].1 <= 1.05);
}

/// A dependency whose workers take 40 to 60 ms a call, with a queue in front of them.
fn workers(
    count: &Arc<Semaphore>,
) -> impl Fn(f64) -> futures_util::future::BoxFuture<'static, ()> + Clone + use<> {
    let count = Arc::clone(count);
    move |luck| {
        let count = Arc::clone(&count);
        Box::pin(async move {
            let _worker = count.acquire().await;
            sleep(ms(40 + (luck * 21.0) as u64)).await;
        })
    }
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_follows_a_dependency_whose_capacity_halves() {
    let mut found = Vec::new();
    for (adaptive, warm_up) in [(false, 5.0), (true, 5.0), (true, 0.0)] {
        let (_, db) =
            guarded(&format!("bulkhead: {{ max_concurrent: 200, adaptive: {adaptive} }}"));
        let capacity = Arc::new(Semaphore::new(40));
        offer(&db, 600.0, warm_up, workers(&capacity)).await;
        capacity.forget_permits(20);
        offer(&db, 600.0, 5.0, workers(&capacity)).await;
        let latencies = offer(&db, 600.0, 40.0, workers(&capacity)).await;
        let used = latencies.len() as f64 / 40.0 / 400.0;
        found.push((percentile(&latencies, 50), percentile(&latencies, 99), used));
    }
    println!(
        "median, 99th percentile, capacity used; fixed, adaptive, adaptive from cold: {found:.3?}"
    );
    assert!(found[0].0 > ms(400));
    for &(median, tail, used) in &found[1..] {
        assert!(median <= 2 * ms(50) && tail <= 2 * ms(60) && used >= 0.85);
    }
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_leaves_a_healthy_dependency_with_uneven_latency_alone() {
    let serve = |luck: f64| sleep(ms(10 + (-40.0 * (1.0 - luck).ln()) as u64));
    let mut served = Vec::new();
    for adaptive in [false, true] {
        let (_, db) =
            guarded(&format!("bulkhead: {{ max_concurrent: 200, adaptive: {adaptive} }}"));
        served.push(offer(&db, 400.0, 70.0, serve).await.len());
    }
    println!("calls served, fixed and adaptive: {served:?}");
    assert!(served[1] * 100 >= served[0] * 99);
}

#[tokio::test(start_paused = true)]
async fn an_adaptive_limit_stays_low_while_calls_time_out_and_rises_once_they_succeed() {
    let (well, hung) = (|_| sleep(ms(50)), |_| sleep(ms(3_600_000)));
    for (warm_up, record) in [(0.0, "'*'"), (5.0, "'*'"), (5.0, "http.5xx")] {
        let (_, db) = guarded(&format!(
            "timeout: 200ms, failures: {{ record: [{record}] }},
             bulkhead: {{ max_concurrent: 200, adaptive: true }}"
        ));
        offer(&db, 400.0, warm_up, well).await;
        offer(&db, 400.0, 10.0, hung).await;
        for _ in 0..20 {
            offer(&db, 400.0, 4.0, hung).await;
            assert_eq!(room(&db), 3);
        }
        offer(&db, 400.0, 10.0, well).await;
        let served = offer(&db, 400.0, 5.0, well).await.len();
        assert!(served >= 1_850, "{served}");
    }
}
