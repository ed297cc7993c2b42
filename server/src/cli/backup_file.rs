//! The file of `backup` and `restore`.
//!
//! It is the line `fuseboard backup format 1`, then frames, then a last line with the CRC-32 of all
//! before it. A frame is a length (four bytes, big-endian) and a `RestoreRequest` with a namespace
//! and one part of its export.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use flate2::{Crc, CrcWriter};
use fuseboard_proto::v1::{BackupPart, RestoreRequest};
use prost::Message;
use tempfile::NamedTempFile;

use super::input;

const MAGIC: &str = "fuseboard backup format ";
const FORMAT: u32 = 1;
const END: &str = "\nend of backup, crc32 ";
/// gRPC's cap on a message, so no export has a larger part.
const MAX_FRAME_BYTES: u32 = 4 << 20;

fn last_line(crc: &Crc) -> String {
    format!("{END}{:08x}\n", crc.sum())
}

/// A backup that is being written. Whatever is at its path stays until [`Self::finish`].
pub(super) struct BackupWriter {
    out: CrcWriter<BufWriter<NamedTempFile>>,
    path: PathBuf,
    folder: PathBuf,
}

impl BackupWriter {
    pub(super) fn create(path: &Path) -> anyhow::Result<Self> {
        ensure!(!input::is_stdin(path), "a backup goes to a file, not to standard output");
        let mut path = std::path::absolute(path)?;
        if path.try_exists()? {
            let mut start = Vec::new();
            open_file(&path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            ensure!(
                MAGIC.as_bytes().starts_with(&start),
                "it exists and is not a backup; remove it, or choose another name"
            );
            path = path.canonicalize()?;
        }
        let folder = path.parent().context("it is not a file")?.to_owned();
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let mut out = CrcWriter::new(BufWriter::new(NamedTempFile::new_in(&folder)?));
        writeln!(out, "{MAGIC}{FORMAT}")?;
        Ok(Self { out, path, folder })
    }

    pub(super) fn push(&mut self, namespace: &str, part: BackupPart) -> io::Result<()> {
        let frame =
            RestoreRequest { namespace: namespace.into(), part: Some(part), ..Default::default() }
                .encode_to_vec();
        self.out.write_all(&(frame.len() as u32).to_be_bytes())?;
        self.out.write_all(&frame)
    }

    /// Puts the file in its place, safe from a loss of power, and returns its size.
    pub(super) fn finish(mut self) -> io::Result<u64> {
        self.out.write_all(last_line(self.out.crc()).as_bytes())?;
        let writer = self.out.into_inner().into_inner()?;
        writer.as_file().sync_all()?;
        let file = writer.persist(&self.path)?;
        if cfg!(unix) {
            File::open(&self.folder)?.sync_all()?;
        }
        Ok(file.metadata()?.len())
    }
}

/// A backup that has been checked from end to end.
pub(super) struct BackupReader {
    file: BufReader<File>,
    pub(super) sections: Vec<Section>,
}

/// The frames of one namespace.
#[derive(Clone)]
pub(super) struct Section {
    pub(super) namespace: String,
    pub(super) records: usize,
    bytes: Range<u64>,
}

impl BackupReader {
    pub(super) fn open(path: &Path) -> anyhow::Result<Self> {
        ensure!(!input::is_stdin(path), "a backup comes from a file, not from standard input");
        let mut file = BufReader::new(open_file(path)?);
        let start = check_first_line(&mut file)?;
        let end = check_last_line(&mut file, start)?;
        file.seek(SeekFrom::Start(start))?;
        let sections = index(&mut file, start..end).context("it is damaged")?;
        Ok(Self { file, sections })
    }

    pub(super) fn read(&mut self, section: &Section) -> anyhow::Result<Vec<RestoreRequest>> {
        self.file.seek(SeekFrom::Start(section.bytes.start))?;
        let mut rest = (&mut self.file).take(section.bytes.end - section.bytes.start);
        std::iter::from_fn(|| (rest.limit() > 0).then(|| frame(&mut rest))).collect()
    }
}

/// Opening a pipe would wait for its writer, and renaming over a device would replace it.
fn open_file(path: &Path) -> anyhow::Result<File> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

/// Returns where the frames start.
fn check_first_line(file: &mut impl BufRead) -> anyhow::Result<u64> {
    let mut line = Vec::new();
    file.take(64).read_until(b'\n', &mut line)?;
    ensure!(!line.is_empty(), "it is empty");
    let text = String::from_utf8_lossy(&line);
    let format = text.strip_prefix(MAGIC).context("it is not a file from `fuseboard backup`")?;
    ensure!(!format.ends_with("\r\n"), "it is damaged: its line ends were changed, as for text");
    match format.trim_end().parse() {
        Ok(FORMAT) => Ok(line.len() as u64),
        Ok(newer) if newer > FORMAT => bail!(
            "it is in format {newer}, and this release reads format {FORMAT}; upgrade fuseboard"
        ),
        _ => bail!("it is damaged: its first line names no known format"),
    }
}

/// Returns where the frames end.
fn check_last_line(file: &mut BufReader<File>, start: u64) -> anyhow::Result<u64> {
    let length = file.get_ref().metadata()?.len();
    let end = length.saturating_sub(last_line(&Crc::new()).len() as u64).max(start);
    let (mut summed, mut line) = (CrcWriter::new(io::sink()), Vec::new());
    file.rewind()?;
    io::copy(&mut file.take(end), &mut summed)?;
    file.read_to_end(&mut line)?;
    ensure!(line.starts_with(END.as_bytes()), "it is truncated: it does not end with its checksum");
    ensure!(line == last_line(summed.crc()).as_bytes(), "it is damaged: its checksum is wrong");
    Ok(end)
}

fn index(file: &mut impl Read, frames: Range<u64>) -> anyhow::Result<Vec<Section>> {
    let mut rest = file.take(frames.end - frames.start);
    let mut sections = Vec::new();
    while rest.limit() > 0 {
        let start = frames.end - rest.limit();
        let RestoreRequest { namespace, mut part, .. } = frame(&mut rest)?;
        let mut records = 0;
        loop {
            let BackupPart { records: in_part, last, .. } = part.context("a frame has no part")?;
            records += in_part.len();
            if last {
                break;
            }
            let next = frame(&mut rest).ok().filter(|next| next.namespace == namespace);
            part = next.with_context(|| format!("`{namespace}` is incomplete"))?.part;
        }
        sections.push(Section { namespace, records, bytes: start..frames.end - rest.limit() });
    }
    Ok(sections)
}

fn frame(from: &mut impl Read) -> anyhow::Result<RestoreRequest> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    ensure!(length <= MAX_FRAME_BYTES, "a frame is larger than {} MiB", MAX_FRAME_BYTES >> 20);
    let mut bytes = vec![0; length as usize];
    from.read_exact(&mut bytes)?;
    Ok(RestoreRequest::decode(&*bytes)?)
}

#[cfg(test)]
mod tests {
    use fuseboard_proto::v1::backup_part::Record;

    use super::*;

    fn write(path: &Path, parts: &[(&str, bool)]) {
        let mut writer = BackupWriter::create(path).unwrap();
        for &(namespace, last) in parts {
            let records = vec![Record { key: "k".into(), value: vec![7; 3] }];
            writer.push(namespace, BackupPart { format: 1, records, last }).unwrap();
        }
        writer.finish().unwrap();
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_noticed() {
        let path = NamedTempFile::new().unwrap().into_temp_path();
        write(&path, &[("a", false), ("a", true), ("b", true)]);
        let mut backup = BackupReader::open(&path).unwrap();
        let sections = backup.sections.clone();
        assert_eq!(
            sections.iter().map(|it| backup.read(it).unwrap().len()).collect::<Vec<_>>(),
            [2, 1]
        );

        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for bytes in [&whole[..at], &changed] {
                fs::write(&path, bytes).unwrap();
                assert!(BackupReader::open(&path).is_err(), "at byte {at}");
            }
        }
    }

    #[test]
    fn a_namespace_without_its_last_part_is_refused_despite_a_right_checksum() {
        let path = NamedTempFile::new().unwrap().into_temp_path();
        write(&path, &[("a", false), ("b", true)]);
        let error = BackupReader::open(&path).err().unwrap();
        assert_eq!(format!("{error:#}"), "it is damaged: `a` is incomplete");
    }
}
