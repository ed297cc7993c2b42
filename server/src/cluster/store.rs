//! The store on etcd. Every write is fenced: it lands only if its owner's key is as it was claimed.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::Client;
use super::failure::{Failure, Kind};
use crate::StoreError;
use crate::store::{Batch, Entries, Op, Store};

pub(crate) struct EtcdStore {
    client: Arc<Client>,
    /// The owner's key, and the fencing token: the revision of that key's last change.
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

    /// Refuses every write, and says `why`.
    pub(super) fn read_only(client: Arc<Client>, why: String) -> Self {
        Self { client, fence: Default::default(), ends: Default::default(), closed: why.into() }
    }

    /// Whether etcd is as this batch would leave it.
    async fn has_applied(&self, batch: &Batch) -> Result<bool, Failure> {
        for op in &batch.0 {
            let (key, value) = match op {
                Op::Put(key, value) => (key, Some(value)),
                Op::Delete(key) => (key, None),
            };
            if self.client.get(key).await?.as_ref().map(|found| &found.value) != value {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[tonic::async_trait]
impl Store for EtcdStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        Ok(self.client.get(key).await?.map(|found| found.value))
    }

    async fn range(&self, prefix: &str, after: &str, limit: usize) -> Result<Entries, StoreError> {
        let found = self.client.range_prefix(prefix, after, limit).await?.kvs;
        Ok(found.into_iter().map(|found| (self.client.name(&found), found.value)).collect())
    }

    async fn write(&self, batch: Batch) -> Result<(), StoreError> {
        if let Some(why) = self.closed.get() {
            return Err(StoreError::Failed(why.clone()));
        }
        let ops = batch.0.iter().map(|op| match op {
            Op::Put(key, value) => self.client.put(key, value.clone(), 0),
            Op::Delete(key) => self.client.delete(key),
        });
        let why = match self.client.write_if((&self.fence.0, self.fence.1), ops.collect()).await {
            Ok(Some(_)) => return Ok(()),
            // The write that crosses the quota gets this error, and yet takes effect.
            Err(full) if full.kind == Kind::NoSpace => match self.has_applied(&batch).await {
                Ok(true) => return Ok(()),
                Ok(false) => return Err(full.into()),
                Err(failure) => failure.why,
            },
            Err(failure) if !failure.in_doubt => return Err(failure.into()),
            Err(failure) => failure.why,
            Ok(None) => "etcd no longer lists this server as the namespace's owner".into(),
        };
        // The outcome is unknown, or another server owns the namespace.
        self.closed.get_or_init(|| why.clone());
        self.ends.cancel();
        Err(StoreError::Failed(why))
    }

    fn last_error(&self) -> Option<String> {
        self.closed.get().cloned().or_else(|| self.client.last_error())
    }

    async fn close(&self) {
        self.closed.get_or_init(|| "it is closed".into());
    }
}
