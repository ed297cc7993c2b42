//! A bound on the streams of one kind that a server holds at a time.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

pub(crate) struct StreamLimit {
    /// Who takes them, in the plural.
    takers: &'static str,
    total: usize,
    free: Arc<Semaphore>,
}

impl StreamLimit {
    pub(crate) fn new(total: usize, takers: &'static str) -> Self {
        let total = total.min(Semaphore::MAX_PERMITS);
        Self { takers, total, free: Arc::new(Semaphore::new(total)) }
    }

    pub(crate) fn take(&self) -> Result<OwnedSemaphorePermit, Status> {
        let Self { takers, total, free } = self;
        let full =
            |_| Status::resource_exhausted(format!("this server takes at most {total} {takers}"));
        Arc::clone(free).try_acquire_owned().map_err(full)
    }

    pub(crate) fn taken(&self) -> usize {
        self.total - self.free.available_permits()
    }
}
