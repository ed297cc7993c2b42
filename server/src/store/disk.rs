//! The store of a single server: sled, in a folder that one process holds at a time.
//!
//! The folder holds `LOCK`, `FORMAT` and `sled/`. `FORMAT` exists because other versions of sled
//! open this one's files as if they were empty, and an empty store would wipe the fleet's policies.
//! `ACKNOWLEDGED` belongs to the [`Seal`].

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::seal::{self, Broken, Seal};
use super::{Batch, FORMAT, Op, Store, StoreError};

const MARKER: &str = "fuseboard store format ";
const CACHE_BYTES: u64 = 8 << 20;

pub(crate) struct SledStore(Arc<Mutex<Option<Disk>>>);

struct Disk {
    db: sled::Db,
    folder: PathBuf,
    /// sled's log, which its own `flush` does not make safe against a loss of power.
    log: File,
    synced_blobs: HashSet<PathBuf>,
    seal: Seal,
    /// After a failed write nobody knows what the disk holds, so nothing more is promised.
    failure: Option<String>,
    lock: File,
}

impl SledStore {
    pub(crate) async fn open(folder: &Path) -> Result<Self, StoreError> {
        let owned = folder.to_owned();
        let opened = spawn_blocking(move || Disk::open(&owned)).await;
        // sled panics at some kinds of damage.
        let disk = opened.map_err(|_| damaged(folder, "sled cannot read it"))??;
        Ok(Self(Arc::new(Mutex::new(Some(disk)))))
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Disk) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let disk = Arc::clone(&self.0);
        spawn_blocking(move || work(disk.lock().as_mut().ok_or_else(|| failed("it is closed"))?))
            .await
            .map_err(failed)?
    }
}

#[tonic::async_trait]
impl Store for SledStore {
    async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        let key = key.to_owned();
        self.with(move |disk| Ok(disk.db.get(key).map_err(from_sled)?.map(Bytes::from_owner))).await
    }

    async fn range(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>, StoreError> {
        let prefix = prefix.to_owned();
        let start = if after < prefix.as_str() {
            Bound::Included(prefix.clone())
        } else {
            Bound::Excluded(after.to_owned())
        };
        self.with(move |disk| {
            let mut entries = Vec::new();
            let keys = (start.as_ref().map(String::as_bytes), Bound::Excluded(seal::KEY));
            for entry in disk.db.range::<&[u8], _>(keys).take(limit) {
                let (key, value) = entry.map_err(from_sled)?;
                if !key.starts_with(prefix.as_bytes()) {
                    break;
                }
                entries.push((String::from_utf8_lossy(&key).into(), Bytes::from_owner(value)));
            }
            Ok(entries)
        })
        .await
    }

    async fn write(&self, batch: Batch) -> Result<(), StoreError> {
        self.with(|disk| disk.write(batch)).await
    }

    async fn close(&self) {
        let disk = Arc::clone(&self.0);
        if let Err(error) = spawn_blocking(move || disk.lock().take().map(Disk::close)).await {
            tracing::error!(%error, "the store did not close");
        }
    }
}

impl Disk {
    fn open(folder: &Path) -> Result<Self, StoreError> {
        let unusable = |cause| StoreError::Folder { path: folder.to_owned(), cause };
        fs::create_dir_all(folder).map_err(unusable)?;
        let lock = File::create(folder.join("LOCK")).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(folder.to_owned()),
            TryLockError::Error(cause) => unusable(cause),
        })?;

        let (marker, inner) = (folder.join("FORMAT"), folder.join("sled"));
        let marked = marker.try_exists().map_err(unusable)?;
        let lost = || damaged(folder, "its data is gone");
        let unreadable = |error| match error {
            sled::Error::Io(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => {
                unusable(cause)
            }
            sled::Error::Io(_) => damaged(folder, "a file is cut short"),
            sled::Error::Corruption { .. } => damaged(folder, "a record cannot be read"),
            other => damaged(folder, other),
        };
        if marked {
            check_format(&marker, &fs::read_to_string(&marker).map_err(unusable)?)?;
            // Asked before sled would make an empty log, which the next start would accept.
            if !fs::metadata(inner.join("db")).is_ok_and(|log| log.len() > 0) {
                return Err(lost());
            }
        }
        let db = sled::Config::new()
            .path(&inner)
            .cache_capacity(CACHE_BYTES)
            .open()
            .map_err(unreadable)?;
        if marked && !db.was_recovered() {
            return Err(lost());
        }
        let seal = Seal::check(&db, folder).map_err(|broken| match broken {
            Broken::Sled(error) => unreadable(error),
            Broken::File(cause) => unusable(cause),
            other => damaged(folder, other),
        })?;
        let log = File::options().write(true).open(inner.join("db")).map_err(unusable)?;
        let mut disk = Self {
            db,
            folder: inner,
            log,
            synced_blobs: HashSet::new(),
            seal,
            failure: None,
            lock,
        };
        if !marked {
            disk.sync().map_err(from_sled)?;
            mark(folder).map_err(unusable)?;
        }
        Ok(disk)
    }

    fn write(&mut self, Batch(ops): Batch) -> Result<(), StoreError> {
        if let Some(failure) = &self.failure {
            return Err(failed(failure));
        }
        self.commit(ops).map_err(|error| {
            let folder = self.folder.display();
            let failure =
                format!("cannot write to {folder}: {error}; repair that, then restart the server");
            tracing::error!("{failure}");
            failed(self.failure.insert(failure))
        })
    }

    fn commit(&mut self, ops: Vec<Op>) -> sled::Result<()> {
        self.db.apply_batch(self.seal.batch(&self.db, ops)?)?;
        self.sync()?;
        Ok(self.seal.acknowledge()?)
    }

    fn sync(&mut self) -> sled::Result<()> {
        self.db.flush()?;
        // A tree node of several values can pass 128 KiB. sled then gives it a file of its own,
        // which it never syncs.
        let folder = self.folder.join("blobs");
        let blobs: HashSet<_> =
            fs::read_dir(&folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        if !blobs.is_subset(&self.synced_blobs) {
            for path in blobs.difference(&self.synced_blobs).chain([&folder]) {
                match sync_path(path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {} // Superseded.
                    other => other?,
                }
            }
        }
        self.synced_blobs = blobs;
        Ok(self.log.sync_data()?)
    }

    fn close(self) {
        drop(self.db);
        // sled's own threads let go of its lock a moment after the last handle is dropped.
        for _ in 0..400 {
            if self.log.try_lock().is_ok() {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        // Dropping would not do: a child process that is being started shares the descriptors.
        if let Err(error) = self.log.unlock().and(self.lock.unlock()) {
            tracing::warn!(%error, "the data folder may still be locked");
        }
    }
}

fn check_format(marker: &Path, text: &str) -> Result<(), StoreError> {
    match text.trim().strip_prefix(MARKER).and_then(|number| number.parse().ok()) {
        Some(FORMAT) => Ok(()),
        Some(found) if found > FORMAT => Err(StoreError::NewerFormat(found)),
        _ => Err(StoreError::Damaged(format!("{} names no known format", marker.display()))),
    }
}

/// Writes `FORMAT`, once all that it vouches for is on disk.
fn mark(folder: &Path) -> io::Result<()> {
    sync_path(&folder.join("sled/conf"))?;
    sync_path(&folder.join("sled"))?;
    let draft = folder.join("FORMAT.new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{MARKER}{FORMAT}")?;
    file.sync_all()?;
    fs::rename(draft, folder.join("FORMAT"))?;
    sync_path(folder)
}

fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn damaged(folder: &Path, why: impl std::fmt::Display) -> StoreError {
    let folder = folder.display();
    let advice = "restore a backup into a new folder, on a port that no agent uses";
    StoreError::Damaged(format!("{folder}: {why}; {advice}"))
}

fn failed(cause: impl ToString) -> StoreError {
    StoreError::Failed(cause.to_string())
}

fn from_sled(error: sled::Error) -> StoreError {
    match error {
        sled::Error::Corruption { .. } => StoreError::Damaged(error.to_string()),
        other => failed(other),
    }
}
