//! Circuit breakers, retries and limits that a whole fleet of services shares.
//!
//! An [`Agent`] lives in your process and decides every call there. In the background it streams
//! policies and the fleet's verdicts from a Fuseboard server, and reports what it saw. No call
//! waits for that server, and without it the agent goes on with what it has.
//!
//! ```no_run
//! # async fn charge() -> std::io::Result<u32> { Ok(7) }
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let agent = fuseboard_agent::Agent::builder("checkout")
//!     .defaults("policies: { payments: { timeout: 2s, breaker: {} } }")
//!     .start()?;
//! let payments = agent.guard("payments")?;
//!
//! let receipt = payments.call(charge()).await?;
//! # Ok(()) }
//! ```
//!
//! No feature is on by default. `tower`, `http`, `grpc` and `reqwest` add the module `layer`, `tls`
//! reaches an `https` server, and `metrics` publishes through the `metrics` crate.
//!
//! What is documented here follows semantic versioning. Hidden items and `fuseboard-core` do not.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod agent;
pub mod batch;
mod builder;
pub mod call;
mod clock;
mod context;
mod copies;
#[doc(hidden)]
pub mod credentials;
mod directory;
mod error;
mod events;
mod guard;
mod guards;
#[cfg(feature = "host")]
#[doc(hidden)]
pub mod host;
#[cfg(feature = "tower")]
pub mod layer;
mod link;
mod permit;
pub mod registry;
mod runtime;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
#[cfg(feature = "tls")]
#[doc(hidden)]
pub mod trust;

pub use agent::Agent;
pub use builder::Builder;
pub use call::outcome::Outcome;
pub use context::CallContext;
pub use error::{ConnectionError, Error, Refusal, SetupError, Timeout};
pub use events::{Event, Events};
pub use fuseboard_core::breaker::Authority;
pub use fuseboard_core::link::{Forced, GuardKind};
pub use fuseboard_core::{Key, ParsePriorityError, Priority, State};
pub use guard::Guard;
pub use permit::{Permit, PermitRequest};
