//! The link to the server: one stream at a time, for as long as the agent lives.
//!
//! Nothing here can hold up a call. Whatever goes wrong, the stream ends, the guards keep what they
//! have, and the link tries again.

mod cache;
mod inbox;
mod outbox;
mod registrar;
mod servers;
mod stream;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use cache::{Cache, Location as CacheLocation};
use fuseboard_core::Time;
use fuseboard_core::link::{Backoff, REPORT_TICK, Session};
use fuseboard_core::policy::keys;
use fuseboard_proto::v1;
pub(crate) use servers::Servers;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::registrar::Registrar;
use crate::registry::Directory;
use crate::table::Table;

/// How long each step of saying goodbye may take: the last report, and the last cache write.
const FAREWELL: Duration = Duration::from_secs(1);

/// How long a new agent waits for the server's lists of instances before it uses its cached ones.
const FIRST_LIST_WAIT: Duration = Duration::from_millis(500);

/// The most warnings that one outage is worth.
const MAX_COMPLAINTS: usize = 16;

/// The link's end of an [`Agent`](crate::Agent).
pub(crate) struct Remote {
    pub(crate) table: Arc<Table>,
    pub(crate) directory: Arc<Directory>,
    pub(crate) stopping: watch::Receiver<bool>,
    pub(crate) ready: watch::Sender<bool>,
}

impl Remote {
    /// Resolves at a shutdown, or once the agent and all its guards are dropped.
    fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let (mut stopping, table) = (self.stopping.clone(), Arc::clone(&self.table));
        async move {
            if stopping.wait_for(|&stop| stop).await.is_err() {
                while table.is_in_use() {
                    sleep(REPORT_TICK).await;
                }
            }
        }
    }
}

pub(crate) struct Link {
    remote: Remote,
    hello: v1::Hello,
    cache: Option<Cache>,
    registrar: Registrar,
    servers: Servers,
    session: Session,
}

impl Link {
    pub(crate) fn new(
        remote: Remote,
        namespace: String,
        instance: String,
        cache: Option<(Cache, Session)>,
        servers: Servers,
    ) -> Self {
        let (cache, session) = cache.unzip();
        let session = session.unwrap_or_default();
        let hello = v1::Hello {
            namespace,
            service: remote.table.service().to_owned(),
            instance,
            process_id: fastrand::u64(..),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            capabilities: keys::capabilities(),
            ..Default::default()
        };
        let registrar = Registrar::new(Arc::clone(&remote.directory), session.held());
        Self { remote, hello, cache, registrar, servers, session }
    }

    pub(crate) async fn run(self) {
        #[cfg(feature = "metrics")]
        let figures = crate::figures::publish(Arc::clone(&self.remote.table));
        #[cfg(not(feature = "metrics"))]
        let figures = std::future::pending();
        let (table, directory) =
            (Arc::clone(&self.remote.table), Arc::clone(&self.remote.directory));
        let beside = async {
            sleep(FIRST_LIST_WAIT).await;
            directory.set_offline(!table.signals().is_connected());
            figures.await
        };
        tokio::select! {
            () = self.stay_connected() => {}
            () = beside => {}
        }
    }

    async fn stay_connected(mut self) {
        let mut backoff = Backoff::new(fastrand::u64(..));
        let mut complaints = Vec::new();
        while let Some(server) = self.servers.next() {
            let began = Instant::now();
            let ended = self.stream(&server).await;
            let was_connected = self.remote.table.signals().set_connected(false);
            if let Some(cache) = &mut self.cache {
                cache.save_if_due(&self.remote, &self.session, Time::NEVER);
            }
            let Err(why) = ended else { break };
            self.remote.directory.set_offline(true);
            if was_connected {
                self.servers.lost(&server);
                complaints.clear();
            }
            // Each cause is worth one warning, not one for each attempt.
            if complaints.len() < MAX_COMPLAINTS && !complaints.contains(&why) {
                tracing::warn!(%server, "no stream to the Fuseboard server; guards decide alone: {why}");
                complaints.push(why);
            }
            self.remote.table.settle();
            let lasted = if was_connected { began.elapsed() } else { Duration::ZERO };
            tokio::select! {
                () = sleep(backoff.next(lasted)) => {}
                () = self.remote.stopped() => break,
            }
        }
        if let Some(cache) = self.cache.take() {
            let _ = tokio::time::timeout(FAREWELL, cache.close()).await;
        }
    }
}
