//! The background thread that all agents of a process share, and what becomes of it at a fork.
//!
//! Links run there, so that a service whose own runtime is stalled still hears the fleet, and a
//! service without a runtime needs none. The thread starts when it is needed, and ends when it has
//! not been for a second.
//!
//! A forked child has none of its parent's threads. So at its first use of any agent, it starts a
//! thread and links of its own. That check costs a call one load.

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, Weak, mpsc};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};

/// Each guard bounds the threads of its own blocking work, so this is only a backstop.
const MAX_THREADS: usize = 16_384;
const IDLE_CHECK: Duration = Duration::from_secs(1);

/// The background runtime. Its thread runs for as long as anybody holds this.
pub(crate) type Background = Arc<Handle>;

/// Something that a forked child must start again.
pub(crate) trait Restart: Send + Sync {
    fn restart(self: Arc<Self>);
}

struct Process {
    background: Option<Background>,
    to_restart: Vec<Weak<dyn Restart>>,
}

// These are the standard library's locks, since parking_lot's may hand over to a thread that a
// child does not have.
static PROCESS: Mutex<Process> = Mutex::new(Process { background: None, to_restart: Vec::new() });
/// Links hold it while they run, so that a fork finds none of them holding any other lock.
static RUNNING: RwLock<()> = RwLock::new(());
static FORKED: AtomicBool = AtomicBool::new(false);

thread_local!(static THREAD_NUMBER: Cell<usize> = const { Cell::new(0) });

fn process() -> MutexGuard<'static, Process> {
    #[cfg(unix)]
    fork::watch();
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn background() -> io::Result<Background> {
    restart_if_forked();
    running_or_start()
}

/// As [`background`], for a caller that has dealt with any fork.
pub(crate) fn running_or_start() -> io::Result<Background> {
    let mut process = process();
    if let Some(running) = &process.background {
        return Ok(Arc::clone(running));
    }
    // The thread builds the runtime, since dropping one inside another's task would panic.
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().name("fuseboard".into()).spawn(move || {
        match Builder::new_current_thread().enable_all().max_blocking_threads(MAX_THREADS).build() {
            Ok(runtime) => {
                let _ = sender.send(Ok(Arc::new(runtime.handle().clone())));
                runtime.block_on(until_unused());
                runtime.shutdown_background();
            }
            Err(error) => drop(sender.send(Err(error))),
        }
    })?;
    Ok(Arc::clone(process.background.insert(receiver.recv().map_err(io::Error::other)??)))
}

async fn until_unused() {
    loop {
        tokio::time::sleep(IDLE_CHECK).await;
        if process().background.take_if(|it| Arc::strong_count(it) == 1).is_some() {
            return;
        }
    }
}

/// Has a forked child restart `part`, if that is still alive.
pub(crate) fn restart_after_fork(part: Weak<dyn Restart>) {
    let parts = &mut process().to_restart;
    if parts.len() == parts.capacity() {
        parts.retain(|part| part.strong_count() > 0);
    }
    parts.push(part);
}

/// Runs a future in such a way that no fork happens in the middle of a poll.
pub(crate) async fn between_forks<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    std::future::poll_fn(|cx| without_fork(|| future.as_mut().poll(cx))).await
}

/// Runs `work` in such a way that no fork happens in the middle of it.
pub(crate) fn without_fork<R>(work: impl FnOnce() -> R) -> R {
    let _running = RUNNING.read();
    work()
}

/// Whether this is a forked child that has used no agent yet.
#[inline]
pub(crate) fn is_newly_forked() -> bool {
    FORKED.load(Ordering::Acquire)
}

#[inline]
pub(crate) fn restart_if_forked() {
    if is_newly_forked() {
        restart();
    }
}

#[cold]
fn restart() {
    static RESTARTING: Mutex<()> = Mutex::new(());
    // The child's other threads wait here, so that none of them finds its parent's runtime.
    let _restarting = RESTARTING.lock();
    if is_newly_forked() {
        let mut process = process();
        // Dropping the parent's runtime would close descriptors, and wait for its thread.
        std::mem::forget(process.background.take());
        let parts: Vec<_> = process.to_restart.iter().filter_map(Weak::upgrade).collect();
        drop(process);
        parts.into_iter().for_each(Restart::restart);
        FORKED.store(false, Ordering::Release);
    }
}

/// A number that differs between threads.
#[inline(always)]
pub(crate) fn thread_number() -> usize {
    match THREAD_NUMBER.get() {
        0 => number_this_thread(),
        number => number,
    }
}

#[cold]
fn number_this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(1);
    THREAD_NUMBER.set(THREADS.fetch_add(1, Ordering::Relaxed));
    THREAD_NUMBER.get()
}

#[cfg(unix)]
mod fork {
    use std::sync::{Once, RwLockWriteGuard};

    use super::*;

    type Locks = (Option<RwLockWriteGuard<'static, ()>>, MutexGuard<'static, Process>);

    thread_local!(static HELD: Cell<Option<Locks>> = const { Cell::new(None) });

    #[expect(unsafe_code, reason = "only pthread_atfork sees every fork")]
    pub(super) fn watch() {
        static ONCE: Once = Once::new();
        // SAFETY: The handlers are plain functions that never unwind. In the child they only release
        // locks that this thread holds, and set flags.
        ONCE.call_once(|| {
            _ = unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) }
        });
    }

    extern "C" fn before() {
        // A link that is stuck, as in a logger, delays the fork by a second and no more.
        let pause = |_| std::thread::sleep(Duration::from_millis(1));
        let running = (0..1_000).find_map(|_| RUNNING.try_write().map_err(pause).ok());
        let _ = HELD.try_with(|held| held.set(Some((running, process()))));
    }

    extern "C" fn parent() {
        let _ = HELD.try_with(Cell::take);
    }

    extern "C" fn child() {
        parent();
        FORKED.store(true, Ordering::Release);
    }
}
