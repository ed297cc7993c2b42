//! The decisions of a batch job: what is settled, what follows a failure, and which item is bad.
//!
//! An item is skipped only for its own error, never because the dependency is down.

mod checkpoint;
mod failure;
mod suspects;

pub use checkpoint::{Checkpoint, CheckpointError, Disposition};
pub use failure::{Action, Failure, PauseBudget, SkipPolicy, Step};
pub use suspects::Suspects;
