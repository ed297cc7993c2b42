//! A namespace at run time: its fleet, agents and watchers under one lock, and its writes in turn.
//!
//! The lock is never held across I/O. Every change goes through [`Namespace::with_state`], which passes
//! on what the change caused before anybody else can look, so all see the same order.

mod context;
mod coordinator;
mod directory;
mod live;
pub(crate) mod load;
pub(crate) mod timeline;

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

pub(crate) use context::{NamespaceContext, ServerContext};
pub(crate) use coordinator::{Coordinator, Ownership, Standalone};
pub(crate) use directory::Directory;
use fuseboard_core::Time;
pub(crate) use live::NamespaceState;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};
use tonic::Status;

use crate::policies::Published;
use crate::request::task_failure;
use crate::store::records;
use crate::store::revisions::Log;
use crate::{StoreError, registry};

/// The longest that the ticker sleeps, which is how soon agents hear of a change in load.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The sole right to write a namespace's records.
pub(crate) type WriteGuard = OwnedMutexGuard<Log>;

pub(crate) struct Namespace {
    pub(crate) name: Arc<str>,
    pub(crate) context: Arc<NamespaceContext>,
    /// The same, under the name that `cluster` uses.
    pub(crate) host: Arc<NamespaceContext>,
    state: Mutex<NamespaceState>,
    log: Arc<tokio::sync::Mutex<Log>>,
    /// Held for the whole of a restore.
    pub(crate) restoring: tokio::sync::Mutex<()>,
    /// Tells the ticker that something is due before it meant to wake.
    sooner: Arc<Notify>,
}

impl Namespace {
    fn start(context: &Arc<NamespaceContext>, log: Log, state: NamespaceState) -> Arc<Self> {
        let namespace = Arc::new(Self {
            name: Arc::clone(&state.name),
            context: Arc::clone(context),
            host: Arc::clone(context),
            state: Mutex::new(state),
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
        Arc::clone(&self.state.lock().published)
    }

    /// Whether forgetting it would lose nothing.
    fn is_vacant(&self) -> bool {
        self.state.lock().is_vacant()
    }

    /// Whether it is more than a name that some request has looked at.
    fn is_in_use(&self) -> bool {
        let state = self.state.lock();
        self.context.store.is_listed() || !state.is_vacant() || !state.agents.is_empty()
    }

    pub(crate) async fn lock_writes(&self) -> WriteGuard {
        Arc::clone(&self.log).lock_owned().await
    }

    /// Looks at or changes the state, then tells agents, watchers and the store what is new.
    pub(crate) fn with_state<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut NamespaceState, Time) -> T,
    ) -> T {
        let mut state = self.state.lock();
        let now = self.context.clock.now();
        let result = change(&mut state, now);
        state.propagate(None);
        let mut wakers = state.agents.take_wakers();
        wakers.extend(state.woken_feeds());
        let due = state.next_tick();
        if due < state.ticks_at {
            state.ticks_at = due;
            self.sooner.notify_one();
        }
        let behind = !state.unsaved.is_empty()
            || !state.events.is_saved()
            || !state.registry.unsaved().is_empty();
        let save = behind && !std::mem::replace(&mut state.saving, true);
        drop(state);

        wakers.into_iter().for_each(Waker::wake);
        if save {
            self.context.writes.spawn(Arc::clone(self).save_behind());
        }
        result
    }

    /// Runs a write in its turn, and to its end even if the client hangs up. Stopped halfway, it
    /// could leave on disk what memory lacks.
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
            let mut state = self.state.lock();
            state.saving = false;
            let keys = std::mem::take(state.registry.unsaved()).into_iter();
            let instances: Vec<_> =
                keys.map(|key| (state.registry.known(&key).cloned(), key)).collect();
            (std::mem::take(&mut state.unsaved), state.events.unsaved(), instances)
        };
        let mut ops = Vec::new();
        for (name, record) in &unsaved {
            ops.push(records::set(name, record.as_ref()));
        }
        ops.extend(events);
        for (instance, key) in &instances {
            ops.push(registry::stored::set(key, instance.as_deref(), self.context.clock));
        }
        let saved = self.context.store().write_all(ops).await;
        let mut state = self.state.lock();
        if saved.is_ok() {
            state.events.saved(stored);
        } else {
            let newer = std::mem::replace(&mut state.unsaved, unsaved);
            state.unsaved.extend(newer);
            state.registry.unsaved().extend(instances.into_iter().map(|(_, key)| key));
        }
        saved
    }

    async fn save_behind(self: Arc<Self>) {
        let guard = self.lock_writes().await;
        if let Err(error) = self.save_states(&guard).await {
            tracing::error!(namespace = &*self.name, %error, "breaker states and registrations are not stored");
            // Or every report would try again. The ticker's next step after the pause does.
            self.state.lock().saving = true;
            drop(guard);
            self.context.stopping.run_until_cancelled(tokio::time::sleep(5 * LONGEST_SLEEP)).await;
            self.state.lock().saving = false;
        }
    }
}

async fn tick(namespace: Weak<Namespace>, sooner: Arc<Notify>) {
    while let Some(namespace) = namespace.upgrade() {
        let wait = namespace.with_state(|state, now| {
            state.tick(now);
            state.refusing.expire(now);
            state.agents.follow_load(namespace.context.server.agent_streams.taken());
            state.agents.follow_servers(&namespace.context.server.servers.borrow());
            state.ticks_at = state.next_tick().min(now + LONGEST_SLEEP);
            state.ticks_at.since(now)
        });
        drop(namespace);
        tokio::select! {
            () = tokio::time::sleep(wait) => {}
            () = sooner.notified() => {}
        }
    }
}
