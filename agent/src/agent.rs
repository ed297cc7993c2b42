//! The handle that a service holds.

use std::fmt;
use std::sync::Arc;

use fuseboard_core::policy::PolicySet;
use tokio::sync::watch;

use crate::clock::Clock;
use crate::error::{Problem, SetupError, check_name};
use crate::link::Remote;
use crate::registry::{Directory, Discovery, Listing, Registration};
use crate::table::Table;
use crate::{Builder, Events, Guard};

/// A service's end of Fuseboard: it hands out [`Guard`]s and keeps them current.
///
/// Cheap to clone. The link to the server lasts until [`Self::shutdown`], or until the agent and
/// all its guards, listings and discoveries are dropped.
#[derive(Clone)]
pub struct Agent {
    pub(crate) table: Arc<Table>,
    pub(crate) directory: Arc<Directory>,
    stop: watch::Sender<bool>,
    ready: watch::Receiver<bool>,
}

impl Agent {
    /// Starts setting up an agent for the service of this name.
    pub fn builder(service: impl Into<String>) -> Builder {
        Builder::new(service.into())
    }

    /// An agent for tests, which obeys this policy file alone, as the service `local`.
    ///
    /// It has no server, reads no environment, and follows tokio's paused clock.
    pub fn local(policy_file: &str) -> Result<Self, SetupError> {
        let (agent, _) =
            Self::new("local".to_owned(), Some(policy_file), Clock::tokio(), Directory::default())?;
        agent.table.settle();
        Ok(agent)
    }

    pub(crate) fn new(
        service: String,
        defaults: Option<&str>,
        clock: Clock,
        directory: Directory,
    ) -> Result<(Self, Remote), SetupError> {
        check_name("service", &service)?;
        let defaults = defaults.map(read_defaults).transpose()?.unwrap_or_default();
        let table = Arc::new(Table::new(service, defaults, clock));
        let directory = Arc::new(directory);
        let (stop, stopping) = watch::channel(false);
        let (publish, ready) = watch::channel(false);
        Ok((
            Self { table: Arc::clone(&table), directory: Arc::clone(&directory), stop, ready },
            Remote { table, directory, stopping, ready: publish },
        ))
    }

    /// The guard of a resource. Keep it: taking it again costs a lookup.
    ///
    /// An agent keeps 2,000 names apart. Further ones share one guard without a breaker, named
    /// `(overflow)`, unless they have a policy of their own. It fails only for an invalid name.
    pub fn guard(&self, resource: &str) -> Result<Guard, SetupError> {
        self.table.guard(resource)
    }

    /// Lists an instance in the registry, as `starting`, for as long as the handle is kept.
    pub fn register(&self, registration: Registration) -> Result<Listing, SetupError> {
        Listing::new(self, registration)
    }

    /// Follows the instances of a service, for as long as the handle or a clone is kept.
    pub fn discover(&self, service: &str) -> Result<Discovery, SetupError> {
        Discovery::new(self, service)
    }

    /// Counts an error that no guard saw, for the server's alerts and metrics. The resource needs
    /// no policy, and no breaker judges the error. An invalid name counts as `(overflow)`.
    pub fn count_error(&self, resource: &str, class: &str) {
        let guard = self.guard(resource).unwrap_or_else(|_| self.overflow_guard());
        guard.circuit().count_error(class);
    }

    pub(crate) fn overflow_guard(&self) -> Guard {
        self.table.take(fuseboard_core::link::OVERFLOW_RESOURCE)
    }

    /// Replaces the defaults that the agent started with. Guards keep their states.
    pub fn set_defaults(&self, policy_file: &str) -> Result<(), SetupError> {
        Ok(self.table.set_defaults(read_defaults(policy_file)?).map_err(Problem::Defaults)?)
    }

    /// Waits until the server's first snapshot is in force, or the link has ended for good.
    ///
    /// Guards work before that. Without a server this waits for ever, so give it a timeout.
    pub async fn ready(&self) {
        let _ = self.ready.clone().wait_for(|&ready| ready).await;
    }

    /// Whether the agent has a stream to the server now.
    pub fn is_connected(&self) -> bool {
        self.table.signals().is_connected()
    }

    /// The revision of the server's policies that the guards obey, once there is one.
    pub fn revision(&self) -> Option<u64> {
        self.table.revision()
    }

    /// Changes of breaker states, policies and the link, from now on.
    pub fn events(&self) -> Events {
        Events::new(self.table.signals().events.subscribe())
    }

    /// Sends the last counts, gives back the agent's probe leases, cancels its registrations as
    /// [`Listing::cancel`] does and ends the link, within two seconds. Guards and discoveries go on
    /// working, on their own.
    pub async fn shutdown(&self) {
        self.stop.send_replace(true);
        self.ended().await;
    }

    pub(crate) async fn ended(&self) {
        let _ = self.ready.clone().wait_for(|_| false).await;
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("service", &self.table.service()).finish_non_exhaustive()
    }
}

fn read_defaults(text: &str) -> Result<PolicySet, SetupError> {
    Ok(PolicySet::parse(text, "defaults").map_err(Problem::Defaults)?)
}
