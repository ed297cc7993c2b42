//! One timer for all of a call's waits, made only once the call has to wait.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use fuseboard_core::Time;
use pin_project_lite::pin_project;
use tokio::runtime::Handle;
use tokio::time::{Sleep, sleep};

use crate::runtime;

pin_project! {
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
        set_for: Time,
        // The runtime's clock and the guard's may differ a little, and the timer is believed.
        reached: Time,
        // The caller blocks its thread, so a runtime that it is in may never run a timer.
        own: bool,
        // Dropped after `sleep`, which may need it.
        background: Option<runtime::Background>,
    }
}

impl Timer {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            sleep: None,
            set_for: Time::NEVER,
            reached: Time::ZERO,
            own: false,
            background: None,
        }
    }

    pub(crate) fn use_own_runtime(&mut self) {
        self.own = true;
    }

    /// The end of the latest wait that is over.
    pub(crate) fn reached(&self) -> Time {
        self.reached
    }

    pub(crate) fn poll_until(
        self: Pin<&mut Self>,
        at: Time,
        now: impl FnOnce() -> Time,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let mut this = self.project();
        if at == Time::NEVER {
            return Poll::Pending;
        }
        if at != *this.set_for {
            let wait = at.since(now().max(*this.reached));
            // Under an executor other than tokio, the agent's own thread keeps the time.
            if this.background.is_none() && (*this.own || Handle::try_current().is_err()) {
                *this.background = runtime::background().ok();
            }
            let _runtime = this.background.as_deref().map(Handle::enter);
            this.sleep.set(Handle::try_current().is_ok().then(|| sleep(wait)));
            *this.set_for = at;
        }
        let Some(sleep) = this.sleep.as_pin_mut() else { return Poll::Pending };
        ready!(sleep.poll(cx));
        *this.reached = at.max(*this.reached);
        Poll::Ready(())
    }
}
