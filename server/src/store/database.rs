//! One opening of sled, with atomic and durable writes. It takes no write after one has failed.
//!
//! sled 0.34.7 handles I/O errors badly, and this module makes up for it:
//! - If it cannot write a blob, the file of a large tree node, every later flush waits for ever.
//!   So does dropping it. Its background thread could meet that error unseen, and is turned off.
//! - A batch that fails midway can leave its first part in the log, so an undo record goes first.
//! - One of its paths for a failed write does not wake the thread that waits for that write.

use std::collections::HashSet;
use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, mem, thread};

use bytes::Bytes;
use prost::Message;

use super::folder::{Folder, LOG, sync_path};
use super::integrity::{self, IntegrityCheck, IntegrityError};
use super::{Changes, StoreError};

const CACHE_BYTES: u64 = 8 << 20;
/// The undo record's key. It sorts after the summary's, so no range and no checksum includes it.
const UNDO_KEY: &[u8] = b"\xffundo";

/// What the keys of the batch under way held before it.
#[derive(Message)]
struct Undo {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<UndoEntry>,
}

#[derive(Message)]
struct UndoEntry {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(bytes = "bytes", optional, tag = "2")]
    value: Option<Bytes>,
}

pub(super) struct Database {
    sled: Sled,
    blobs: PathBuf,
    synced_blobs: HashSet<PathBuf>,
    /// sled's log, which its own `flush` does not make safe against a loss of power.
    log: File,
    integrity: IntegrityCheck,
}

impl Database {
    pub(super) fn open(folder: &Folder) -> Result<Self, StoreError> {
        // sled panics at some kinds of damage, and also if a sync fails while it is dropped.
        catch_unwind(AssertUnwindSafe(|| Self::load(folder))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map_or("", String::as_str);
            let code = text.split_once("Os { code: ").and_then(|(_, rest)| rest.split_once(','));
            Err(match code.and_then(|(code, _)| code.parse().ok()) {
                Some(code) => folder.unusable(io::Error::from_raw_os_error(code)),
                None => folder.damaged("sled cannot read it"),
            })
        })
    }

    fn load(folder: &Folder) -> Result<Self, StoreError> {
        let unusable = |cause| folder.unusable(cause);
        let unreadable = |error| match error {
            sled::Error::Io(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => {
                unusable(cause)
            }
            sled::Error::Io(_) => folder.damaged("a file is cut short"),
            sled::Error::Corruption { .. } => folder.damaged("a record cannot be read"),
            other => folder.damaged(other),
        };
        let (has_format, inner) = (folder.prepare()?, folder.path.join("sled"));
        let config = sled::Config::new().path(&inner).cache_capacity(CACHE_BYTES);
        let db = config.flush_every_ms(None).open().map_err(unreadable)?;
        let mut sled = Sled { db, interrupted: false };
        if has_format && !sled.db.was_recovered() {
            return Err(folder.damaged("its data is gone"));
        }
        sled.undo_partial_batch().map_err(unreadable)?;
        let integrity =
            IntegrityCheck::open(&sled.db, &folder.path).map_err(|error| match error {
                IntegrityError::Sled(error) => unreadable(error),
                IntegrityError::File(cause) => unusable(cause),
                other => folder.damaged(other),
            })?;
        let log = File::options().write(true).open(folder.path.join(LOG)).map_err(unusable)?;
        // sled renames its new snapshot and removes the old, but does not sync their folder.
        sync_path(&inner).map_err(unusable)?;
        let blobs = inner.join("blobs");
        let mut database = Self { sled, blobs, synced_blobs: HashSet::new(), log, integrity };
        if !has_format {
            database.sled.write(|_| Ok(())).map_err(unreadable)?;
            database.sync().and_then(|()| folder.write_format()).map_err(unusable)?;
        }
        Ok(database)
    }

    /// sled, unless a read could wait for ever.
    pub(super) fn reader(&self) -> Option<&sled::Db> {
        (!self.sled.is_stuck()).then_some(&self.sled.db)
    }

    /// The changes that would undo `changes`.
    pub(super) fn inverse(&self, changes: &Changes) -> sled::Result<Changes> {
        let old = |key: &String| Ok((key.clone(), self.sled.db.get(key)?.map(Bytes::from_owner)));
        changes.keys().map(old).collect()
    }

    pub(super) fn commit(&mut self, changes: &Changes, inverse: &Changes) -> sled::Result<()> {
        let summary = self.sled.db.get(integrity::KEY)?.map(Bytes::from_owner);
        let entries = (inverse.iter())
            .map(|(key, value)| UndoEntry { key: key.clone().into(), value: value.clone() })
            .chain([UndoEntry { key: integrity::KEY.into(), value: summary }]);
        let undo = Undo { entries: entries.collect() }.encode_to_vec();
        let batch = self.integrity.batch(changes, inverse);
        self.sled.write(|db| {
            db.insert(UNDO_KEY, undo)?;
            db.apply_batch(batch)?;
            db.remove(UNDO_KEY).map(drop)
        })?;
        self.sync()?;
        Ok(self.integrity.acknowledge()?)
    }

    fn sync(&mut self) -> io::Result<()> {
        // A tree node of several values can pass 128 KiB. sled then gives it a file of its own,
        // which it never syncs.
        let blobs: HashSet<_> =
            fs::read_dir(&self.blobs)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        if !blobs.is_subset(&self.synced_blobs) {
            for path in blobs.difference(&self.synced_blobs).chain([&self.blobs]) {
                match sync_path(path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {} // Superseded.
                    other => other?,
                }
            }
        }
        self.synced_blobs = blobs;
        self.log.sync_data()
    }

    /// Closes it after its log was replaced, and frees the old log's space even if sled holds on.
    pub(super) fn discard(self) -> io::Result<()> {
        drop(self.sled);
        self.log.set_len(0)
    }

    pub(super) fn close(self) -> io::Result<()> {
        drop(self.sled);
        // sled's own threads let go of its lock a moment after the last handle is dropped.
        for _ in 0..400 {
            if self.log.try_lock().is_ok() {
                break;
            }
            thread::sleep(Duration::from_millis(5));
        }
        // Dropping would not do: a child process that is being started shares the descriptor.
        self.log.unlock()
    }
}

/// A handle that never waits for a flush that cannot finish.
struct Sled {
    db: sled::Db,
    /// A write began and never reached its flush.
    interrupted: bool,
}

impl Sled {
    /// Runs `change`, and flushes.
    fn write(&mut self, change: impl FnOnce(&sled::Db) -> sled::Result<()>) -> sled::Result<()> {
        let db = &self.db;
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            thread::Builder::new().spawn_scoped(scope, move || {
                while ended.recv_timeout(Duration::from_millis(100))
                    == Err(RecvTimeoutError::Timeout)
                {
                    if db.context.global_error().is_err() {
                        // It fails at once, and wakes whoever else is waiting.
                        let _ = db.flush();
                    }
                }
            })?;
            self.interrupted = true;
            change(db)?;
            self.interrupted = false;
            db.flush().map(drop)
        })
    }

    fn is_stuck(&self) -> bool {
        self.interrupted && self.db.context.global_error().is_ok()
    }

    fn undo_partial_batch(&mut self) -> sled::Result<()> {
        let Some(record) = self.db.get(UNDO_KEY)? else { return Ok(()) };
        let mut batch = sled::Batch::default();
        if !integrity::checksum_matches(&self.db)? {
            // Without a readable record, the integrity check reports the damage.
            for UndoEntry { key, value } in Undo::decode(&*record).unwrap_or_default().entries {
                match value {
                    Some(value) => batch.insert(&*key, &*value),
                    None => batch.remove(&*key),
                }
            }
        }
        self.write(|db| db.apply_batch(batch).and_then(|()| db.remove(UNDO_KEY).map(drop)))
    }
}

impl Drop for Sled {
    fn drop(&mut self) {
        if self.is_stuck() {
            // This leaks one descriptor and sled's cache.
            mem::forget(self.db.clone());
        }
    }
}
