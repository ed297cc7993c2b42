//! Everything that commands print passes through here.
//!
//! Control characters in text from a file or a server are escaped, and a closed pipe
//! (`| head`) ends the command quietly. So commands do not use `println!`.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write as _};

use anyhow::Context;
use fuseboard_core::name;
use serde::Serialize;

use crate::words::count;

/// The `-o` option, to be flattened into a command's arguments.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Output {
    /// How to print the result
    #[arg(short = 'o', long = "output", value_enum, default_value_t, ignore_case = true)]
    pub(crate) format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Table,
    Yaml,
    Json,
}

impl Output {
    /// Prints `value` as YAML or JSON, or else the text that `as_text` makes.
    pub(crate) fn print<T: Display>(
        self,
        value: &impl Serialize,
        as_text: impl FnOnce() -> T,
    ) -> anyhow::Result<()> {
        match self.format {
            Format::Table => print(as_text()),
            Format::Yaml => print(yaml(value)?),
            Format::Json => print_json(&serde_json::to_string_pretty(value)?),
        }
    }

    /// Prints one item of a stream: a line of text, a YAML document or a line of JSON.
    pub(crate) fn print_item<T: Display>(
        self,
        value: &impl Serialize,
        as_text: impl FnOnce() -> T,
    ) -> anyhow::Result<()> {
        match self.format {
            Format::Table => print(as_text()),
            Format::Yaml => print(format_args!("---\n{}", yaml(value)?)),
            Format::Json => print_json(&serde_json::to_string(value)?),
        }
    }
}

pub(crate) fn yaml(value: &impl Serialize) -> anyhow::Result<String> {
    serde_saphyr::to_string(value).context("cannot write YAML")
}

/// Whoever read standard output has closed it.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct StdoutClosed;

/// Prints lines of a result at once, ending in one newline. Empty text prints nothing.
pub(crate) fn print(text: impl Display) -> anyhow::Result<()> {
    write_result(&escape_lines(text))
}

/// A name may hold U+FFFE and U+FFFF, but the YAML parser, which also reads JSON, refuses them.
fn is_printable(c: char) -> bool {
    name::is_printable(c) && !matches!(c, '\u{fffe}' | '\u{ffff}')
}

/// JSON leaves some unprintable characters as they are, and has its own way to escape them.
fn print_json(json: &str) -> anyhow::Result<()> {
    let mut text = String::with_capacity(json.len() + 1);
    for c in json.chars().chain(['\n']) {
        if c == '\n' || is_printable(c) {
            text.push(c);
        } else {
            write!(text, "\\u{:04x}", u32::from(c))?;
        }
    }
    write_result(&text)
}

/// Prints lines that hold only our own text, with their colours if a terminal wants them.
pub(crate) fn print_styled(text: &str) -> anyhow::Result<()> {
    write_to(anstream::stdout().lock(), &format!("{text}\n"))
}

/// As [`print_styled`], on standard error.
pub(crate) fn note_styled(text: &str) {
    let _ = writeln!(anstream::stderr(), "{text}");
}

/// Prints text of our own exactly as it is.
pub(super) fn write_result(text: &str) -> anyhow::Result<()> {
    write_to(io::stdout().lock(), text)
}

fn write_to(mut stdout: impl io::Write, text: &str) -> anyhow::Result<()> {
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Says something that is not the result, on standard error.
pub(crate) fn note(text: impl Display) {
    // There is nowhere left to report a failure of standard error.
    let _ = io::stderr().write_all(escape_lines(text).as_bytes());
}

pub(crate) fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// [`note`], with the arguments of `format!`.
macro_rules! notef {
    ($($text:tt)*) => { $crate::cli::output::note(format_args!($($text)*)) };
}
/// [`warn`], with the arguments of `format!`.
macro_rules! warnf {
    ($($text:tt)*) => { $crate::cli::output::warn(format_args!($($text)*)) };
}
pub(crate) use {notef, warnf};

/// Prints the first few warnings, and counts the rest.
pub(super) fn warn_each(mut warnings: impl Iterator<Item = String>) {
    const SHOWN: usize = 10;
    warnings.by_ref().take(SHOWN).for_each(warn);
    match warnings.count() {
        0 => {}
        rest => warn(format_args!("and {}", count(rest, "other", "others"))),
    }
}

fn escape_lines(text: impl Display) -> String {
    text.to_string().lines().map(|line| format!("{}\n", Escaped(line))).collect()
}

/// Untrusted text, with newlines and other control characters escaped.
pub(crate) struct Escaped<'a>(pub(crate) &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match is_printable(c) {
            true => f.write_char(c),
            false => write!(f, "{}", c.escape_default()),
        })
    }
}

/// Aligned columns without borders, so that `grep` and `awk` work on the rows. Empty without rows.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| Escaped(&cell).to_string())));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    if table.is_empty() { String::new() } else { table.trim_fmt() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(Escaped("a\u{1b}[2J\n\u{202e}支付").to_string(), r"a\u{1b}[2J\n\u{202e}支付");
        assert_eq!(escape_lines("one\rtwo\nthree"), "one\\rtwo\nthree\n");
    }

    #[test]
    fn a_cell_cannot_forge_a_row() {
        let text = table(["NAME", "STATE"], [["a\nb".to_owned(), "open".to_owned()]]);
        assert_eq!(text, "NAME  STATE\na\\nb  open");
    }
}
