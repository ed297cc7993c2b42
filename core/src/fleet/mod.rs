//! The server's decisions: one breaker for each resource, judged on what all its callers saw, and
//! the shares of its fleet limits.
//!
//! [`Fleet`] is the whole state of one namespace. Its owner feeds it connections, reports, policies
//! and the time, and after each step passes on [`Fleet::drain_stale`], [`Fleet::take_transitions`]
//! and [`Fleet::take_cut_offs`], and sleeps until [`Fleet::next_tick`].

mod activity;
mod agent_id;
mod breaker;
mod callers;
mod concern;
mod error_mix;
mod lately;
mod namespace;
mod outbox;
mod resource;
mod round;
mod shares;
mod status;
mod trend;
mod window;

use std::time::Duration;

pub use activity::RECENT;
pub use agent_id::AgentId;
pub use concern::Concern;
pub use lately::Tally;
pub use namespace::Fleet;
pub use outbox::{Cause, Transition, Trip};
pub use status::{CallerStatus, Status};
pub use trend::{TREND_STEP, TrendPoint};

/// Resources that one namespace keeps apart. A name with a policy of its own always has room.
pub const MAX_RESOURCES: usize = 50_000;
/// How long an agent stays a caller after it last named or used a resource.
pub const CALLER_MEMORY: Duration = Duration::from_secs(300);
