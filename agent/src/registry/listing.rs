//! The handle of a registered instance.

use fuseboard_core::Time;
use fuseboard_core::registry::{self, Key};

use super::{Registration, Status};
use crate::call::timer::Timer;
use crate::directory::{Directory, LINGER};
use crate::{Agent, SetupError};

/// Keeps an instance in the registry. It is `starting`, and gets no calls, until [`Self::up`].
///
/// No method waits for the server: the agent tells it the latest state whenever it has a stream.
/// Dropping the handle cancels the registration, without the wait of [`Self::cancel`].
#[derive(Debug)]
#[must_use = "dropping it cancels the registration"]
pub struct Listing {
    agent: Agent,
    key: Key,
    /// A forked child's copy of the handle does nothing, since the registration is its parent's.
    pid: u32,
}

impl Listing {
    pub(crate) fn new(agent: &Agent, registration: Registration) -> Result<Self, SetupError> {
        let own = registration
            .complete(&agent.state().guards.service, agent.state().directory.zone.as_deref());
        let key = own.key.clone();
        agent.state().directory.add(own)?;
        Ok(Self { agent: agent.clone(), key, pid: std::process::id() })
    }

    fn directory(&self) -> Option<&Directory> {
        (self.pid == std::process::id()).then(|| &self.agent.state().directory)
    }

    fn amend(&self, change: impl FnOnce(&mut registry::Registration)) -> Result<(), SetupError> {
        self.directory().map_or(Ok(()), |directory| directory.amend(&self.key, change))
    }

    /// What tells it from the service's other instances.
    pub fn id(&self) -> &str {
        self.key.id()
    }

    /// Says that the instance is ready for calls.
    pub fn up(&self) {
        self.set_status(Status::Up);
    }

    /// Reports a status. Only [`Status::Up`] gets calls.
    pub fn set_status(&self, status: Status) {
        // No status makes a registration invalid.
        let _ = self.amend(|own| own.status = status);
    }

    /// Moves it to another address. Its id stays.
    pub fn set_address(&self, host: impl ToString, port: u16) -> Result<(), SetupError> {
        let host = host.to_string();
        self.amend(|own| (own.host, own.port) = (host, port))
    }

    /// Adds or replaces one key of its metadata.
    pub fn set_metadata(
        &self,
        key: impl Into<String>,
        value: impl Into<String>,
    ) -> Result<(), SetupError> {
        let (key, value) = (key.into(), value.into());
        self.amend(|own| drop(own.metadata.insert(key, value)))
    }

    /// Removes one key of its metadata.
    pub fn remove_metadata(&self, key: &str) {
        // Less metadata is never invalid.
        let _ = self.amend(|own| drop(own.metadata.remove(key)));
    }

    /// Takes it out of the registry, and waits half a second for its callers to hear. Close the
    /// port after that.
    pub async fn cancel(self) {
        let has_link = self.agent.state().has_link();
        drop(self);
        if has_link {
            // The caller's own executor may have no timer.
            let mut timer = Timer::new();
            timer.use_own_runtime();
            let mut timer = std::pin::pin!(timer);
            let until = Time::ZERO + LINGER;
            std::future::poll_fn(|cx| timer.as_mut().poll_until(until, || Time::ZERO, cx)).await;
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.directory().inspect(|directory| directory.remove(&self.key));
    }
}
