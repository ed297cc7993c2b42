//! The handle that a service holds.

use std::fmt;
use std::sync::Arc;

use fuseboard_core::policy::PolicySet;
use tokio::sync::watch;

use crate::clock::Clock;
use crate::directory::Directory;
use crate::error::{ConnectionError, Problem, SetupError, check_name};
use crate::guards::Guards;
use crate::link::{AgentState, LinkStatus};
use crate::{Events, Guard, runtime};

/// A service's end of Fuseboard: it hands out [`Guard`]s and keeps them current.
///
/// Cheap to clone. The link to the server lasts until [`Self::shutdown`], or until the agent and
/// all its guards, listings and discoveries are dropped. A forked child gets a link of its own.
///
/// ```no_run
/// let agent = fuseboard_agent::Agent::builder("checkout").server("http://127.0.0.1:7117").start()?;
/// let payments = agent.guard("payments")?;
/// # Ok::<_, fuseboard_agent::SetupError>(())
/// ```
#[derive(Clone)]
pub struct Agent {
    state: Arc<AgentState>,
    stop: watch::Sender<bool>,
}

impl Agent {
    /// An agent for tests, which obeys this policy file alone, as the service `local`.
    ///
    /// It has no server, reads no environment, and follows tokio's paused clock.
    pub fn local(policy_file: &str) -> Result<Self, SetupError> {
        Self::local_on(policy_file, Clock::tokio())
    }

    pub(crate) fn local_on(policy_file: &str, clock: Clock) -> Result<Self, SetupError> {
        let agent = Self::new("local".to_owned(), Some(policy_file), clock, None)?;
        agent.state.guards.set.write().standalone = true;
        agent.state.guards.expect_no_policies();
        Ok(agent)
    }

    /// An agent without a link.
    pub(crate) fn new(
        service: String,
        defaults: Option<&str>,
        clock: Clock,
        zone: Option<String>,
    ) -> Result<Self, SetupError> {
        check_name("service", &service)?;
        let defaults = defaults.map(read_defaults).transpose()?.unwrap_or_default();
        let (stop, stopping) = watch::channel(false);
        let state =
            AgentState::new(Guards::new(service, defaults, clock), Directory::new(zone), stopping);
        let state = Arc::new(state);
        runtime::restart_after_fork(Arc::downgrade(&state) as _);
        Ok(Self { state, stop })
    }

    pub(crate) fn state(&self) -> &Arc<AgentState> {
        runtime::restart_if_forked();
        &self.state
    }

    /// The guard of a resource. Keep it: taking it again costs a lookup.
    ///
    /// An agent keeps 2,000 names apart, beside those with a policy of their own, and evicts idle
    /// ones that nobody holds. A name that does not fit shares the guard of its nearest parent, or
    /// else one named `(overflow)`. It fails only for an invalid name.
    pub fn guard(&self, resource: &str) -> Result<Guard, SetupError> {
        check_name("resource", resource).map(|()| self.state().guards.get(resource))
    }

    /// Counts an error that no guard saw, for the server's alerts and metrics. The resource needs
    /// no policy, and no breaker judges the error. An invalid name counts as its nearest parent.
    pub fn count_error(&self, resource: &str, class: &str) {
        self.state().guards.get(resource).core().count_error(class);
    }

    /// Replaces the defaults that the agent started with. Guards keep their states.
    pub fn set_defaults(&self, policy_file: &str) -> Result<(), SetupError> {
        Ok(self
            .state()
            .guards
            .set_defaults(read_defaults(policy_file)?)
            .map_err(Problem::Defaults)?)
    }

    /// Waits until the server's first snapshot is in force, or the link has ended for good.
    ///
    /// Guards work before that. Without a server this waits for ever, so give it a timeout.
    pub async fn ready(&self) {
        let _ = self.state().status.subscribe().wait_for(|it| *it != LinkStatus::Connecting).await;
    }

    /// Whether the agent has a stream to the server now.
    pub fn is_connected(&self) -> bool {
        self.state().guards.notifier.is_connected()
    }

    /// Why the agent has no stream to the server, once an attempt to open one has failed.
    pub fn connection_error(&self) -> Option<ConnectionError> {
        self.state().last_error.lock().clone().filter(|_| !self.is_connected())
    }

    /// The revision of the server's policies that the guards obey, once there is one.
    pub fn revision(&self) -> Option<u64> {
        self.state().guards.revision()
    }

    /// Changes of breaker states, policies and the link, from now on.
    pub fn events(&self) -> Events {
        self.state().guards.notifier.subscribe()
    }

    /// Sends the last counts, gives back the agent's probes, cancels its registrations as
    /// [`Listing::cancel`](crate::registry::Listing::cancel) does and ends the link, within two
    /// seconds. Guards and discoveries go on working, on their own.
    pub async fn shutdown(&self) {
        self.begin_shutdown();
        self.ended().await;
    }

    pub(crate) fn begin_shutdown(&self) {
        runtime::restart_if_forked();
        self.stop.send_replace(true);
    }

    pub(crate) async fn ended(&self) {
        let _ = self.state().status.subscribe().wait_for(|it| *it == LinkStatus::Ended).await;
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent").field("service", &self.state.guards.service).finish_non_exhaustive()
    }
}

fn read_defaults(text: &str) -> Result<PolicySet, SetupError> {
    Ok(PolicySet::parse(text, "defaults").map_err(Problem::Defaults)?)
}
