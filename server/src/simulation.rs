//! What a fault simulation needs: a server on another network, with a store that outlives a crash.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::store::{Batch, Entries, Op, Store};
use crate::{Options, Server, StartError, StoreError};

/// Starts a server that keeps its data on `disk` and serves these connections.
pub async fn start<C: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
    disk: Disk,
    incoming: impl Stream<Item = io::Result<C>> + Send + 'static,
    options: Options,
) -> Result<Server, StartError> {
    Server::start_on(Arc::new(disk), || Ok((options.listen, incoming)), &options).await
}

/// A store in memory, which its clones share. Writes are slow, so that crashes fall within them.
#[derive(Clone, Debug, Default)]
pub struct Disk(Arc<Mutex<BTreeMap<String, Bytes>>>);

impl Disk {
    /// Another disk, with what this one holds now.
    pub fn copy(&self) -> Self {
        Self(Arc::new(Mutex::new(self.0.lock().clone())))
    }
}

#[tonic::async_trait]
impl Store for Disk {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        Ok(self.0.lock().get(key).cloned())
    }

    async fn range(&self, prefix: &str, after: &str, limit: usize) -> Result<Entries, StoreError> {
        let entries = self.0.lock();
        let wanted =
            entries.iter().filter(|(key, _)| key.starts_with(prefix) && key.as_str() > after);
        Ok(wanted.take(limit).map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    async fn write(&self, batch: Batch) -> Result<(), StoreError> {
        let pause = || tokio::time::sleep(Duration::from_millis(fastrand::u64(..80)));
        pause().await;
        for op in batch.0 {
            match op {
                Op::Put(key, value) => self.0.lock().insert(key, value),
                Op::Delete(key) => self.0.lock().remove(&key),
            };
        }
        pause().await;
        Ok(())
    }

    async fn close(&self) {}
}
