//! Decides which server owns a namespace. A standalone server owns all, and a cluster divides them.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::StoreError;
use crate::store::stored::Meta;
use crate::store::{Store, StoreHealth, begin_epoch, namespace_store};

/// The sole right to serve and write one namespace.
pub(crate) struct Ownership {
    /// The whole store. It takes writes only for as long as the right lasts.
    pub(crate) store: Arc<dyn Store>,
    pub(crate) meta: Meta,
    /// Cancelled when the right is lost, or is to be given up.
    pub(crate) ends: CancellationToken,
}

#[tonic::async_trait]
pub(crate) trait Coordinator: Send + Sync + 'static {
    /// The namespaces that have stored anything.
    async fn namespaces(&self) -> Result<Vec<String>, StoreError>;

    /// `None` means that another server holds it.
    async fn claim(&self, namespace: &str) -> Result<Option<Ownership>, StoreError>;

    /// Gives up the ownership that began with this epoch.
    async fn release(&self, _namespace: &str, _epoch: u64) {}

    /// Makes sure that later owners have a higher epoch than any so far.
    async fn raise_epoch(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// What is known to be wrong with the store now. It asks the store nothing.
    fn health(&self) -> StoreHealth {
        StoreHealth::default()
    }

    /// Lets go of the store, once every namespace is released.
    async fn close(&self);
}

/// A server that has its store to itself.
pub(crate) struct Standalone {
    store: Arc<dyn Store>,
    meta: Mutex<Meta>,
    stopping: CancellationToken,
}

impl Standalone {
    pub(crate) async fn new(
        store: Arc<dyn Store>,
        stopping: CancellationToken,
    ) -> Result<Self, StoreError> {
        Ok(Self { meta: begin_epoch(&*store).await?.into(), store, stopping })
    }
}

#[tonic::async_trait]
impl Coordinator for Standalone {
    async fn namespaces(&self) -> Result<Vec<String>, StoreError> {
        namespace_store::namespaces(&*self.store).await
    }

    async fn claim(&self, _: &str) -> Result<Option<Ownership>, StoreError> {
        let (store, meta) = (Arc::clone(&self.store), self.meta.lock().await.clone());
        Ok(Some(Ownership { store, meta, ends: self.stopping.child_token() }))
    }

    async fn raise_epoch(&self) -> Result<(), StoreError> {
        let mut meta = self.meta.lock().await;
        *meta = begin_epoch(&*self.store).await?;
        Ok(())
    }

    fn health(&self) -> StoreHealth {
        StoreHealth { write_failure: self.store.last_error(), ..StoreHealth::default() }
    }

    async fn close(&self) {
        self.store.close().await;
    }
}
