//! The sidecar: the agent's HTTP and gRPC layers, between a port and an upstream.
//!
//! The layers make every decision. This module only carries messages to them and back.

mod forward;
mod headers;
mod origin;
mod upstream;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use fuseboard_agent::Agent;
use futures_util::future::join_all;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::forward::Forwarder;
pub use self::origin::Origin;
use crate::transport::{self, Timeouts};

/// Long enough for a live server's policies to cover the first call, and short without a server.
const SNAPSHOT_WAIT: Duration = Duration::from_secs(1);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE_TIMEOUT: Duration = Duration::from_mins(10);

/// One dependency, and the address that stands for it.
pub struct Route {
    pub listen: SocketAddr,
    pub to: Origin,
    pub resource: String,
    pub per_method: bool,
    /// CA certificates to trust beside the system's.
    pub upstream_ca: Option<PathBuf>,
    /// Whether plain HTTP goes over HTTP/2 without negotiation, as gRPC always does.
    pub upstream_http2: bool,
}

/// Routes whose ports are open.
pub struct Proxy(Vec<Listener>);

impl Proxy {
    /// Opens the routes' ports, and waits briefly for the server's policies.
    pub async fn start(agent: &Agent, routes: &[Route]) -> anyhow::Result<Self> {
        let listeners = routes.iter().map(|route| Listener::bind(agent, route));
        let listeners = listeners.collect::<anyhow::Result<_>>()?;
        if timeout(SNAPSHOT_WAIT, agent.ready()).await.is_err() {
            tracing::warn!("serving without the server's policies until they arrive");
        }
        Ok(Self(listeners))
    }

    /// Where each route listens, in order.
    pub fn addrs(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().map(|listener| listener.addr)
    }

    /// Serves until `stop` resolves, then gives the calls in flight `grace` to finish.
    pub async fn serve(self, grace: Duration, stop: impl Future<Output = ()>) {
        let stopping = CancellationToken::new();
        let serving = join_all(self.0.into_iter().map(|it| it.serve(grace, &stopping)));
        tokio::join!(serving, async {
            stop.await;
            tracing::info!("draining");
            stopping.cancel();
        });
    }
}

struct Listener {
    listener: TcpListener,
    forwarder: Arc<Forwarder>,
    addr: SocketAddr,
}

impl Listener {
    fn bind(agent: &Agent, route: &Route) -> anyhow::Result<Self> {
        let forwarder = Arc::new(Forwarder::new(agent, route)?);
        let listener = transport::bind(route.listen)
            .with_context(|| format!("cannot listen on {}", route.listen))?;
        let addr = listener.local_addr()?;
        ensure!(!route.to.is_at(addr), "{} is the proxy's own address", route.to);
        tracing::info!(%addr, to = %route.to, resource = ?route.resource, "forwarding");
        Ok(Self { listener, forwarder, addr })
    }

    async fn serve(self, grace: Duration, stopping: &CancellationToken) {
        let Self { listener, forwarder, .. } = self;
        let service = tower::service_fn(move |request| {
            let forwarder = Arc::clone(&forwarder);
            async move { Ok(forwarder.forward(request).await) }
        });
        let timeouts = Timeouts {
            keepalive_interval: KEEPALIVE_INTERVAL,
            keepalive_timeout: KEEPALIVE_TIMEOUT,
            idle: IDLE_TIMEOUT,
            grace,
        };
        transport::serve(transport::connections(listener), || None, service, timeouts, stopping)
            .await;
    }
}
