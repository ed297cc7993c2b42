//! Which items of the input need no more work.
//!
//! Items settle out of order, as when the third is filtered before the first is written, so one
//! offset would lose some or repeat others. A checkpoint holds ranges, and most often just one.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// How an item was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// The processor dropped it.
    Filtered,
    /// The writer took it.
    Written,
    /// It was bad.
    Skipped,
    /// The recover callback took it.
    Recovered,
}

/// How far a job has come, over all its runs. The default is the start.
///
/// Store it as one line of text, through `Display` and `FromStr` or through serde.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Checkpoint {
    /// In order, none empty, and no two touching.
    done: Vec<Range<u64>>,
    counts: [u64; 4],
}

const COUNTS: [&str; 4] = ["filtered", "written", "skipped", "recovered"];

impl Checkpoint {
    /// The position of the first item that still needs work, counted from 0.
    pub fn position(&self) -> u64 {
        self.done.first().filter(|first| first.start == 0).map_or(0, |first| first.end)
    }

    /// Whether the item at `position` needs no more work.
    pub fn is_settled(&self, position: u64) -> bool {
        let at = self.done.partition_point(|range| range.end <= position);
        self.done.get(at).is_some_and(|range| range.contains(&position))
    }

    /// How many items need no more work.
    pub fn settled(&self) -> u64 {
        self.done.iter().map(|range| range.end - range.start).sum()
    }

    #[doc(hidden)]
    pub fn count(&self, disposition: Disposition) -> u64 {
        self.counts[disposition as usize]
    }

    #[doc(hidden)]
    pub fn settle(&mut self, position: u64, disposition: Disposition) {
        if position == u64::MAX || self.is_settled(position) {
            return;
        }
        let from = self.done.partition_point(|range| range.end < position);
        let to = self.done.partition_point(|range| range.start <= position + 1);
        let joined = self.done[from..to]
            .iter()
            .fold(position..position + 1, |a, b| a.start.min(b.start)..a.end.max(b.end));
        self.done.splice(from..to, [joined]);
        self.counts[disposition as usize] += 1;
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let done: Vec<_> = self.done.iter().map(|range| format!("{range:?}")).collect();
        write!(f, "done={}", done.join(","))?;
        COUNTS.iter().zip(self.counts).try_for_each(|(name, count)| write!(f, " {name}={count}"))
    }
}

/// Why a text is not a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a batch checkpoint: {0}")]
pub struct CheckpointError(String);

impl FromStr for Checkpoint {
    type Err = CheckpointError;

    fn from_str(text: &str) -> Result<Self, CheckpointError> {
        let bad = |why: &str| CheckpointError(why.to_owned());
        let mut words = text.trim_start_matches('\u{feff}').split_whitespace();
        let mut field = |name: &str| {
            let value = words.next().and_then(|word| word.strip_prefix(name)?.strip_prefix('='));
            value.ok_or_else(|| bad(&format!("`{name}=` is missing")))
        };
        let mut checkpoint = Self::default();
        for range in field("done")?.split_terminator(',') {
            let range = range
                .split_once("..")
                .and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?))
                .filter(|range: &Range<u64>| !range.is_empty())
                .filter(|range| checkpoint.done.last().is_none_or(|last| last.end < range.start));
            checkpoint
                .done
                .push(range.ok_or_else(|| bad("`done` is not a list of rising ranges"))?);
        }
        for (name, count) in COUNTS.iter().zip(&mut checkpoint.counts) {
            *count = field(name)?.parse().map_err(|_| bad(&format!("`{name}` is not a count")))?;
        }
        if words.next().is_some() {
            return Err(bad("more text follows its counts"));
        }
        // This is what catches a line that was cut short inside its last number.
        if checkpoint.counts.iter().map(|&n| u128::from(n)).sum::<u128>()
            != u128::from(checkpoint.settled())
        {
            return Err(bad("its counts do not add up to the items that are done"));
        }
        Ok(checkpoint)
    }
}

impl From<Checkpoint> for String {
    fn from(checkpoint: Checkpoint) -> Self {
        checkpoint.to_string()
    }
}

impl TryFrom<String> for Checkpoint {
    type Error = CheckpointError;

    fn try_from(text: String) -> Result<Self, CheckpointError> {
        text.parse()
    }
}
