//! A server's membership of its cluster: one etcd lease at a time, and the tasks that run under it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::failure::JoinError;
use super::view::{DEBOUNCE, SERVER};
use super::{Cluster, RETRY_INTERVAL, compaction};
use crate::namespace::{Coordinator, Directory};

/// How often the lease is renewed. This also finds a member that has failed, and so moves the watch.
const RENEW_EVERY: Duration = Duration::from_millis(250);
/// How often the log repeats why this server is not in the cluster.
const REMIND_EVERY: Duration = Duration::from_secs(30);
/// How often namespaces without an owner are looked for, if the owners have not changed. That read
/// also finds a member that renews leases but has stopped applying changes.
const ADOPT_EVERY: Duration = Duration::from_secs(5);
/// How long the owners must be unchanged before one namespace moves to even the load.
const REBALANCE_DELAY: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(super) struct Session {
    pub(super) lease: i64,
    /// Ends every ownership under this lease.
    pub(super) ends: CancellationToken,
    ttl: Duration,
    granted_at: Instant,
}

impl Cluster {
    pub(super) async fn begin_session(&self) -> Result<Session, JoinError> {
        self.meta().await?;
        // Even without a lease, this server forwards to those that have one.
        self.refresh().await?;
        let (lease, granted_at) = self.client.grant(self.lease).await?;
        // A restarted server takes the key over from its earlier self.
        let key = format!("{SERVER}{}", self.url);
        let seen = self.client.get(&key).await?.map_or(0, |found| found.mod_revision);
        let listed = self.client.write_if((&key, seen), vec![self.client.put(&key, "", lease.id)]);
        listed.await?.ok_or_else(|| JoinError::Temporary(format!("{} joined twice", self.url)))?;
        self.refresh().await?;
        let (ends, ttl) = (self.server.stopping.child_token(), lease.ttl.unsigned_abs());
        let session = Session { lease: lease.id, ends, ttl: Duration::from_secs(ttl), granted_at };
        self.session.send_modify(|current| *current = Ok(session.clone()));
        Ok(session)
    }

    /// Keeps a session going, and begins another whenever it is lost.
    pub(super) async fn run_sessions(
        &self,
        directory: &Arc<Directory>,
        mut first: Option<Session>,
    ) {
        loop {
            let session = match first.take() {
                Some(session) => session,
                None => self.wait_for_session().await,
            };
            let why = tokio::select! {
                biased;
                why = self.keep_alive(&session) => why,
                never = self.watch_view() => never,
                why = self.adopt_namespaces(directory, &session) => why,
            };
            session.ends.cancel();
            tracing::error!(why, "the lease in etcd is lost, and this server's namespaces with it");
            self.session.send_modify(|session| *session = Err(why));
            self.client.revoke(session.lease).await;
        }
    }

    async fn wait_for_session(&self) -> Session {
        let mut remind_at = Instant::now() + REMIND_EVERY;
        let mut was_permanent = false;
        loop {
            let error = match self.begin_session().await {
                Ok(session) => {
                    tracing::info!("joined the cluster");
                    return session;
                }
                Err(error) => error,
            };
            let (why, permanent) = (error.to_string(), matches!(error, JoinError::Permanent(_)));
            if permanent != was_permanent || remind_at <= Instant::now() {
                (remind_at, was_permanent) = (Instant::now() + REMIND_EVERY, permanent);
                if permanent {
                    tracing::error!(why, "cannot join the cluster");
                } else {
                    tracing::warn!(why, "waiting for etcd");
                }
            }
            self.session.send_modify(|session| *session = Err(why));
            // A login, or a refusal for lack of space, costs etcd more than a read.
            let costly = permanent || self.client.quota_error().is_some();
            sleep(if costly { compaction::TICK } else { RETRY_INTERVAL }).await;
        }
    }

    /// Returns once the lease may have ended. It counts from when each renewal was sent, so this
    /// server lets go before etcd lets another take over.
    async fn keep_alive(&self, session: &Session) -> String {
        let mut renewed_at = session.granted_at;
        let mut why = None;
        loop {
            let renewal = async {
                sleep(RENEW_EVERY).await;
                (Instant::now(), self.client.renew(session.lease, session.ttl / 3).await)
            };
            match timeout_at(renewed_at + session.ttl, renewal).await {
                Ok((sent, Ok(lease))) if lease.ttl > 0 => (renewed_at, why) = (sent, None),
                Ok((_, Err(failure))) => why = Some(failure.why),
                _ => return why.unwrap_or_else(|| "its lease in etcd ran out".to_owned()),
            }
        }
    }

    /// Takes the namespaces that fall to this server, and evens the load.
    /// Returns if this server is no longer listed.
    async fn adopt_namespaces(&self, directory: &Arc<Directory>, session: &Session) -> String {
        let mut view = self.view.subscribe();
        let (mut changed_at, mut retried_at) = (Instant::now(), Instant::now());
        // A failed load changes the view twice, and must not trigger its own retry at once.
        let mut tried = BTreeSet::new();
        loop {
            if view.borrow_and_update().has_changed() {
                match view.borrow().servers.get(&self.url) {
                    Some(&lease) if lease == session.lease => {}
                    Some(_) => {
                        tracing::error!(url = self.url, "another server advertises this URL")
                    }
                    None => return "etcd no longer lists this server".to_owned(),
                }
                changed_at = Instant::now();
            }
            // At the quota nobody could claim a namespace.
            let may_claim = self.client.quota_error().is_none();
            let Some(mut names) = (if may_claim { self.namespaces().await.ok() } else { None })
            else {
                sleep(RETRY_INTERVAL).await;
                continue;
            };
            if retried_at.elapsed() >= ADOPT_EVERY {
                (retried_at, tried) = (Instant::now(), BTreeSet::new());
            }
            // Nobody may ask for a namespace, and yet its alerts must go out.
            names.extend(view.borrow().owners.keys().cloned());
            names.retain(|name| view.borrow().assignee(name) == Some(&self.url));
            let wanted: BTreeSet<_> =
                names.into_iter().filter(|name| directory.find(name).is_none()).collect();
            wanted.difference(&tried).for_each(|name| directory.begin_to_open(name));
            tried = wanted;
            if changed_at.elapsed() > REBALANCE_DELAY {
                changed_at = Instant::now();
                let leaving = view.borrow().handover(&self.url);
                if let Some(namespace) = leaving.and_then(|name| directory.find(&name)) {
                    tracing::info!(namespace = &*namespace.name, "handing over, to even the load");
                    namespace.context.stopping.cancel();
                }
            }
            let until_retry = ADOPT_EVERY.saturating_sub(retried_at.elapsed());
            let _ = timeout(until_retry, view.clone().changed()).await;
            sleep(DEBOUNCE).await;
        }
    }
}
