//! A namespace at run time: its fleet, agents and watchers under one lock, and its writes in turn.
//!
//! The lock is never held across I/O. Every change goes through [`Namespace::step`], which passes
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
pub(crate) type Turn = OwnedMutexGuard<Log>;

pub(crate) struct Namespace {
    pub(crate) name: Arc<str>,
    pub(crate) host: Arc<NamespaceContext>,
    live: Mutex<NamespaceState>,
    log: Arc<tokio::sync::Mutex<Log>>,
    /// Held for the whole of a restore.
    pub(crate) restoring: tokio::sync::Mutex<()>,
    /// Tells the ticker that something is due before it meant to wake.
    sooner: Arc<Notify>,
}

impl Namespace {
    fn start(host: &Arc<NamespaceContext>, log: Log, live: NamespaceState) -> Arc<Self> {
        let namespace = Arc::new(Self {
            name: Arc::clone(&live.name),
            host: Arc::clone(host),
            live: Mutex::new(live),
            log: Arc::new(log.into()),
            restoring: Default::default(),
            sooner: Arc::default(),
        });
        let ticker = tick(Arc::downgrade(&namespace), Arc::clone(&namespace.sooner));
        tokio::spawn(host.stopping.child_token().run_until_cancelled_owned(ticker));
        namespace
    }

    /// The latest revision.
    pub(crate) fn published(&self) -> Arc<Published> {
        Arc::clone(&self.live.lock().published)
    }

    /// Whether forgetting it would lose nothing.
    fn is_vacant(&self) -> bool {
        self.live.lock().is_vacant()
    }

    /// Whether it is more than a name that some request has looked at.
    fn is_in_use(&self) -> bool {
        let live = self.live.lock();
        self.host.shelf.is_listed() || !live.is_vacant() || !live.roster.is_empty()
    }

    pub(crate) async fn turn(&self) -> Turn {
        Arc::clone(&self.log).lock_owned().await
    }

    /// Looks at or changes the live state, then tells agents, watchers and the store what is new.
    pub(crate) fn step<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut NamespaceState, Time) -> T,
    ) -> T {
        let mut live = self.live.lock();
        let now = self.host.clock.now();
        let result = change(&mut live, now);
        live.settle(None);
        let mut wakers = live.roster.take_wakers();
        wakers.extend(live.woken_feeds());
        let due = live.next_tick();
        if due < live.ticks_at {
            live.ticks_at = due;
            self.sooner.notify_one();
        }
        let behind = !live.unsaved.is_empty()
            || !live.events.is_saved()
            || !live.registry.unsaved().is_empty();
        let save = behind && !std::mem::replace(&mut live.saving, true);
        drop(live);

        wakers.into_iter().for_each(Waker::wake);
        if save {
            self.host.writes.spawn(Arc::clone(self).save_behind());
        }
        result
    }

    /// Runs a write in its turn, and to its end even if the client hangs up. Stopped halfway, it
    /// could leave on disk what memory lacks.
    pub(crate) async fn write<T, F>(
        self: Arc<Self>,
        write: impl FnOnce(Arc<Self>, Turn) -> F,
    ) -> Result<T, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let turn = self.turn().await;
        let writes = self.host.writes.clone();
        writes.spawn(write(self, turn)).await.map_err(task_failure)?
    }

    /// Stores which breakers have opened or closed, the events so far, and the changed instances.
    pub(crate) async fn save_states(&self, _: &Turn) -> Result<(), StoreError> {
        let (unsaved, (events, stored), instances) = {
            let mut live = self.live.lock();
            live.saving = false;
            let keys = std::mem::take(live.registry.unsaved()).into_iter();
            let instances: Vec<_> =
                keys.map(|key| (live.registry.known(&key).cloned(), key)).collect();
            (std::mem::take(&mut live.unsaved), live.events.unsaved(), instances)
        };
        let mut ops = Vec::new();
        for (name, record) in &unsaved {
            ops.push(records::set(name, record.as_ref()));
        }
        ops.extend(events);
        for (instance, key) in &instances {
            ops.push(registry::stored::set(key, instance.as_deref(), self.host.clock));
        }
        let saved = self.host.store().write_all(ops).await;
        let mut live = self.live.lock();
        if saved.is_ok() {
            live.events.saved(stored);
        } else {
            let newer = std::mem::replace(&mut live.unsaved, unsaved);
            live.unsaved.extend(newer);
            live.registry.unsaved().extend(instances.into_iter().map(|(_, key)| key));
        }
        saved
    }

    async fn save_behind(self: Arc<Self>) {
        let turn = self.turn().await;
        if let Err(error) = self.save_states(&turn).await {
            tracing::error!(namespace = &*self.name, %error, "breaker states and registrations are not stored");
            // Or every report would try again. The ticker's next step after the pause does.
            self.live.lock().saving = true;
            drop(turn);
            self.host.stopping.run_until_cancelled(tokio::time::sleep(5 * LONGEST_SLEEP)).await;
            self.live.lock().saving = false;
        }
    }
}

async fn tick(namespace: Weak<Namespace>, sooner: Arc<Notify>) {
    while let Some(namespace) = namespace.upgrade() {
        let wait = namespace.step(|live, now| {
            live.tick(now);
            live.refusing.expire(now);
            live.roster.follow_load(namespace.host.common.seats.taken());
            live.roster.follow_servers(&namespace.host.common.servers.borrow());
            live.ticks_at = live.next_tick().min(now + LONGEST_SLEEP);
            live.ticks_at.since(now)
        });
        drop(namespace);
        tokio::select! {
            () = tokio::time::sleep(wait) => {}
            () = sooner.notified() => {}
        }
    }
}
