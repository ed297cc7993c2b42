//! A namespace at run time: its state under one lock, and its writes to the store, one at a time.
//!
//! The lock is never held across I/O. Every change goes through [`Namespace::with_state`], which
//! propagates its effects before it unlocks, so agents and watchers all see the same order.

mod context;
mod coordinator;
mod directory;
mod rollout;
mod state;
mod status;

use std::mem::take;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, SystemTime};

pub(crate) use context::{NamespaceContext, ServerContext};
pub(crate) use coordinator::{Coordinator, Ownership, Standalone};
pub(crate) use directory::Directory;
use fuseboard_core::Time;
use fuseboard_core::link::Timeline;
use fuseboard_proto::v1::rollout::Phase;
use fuseboard_proto::v1::{RevisionInfo, Rollout};
use parking_lot::Mutex;
pub(crate) use state::{NamespaceState, notices};
pub(crate) use status::below;
use tokio::sync::{Notify, OwnedMutexGuard};
use tonic::Status;

use crate::policies::{self, Published};
use crate::request::{Author, store_failure, task_failure};
use crate::store::revisions::{Log, Retention};
use crate::store::{records, stored};
use crate::{StoreError, registry, rollouts};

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
            || !state.rollouts.unsaved.is_empty()
            || !state.policies.drills.unsaved.is_empty()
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

    /// Stores a revision, puts it into effect, and trims the history. `also` is done as it takes effect.
    pub(crate) async fn publish(
        self: &Arc<Self>,
        log: &mut WriteGuard,
        next: Arc<Published>,
        about: RevisionInfo,
        timeline: Timeline,
        also: impl FnOnce(&mut NamespaceState, Time),
    ) -> Result<(), Status> {
        let about = RevisionInfo {
            revision: next.revision.number(),
            at: Some(SystemTime::now().into()),
            ..about
        };
        let (store, record) = (self.context.store(), policies::timeline_record(&timeline));
        log.append(store, policies::revision_record(about.clone()), next.content(), [record])
            .await
            .map_err(store_failure)?;
        self.with_state(|state, now| {
            state.policies.timeline = timeline;
            state.events.add_revision(about.clone());
            state.publish(next, now);
            also(state, now);
        });
        let (namespace, RevisionInfo { revision, who, message, .. }) = (&*self.name, about);
        tracing::info!(namespace, revision, who, why = message, "policies changed");
        if let Err(error) = log.trim(store, Retention::DEFAULT).await {
            tracing::warn!(namespace, %error, "old revisions were not removed");
        }
        Ok(())
    }

    /// Makes a revision of the change of rollout `id`. `None` says that it no longer runs.
    pub(crate) async fn promote(
        self: Arc<Self>,
        id: u64,
        reason: String,
        author: Option<Author>,
    ) -> Result<Option<Rollout>, Status> {
        let write = self.write(move |namespace, mut log| async move {
            let begun = namespace.with_state(|state, now| {
                // It may have been held while this waited for the lock.
                state
                    .rollouts
                    .get(id)
                    .filter(|it| author.is_some() || it.phase() == Phase::Baking)?;
                let running = state.rollouts.running.as_mut().filter(|running| running.id == id)?;
                running.is_promoting = true;
                let next = Arc::clone(&running.candidate);
                Some((
                    next,
                    state.rollouts.moved_to(Phase::Promoted, reason, now)?,
                    state.policies.extended_timeline(),
                ))
            });
            let Some((next, rollout, timeline)) = begun else { return Ok(None) };
            let about = rollout.change.clone().unwrap_or_default();
            let end = |state: &mut NamespaceState, now| {
                state.move_rollout(rollout.clone(), author.as_ref(), now)
            };
            let published = namespace.publish(&mut log, next, about, timeline, end).await;
            namespace.with_state(|state, _| {
                state.rollouts.running.iter_mut().for_each(|it| it.is_promoting = false)
            });
            published.map(|()| Some(rollout))
        });
        write.await
    }

    /// Stores all that has changed in memory first: breakers, events, instances, and the ends of drills and rollouts.
    pub(crate) async fn save_states(&self, _: &WriteGuard) -> Result<(), StoreError> {
        let (unsaved, (events, stored), instances, drills, rollouts) = {
            let (state, schedule) = &mut *self.state.lock();
            schedule.saving = false;
            let keys = take(state.registry.table.unsaved()).into_iter();
            let instances: Vec<_> =
                keys.map(|key| (state.registry.table.known(&key).cloned(), key)).collect();
            let ids = take(&mut state.rollouts.unsaved).into_iter();
            let rollouts: Vec<_> = ids.map(|id| (id, state.rollouts.get(id).cloned())).collect();
            let (breakers, drills) =
                (take(&mut state.breakers.unsaved), take(&mut state.policies.drills.unsaved));
            (breakers, state.events.log.unsaved(), instances, drills, rollouts)
        };
        let mut ops: Vec<_> =
            rollouts.iter().flat_map(|(id, it)| rollouts::writes(*id, it.as_ref())).collect();
        ops.extend(drills.iter().map(|key| records::set::<stored::Drill>(key, None)));
        ops.extend(unsaved.iter().map(|(name, it)| records::set(name, it.as_ref())));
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
            state.policies.drills.unsaved.extend(drills);
            state.rollouts.unsaved.extend(rollouts.into_iter().map(|(id, _)| id));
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
        let promotion = namespace.with_state(|state, now| {
            state.tick(&namespace.name, now);
            state.step_rollout(now);
            let running = state.rollouts.running.as_mut()?;
            Some((running.id, running.promotion.take()?))
        });
        if let Some((id, reason)) = promotion {
            // If the store fails, the next step decides again.
            namespace.context.writes.spawn(Arc::clone(&namespace).promote(id, reason, None));
        }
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
