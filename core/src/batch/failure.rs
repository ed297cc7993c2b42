//! What follows a failed step of a job, given what the retry rules say of it.

use std::time::Duration;

use super::{Checkpoint, Disposition};
use crate::State;
use crate::policy::{Classes, Judgement, Mode, Resolved};
use crate::retry::{self, Advice, Next};

/// Which errors may cost an item, and how many items.
#[derive(Clone, Debug, Default)]
pub struct SkipPolicy {
    /// The classes that may be skipped.
    pub classes: Classes,
    /// The most skips in the job, over all its runs.
    pub limit: u64,
}

impl SkipPolicy {
    /// Whether one more item may be skipped.
    pub fn has_room(&self, checkpoint: &Checkpoint) -> bool {
        checkpoint.count(Disposition::Skipped) < self.limit
    }

    /// Whether this fault may be an item's. A write that timed out may have taken effect, and a
    /// dependency that asks for a delay speaks of itself.
    pub fn allows(&self, failure: Failure<'_>) -> bool {
        self.limit > 0
            && !matches!(failure.advice, Advice::After(_))
            && failure.class != retry::TIMEOUT
            && self.classes.matches(failure.class)
    }
}

/// The step that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Processing one item.
    Process,
    /// Writing a whole chunk.
    Chunk,
    /// Writing one item of a chunk that failed.
    Item,
}

/// One error, as the job classified it.
#[derive(Clone, Copy, Debug)]
pub struct Failure<'a> {
    /// Its class.
    pub class: &'a str,
    /// What it says about another attempt.
    pub advice: Advice,
}

/// What a job does about a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Another attempt after this wait.
    Retry(Duration),
    /// Pause, then decide again: the retry budget is dry.
    AwaitBudget,
    /// Pause, for the time given if any, then try again: the dependency is in trouble.
    Pause(Option<Duration>),
    /// No more attempts.
    GiveUp {
        /// Whether the attempts were used up.
        exhausted: bool,
        /// Whether the error may be skipped.
        skippable: bool,
        /// Whether an outage is ruled out as the cause.
        outage_ruled_out: bool,
    },
}

impl Failure<'_> {
    /// Decides. `next` asks the retry rules, and is called only if its answer will be followed,
    /// since it spends the budget.
    pub fn action(
        self,
        step: Step,
        skips: &SkipPolicy,
        rules: &Resolved,
        breaker: State,
        next: impl FnOnce() -> Next,
    ) -> Action {
        let skippable = skips.allows(self);
        let recorded = rules.failures.judge(self.class) == Judgement::Failure;
        let outage_ruled_out = !recorded || self.advice == Advice::Never;
        // The chunk has had its attempts, and a long search must not repeat them for each item.
        let next =
            if outage_ruled_out || (skippable && step == Step::Item) { Next::Stop } else { next() };
        let exhausted = next == Next::Exhausted;
        let outage = step != Step::Process
            && matches!(breaker, State::Open | State::HalfOpen | State::ForcedOpen)
            && rules.mode == Mode::Enforce
            && (exhausted || rules.retry.is_none());
        match (next, self.advice) {
            (Next::Wait(wait), _) => Action::Retry(wait),
            (Next::OverBudget, _) => Action::AwaitBudget,
            (_, Advice::After(asked)) => Action::Pause(Some(asked)),
            // A skippable error goes on to single items, which give the breaker better probes.
            _ if outage && !outage_ruled_out && !skippable => Action::Pause(None),
            _ => Action::GiveUp { exhausted, skippable, outage_ruled_out },
        }
    }
}
