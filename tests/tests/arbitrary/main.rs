//! Arbitrary messages and files: nothing panics, hangs or takes memory without bound.
//!
//! This is a binary of its own because it watches the whole process's heap and panics.
#![cfg(test)]

mod agent;
mod backups;
mod files;
mod messages;
mod raw;
mod server;
mod values;

use fuseboard_tests::{seeds, take_panics};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Runs a case for each seed. It may not panic on any thread, or take more than `mib` of heap.
fn for_each_seed(usual: u64, mib: usize, case: impl AsyncFn(u64)) {
    static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = ALONE.lock();
    take_panics();
    for seed in seeds(usual) {
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        println!("FUSEBOARD_SEEDS={seed}");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(case(seed));
        drop(runtime);
        assert_eq!(take_panics(), [""; 0], "seed {seed} panicked");
        let peak = HEAP.peak_usage().saturating_sub(before) >> 20;
        println!("took {peak} MiB");
        assert!(peak < mib, "seed {seed} took {peak} MiB");
    }
}

#[test]
#[should_panic(expected = "panicked")]
fn a_panic_in_a_spawned_task_fails_a_case() {
    for_each_seed(1, 1, async |_| drop(tokio::spawn(async { panic!("on purpose") }).await));
}

#[test]
#[should_panic(expected = "MiB")]
fn a_large_allocation_fails_a_case() {
    for_each_seed(1, 1, async |_| drop(std::hint::black_box(vec![1_u8; 4 << 20])));
}
