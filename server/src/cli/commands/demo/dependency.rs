//! The service that a demo fleet calls: real HTTP on loopback, with a switch that breaks it.
//!
//! It keeps its own count of failed calls, so the result does not depend on the agents' reports.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use axum::body::Body;
use axum::extract::State;
use http::{StatusCode, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub(super) struct Dependency {
    pub(super) health: Arc<Health>,
    pub(super) url: Uri,
    /// One pool for the whole fleet keeps the demo's open files few.
    client: Client<HttpConnector, Body>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

#[derive(Default)]
pub(super) struct Health {
    pub(super) down: AtomicBool,
    pub(super) served: AtomicU64,
    pub(super) failed: AtomicU64,
}

async fn respond(State(health): State<Arc<Health>>) -> StatusCode {
    let (counter, status) = match health.down.load(Relaxed) {
        true => (&health.failed, StatusCode::SERVICE_UNAVAILABLE),
        false => (&health.served, StatusCode::OK),
    };
    counter.fetch_add(1, Relaxed);
    status
}

impl Dependency {
    pub(super) async fn start() -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}/", listener.local_addr()?).parse()?;
        let health = Arc::new(Health::default());
        let app = axum::Router::new().fallback(respond).with_state(Arc::clone(&health));
        let server = tokio::spawn(axum::serve(listener, app).into_future());
        let client = Client::builder(TokioExecutor::new()).build_http();
        Ok(Self { health, url, client, _server: AbortOnDropHandle::new(server) })
    }

    pub(super) async fn call(&self) -> anyhow::Result<StatusCode> {
        Ok(self.client.get(self.url.clone()).await?.status())
    }
}
