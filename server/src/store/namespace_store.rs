//! One namespace's part of the store.
//!
//! A namespace has two sides, and its catalog entry names the one in use. A restore fills the other
//! and then rewrites the entry, so it happens whole or not at all, whatever its size.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use tokio::sync::RwLock;

use super::stored::Catalog;
use super::{Batch, Op, Store, StoreError, decode};

const CATALOG: &str = "namespace/";

/// The namespaces that have stored anything.
pub(crate) async fn namespaces(store: &dyn Store) -> Result<Vec<String>, StoreError> {
    Ok(store.scan::<Catalog>(CATALOG).await?.into_iter().map(|(name, _)| name).collect())
}

pub(crate) struct NamespaceStore {
    whole: Arc<dyn Store>,
    namespace: String,
    side: Catalog,
    prefix: String,
    /// False until the catalog needs no entry from the next write.
    listed: AtomicBool,
    /// Every write holds it, so that none is under way once it says no.
    open: RwLock<bool>,
}

impl NamespaceStore {
    pub(crate) async fn open(whole: Arc<dyn Store>, namespace: &str) -> Result<Self, StoreError> {
        let key = format!("{CATALOG}{namespace}");
        let entry = whole.get(&key).await?.map(|value| decode(&key, value)).transpose()?;
        Ok(Self::new(whole, namespace, entry.unwrap_or_default(), entry.is_some()))
    }

    fn new(whole: Arc<dyn Store>, namespace: &str, side: Catalog, listed: bool) -> Self {
        let prefix = format!("data/{namespace}\0{}/", u8::from(side.second_side));
        let namespace = namespace.to_owned();
        Self { whole, namespace, side, prefix, listed: listed.into(), open: true.into() }
    }

    /// Whether the namespace has stored anything.
    pub(crate) fn is_listed(&self) -> bool {
        self.listed.load(Ordering::Acquire)
    }

    /// The side that is not in use.
    pub(crate) fn spare(&self) -> Self {
        let side = Catalog { second_side: !self.side.second_side };
        Self::new(Arc::clone(&self.whole), &self.namespace, side, true)
    }

    /// Closes this side, and puts the other in use.
    pub(crate) async fn turn(&self) -> Result<(), StoreError> {
        self.close().await;
        // The entry is the other side's from here on, and this one must never remove it.
        self.listed.store(false, Ordering::Release);
        self.whole.write_all(vec![self.spare().entry()]).await
    }

    /// Takes a namespace that holds nothing out of the catalog.
    pub(crate) async fn unlist(&self) -> Result<(), StoreError> {
        self.close().await;
        if self.is_listed() && self.range("", "", 1).await?.is_empty() {
            self.whole.write_all(vec![Op::Delete(format!("{CATALOG}{}", self.namespace))]).await?;
        }
        Ok(())
    }

    /// Removes all that this side holds, even if it is closed.
    pub(crate) async fn clear(&self) -> Result<(), StoreError> {
        loop {
            let page = self.whole.range(&self.prefix, "", super::MAX_BATCH_OPS).await?;
            if page.is_empty() {
                return Ok(());
            }
            self.whole
                .write_all(page.into_iter().map(|(key, _)| Op::Delete(key)).collect())
                .await?;
        }
    }

    fn entry(&self) -> Op {
        Op::put(format!("{CATALOG}{}", self.namespace), &self.side)
    }

    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

#[tonic::async_trait]
impl Store for NamespaceStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        self.whole.get(&self.full(key)).await
    }

    async fn range(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, StoreError> {
        let page = self.whole.range(&self.full(prefix), &self.full(after), limit).await?;
        let own = |(key, value): (String, _)| (key[self.prefix.len()..].to_owned(), value);
        Ok(page.into_iter().map(own).collect())
    }

    async fn write(&self, Batch(ops): Batch) -> Result<(), StoreError> {
        let open = self.open.read().await;
        if !*open {
            let closing = || "the namespace is closing here; try again".into();
            return Err(StoreError::Failed(self.whole.trouble().unwrap_or_else(closing)));
        }
        if !self.is_listed() {
            self.whole.write_all(vec![self.entry()]).await?;
            self.listed.store(true, Ordering::Release);
        }
        let place = |op| match op {
            Op::Put(key, value) => Op::Put(self.full(&key), value),
            Op::Delete(key) => Op::Delete(self.full(&key)),
        };
        self.whole.write(Batch(ops.into_iter().map(place).collect())).await
    }

    async fn close(&self) {
        *self.open.write().await = false;
    }
}
