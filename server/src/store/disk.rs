//! The store of a single server, which outlasts a full disk or a lack of file descriptors.
//!
//! A write that the folder has no room for is refused before sled sees it. If one fails inside sled
//! all the same, sled is opened again once there is room, and the write is undone. Until then reads
//! are answered as if it had never been tried, which is what its caller believes.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::database::Database;
use super::folder::Folder;
use super::{Batch, Changes, Entries, Op, Store, StoreError, integrity};

/// How soon it is noticed, with no write, that writes would fail or would work again.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The disk space asked for each byte of a write, since sled rewrites whole tree nodes.
const WRITE_AMPLIFICATION: u64 = 4;

pub(crate) struct SledStore {
    disk: Arc<Mutex<Option<Disk>>>,
    failure: WriteFailure,
}

/// Why writes fail now. It has a lock of its own, so that asking never waits for the disk.
type WriteFailure = Arc<Mutex<Option<String>>>;

struct Disk {
    /// `None` while opening it again fails.
    database: Option<Database>,
    folder: Folder,
    /// What undoes the write that failed inside sled. No other is tried until it has been applied.
    undo: Option<Changes>,
    /// The space that the latest write asked for, if it was refused.
    needed_bytes: u64,
    failure: WriteFailure,
}

impl SledStore {
    pub(crate) async fn open(path: &Path) -> Result<Self, StoreError> {
        let (path, failure) = (path.to_owned(), WriteFailure::default());
        let open = move || {
            let folder = Folder::lock(&path)?;
            let database = Some(Database::open(&folder)?);
            let disk =
                Disk { database, folder, undo: None, needed_bytes: 0, failure: failure.clone() };
            let disk = Arc::new(Mutex::new(Some(disk)));
            let weak = Arc::downgrade(&disk);
            let checker = thread::Builder::new().name("store-check".into());
            checker.spawn(move || run_health_checks(&weak)).map_err(failed)?;
            Ok(Self { disk, failure })
        };
        spawn_blocking(open).await.map_err(failed)?
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Disk) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let disk = Arc::clone(&self.disk);
        spawn_blocking(move || work(disk.lock().as_mut().ok_or_else(|| failed("it is closed"))?))
            .await
            .map_err(failed)?
    }
}

#[tonic::async_trait]
impl Store for SledStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        let key = key.to_owned();
        self.with(move |disk| match disk.undo.as_ref().and_then(|undo| undo.get(&key)) {
            Some(value) => Ok(value.clone()),
            None => Ok(disk.reader()?.get(key).map_err(from_sled)?.map(Bytes::from_owner)),
        })
        .await
    }

    async fn range(&self, prefix: &str, after: &str, limit: usize) -> Result<Entries, StoreError> {
        let prefix = prefix.to_owned();
        let start = if after < prefix.as_str() {
            Bound::Included(prefix.clone())
        } else {
            Bound::Excluded(after.to_owned())
        };
        self.with(move |disk| disk.range(&prefix, start, limit)).await
    }

    async fn write(&self, batch: Batch) -> Result<(), StoreError> {
        self.with(|disk| disk.write(batch)).await
    }

    fn last_error(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    async fn close(&self) {
        let disk = Arc::clone(&self.disk);
        if let Err(error) = spawn_blocking(move || disk.lock().take().map(Disk::close)).await {
            tracing::error!(%error, "the store did not close");
        }
    }
}

/// Runs until the store is closed or dropped.
fn run_health_checks(disk: &Weak<Mutex<Option<Disk>>>) {
    let mut pause = CHECK_INTERVAL;
    loop {
        thread::sleep(pause);
        let Some(disk) = disk.upgrade() else { return };
        let mut disk = disk.lock();
        let Some(disk) = disk.as_mut() else { return };
        let began = Instant::now();
        // sled panics if a sync fails while it is dropped. The next check begins again.
        let _ = catch_unwind(AssertUnwindSafe(|| disk.check()));
        // Trying to open a large store again must not keep the disk busy, or reads waiting.
        pause = (began.elapsed() * 4).clamp(CHECK_INTERVAL, 30 * CHECK_INTERVAL);
    }
}

impl Disk {
    fn reader(&self) -> Result<&sled::Db, StoreError> {
        self.database.as_ref().and_then(Database::reader).ok_or_else(|| self.unavailable())
    }

    fn range(
        &self,
        prefix: &str,
        start: Bound<String>,
        limit: usize,
    ) -> Result<Entries, StoreError> {
        let none = Changes::new();
        let undo = self.undo.as_ref().unwrap_or(&none);
        let mut entries = BTreeMap::new();
        let keys = (start.as_ref().map(String::as_bytes), Bound::Excluded(integrity::KEY));
        // Each key of `undo` can take one entry away.
        for entry in self.reader()?.range::<&[u8], _>(keys).take(limit.saturating_add(undo.len())) {
            let (key, value) = entry.map_err(from_sled)?;
            if !key.starts_with(prefix.as_bytes()) {
                break;
            }
            entries.insert(String::from_utf8_lossy(&key).into(), Some(Bytes::from_owner(value)));
        }
        let undone = undo.range((start, Bound::Unbounded));
        let undone = undone.take_while(|(key, _)| key.starts_with(prefix));
        entries.extend(undone.map(|(key, value)| (key.clone(), value.clone())));
        Ok(entries.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit).collect())
    }

    fn write(&mut self, Batch(ops): Batch) -> Result<(), StoreError> {
        let (Some(database), None) = (&mut self.database, &self.undo) else {
            return Err(self.unavailable());
        };
        self.needed_bytes = WRITE_AMPLIFICATION * ops.iter().map(Op::bytes).sum::<usize>() as u64;
        // The last operation on a key is the one that counts.
        let changes = Changes::from_iter(ops.into_iter().map(|op| match op {
            Op::Put(key, value) => (key, Some(value)),
            Op::Delete(key) => (key, None),
        }));
        let room = self.folder.check_room(self.needed_bytes).map_err(sled::Error::Io);
        let written = room.and_then(|()| {
            let inverse = self.undo.insert(database.inverse(&changes)?);
            database.commit(&changes, inverse)?;
            (self.undo, self.needed_bytes) = (None, 0);
            Ok(())
        });
        self.report(written.map_err(from_sled))
    }

    /// Finds out whether a write would work, and recovers from a failed one if it can.
    fn check(&mut self) {
        let room = self.folder.check_room(self.needed_bytes).map_err(failed);
        let recovered = room.and_then(|()| self.recover());
        let _ = self.report(recovered);
    }

    fn recover(&mut self) -> Result<(), StoreError> {
        let Some(undo) = &self.undo else { return Ok(()) };
        self.folder.replace_log().map_err(failed)?;
        self.database.take().map_or(Ok(()), Database::discard).map_err(failed)?;
        let database = self.database.insert(Database::open(&self.folder)?);
        let undone = database.inverse(undo).and_then(|found| database.commit(undo, &found));
        undone.map_err(from_sled)?;
        self.undo = None;
        Ok(())
    }

    /// Records whether writes work, logs any change, and adds the advice to an error.
    fn report(&self, result: Result<(), StoreError>) -> Result<(), StoreError> {
        let folder = self.folder.path.display();
        let explain = |cause: &dyn std::fmt::Display| {
            format!(
                "cannot write to {folder}: {cause}; writes resume by themselves once that is repaired"
            )
        };
        let failure = result.err().map(|error| match error {
            StoreError::Failed(cause) => explain(&cause),
            StoreError::Folder { cause, .. } => explain(&cause),
            other => other.to_string(),
        });
        let before = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        match &failure {
            _ if failure == before => {}
            Some(failure) => tracing::error!("{failure}"),
            None => tracing::info!(%folder, "the store takes writes again"),
        }
        failure.map_or(Ok(()), |failure| Err(failed(failure)))
    }

    fn unavailable(&self) -> StoreError {
        failed(self.failure.lock().as_deref().unwrap_or("it is being opened again; try again"))
    }

    fn close(mut self) {
        // Or the failed write could show after the next start.
        if self.undo.is_some() {
            self.check();
        }
        let closed = self.database.map_or(Ok(()), Database::close);
        if let Err(error) = closed.and(self.folder.unlock()) {
            tracing::warn!(%error, "the data folder may still be locked");
        }
    }
}

fn failed(cause: impl ToString) -> StoreError {
    StoreError::Failed(cause.to_string())
}

fn from_sled(error: sled::Error) -> StoreError {
    match error {
        sled::Error::Corruption { .. } => StoreError::Damaged(error.to_string()),
        sled::Error::Io(cause) => failed(cause),
        other => failed(other),
    }
}
