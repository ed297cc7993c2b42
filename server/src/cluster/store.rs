//! The store on etcd. Every write is fenced: it lands only if its owner's key is as it was claimed.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::Client;
use crate::StoreError;
use crate::store::{Batch, Op, Store};

pub(crate) struct EtcdStore {
    client: Arc<Client>,
    /// A key, and the revision of its last change.
    fence: (String, i64),
    /// Cancelled once memory may differ from the store, so that the namespace is loaded afresh.
    ends: CancellationToken,
    /// Why it takes no more writes.
    closed: OnceLock<String>,
}

impl EtcdStore {
    pub(crate) fn new(client: Arc<Client>, fence: (String, i64), ends: CancellationToken) -> Self {
        Self { client, fence, ends, closed: OnceLock::new() }
    }
}

#[tonic::async_trait]
impl Store for EtcdStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        Ok(self.client.get(key).await?.map(|found| found.value))
    }

    async fn range(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, StoreError> {
        let found = self.client.under(prefix, after, limit).await?.kvs;
        Ok(found.into_iter().map(|found| (self.client.name(&found), found.value)).collect())
    }

    async fn write(&self, batch: Batch) -> Result<(), StoreError> {
        if let Some(why) = self.closed.get() {
            return Err(StoreError::Failed(why.clone()));
        }
        let ops = batch.into_iter().map(|op| match op {
            Op::Put(key, value) => self.client.put(&key, value, 0),
            Op::Delete(key) => self.client.delete(&key),
        });
        let why = match self.client.write_if((&self.fence.0, self.fence.1), ops.collect()).await {
            Ok(Some(_)) => return Ok(()),
            Err(failure) if !failure.in_doubt => return Err(failure.into()),
            Err(failure) => failure.why,
            Ok(None) => "etcd no longer lists this server as the namespace's owner".into(),
        };
        self.closed.get_or_init(|| why.clone());
        self.ends.cancel();
        Err(StoreError::Failed(why))
    }

    fn trouble(&self) -> Option<String> {
        self.closed.get().cloned().or_else(|| self.client.trouble())
    }

    async fn close(&self) {
        self.closed.get_or_init(|| "it is closed".into());
    }
}
