//! The demo's output: a line a second, only ever appended, so that a log of it reads the same.

use anstyle::{AnsiColor, Style};

use super::fleet::{AGENTS, Calls};
use crate::cli::output::{self, Format, Output};

const BAR: u64 = 20;
const GOOD: Style = AnsiColor::Green.on_default();
const BAD: Style = AnsiColor::Red.on_default().bold();
const QUIET: Style = Style::new().dimmed();
const STRONG: Style = Style::new().bold();

/// One fleet's part of a line.
pub(super) struct Sample {
    pub(super) this_second: Calls,
    pub(super) so_far: Calls,
    pub(super) open: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Timeline(pub(super) Output);

impl Timeline {
    /// Beside JSON or YAML the timeline is not the result, so it goes to standard error.
    pub(super) fn say(self, text: &str) -> anyhow::Result<()> {
        if self.0.format == Format::Table {
            return output::print_styled(text);
        }
        output::note_styled(text);
        Ok(())
    }

    pub(super) fn header(self) -> anyhow::Result<()> {
        let columns = format!("{:20}  open  failed", "calls this second");
        self.say(&format!(
            "\n{GOOD}={GOOD:#} succeeded   {BAD}X{BAD:#} hit the dead dependency   \
             {QUIET}.{QUIET:#} refused at once by a breaker\n\n\
             {STRONG}      {:34} | LOCAL BREAKERS ALONE{STRONG:#}\ntime  {columns} | {columns}",
            "ONE FLEET BREAKER",
        ))
    }

    pub(super) fn event(self, what: &str) -> anyhow::Result<()> {
        self.say(&format!("      {STRONG}{:-^71}{STRONG:#}", format!(" {what} ")))
    }

    pub(super) fn second(self, second: u64, [fleet, local]: [Sample; 2]) -> anyhow::Result<()> {
        self.say(&format!("{second:>3}s  {} | {}", columns(&fleet), columns(&local)))
    }
}

fn columns(sample: &Sample) -> String {
    let [served, failed, refused] = cells(sample.this_second).map(|cells| cells as usize);
    let open_style = if sample.open * 2 > AGENTS { STRONG } else { QUIET };
    format!(
        "{GOOD}{}{GOOD:#}{BAD}{}{BAD:#}{QUIET}{}{QUIET:#}{}  {open_style}{:>4}{open_style:#}  {:>6}",
        "=".repeat(served),
        "X".repeat(failed),
        ".".repeat(refused),
        " ".repeat(BAR as usize - served - failed - refused),
        sample.open,
        sample.so_far.failed,
    )
}

/// The bar's cells by share of the calls. Failures round up, so that a single probe shows.
fn cells(calls: Calls) -> [u64; 3] {
    let all = calls.served + calls.failed + calls.refused;
    if all == 0 {
        return [0; 3];
    }
    let failed = (calls.failed * BAR).div_ceil(all);
    let served = (calls.served * BAR).div_ceil(all).min(BAR - failed);
    [served, failed, BAR - failed - served]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_probe_shows_in_a_full_bar() {
        assert_eq!(cells(Calls { served: 0, failed: 1, refused: 99 }), [0, 1, 19]);
        assert_eq!(cells(Calls { served: 49, failed: 51, refused: 0 }), [9, 11, 0]);
        assert_eq!(cells(Calls::default()), [0, 0, 0]);
    }
}
