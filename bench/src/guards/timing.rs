//! Nanoseconds for each call, on one thread and on two that share what they call.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

const ROUNDS: usize = 25;
const ROUND: Duration = Duration::from_millis(30);
const BATCH: u64 = 2_000;

/// Runs one round on so many threads, and gives the nanoseconds for each call.
pub(super) type Contender<'a> = Box<dyn Fn(usize) -> f64 + 'a>;

/// The medians of Fuseboard's time, of the peer's, and of the second over the first. Their rounds
/// alternate, since the speed of a shared machine drifts.
pub(super) fn race(ours: &Contender<'_>, peer: &Contender<'_>, threads: usize) -> [f64; 3] {
    let rounds = [(); ROUNDS].map(|()| {
        let (ours, peer) = (ours(threads), peer(threads));
        [ours, peer, peer / ours]
    });
    [0, 1, 2].map(|figure| {
        let mut all = rounds.map(|round| round[figure]);
        all.sort_by(f64::total_cmp);
        all[ROUNDS / 2]
    })
}

/// `call` gets the number of the call.
pub(super) fn of_calls<'a>(call: impl Fn(u64) + Sync + 'a) -> Contender<'a> {
    Box::new(move |threads| round(threads, &|| |calls| (0..calls).for_each(&call)))
}

/// Each thread has a runtime of its own.
#[expect(clippy::unwrap_used, reason = "without a runtime there is nothing to measure")]
pub(super) fn of_async<'a, F: AsyncFnMut()>(make: impl Fn() -> F + Sync + 'a) -> Contender<'a> {
    let on_a_runtime = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut call = runtime.block_on(async { make() });
        move |calls| {
            runtime.block_on(async {
                for _ in 0..calls {
                    call().await;
                }
            });
        }
    };
    Box::new(move |threads| round(threads, &on_a_runtime))
}

/// `make` runs on each thread, and gives what makes so many calls there.
fn round<F: FnMut(u64)>(threads: usize, make: &(impl Fn() -> F + Sync)) -> f64 {
    let start = Barrier::new(threads);
    let work = || {
        let (mut batch, mut calls) = (make(), 0);
        start.wait();
        let began = Instant::now();
        while began.elapsed() < ROUND {
            batch(BATCH);
            calls += BATCH;
        }
        calls as f64 / began.elapsed().as_nanos() as f64
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        // New threads would take turns on the cores, and give each contender a core of its own.
        let own = work();
        let rates = workers
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        threads as f64 / (own + rates.sum::<f64>())
    })
}
