//! The decisions of a batch job: what is settled, what follows a failure, and which item is to blame.
//!
//! They keep one promise: an item is skipped for its own fault, never for the dependency's.

mod checkpoint;
mod failure;
mod pause;
mod suspects;

pub use checkpoint::{Checkpoint, CheckpointError, Disposition};
pub use failure::{Action, Failure, SkipPolicy, Step};
pub use pause::PauseBudget;
pub use suspects::{MAX_SUSPECTS, Suspects};
