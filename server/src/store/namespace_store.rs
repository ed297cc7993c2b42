//! One namespace's part of the store.
//!
//! A namespace has two slots, and its catalog entry names the one in use. A restore fills the other
//! and then rewrites the entry, so it is atomic, whatever its size.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use tokio::sync::RwLock;

use super::stored::Catalog;
use super::{Batch, Entries, Op, Store, StoreError, decode};

const CATALOG: &str = "namespace/";

/// The namespaces that have stored anything.
pub(crate) async fn namespaces(store: &dyn Store) -> Result<Vec<String>, StoreError> {
    Ok(store.scan::<Catalog>(CATALOG).await?.into_iter().map(|(name, _)| name).collect())
}

pub(crate) struct NamespaceStore {
    inner: Arc<dyn Store>,
    namespace: String,
    slot: Catalog,
    prefix: String,
    /// While this is false, the next write first adds the catalog entry.
    listed: AtomicBool,
    /// Every write holds a read lock, so closing waits for those under way.
    open: RwLock<bool>,
}

impl NamespaceStore {
    pub(crate) async fn open(inner: Arc<dyn Store>, namespace: &str) -> Result<Self, StoreError> {
        let key = format!("{CATALOG}{namespace}");
        let catalog_entry = inner.get(&key).await?.map(|value| decode(&key, value)).transpose()?;
        Ok(Self::new(inner, namespace, catalog_entry.unwrap_or_default(), catalog_entry.is_some()))
    }

    fn new(inner: Arc<dyn Store>, namespace: &str, slot: Catalog, listed: bool) -> Self {
        let prefix = format!("data/{namespace}\0{}/", u8::from(slot.second_side));
        let namespace = namespace.to_owned();
        Self { inner, namespace, slot, prefix, listed: listed.into(), open: true.into() }
    }

    /// Whether the namespace has stored anything.
    pub(crate) fn is_in_catalog(&self) -> bool {
        self.listed.load(Ordering::Acquire)
    }

    /// The slot that is not in use.
    pub(crate) fn inactive_slot(&self) -> Self {
        let slot = Catalog { second_side: !self.slot.second_side };
        Self::new(Arc::clone(&self.inner), &self.namespace, slot, true)
    }

    /// Closes this slot, and puts the other in use.
    pub(crate) async fn switch_slot(&self) -> Result<(), StoreError> {
        self.close().await;
        // The entry is the other slot's from here on, and this one must never remove it.
        self.listed.store(false, Ordering::Release);
        self.inner.write_all(vec![self.inactive_slot().catalog_entry()]).await
    }

    /// Takes a namespace that holds nothing out of the catalog.
    pub(crate) async fn remove_from_catalog(&self) -> Result<(), StoreError> {
        self.close().await;
        if self.is_in_catalog() && self.range("", "", 1).await?.is_empty() {
            self.inner.write_all(vec![Op::Delete(format!("{CATALOG}{}", self.namespace))]).await?;
        }
        Ok(())
    }

    /// Removes all that this slot holds, even if it is closed.
    pub(crate) async fn clear(&self) -> Result<(), StoreError> {
        loop {
            let page = self.inner.range(&self.prefix, "", super::MAX_BATCH_OPS).await?;
            if page.is_empty() {
                return Ok(());
            }
            let deletes = page.into_iter().map(|(key, _)| Op::Delete(key));
            self.inner.write_all(deletes.collect()).await?;
        }
    }

    fn catalog_entry(&self) -> Op {
        Op::put(format!("{CATALOG}{}", self.namespace), &self.slot)
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

#[tonic::async_trait]
impl Store for NamespaceStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        self.inner.get(&self.full_key(key)).await
    }

    async fn range(&self, prefix: &str, after: &str, limit: usize) -> Result<Entries, StoreError> {
        let page = self.inner.range(&self.full_key(prefix), &self.full_key(after), limit).await?;
        let unprefixed = |(key, value): (String, _)| (key[self.prefix.len()..].to_owned(), value);
        Ok(page.into_iter().map(unprefixed).collect())
    }

    async fn write(&self, Batch(ops): Batch) -> Result<(), StoreError> {
        let open = self.open.read().await;
        if !*open {
            let closing = || "the namespace is closing here; try again".into();
            return Err(StoreError::Failed(self.inner.last_error().unwrap_or_else(closing)));
        }
        if !self.is_in_catalog() {
            self.inner.write_all(vec![self.catalog_entry()]).await?;
            self.listed.store(true, Ordering::Release);
        }
        let prefixed = |op| match op {
            Op::Put(key, value) => Op::Put(self.full_key(&key), value),
            Op::Delete(key) => Op::Delete(self.full_key(&key)),
        };
        self.inner.write(Batch(ops.into_iter().map(prefixed).collect())).await
    }

    async fn close(&self) {
        *self.open.write().await = false;
    }
}
