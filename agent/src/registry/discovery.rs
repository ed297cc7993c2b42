//! A local copy of one service's instances.

use std::sync::Arc;

use fuseboard_core::registry::service_name;
use tokio::sync::watch;

use super::Instance;
use crate::directory::Known;
use crate::error::check_name;
use crate::{Agent, SetupError};

/// The instances of one service, kept current by the server. Without the server it keeps the last
/// ones that it heard of. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Discovery {
    pub(crate) known: watch::Receiver<Known>,
    /// Dropped after `known`, so that the last one finds the service without a follower.
    interest: Interest,
}

#[derive(Clone, Debug)]
struct Interest {
    agent: Agent,
    service: Arc<str>,
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.agent.state().directory.release(&self.service);
    }
}

impl Discovery {
    pub(crate) fn new(agent: &Agent, service: &str) -> Result<Self, SetupError> {
        check_name("service", service)?;
        let service = service_name(service);
        let mut known = agent.state().directory.watch(&service)?;
        if known.borrow().is_some() {
            known.mark_changed();
        }
        Ok(Self { known, interest: Interest { agent: agent.clone(), service } })
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.interest.agent
    }

    /// The service, with ASCII letters in lower case.
    pub fn service(&self) -> &str {
        &self.interest.service
    }

    /// Every listed instance, by id, whatever its status.
    pub fn instances(&self) -> Arc<[Instance]> {
        crate::runtime::restart_if_forked();
        self.known.borrow().clone().unwrap_or_default()
    }

    /// The instances to call: those that take calls, are neither suspect nor stale, and are in the
    /// agent's zone. If it has too few, those of any zone, and failing that the suspect and the stale.
    pub fn preferred(&self) -> Vec<Instance> {
        let (all, zone) = (self.instances(), self.agent().state().directory.zone.as_deref());
        fuseboard_core::balance::preferred(&all, zone).into_iter().cloned().collect()
    }

    /// Waits for the server's first list, which may be empty, or until the link has ended for good.
    /// While the server is away, a list from the agent's cache will do.
    ///
    /// With neither this waits for ever, so give it a timeout.
    pub async fn ready(&self) {
        let mut known = self.known.clone();
        tokio::select! {
            _ = known.wait_for(Option::is_some) => {}
            () = self.agent().ended() => {}
        }
    }

    /// Waits for a list that this handle has not yet given from here. A slow reader skips to the
    /// latest. Safe to cancel.
    pub async fn changed(&mut self) -> Arc<[Instance]> {
        crate::runtime::restart_if_forked();
        // The sender lasts as long as any receiver.
        let _ = self.known.changed().await;
        self.known.borrow_and_update().clone().unwrap_or_default()
    }
}
