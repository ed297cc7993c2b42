//! The sidecar: the agent's HTTP and gRPC layers, between a port and an upstream.
//!
//! The layers make every decision, and the agent's pool keeps the connections. This module only
//! carries messages to them and back.

mod admin;
mod body;
mod call;
mod forward;
mod headers;
mod linger;
mod listener;
mod origin;
mod route;
mod upload;
mod upstream;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fuseboard_agent::Agent;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::admin::Metrics;
use self::forward::Forwarder;
use self::listener::{Listener, Port};
pub use self::origin::Origin;
pub use self::route::{Pem, Route};

/// Long enough for a live server's policies to cover the first call, and short without a server.
const SNAPSHOT_WAIT: Duration = Duration::from_secs(1);
/// A service that has made no call for this long has finished its own draining.
const QUIET: Duration = Duration::from_secs(5);
const QUIET_POLL: Duration = Duration::from_millis(100);
/// The default of [`Settings::max_calls`].
pub const MAX_CALLS: usize = 4_096;

/// What holds for every route.
#[derive(Clone, Copy)]
pub struct Settings {
    /// The most calls under way on one route.
    pub max_calls: usize,
    /// Whether each call gets a line in the log, under the target `access`.
    pub access_log: bool,
    /// How long calls may go on once their port has closed.
    pub drain: Duration,
    /// Whether the agent has policies of its own, and so is ready without the server's.
    pub has_defaults: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { max_calls: MAX_CALLS, access_log: false, drain: Duration::ZERO, has_defaults: false }
    }
}

/// What the routes share.
struct Shared {
    agent: Agent,
    settings: Settings,
    /// The ports and the upgraded connections.
    tasks: TaskTracker,
    draining: CancellationToken,
}

/// Routes that are being served, until it is stopped or dropped.
pub struct Proxy {
    shared: Arc<Shared>,
    listeners: Vec<Listener>,
}

impl Proxy {
    /// Opens the routes' ports, waits briefly for the server's policies, and serves.
    pub async fn start(
        agent: &Agent,
        routes: &[Route],
        settings: Settings,
    ) -> anyhow::Result<Self> {
        let (tasks, draining) = Default::default();
        let shared = Arc::new(Shared { agent: agent.clone(), settings, tasks, draining });
        let mut proxy = Self { shared, listeners: Vec::new() };
        let changes = proxy.prepare(routes)?;
        if timeout(SNAPSHOT_WAIT, agent.ready()).await.is_err() {
            let why = agent.connection_error().map(tracing::field::display);
            match agent.revision() {
                Some(revision) => tracing::warn!(why, revision, "serving with the cached policies"),
                None => {
                    tracing::warn!(why, "serving without the server's policies until they arrive")
                }
            }
        }
        proxy.commit(changes);
        Ok(proxy)
    }

    /// Where each route listens, in order.
    pub fn addrs(&self) -> Vec<SocketAddr> {
        self.listeners.iter().map(Listener::addr).collect()
    }

    /// Serves these routes from now on, or after an error the same as before. A call that is under
    /// way ends on the route that it began on.
    pub fn set_routes(&mut self, routes: &[Route]) -> anyhow::Result<()> {
        self.prepare(routes).map(|changes| self.commit(changes))
    }

    /// Does all that can fail.
    fn prepare(&self, routes: &[Route]) -> anyhow::Result<Vec<Change>> {
        let mut unmatched: Vec<_> = self.listeners.iter().collect();
        let change = |route: &Route| {
            let at = unmatched.iter().position(|it| it.route().has_same_port(route));
            let forwarder = || Forwarder::new(&self.shared, route.clone());
            Ok(match at.map(|at| unmatched.remove(at)) {
                Some(old) if old.route() == *route => Change::Keep(old.addr(), None),
                Some(old) => {
                    route.check_not_at(old.addr())?;
                    Change::Keep(old.addr(), Some(forwarder()?))
                }
                None => Change::Open(Port::bind(route)?, forwarder()?),
            })
        };
        routes.iter().map(change).collect()
    }

    fn commit(&mut self, changes: Vec<Change>) {
        let mut old = std::mem::take(&mut self.listeners);
        for change in changes {
            match change {
                Change::Open(port, forwarder) => {
                    self.listeners.push(port.serve(&self.shared, forwarder))
                }
                Change::Keep(addr, forwarder) => {
                    self.listeners.extend(old.extract_if(.., |it| it.addr() == addr));
                    if let (Some(listener), Some(forwarder)) = (self.listeners.last(), forwarder) {
                        listener.forward_by(forwarder);
                    }
                }
            }
        }
    }

    /// Serves `/healthz`, `/readyz` and `/metrics` for as long as the process lives.
    pub fn serve_admin(&self, addr: SocketAddr, metrics: Metrics) -> anyhow::Result<SocketAddr> {
        admin::serve(Arc::clone(&self.shared), addr, metrics)
    }

    /// Goes on serving until no call has run for a while, since the service beside it may be draining.
    pub async fn until_unused(&self) {
        self.shared.draining.cancel();
        let mut used_at = Instant::now();
        while used_at.elapsed() < QUIET {
            sleep(QUIET_POLL).await;
            if self.listeners.iter().filter(|it| it.take_used()).count() > 0 {
                used_at = Instant::now();
            }
        }
    }

    /// Closes the ports, and waits until the calls under way have ended.
    pub async fn stop(self) {
        self.shared.draining.cancel();
        drop(self.listeners);
        self.shared.tasks.close();
        self.shared.tasks.wait().await;
    }
}

enum Change {
    /// A port stays open, with a new forwarder if its route has changed.
    Keep(SocketAddr, Option<Forwarder>),
    Open(Port, Forwarder),
}
