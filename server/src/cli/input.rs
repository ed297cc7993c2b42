//! Text that a command reads from a file or from standard input, up to a limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, ensure};

/// A file's text, and the name that messages give it.
pub(crate) struct Input {
    pub(crate) origin: String,
    pub(crate) text: String,
    /// Whether invalid bytes were replaced by U+FFFD.
    pub(crate) is_lossy: bool,
}

pub(crate) fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Reads UTF-8, or UTF-16 with its byte order mark. `kind` names the file in errors.
pub(crate) fn read(path: &Path, kind: &str, max_bytes: usize) -> anyhow::Result<Input> {
    let origin = if is_stdin(path) { "<stdin>".to_owned() } else { path.display().to_string() };
    // The limit is on the text. PowerShell saves it as UTF-16, in twice the bytes and a mark.
    let (mut bytes, enough) = (Vec::new(), 2 * max_bytes as u64 + 3);
    match is_stdin(path) {
        true => io::stdin().take(enough).read_to_end(&mut bytes),
        false => File::open(path).and_then(|file| file.take(enough).read_to_end(&mut bytes)),
    }
    .with_context(|| format!("cannot read {origin}"))?;
    let (text, _, is_lossy) = encoding_rs::UTF_8.decode(&bytes);
    let fits = text.len() <= max_bytes && (bytes.len() as u64) < enough;
    ensure!(fits, "{origin}: {kind} is at most {} MiB", max_bytes >> 20);
    ensure!(!text.contains('\0'), "{origin}: holds NUL bytes; save it as UTF-8 text");
    // With one kind of line end, every reader's line numbers are an editor's.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(Input { origin, text, is_lossy })
}

/// As [`read`], for a configuration, secret or certificate, in which every byte must be text.
pub(crate) fn read_settings(path: &Path, kind: &str) -> anyhow::Result<Input> {
    let file = read(path, kind, 1 << 20)?;
    ensure!(!file.is_lossy, "{}: save it as UTF-8 text", file.origin);
    Ok(file)
}
