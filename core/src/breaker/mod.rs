//! The breaker that an agent runs for one resource.
//!
//! [`Circuit`] is the whole of it. From the outside in: `circuit` answers healthy calls without a
//! lock, `arbiter` says whose word counts (an override, a force, the fleet or the local breaker),
//! and `local` is the classic state machine over a `window`.

mod arbiter;
mod circuit;
mod follower;
mod lanes;
mod local;
mod ramp;
mod replay;
mod ticket;
mod window;

pub use circuit::Circuit;
pub use replay::{Call, Replay, replay};
pub use ticket::{Authority, Change, Clock, Observer, Outcome, Refused, Ticket};
