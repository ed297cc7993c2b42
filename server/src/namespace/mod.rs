//! A namespace at run time: its state under one lock, and its writes to the store, one at a time.
//!
//! The lock is never held across I/O. Every change goes through [`Namespace::with_state`], which
//! propagates its effects before it unlocks, so agents and watchers all see the same order.

mod context;
mod coordinator;
mod directory;
mod state;

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

pub(crate) use context::{NamespaceContext, ServerContext};
pub(crate) use coordinator::{Coordinator, Ownership, Standalone};
pub(crate) use directory::Directory;
use fuseboard_core::Time;
use parking_lot::Mutex;
pub(crate) use state::NamespaceState;
use tokio::sync::{Notify, OwnedMutexGuard};
use tonic::Status;

use crate::policies::Published;
use crate::request::task_failure;
use crate::store::records;
use crate::store::revisions::Log;
use crate::{StoreError, registry};

/// The longest that the ticker sleeps, which is how soon agents hear of a change in load.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Holds the lock on writing a namespace's records.
pub(crate) type WriteGuard = OwnedMutexGuard<Log>;

pub(crate) struct Namespace {
    pub(crate) name: Arc<str>,
    pub(crate) context: Arc<NamespaceContext>,
    state: Mutex<(NamespaceState, Schedule)>,
    log: Arc<tokio::sync::Mutex<Log>>,
    /// Held for the whole of a restore.
    pub(crate) restoring: tokio::sync::Mutex<()>,
    /// Tells the ticker that something is due before it meant to wake.
    sooner: Arc<Notify>,
}

/// The background work that is already arranged.
struct Schedule {
    /// Whether a task is about to write the unsaved changes.
    saving: bool,
    /// When the ticker means to wake.
    ticks_at: Time,
}

impl Namespace {
    fn start(
        context: &Arc<NamespaceContext>,
        name: Arc<str>,
        log: Log,
        state: NamespaceState,
    ) -> Arc<Self> {
        let namespace = Arc::new(Self {
            name,
            context: Arc::clone(context),
            state: Mutex::new((state, Schedule { saving: false, ticks_at: Time::ZERO })),
            log: Arc::new(log.into()),
            restoring: Default::default(),
            sooner: Arc::default(),
        });
        let ticker = tick(Arc::downgrade(&namespace), Arc::clone(&namespace.sooner));
        tokio::spawn(context.stopping.child_token().run_until_cancelled_owned(ticker));
        namespace
    }

    /// The latest revision.
    pub(crate) fn published(&self) -> Arc<Published> {
        Arc::clone(&self.state.lock().0.policies.published)
    }

    fn is_vacant(&self) -> bool {
        self.state.lock().0.is_vacant()
    }

    /// Whether it is more than a name that some request has looked at.
    fn is_in_use(&self) -> bool {
        let (state, _) = &*self.state.lock();
        self.context.store.is_in_catalog() || !state.is_vacant() || !state.agents.is_empty()
    }

    pub(crate) async fn lock_writes(&self) -> WriteGuard {
        Arc::clone(&self.log).lock_owned().await
    }

    /// Looks at or changes the state, then tells agents, watchers and the store what is new.
    pub(crate) fn with_state<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut NamespaceState, Time) -> T,
    ) -> T {
        let mut locked = self.state.lock();
        let (state, schedule) = &mut *locked;
        let result = change(state, self.context.clock.now());
        state.propagate(None);
        let mut wakers = state.agents.take_wakers();
        wakers.extend(state.registry.take_wakers());
        let due = state.next_tick();
        if due < schedule.ticks_at {
            schedule.ticks_at = due;
            self.sooner.notify_one();
        }
        let dirty = !state.breakers.unsaved.is_empty()
            || !state.events.log.is_saved()
            || !state.registry.table.unsaved().is_empty();
        let save = dirty && !std::mem::replace(&mut schedule.saving, true);
        drop(locked);

        wakers.into_iter().for_each(Waker::wake);
        if save {
            self.context.writes.spawn(Arc::clone(self).save_in_background());
        }
        result
    }

    /// Runs a write under the write lock, and to its end even if the client hangs up. Stopped
    /// halfway, it could leave on disk what memory lacks.
    pub(crate) async fn write<T, F>(
        self: Arc<Self>,
        write: impl FnOnce(Arc<Self>, WriteGuard) -> F,
    ) -> Result<T, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let guard = self.lock_writes().await;
        let writes = self.context.writes.clone();
        writes.spawn(write(self, guard)).await.map_err(task_failure)?
    }

    /// Stores which breakers have opened or closed, the events so far, and the changed instances.
    pub(crate) async fn save_states(&self, _: &WriteGuard) -> Result<(), StoreError> {
        let (unsaved, (events, stored), instances) = {
            let (state, schedule) = &mut *self.state.lock();
            schedule.saving = false;
            let keys = std::mem::take(state.registry.table.unsaved()).into_iter();
            let instances: Vec<_> =
                keys.map(|key| (state.registry.table.known(&key).cloned(), key)).collect();
            (std::mem::take(&mut state.breakers.unsaved), state.events.log.unsaved(), instances)
        };
        let mut ops: Vec<_> =
            unsaved.iter().map(|(name, it)| records::set(name, it.as_ref())).collect();
        ops.extend(events);
        let clock = self.context.clock;
        ops.extend(instances.iter().map(|(it, key)| registry::record(key, it.as_deref(), clock)));
        let saved = self.context.store().write_all(ops).await;
        let (state, _) = &mut *self.state.lock();
        if saved.is_ok() {
            state.events.log.saved(stored);
        } else {
            let newer = std::mem::replace(&mut state.breakers.unsaved, unsaved);
            state.breakers.unsaved.extend(newer);
            state.registry.table.unsaved().extend(instances.into_iter().map(|(_, key)| key));
        }
        saved
    }

    async fn save_in_background(self: Arc<Self>) {
        let guard = self.lock_writes().await;
        if let Err(error) = self.save_states(&guard).await {
            tracing::error!(namespace = &*self.name, %error, "breaker states and registrations are not stored");
            // Pause, or every report would retry. The ticker's first step after the pause does.
            self.state.lock().1.saving = true;
            drop(guard);
            self.context.stopping.run_until_cancelled(tokio::time::sleep(5 * LONGEST_SLEEP)).await;
            self.state.lock().1.saving = false;
        }
    }
}

async fn tick(namespace: Weak<Namespace>, sooner: Arc<Notify>) {
    while let Some(namespace) = namespace.upgrade() {
        namespace.with_state(|state, now| state.tick(&namespace.name, now));
        let wait = {
            let (state, schedule) = &mut *namespace.state.lock();
            let now = namespace.context.clock.now();
            schedule.ticks_at = state.next_tick().min(now + LONGEST_SLEEP);
            schedule.ticks_at.since(now)
        };
        drop(namespace);
        tokio::select! {
            () = tokio::time::sleep(wait) => {}
            () = sooner.notified() => {}
        }
    }
}
