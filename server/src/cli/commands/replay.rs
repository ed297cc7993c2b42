//! `fuseboard replay`: what an agent's own breaker would have done to a log of calls.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use csv::{Reader, ReaderBuilder, StringRecord, Trim};
use fuseboard_core::Time;
use fuseboard_core::policy::{Classification, PolicySet};
use fuseboard_core::replay::{LoggedCall, Replay, replay};
use serde_json::{Number, json};

use crate::cli::output::{self, Escaped, Output};
use crate::cli::{input, policy_files};
use crate::words::count;

const MAX_BYTES: usize = 64 << 20;
/// The year 2286 as milliseconds since 1970. It leaves room for a duration within [`Time`].
const MAX_MILLIS: f64 = 1e13;
const COLUMNS: [&str; 3] = ["time_ms", "duration_ms", "outcome"];
/// How far down the header may be, below a title or notes.
const MAX_HEADER_LINE: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard replay --policy policies.yaml --resource payments calls.csv")]
pub(crate) struct Args {
    /// A policy file, or a folder of them; may be repeated
    #[arg(long, required = true, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// The name that the calls were made under
    #[arg(long, value_name = "NAME")]
    resource: String,
    /// The calling service, whose entry under `callers` then applies
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// A log of up to 64 MiB with the columns time_ms, duration_ms and outcome (success, failure or
    /// ignored), or - for standard input
    #[arg(value_name = "CALLS.csv")]
    calls: PathBuf,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        !(input::is_stdin(&args.calls) && args.policy.iter().any(|path| input::is_stdin(path))),
        "the policy and the calls cannot both come from standard input"
    );
    let (_, policies) = policy_files::load_complete(&args.policy)?;
    let rules = match &args.service {
        Some(service) => policies.resolve_for(&args.resource, service, &PolicySet::default()),
        None => policies.resolve(&args.resource),
    };
    let resource = Escaped(&args.resource);
    ensure!(rules.covered, "no policy covers `{resource}`");
    ensure!(
        rules.breaker.is_some() || rules.throttle.is_some(),
        "`{resource}` has no breaker or throttle; add `breaker: {{}}` or `throttle: {{}}` to its policy"
    );

    let calls = load_calls(&args.calls)?;
    let replay = replay(&rules, &calls);
    let transitions =
        replay.transitions.iter().map(|&(at, state)| json!({"at_ms": millis(at), "state": state}));
    let view = json!({"admitted": replay.admitted, "transitions": Vec::from_iter(transitions)});
    let guard = if rules.throttle.is_some() { "throttle" } else { "breaker" };
    args.output.print(&view, || summary(guard, &replay, &calls))
}

/// A whole number, unless the log's times have fractions.
fn millis(at: Time) -> Option<Number> {
    match at.as_nanos() % 1_000_000 {
        0 => Some(at.as_millis().into()),
        _ => Number::from_f64((at.as_nanos() / 1_000) as f64 / 1e3),
    }
}

fn summary(guard: &str, replayed: &Replay, calls: &[LoggedCall]) -> String {
    let changes = match replayed.transitions.as_slice() {
        [] => format!("The {guard} stayed closed."),
        all => {
            let at = |time| millis(time).iter().map(Number::to_string).collect();
            let rows = all.iter().map(|&(time, state)| [at(time), state.to_string()]);
            output::table(["AT_MS", "STATE"], rows) + "\n"
        }
    };
    let refused = || calls.iter().zip(&replayed.admitted).filter(|(_, admitted)| !**admitted);
    let [failed, succeeded] = [Classification::Failure, Classification::Success]
        .map(|outcome| refused().filter(|(call, _)| call.outcome == outcome).count());
    let (all, refused) = (calls.len(), refused().count());
    let mut text = format!(
        "{changes}\n{}: {} admitted, {refused} refused",
        count(all, "call", "calls"),
        all - refused
    );
    if refused > 0 {
        text += &format!(" ({failed} would have failed, {succeeded} would have succeeded)");
    }
    text
}

/// The calls of the CSV log at `path`, in the order of its rows. Spreadsheets' exports work too.
fn load_calls(path: &Path) -> anyhow::Result<Vec<LoggedCall>> {
    // Bytes that are not text do no harm in other columns, and are refused in ours.
    let input::Input { origin, text, .. } = input::read(path, "a call log", MAX_BYTES)?;
    let header = Header::find(&text).with_context(|| origin.clone())?;
    let mut rows = reader(&text[header.offset..], header.separator);
    let mut calls = Vec::new();
    for row in rows.records().skip(1) {
        let row = row.with_context(|| origin.clone())?;
        if row.iter().any(|cell| !cell.is_empty()) {
            calls.push(header.call(&row).with_context(|| {
                let start = header.offset + row.position().map_or(0, |at| at.byte() as usize);
                // A row's position is that of the empty lines before it.
                let start = text.len() - text[start..].trim_start_matches('\n').len();
                format!("{origin}:{}", 1 + text[..start].matches('\n').count())
            })?);
        }
    }
    ensure!(!calls.is_empty(), "{origin}: there are no calls below the header");
    Ok(calls)
}

fn reader(text: &str, separator: u8) -> Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(Trim::All).delimiter(separator);
    builder.from_reader(text.as_bytes())
}

struct Header {
    offset: usize,
    separator: u8,
    width: usize,
    /// Where each of [`COLUMNS`] is.
    indexes: [usize; 3],
}

impl Header {
    fn find(text: &str) -> anyhow::Result<Self> {
        // `Time (ms)` is `time_ms`.
        let normalize =
            |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let (mut offset, mut missing) = (0, COLUMNS.to_vec());
        for line in text.split_inclusive('\n').take(MAX_HEADER_LINE) {
            for separator in *b",;\t|" {
                let Some(Ok(row)) = reader(line, separator).records().next() else { continue };
                let names: Vec<_> = row.iter().map(normalize).collect();
                let found = COLUMNS.map(|column| {
                    let wanted = normalize(column);
                    (0..names.len()).filter(|&at| names[at] == wanted).collect::<Vec<_>>()
                });
                let with = |count: fn(usize) -> bool| -> Vec<_> {
                    let columns = COLUMNS.into_iter().zip(&found);
                    columns.filter(|(_, at)| count(at.len())).map(|(column, _)| column).collect()
                };
                let (absent, twice) = (with(|count| count == 0), with(|count| count > 1));
                if absent.is_empty() {
                    ensure!(twice.is_empty(), "the header has {} twice", twice.join(" and "));
                    let indexes = found.map(|at| at[0]);
                    return Ok(Self { offset, separator, width: row.len(), indexes });
                }
                // The error names what the closest candidate lacks.
                if absent.len() < missing.len() {
                    missing = absent;
                }
            }
            offset += line.len();
        }
        bail!(
            "no column named {}; a call log starts with the header {}",
            missing.join(" or "),
            COLUMNS.join(",")
        )
    }

    fn call(&self, row: &StringRecord) -> anyhow::Result<LoggedCall> {
        ensure!(
            row.iter().skip(self.width).all(str::is_empty),
            "{} cells, but the header has {}",
            row.len(),
            self.width
        );
        // The reader takes a quote that is never closed to hold all the rows after it.
        let separator = char::from(self.separator);
        let is_row = |line: &str| line.split(separator).any(|cell| outcome(cell.trim()).is_ok());
        ensure!(
            !row.iter().any(|cell| cell.lines().skip(1).any(is_row)),
            "a quote is not closed, and swallows the rows below"
        );
        let cell = |column: usize| row.get(self.indexes[column]).unwrap_or_default();
        let time = |column: usize| parse_millis(cell(column), separator).context(COLUMNS[column]);
        Ok(LoggedCall {
            start: Time::ZERO + time(0)?,
            duration: time(1)?,
            outcome: outcome(cell(2)).context(COLUMNS[2])?,
        })
    }
}

fn outcome(cell: &str) -> anyhow::Result<Classification> {
    match cell.to_lowercase().as_str() {
        "success" => Ok(Classification::Success),
        "failure" => Ok(Classification::Failure),
        "ignored" => Ok(Classification::Ignored),
        _ => Err(unexpected("success, failure or ignored", cell)),
    }
}

fn parse_millis(cell: &str, separator: char) -> anyhow::Result<Duration> {
    let wanted = || unexpected("milliseconds from 0 to 10^13, such as 250 or 12.5", cell);
    let number = cell.replace(',', ".").parse::<f64>().ok();
    let number = number.filter(|number| (0.0..=MAX_MILLIS).contains(number)).ok_or_else(wanted)?;
    // Files separated by semicolons come from places where a point may group thousands.
    let marks: &[char] = if separator == ';' { &[',', '.'] } else { &[','] };
    if let Some((whole, rest)) = cell.split_once(marks) {
        ensure!(
            rest.len() != 3 || whole.len() > 3 || whole == "0",
            "`{cell}` could be {whole}{rest} or a fraction; save numbers without grouping, and \
             fractions with other than three decimals"
        );
    }
    // Spreadsheets shorten numbers from this size on, and save what they show.
    ensure!(
        number < 1e11 || !cell.contains(['e', 'E']),
        "{}; format the column as a number",
        unexpected("every digit", cell)
    );
    // An `f64` holds times since 1970 to the microsecond, and no finer.
    Ok(Duration::from_millis(number as u64)
        + Duration::from_micros((number.fract() * 1e3).round() as u64))
}

fn unexpected(wanted: &str, cell: &str) -> anyhow::Error {
    match cell {
        "" => anyhow!("expected {wanted}, found an empty cell"),
        _ => anyhow!("expected {wanted}, found `{}`", Escaped(&format!("{cell:.40}"))),
    }
}
