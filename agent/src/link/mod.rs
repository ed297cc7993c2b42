//! The link to the server: one stream at a time, for as long as the agent lives.
//!
//! Nothing here can hold up a call. Whatever goes wrong, the stream ends, the guards keep what they
//! have, and the link tries again.

mod cache;
mod inbox;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
mod outbox;
mod registrar;
mod servers;
mod stream;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cache::Cache;
pub(crate) use cache::Location as CacheLocation;
use fuseboard_core::Time;
use fuseboard_core::link::{Backoff, REPORT_TICK, RUNS_DRILLS, Session, TRIES_CANARIES};
use fuseboard_core::policy::keys;
use fuseboard_proto::v1;
use parking_lot::Mutex;
use registrar::Registrar;
pub(crate) use servers::Servers;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::directory::Directory;
use crate::error::ConnectionError;
use crate::guards::Guards;
use crate::runtime::{self, Restart};

/// How long each step of a shutdown may take: the last report, and the last cache write.
const SHUTDOWN_STEP: Duration = Duration::from_secs(1);
/// How long a new agent waits for the server's lists of instances before it uses its cached ones.
const FIRST_LIST_WAIT: Duration = Duration::from_millis(500);
/// The most warnings that one outage is worth.
const MAX_WARNINGS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkStatus {
    /// No snapshot has come yet.
    Connecting,
    Ready,
    /// The link has ended for good, or there never was one.
    Ended,
}

/// What an [`Agent`](crate::Agent) shares with its link.
pub(crate) struct AgentState {
    pub(crate) guards: Guards,
    pub(crate) directory: Directory,
    pub(crate) status: watch::Sender<LinkStatus>,
    /// Why the last stream ended, or could not be opened.
    pub(crate) last_error: Mutex<Option<ConnectionError>>,
    stopping: watch::Receiver<bool>,
    session: Mutex<Session>,
}

impl AgentState {
    pub(crate) fn new(
        guards: Guards,
        directory: Directory,
        stopping: watch::Receiver<bool>,
    ) -> Self {
        let status = watch::Sender::new(LinkStatus::Ended);
        Self {
            guards,
            directory,
            status,
            last_error: Mutex::default(),
            stopping,
            session: Mutex::default(),
        }
    }

    pub(crate) fn has_link(&self) -> bool {
        *self.status.borrow() != LinkStatus::Ended
    }

    /// Resolves at a shutdown, or once the agent and all its guards are dropped.
    async fn stopped(&self) {
        if self.stopping.clone().wait_for(|&stop| stop).await.is_err() {
            while self.guards.is_in_use() {
                sleep(REPORT_TICK).await;
            }
        }
    }
}

/// All that it takes to start a link, in this process or a forked one.
pub(crate) struct LinkConfig {
    pub(crate) agent: Arc<AgentState>,
    pub(crate) namespace: String,
    /// `None` stands for the host's name and the process id.
    pub(crate) instance: Option<String>,
    pub(crate) servers: Servers,
    pub(crate) cache_file: Option<PathBuf>,
}

impl LinkConfig {
    /// Puts the cache in force, and runs the link on `runtime` or else the background thread.
    pub(crate) fn start(self, runtime: Option<Handle>) -> io::Result<()> {
        self.cache_file.iter().for_each(|path| cache::load(path, &self.namespace, &self.agent));
        let config = Arc::new(self);
        runtime::restart_after_fork(Arc::downgrade(&config) as _);
        config.spawn(runtime)
    }

    fn spawn(self: Arc<Self>, runtime: Option<Handle>) -> io::Result<()> {
        let runtime = runtime.map_or_else(runtime::running_or_start, |own| Ok(Arc::new(own)))?;
        // Forked siblings inherit one random generator, and differ only in their process ids.
        let pid = std::process::id();
        let process_id = fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(pid)).u64(..);
        let host = || format!("{}:{pid}", gethostname::gethostname().display());
        let hello = v1::Hello {
            namespace: self.namespace.clone(),
            service: self.agent.guards.service.clone(),
            instance: self.instance.clone().unwrap_or_else(host),
            zone: self.agent.directory.zone.clone().unwrap_or_default(),
            process_id,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            capabilities: [keys::capabilities(), vec![TRIES_CANARIES.into(), RUNS_DRILLS.into()]]
                .concat(),
            ..Default::default()
        };
        self.agent.status.send_replace(LinkStatus::Connecting);
        let link = Link {
            agent: Arc::clone(&self.agent),
            hello,
            cache: self.cache_file.clone().map(|path| Cache::new(path, &self.namespace, &runtime)),
            registrar: Registrar::new(self.agent.session.lock().held()),
            servers: self.servers.clone(),
            _held: (Arc::clone(&self), Arc::clone(&runtime)),
        };
        runtime.spawn(runtime::between_forks(link.run()));
        Ok(())
    }
}

impl Restart for AgentState {
    fn restart(self: Arc<Self>) {
        let now = self.guards.now();
        self.guards.set.read().iter().for_each(|guard| (**guard).as_ref().forget_attempts(now));
    }
}

impl Restart for LinkConfig {
    /// The child keeps its parent's policies, forces and lists. Shares and registrations stay the parent's.
    fn restart(self: Arc<Self>) {
        let agent = Arc::clone(&self.agent);
        let AgentState { guards, directory, status, .. } = &*agent;
        if agent.has_link() {
            guards.notifier.set_connected(false);
            guards.set.read().reset_shares(guards.now());
            directory.own.lock().clear();
            // The parent's link still counts as waiting, and would take the next notification.
            guards.notifier.report_soon.notify_waiters();
            directory.changed.notify_waiters();
            if self.spawn(None).is_err() {
                status.send_replace(LinkStatus::Ended);
            }
        }
    }
}

struct Link {
    agent: Arc<AgentState>,
    hello: v1::Hello,
    cache: Option<Cache>,
    registrar: Registrar,
    servers: Servers,
    /// While the link lives, a fork restarts it and its thread runs.
    _held: (Arc<LinkConfig>, runtime::Background),
}

impl Drop for Link {
    fn drop(&mut self) {
        self.agent.status.send_replace(LinkStatus::Ended);
    }
}

impl Link {
    async fn run(self) {
        let agent = Arc::clone(&self.agent);
        let beside = async {
            sleep(FIRST_LIST_WAIT).await;
            agent.directory.set_offline(!agent.guards.notifier.is_connected());
            #[cfg(feature = "metrics")]
            metrics::publish(&agent.guards).await;
            std::future::pending().await
        };
        tokio::select! {
            () = self.stay_connected() => {}
            () = beside => {}
        }
    }

    async fn stay_connected(mut self) {
        let mut backoff = Backoff::new(self.hello.process_id);
        let mut warnings = Vec::new();
        while let Some(server) = self.servers.next() {
            let began = Instant::now();
            let ended = self.stream(&server).await;
            let was_connected = self.agent.guards.notifier.set_connected(false);
            // Without a stream, nobody could take a harmful change back.
            let _ = self.agent.guards.set_canary(None);
            if let Some(cache) = &mut self.cache {
                cache.save_if_due(&self.agent, Time::NEVER);
            }
            let Err(why) = ended else { break };
            *self.agent.last_error.lock() = Some(ConnectionError(format!("{server}: {why}")));
            self.agent.directory.set_offline(true);
            if was_connected {
                self.servers.lost(&server);
                warnings.clear();
            }
            // Each cause is worth one warning, not one for each attempt.
            if warnings.len() < MAX_WARNINGS && !warnings.contains(&why) {
                tracing::warn!(%server, "no stream to the Fuseboard server; guards decide alone: {why}");
                warnings.push(why);
            }
            self.agent.guards.expect_no_policies();
            let lasted = if was_connected { began.elapsed() } else { Duration::ZERO };
            tokio::select! {
                () = sleep(backoff.next(lasted)) => {}
                () = self.agent.stopped() => break,
            }
        }
        if let Some(cache) = self.cache.take() {
            let _ = tokio::time::timeout(SHUTDOWN_STEP, cache.close()).await;
        }
    }
}
