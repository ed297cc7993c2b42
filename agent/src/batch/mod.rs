//! Jobs that read, process and write items in chunks, and survive bad items and outages.
//!
//! Implement [`Job`], and run it with a [`Batch`] on the guard of whatever it writes to.

mod job;
mod report;
mod run;
mod wait;

use std::pin::pin;
use std::time::Duration;

use fuseboard_core::batch::SkipPolicy;
pub use fuseboard_core::batch::{Checkpoint, CheckpointError};
use fuseboard_core::policy::Classes;
pub use job::{Job, Recovery, Work};
pub use report::{Cause, JobError, Stage, Summary};

use crate::Guard;

/// How a [`Job`] is run. Attempts, waits, the timeout, the breaker and the limits come from the
/// guard's policy, and may change while the job runs.
///
/// ```
/// # use fuseboard_agent::{Guard, batch::{Batch, Job, JobError}};
/// # async fn import<J: Job>(db: &Guard, mut job: J) -> Result<(), JobError<J::Error>> {
/// let summary = Batch::new(db).chunk_size(500).skip(["constraint"], 10).run(&mut job).await?;
/// println!("{summary}");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    guard: Guard,
    chunk_size: usize,
    skips: SkipPolicy,
    max_pause: Duration,
    start: Checkpoint,
}

impl Batch {
    /// Chunks of 100 from the start of the input, with no skips and pauses of up to five minutes.
    pub fn new(guard: &Guard) -> Self {
        Self {
            guard: guard.clone(),
            chunk_size: 100,
            skips: SkipPolicy::default(),
            max_pause: Duration::from_secs(300),
            start: Checkpoint::default(),
        }
    }

    /// How many items are read for each write. 0 means 1.
    pub fn chunk_size(self, items: usize) -> Self {
        Self { chunk_size: items.max(1), ..self }
    }

    /// Skips up to `limit` items that fail with one of these classes, each of which may end in
    /// `*`. The limit is for reading, processing and writing together, over all runs of the job.
    pub fn skip(self, classes: impl IntoIterator<Item: Into<String>>, limit: u64) -> Self {
        let classes = Classes(classes.into_iter().map(Into::into).collect());
        Self { skips: SkipPolicy { classes, limit }, ..self }
    }

    /// How long the job may pause without progress, before it fails.
    pub fn max_pause(self, max_pause: Duration) -> Self {
        Self { max_pause, ..self }
    }

    /// Resumes from an earlier run over the same input.
    pub fn resume(self, checkpoint: Checkpoint) -> Self {
        Self { start: checkpoint, ..self }
    }

    /// Runs the job to the end of its input. The future is `Send` where the job's futures are.
    pub async fn run<J: Job>(self, job: &mut J) -> Result<Summary, JobError<J::Error>> {
        self.run_until(job, std::future::pending()).await
    }

    /// Like [`run`](Self::run), but ends with [`Cause::Stopped`] once `stop` completes. A wait ends
    /// at once; a method of the job that is running finishes first.
    pub async fn run_until<J: Job>(
        self,
        job: &mut J,
        stop: impl Future<Output = ()>,
    ) -> Result<Summary, JobError<J::Error>> {
        run::Run::new(self, job, pin!(stop)).finish().await
    }
}
