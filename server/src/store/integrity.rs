//! Detects that sled has lost or changed acknowledged writes.
//!
//! sled treats corruption as a torn write, and silently opens at an earlier state. So each batch
//! stores a count of writes and a checksum of all entries, and the file `ACKNOWLEDGED` repeats the
//! count once the batch is durable. That file is rarely synced: after a loss of power it can be
//! behind the store, which only weakens the check, but never ahead.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::Path;

use flate2::Crc;

use super::Changes;

pub(super) const FILE: &str = "ACKNOWLEDGED";
/// The summary's key. It is not UTF-8, and sorts after every key that is.
pub(super) const KEY: &[u8] = b"\xff";

#[derive(Clone, Copy, Default)]
struct Summary {
    writes: u64,
    /// The sum of every entry's checksum.
    sum: u64,
}

impl Summary {
    fn encode(self) -> [u8; 16] {
        (u128::from(self.writes) << 64 | u128::from(self.sum)).to_be_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let both = u128::from_be_bytes(bytes.try_into().ok()?);
        Some(Self { writes: (both >> 64) as u64, sum: both as u64 })
    }
}

/// Why a store fails the check.
#[derive(Debug, thiserror::Error)]
pub(super) enum IntegrityError {
    #[error("it holds {found} of the {acknowledged} writes that were acknowledged")]
    Behind { found: u64, acknowledged: u64 },
    #[error("its records differ from those that were written")]
    Altered,
    #[error("{FILE} holds no number")]
    NoCount,
    #[error(transparent)]
    Sled(#[from] sled::Error),
    #[error(transparent)]
    File(#[from] io::Error),
}

pub(super) struct IntegrityCheck {
    summary: Summary,
    file: File,
}

impl IntegrityCheck {
    /// Reads the whole store. Without the file, whatever can be read is accepted.
    pub(super) fn open(db: &sled::Db, folder: &Path) -> Result<Self, IntegrityError> {
        let (stored, sum) = read(db)?;
        let path = folder.join(FILE);
        let text = if path.try_exists()? { fs::read(&path)? } else { Vec::new() };
        if !text.is_empty() {
            let count = String::from_utf8_lossy(&text).trim().parse();
            let acknowledged = count.map_err(|_| IntegrityError::NoCount)?;
            if stored.writes < acknowledged {
                return Err(IntegrityError::Behind { found: stored.writes, acknowledged });
            }
            if stored.sum != sum {
                return Err(IntegrityError::Altered);
            }
        }
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        Ok(Self { summary: Summary { sum, ..stored }, file })
    }

    /// `changes` and the summary that follows from them, as one batch. `old` is what they replace.
    pub(super) fn batch(&mut self, changes: &Changes, old: &Changes) -> sled::Batch {
        let (mut batch, mut sum) = (sled::Batch::default(), self.summary.sum);
        for ((key, value), old) in changes.iter().zip(old.values()) {
            let key = key.as_bytes();
            sum = sum.wrapping_sub(old.as_ref().map_or(0, |old| checksum(key, old)));
            match value {
                Some(value) => {
                    sum = sum.wrapping_add(checksum(key, value));
                    batch.insert(key, &**value);
                }
                None => batch.remove(key),
            }
        }
        self.summary = Summary { writes: self.summary.writes + 1, sum };
        batch.insert(KEY, &self.summary.encode());
        batch
    }

    /// Notes that the latest batch is durable. The line keeps its length, so it needs no new space.
    pub(super) fn acknowledge(&mut self) -> io::Result<()> {
        let first = self.file.stream_position()? == 0;
        self.file.rewind()?;
        self.file.write_all(format!("{:020}\n", self.summary.writes).as_bytes())?;
        // Some file systems would otherwise show a new file's length with none of its content.
        if first { self.file.sync_all() } else { Ok(()) }
    }
}

/// Whether the entries match the stored checksum.
pub(super) fn checksum_matches(db: &sled::Db) -> sled::Result<bool> {
    read(db).map(|(stored, sum)| stored.sum == sum)
}

/// The stored summary, and the entries' actual checksum.
fn read(db: &sled::Db) -> sled::Result<(Summary, u64)> {
    let stored = db.get(KEY)?.and_then(|bytes| Summary::decode(&bytes)).unwrap_or_default();
    let mut sum = 0_u64;
    for entry in db.range(..KEY) {
        let (key, value) = entry?;
        sum = sum.wrapping_add(checksum(&key, &value));
    }
    Ok((stored, sum))
}

fn checksum(key: &[u8], value: &[u8]) -> u64 {
    let mut crc = Crc::new();
    [key, KEY, value].into_iter().for_each(|bytes| crc.update(bytes));
    crc.sum().into()
}
