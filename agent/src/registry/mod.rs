//! Registering this service's instances, and finding those of others.
//!
//! ```no_run
//! # use fuseboard_agent::{Agent, registry::Registration};
//! # async fn example(agent: Agent) -> Result<(), Box<dyn std::error::Error>> {
//! let listing = agent.register(Registration::new("10.0.0.7", 8080))?;
//! listing.up();
//!
//! let payments = agent.discover("payments")?;
//! payments.ready().await;
//! println!("{} instances", payments.instances().len());
//! # Ok(()) }
//! ```

#[cfg(feature = "tower")]
mod changes;
mod discovery;
mod listing;
mod registration;

#[cfg(feature = "tower")]
pub use changes::Changes;
pub use discovery::Discovery;
pub use fuseboard_core::balance::Instance;
pub use fuseboard_core::registry::Status;
pub use listing::Listing;
pub use registration::Registration;

use crate::{Agent, SetupError};

impl Agent {
    /// Lists an instance in the registry, as `starting`, for as long as the handle is kept.
    pub fn register(&self, registration: Registration) -> Result<Listing, SetupError> {
        Listing::new(self, registration)
    }

    /// Follows the instances of a service, for as long as the handle or a clone is kept.
    pub fn discover(&self, service: &str) -> Result<Discovery, SetupError> {
        Discovery::new(self, service)
    }
}
