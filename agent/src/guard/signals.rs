//! How guards reach the link and the listeners without ever waiting for them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fuseboard_core::State;
use fuseboard_core::breaker::{Change, Observer};
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};

use crate::error::Name;
use crate::events::{BACKLOG, Event};

/// Shared by all guards of one agent.
pub(crate) struct Signals {
    pub(crate) events: broadcast::Sender<Event>,
    /// Woken when `urgent` gains a name.
    pub(crate) hurry: Notify,
    connected: AtomicBool,
    urgent: Mutex<BTreeSet<Name>>,
}

impl Default for Signals {
    fn default() -> Self {
        Self {
            events: broadcast::Sender::new(BACKLOG),
            hurry: Notify::new(),
            connected: false.into(),
            urgent: Mutex::default(),
        }
    }
}

impl Signals {
    pub(crate) fn tell(&self, event: Event) {
        // It fails only when nobody listens.
        let _ = self.events.send(event);
    }

    /// Whether there is a stream to the server.
    pub(crate) fn is_connected(&self) -> bool {
        self.connected.load(Ordering::Relaxed)
    }

    /// Returns whether it was connected before.
    pub(crate) fn set_connected(&self, connected: bool) -> bool {
        let before = self.connected.swap(connected, Ordering::Relaxed);
        if before != connected {
            self.tell(if connected { Event::Connected } else { Event::Disconnected });
        }
        before
    }

    pub(crate) fn report_soon(&self, resource: &Name) {
        self.urgent.lock().insert(Arc::clone(resource));
        self.hurry.notify_one();
    }

    /// The guards whose reports should not wait for the tick.
    pub(crate) fn take_urgent(&self) -> BTreeSet<Name> {
        std::mem::take(&mut self.urgent.lock())
    }
}

/// One guard's end of the signals.
pub(crate) struct Signaller {
    pub(super) resource: Name,
    pub(super) signals: Arc<Signals>,
}

impl Observer for Signaller {
    fn changed(&self, Change { from, to, by, .. }: Change) {
        let resource = &*self.resource;
        if matches!(to, State::Open | State::ForcedOpen) {
            tracing::warn!(resource, %from, %to, ?by, "the breaker refuses calls");
        } else {
            tracing::info!(resource, %from, %to, ?by, "the breaker changed its state");
        }
        self.signals.tell(Event::StateChanged {
            resource: Arc::clone(&self.resource),
            from,
            to,
            by,
        });
    }

    fn report_soon(&self) {
        self.signals.report_soon(&self.resource);
    }
}
