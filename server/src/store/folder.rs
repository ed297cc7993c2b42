//! The data folder, which one process holds at a time.
//!
//! It holds `LOCK`, `FORMAT` and `sled/`. `FORMAT` exists because other versions of sled open this
//! one's files as if they were empty. `ACKNOWLEDGED` belongs to [`super::integrity`].

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{FORMAT, StoreError};

const FORMAT_PREFIX: &str = "fuseboard store format ";
/// sled's log.
pub(super) const LOG: &str = "sled/db";
const LOG_COPY: &str = "sled/db.new";
/// The free space that any write needs: two segments of sled's log.
const SPARE_BYTES: u64 = 1 << 20;
/// More files than opening or writing to the store has open at once.
const SPARE_DESCRIPTORS: usize = 8;

pub(super) struct Folder {
    pub(super) path: PathBuf,
    lock: File,
}

impl Folder {
    pub(super) fn lock(path: &Path) -> Result<Self, StoreError> {
        let unusable = |cause| StoreError::Folder { path: path.to_owned(), cause };
        fs::create_dir_all(path).map_err(unusable)?;
        let lock = File::create(path.join("LOCK")).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(path.to_owned()),
            TryLockError::Error(cause) => unusable(cause),
        })?;
        Ok(Self { path: path.to_owned(), lock })
    }

    /// Dropping would not do: a child process that is being started shares the descriptor.
    pub(super) fn unlock(self) -> io::Result<()> {
        self.lock.unlock()
    }

    /// Makes the folder fit for sled to open, and says whether it has `FORMAT` yet.
    pub(super) fn prepare(&self) -> Result<bool, StoreError> {
        let (unusable, marker) = (|cause| self.unusable(cause), self.path.join("FORMAT"));
        let has_format = marker.try_exists().map_err(unusable)?;
        let has_log = match fs::metadata(self.path.join(LOG)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            found => found.map_err(unusable)?.len() > 0,
        };
        if has_format {
            check_format(&marker, &fs::read_to_string(&marker).map_err(unusable)?)?;
            // Asked before sled would make an empty log, which the next start would accept.
            if !has_log {
                return Err(self.damaged("its data is gone"));
            }
        }
        self.remove_unfinished(has_log).map_err(unusable)?;
        // sled takes a blob that it cannot open for the end of its log, and erases what follows.
        self.check_room(0).map_err(unusable)?;
        Ok(has_format)
    }

    /// Removes what an interrupted start left half written. sled would read it as if it were whole.
    fn remove_unfinished(&self, has_log: bool) -> io::Result<()> {
        fs::create_dir_all(self.path.join("sled"))?;
        for entry in fs::read_dir(self.path.join("sled"))? {
            let path = entry?.path();
            // The previous snapshot stays until the next is renamed, and `conf` precedes the log.
            if path.extension().is_some_and(|extension| extension == "generating")
                || path.ends_with(LOG_COPY)
                || path.ends_with("conf") && !has_log
            {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Fails unless there are descriptors to spare, and `bytes` of disk space beyond the spare.
    pub(super) fn check_room(&self, bytes: u64) -> io::Result<()> {
        let spare = (0..SPARE_DESCRIPTORS).map(|_| self.lock.try_clone());
        drop(spare.collect::<io::Result<Vec<_>>>()?);
        let (disk, needed) = (fs2::statvfs(&self.path)?, SPARE_BYTES + bytes);
        // A file system without a size, such as ramfs, reports zeros.
        if disk.total_space() > 0 && disk.available_space() < needed {
            let why =
                format!("No space left on device: {} MiB must be free", needed.div_ceil(1 << 20));
            return Err(io::Error::new(io::ErrorKind::StorageFull, why));
        }
        Ok(())
    }

    /// Replaces the log with a synced copy. A sled that has failed may never unlock its file, and
    /// after a failed sync the system may hold pages that it will never write.
    pub(super) fn replace_log(&self) -> io::Result<()> {
        let (path, temporary) = (self.path.join(LOG), self.path.join(LOG_COPY));
        let mut log = File::open(&path)?;
        let metadata = log.metadata()?;
        self.check_room(metadata.len())?;
        let replaced = File::create(&temporary).and_then(|mut copy| {
            copy.set_permissions(metadata.permissions())?;
            // A limit on the size of files shows here, before anything is copied.
            copy.set_len(metadata.len() + SPARE_BYTES)?;
            let length = io::copy(&mut log, &mut copy)?;
            // A quota shows only when the space is used.
            copy.write_all(&vec![0; SPARE_BYTES as usize])?;
            copy.set_len(length)?;
            copy.sync_all()?;
            fs::rename(&temporary, &path)
        });
        if replaced.is_err() {
            let _ = fs::remove_file(temporary);
        }
        replaced.and_then(|()| sync_path(&self.path.join("sled")))
    }

    /// Writes `FORMAT`, last of all, so that it implies a complete store.
    pub(super) fn write_format(&self) -> io::Result<()> {
        sync_path(&self.path.join("sled/conf"))?;
        let temporary = self.path.join("FORMAT.new");
        let mut file = File::create(&temporary)?;
        writeln!(file, "{FORMAT_PREFIX}{FORMAT}")?;
        file.sync_all()?;
        fs::rename(temporary, self.path.join("FORMAT"))?;
        sync_path(&self.path)
    }

    pub(super) fn unusable(&self, cause: io::Error) -> StoreError {
        StoreError::Folder { path: self.path.clone(), cause }
    }

    pub(super) fn damaged(&self, why: impl std::fmt::Display) -> StoreError {
        let folder = self.path.display();
        StoreError::Damaged(format!("{folder}: {why}; restore a backup into a new folder"))
    }
}

fn check_format(marker: &Path, text: &str) -> Result<(), StoreError> {
    match text.trim().strip_prefix(FORMAT_PREFIX).and_then(|number| number.parse().ok()) {
        Some(FORMAT) => Ok(()),
        Some(found) if found > FORMAT => Err(StoreError::NewerFormat(found)),
        _ => Err(StoreError::Damaged(format!("{} names no known format", marker.display()))),
    }
}

pub(super) fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
