//! Counts the listeners that have heard a piece of news, and wakes nobody until all have.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::Semaphore;
use tokio::time::timeout;

#[derive(Clone)]
pub(crate) struct Deliveries(Arc<Semaphore>);

impl Deliveries {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(0)))
    }

    pub(crate) fn add(&self, count: usize) {
        self.0.add_permits(count);
    }

    /// Whether none has been added since the last wait.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.available_permits() == 0
    }

    /// Waits for so many more.
    pub(crate) async fn wait_for(&self, count: usize) -> anyhow::Result<()> {
        let all = timeout(Duration::from_secs(30), self.0.acquire_many(count.try_into()?));
        all.await.context("the news did not reach every listener")??.forget();
        Ok(())
    }
}
