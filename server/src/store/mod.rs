//! Persistent state: a small key-value trait, and the records kept in it.
//!
//! The trait asks no more than etcd can give in one request, so that the same records work there.

mod database;
mod disk;
mod folder;
mod integrity;
pub(crate) mod namespace_store;
pub(crate) mod records;
pub(crate) mod revisions;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;
pub(crate) use disk::SledStore;
pub(crate) use records::begin_epoch;

/// The messages of `proto/store.proto`.
#[allow(unreachable_pub, clippy::all, rustdoc::all, reason = "generated code")]
pub(crate) mod stored {
    include!(concat!(env!("OUT_DIR"), "/fuseboard.store.rs"));
}

/// The version of the stored format that this server reads and writes.
pub(crate) const FORMAT: u32 = 1;
/// The most operations in one atomic write.
const MAX_BATCH_OPS: usize = 128;
/// The most bytes of keys and values in one atomic write: etcd's 1.5 MiB, less room for prefixes.
const MAX_BATCH_BYTES: usize = 1_450_000;
/// The largest value.
const MAX_VALUE_BYTES: usize = 120 * 1024;

/// Why the store cannot be opened, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// Another server has the folder.
    #[error("another server is using {}; stop it, or choose another data folder", .0.display())]
    InUse(PathBuf),
    /// A later release wrote the data.
    #[error(
        "the data is in format {0}, and this server reads format {FORMAT}; upgrade the server, \
         or choose another data folder"
    )]
    NewerFormat(u32),
    /// Something that was written is missing or unreadable.
    #[error("the store is damaged: {0}")]
    Damaged(String),
    /// The folder cannot be used.
    #[error("cannot use the data folder {}: {cause}", .path.display())]
    #[non_exhaustive]
    Folder {
        /// The folder.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A read or write failed. A failed write may yet show after a restart.
    #[error("the store failed: {0}")]
    Failed(String),
}

/// What is wrong with a store. The default is a healthy one.
#[derive(Clone, Default)]
pub(crate) struct StoreHealth {
    /// Why writes fail now, and what to do.
    pub(crate) write_failure: Option<String>,
    /// Why etcd is heading for its quota, and what to do.
    pub(crate) not_compacted: Option<String>,
}

/// One part of a write.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    Put(String, Bytes),
    Delete(String),
}

impl Op {
    pub(crate) fn put(key: String, record: &impl prost::Message) -> Self {
        Self::Put(key, record.encode_to_vec().into())
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Put(key, value) => key.len() + value.len(),
            Self::Delete(key) => key.len(),
        }
    }
}

/// Keys and their values, in order.
pub(crate) type Entries = Vec<(String, Bytes)>;

/// The new value of each key, or `None` to delete it.
type Changes = BTreeMap<String, Option<Bytes>>;

/// Operations on distinct keys that are known to fit one atomic write.
#[derive(Debug)]
pub(crate) struct Batch(pub(crate) Vec<Op>);

impl Batch {
    pub(crate) fn new(ops: Vec<Op>) -> Result<Self, StoreError> {
        let fits = ops.len() <= MAX_BATCH_OPS
            && ops.iter().map(Op::bytes).sum::<usize>() <= MAX_BATCH_BYTES
            && ops.iter().all(|op| op.bytes() <= MAX_VALUE_BYTES);
        fits.then_some(Self(ops)).ok_or_else(|| {
            StoreError::Failed(format!(
                "a write is at most {MAX_BATCH_OPS} operations and {MAX_BATCH_BYTES} bytes, \
                 with {MAX_VALUE_BYTES} in one value"
            ))
        })
    }
}

/// An ordered key-value store.
#[tonic::async_trait]
pub(crate) trait Store: Send + Sync + 'static {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError>;

    /// In order, up to `limit` entries whose keys start with `prefix` and sort after `after`.
    async fn range(&self, prefix: &str, after: &str, limit: usize) -> Result<Entries, StoreError>;

    /// Does all of the batch or none of it. `Ok` means that it survives a loss of power.
    async fn write(&self, batch: Batch) -> Result<(), StoreError>;

    /// Why it takes no writes, or does not answer now, if it knows.
    fn last_error(&self) -> Option<String> {
        None
    }

    /// Lets another server open the store. Later calls fail.
    async fn close(&self);
}

impl dyn Store + '_ {
    /// Writes in order, in as few batches as fit. A crash keeps a prefix of `ops`.
    pub(crate) async fn write_all(&self, ops: Vec<Op>) -> Result<(), StoreError> {
        let mut ops = ops.into_iter().peekable();
        while let Some(first) = ops.next() {
            let mut bytes = first.bytes();
            let mut batch = vec![first];
            while batch.len() < MAX_BATCH_OPS
                && let Some(op) = ops.next_if(|op| bytes + op.bytes() <= MAX_BATCH_BYTES)
            {
                bytes += op.bytes();
                batch.push(op);
            }
            self.write(Batch::new(batch)?).await?;
        }
        Ok(())
    }

    /// Every entry under `prefix`.
    pub(crate) async fn entries(&self, prefix: &str) -> Result<Entries, StoreError> {
        const PAGE: usize = 512;
        let mut entries = Entries::new();
        loop {
            let page = self.range(prefix, entries.last().map_or("", |(key, _)| key), PAGE).await?;
            let last = page.len() < PAGE;
            entries.extend(page);
            if last {
                return Ok(entries);
            }
        }
    }

    /// Every record under `prefix`, with the rest of its key.
    async fn scan<M: prost::Message + Default>(
        &self,
        prefix: &str,
    ) -> Result<Vec<(String, M)>, StoreError> {
        let record =
            |(key, value): (String, _)| Ok((key[prefix.len()..].into(), decode(&key, value)?));
        self.entries(prefix).await?.into_iter().map(record).collect()
    }

    /// A value that another record refers to.
    async fn require(&self, key: &str) -> Result<Bytes, StoreError> {
        self.get(key).await?.ok_or_else(|| StoreError::Damaged(format!("{key:?} is missing")))
    }
}

/// Decodes what was stored as `what`.
pub(crate) fn decode<M: prost::Message + Default>(
    what: &str,
    value: Bytes,
) -> Result<M, StoreError> {
    M::decode(value).map_err(|error| StoreError::Damaged(format!("{what:?}: {error}")))
}
