//! What a namespace runs on: its own ownership, and what all the namespaces of a server share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fuseboard_core::Time;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Ownership;
use crate::alerts::Outbox;
use crate::clock::Clock;
use crate::store::namespace_store::NamespaceStore;
use crate::store::stored::Meta;
use crate::stream_limit::StreamLimit;
use crate::{Options, Receiver, StoreError};

/// One for each server.
pub(crate) struct ServerContext {
    /// One for each agent's stream, from before its hello until its last byte.
    pub(crate) agent_streams: StreamLimit,
    /// The URLs of the cluster's servers, as last heard.
    pub(crate) servers: watch::Sender<Arc<[String]>>,
    pub(crate) stopping: CancellationToken,
    pub(super) self_preservation: Duration,
    pub(crate) receivers: watch::Sender<BTreeMap<String, Receiver>>,
}

impl ServerContext {
    pub(crate) fn new(options: &Options) -> Self {
        // An eighth of the connections is left for operators.
        let most =
            usize::try_from(crate::transport::max_connections() / 8 * 7).unwrap_or(usize::MAX);
        Self {
            agent_streams: StreamLimit::new(options.max_agents.min(most), "agents"),
            servers: watch::Sender::default(),
            stopping: CancellationToken::new(),
            self_preservation: options.self_preservation,
            receivers: watch::Sender::new(options.receivers.clone()),
        }
    }
}

/// One for each ownership of a namespace.
pub(crate) struct NamespaceContext {
    pub(crate) server: Arc<ServerContext>,
    pub(crate) store: Arc<NamespaceStore>,
    pub(crate) meta: Meta,
    pub(crate) clock: Clock,
    pub(crate) outbox: Arc<Outbox>,
    /// Writes under way, which the ownership's end waits for.
    pub(crate) writes: TaskTracker,
    /// The server is stopping, or the namespace is leaving it.
    pub(crate) stopping: CancellationToken,
    /// When agents began to come back. A namespace that had stored nothing has none to wait for.
    pub(super) restarted_at: Time,
}

impl NamespaceContext {
    pub(super) async fn new(
        server: Arc<ServerContext>,
        namespace: &str,
        Ownership { store, meta, ends }: Ownership,
    ) -> Result<Self, StoreError> {
        let store = Arc::new(NamespaceStore::open(store, namespace).await?);
        Ok(Self {
            restarted_at: if store.is_listed() { Clock::START } else { Time::ZERO },
            outbox: Arc::new(Outbox::new(namespace, &server.receivers, meta.epoch)),
            server,
            store,
            meta,
            clock: Clock::new(),
            writes: TaskTracker::new(),
            stopping: ends,
        })
    }

    /// The namespace's own records.
    pub(crate) fn store(&self) -> &dyn crate::store::Store {
        &*self.store
    }
}
